//! The rules for which client may ask what.

use std::net::IpAddr;

use portolan_common::config::{AclAction, AclRule};

use crate::wire::{Type, name};

pub struct Acl(Vec<(Vec<Box<[u8]>>, AclRule)>);

impl Acl {
    pub fn new(rules: &[AclRule]) -> Self {
        Self(rules.iter().map(|rule| (rule.zones.iter().map(name::of).collect(), rule.clone())).collect())
    }

    /// `None` if the question is allowed.
    #[inline]
    pub fn objection(&self, client: IpAddr, name: &[u8], kind: Type) -> Option<AclAction> {
        Some(self.0[self.position(client, name, kind)?].1.action).filter(|action| *action != AclAction::Allow)
    }

    /// That of the first rule which matches.
    #[inline]
    pub fn position(&self, client: IpAddr, name: &[u8], kind: Type) -> Option<usize> {
        self.0.iter().position(|(zones, AclRule { action, types, clients, .. })| {
            // ANY asks for the records of a type that is denied, too.
            let covers = |listed: Type| listed == kind || (*action != AclAction::Allow && kind.asks_for(listed));
            name::is_covered(name, zones)
                && (types.is_empty() || types.iter().any(|listed| covers(Type(*listed as u16))))
                && (clients.is_empty() || clients.iter().any(|range| range.contains(&client)))
        })
    }
}

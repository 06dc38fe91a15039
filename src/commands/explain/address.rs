//! The explanation of an address or a port.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::service;
use crate::admin::report::{AddressExplanation, RoleKind};
use crate::commands::fleet::Facts;
use crate::commands::output::one_line;

const ROLES_PRINTED: usize = 20;

pub fn as_text(f: &mut String, explanation: &AddressExplanation) -> fmt::Result {
    let AddressExplanation { address, roles, notes, history, services } = explanation;
    roles.iter().take(ROLES_PRINTED).try_for_each(|role| writeln!(f, "{address} is {}", role.summary))?;
    match roles.len() {
        0 if address.starts_with("Port") => writeln!(f, "{address} is no Service's NodePort")?,
        0 => writeln!(f, "{address} is no Service's and no backend's now")?,
        1..=ROLES_PRINTED => {}
        _ => writeln!(f, "and more: see --output json")?,
    }
    notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
    for entry in history {
        let service = entry.service.as_ref().map(ToString::to_string).unwrap_or_default();
        writeln!(f, "At {:.0}, Service {service}: {}", entry.time, one_line(&entry.text))?;
    }
    services.iter().try_for_each(|it| writeln!(f).and_then(|()| service::as_text(f, it)))
}

/// Only its own node knows a node's address, or a pod that no Service selects. That node then stands out, as it should.
impl Facts for AddressExplanation {
    fn facts(&self) -> BTreeSet<String> {
        let roles = self.roles.iter().map(|role| match (role.kind, &role.service) {
            // A node that cannot reach the API server lacks only the pod's name.
            (RoleKind::Backend, Some(service)) => format!("it is a backend of Service {service}"),
            _ => format!("it is {}", role.summary),
        });
        roles.chain(self.services.iter().flat_map(Facts::facts)).collect()
    }
}

//! The zones that are ours beside the cluster domain: zone files, external zones and the cluster set's.

use std::sync::Arc;

use foldhash::HashMap;
use portolan_common::config::DnsConfig;

use super::cluster::Zone;
use super::zone_file::{Located, ZoneData};
use super::{Decision, Found, Search};
use crate::stats::Source;
use crate::wire::{Rcode, name};

pub struct Zones(HashMap<Box<[u8]>, OwnZone>);

struct OwnZone {
    contents: Contents,
    falls_through: bool,
}

enum Contents {
    /// `None` while it has never been read.
    File(Option<Arc<ZoneData>>),
    Services(Box<Zone>),
}

impl Zones {
    /// `files` has what the `path` of each of `dns.zoneFiles` holds.
    pub fn new(config: &DnsConfig, files: &[Option<Arc<ZoneData>>]) -> Self {
        let from_files = config.zone_files.iter().enumerate().map(|(index, file)| {
            let inline = file.text.as_ref().and_then(|text| ZoneData::parse(text, &file.zone).ok()).map(Arc::new);
            let contents = Contents::File(inline.or_else(|| files.get(index)?.clone()));
            (name::of(&file.zone), OwnZone { contents, falls_through: file.fallthrough })
        });
        let external = config.external_zones.iter().map(|it| (Zone::external(config, it), it.fallthrough));
        let of_services = external.chain(config.multicluster.then(|| (Zone::clusterset(config), false)));
        let of_services = of_services.map(|(zone, falls_through)| {
            (zone.name.clone(), OwnZone { contents: Contents::Services(zone.into()), falls_through })
        });
        Self(from_files.chain(of_services).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.0.keys().map(|name| &**name)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a> Search<'a> {
    /// The answer of the longest of these zones that has one, if its name has at least `shortest` bytes.
    pub(super) fn in_own_zones(&mut self, owner: &[u8], name: &[u8], shortest: usize) -> Option<Found<'a>> {
        let zones = &self.context.settings.zones.0;
        let long_enough = name::ancestry(name).take_while(|zone| zone.len() >= shortest);
        for (apex, own) in long_enough.filter_map(|zone| zones.get_key_value(zone)) {
            let before = self.reply.mark();
            let (found, source) = match &own.contents {
                Contents::File(None) => {
                    self.note(name, Decision::ZoneFile { zone: apex, is_read: false });
                    return Some(Found::Done(Rcode::SERVFAIL));
                }
                Contents::File(Some(zone)) => {
                    let records = match zone.locate(name) {
                        Located::At(records) => Some(records),
                        Located::Missing => None,
                        Located::Delegated => return None,
                    };
                    (zone.answer(records, owner, &mut self.reply, self.shuffler), Source::Config)
                }
                Contents::Services(zone) => {
                    let front = name::below(name, &zone.name).unwrap_or_default();
                    (zone.answer(&self.context, owner, name, front, &mut self.reply, self.shuffler), Source::Cluster)
                }
            };
            if own.falls_through && matches!(found, Found::Done(Rcode::NXDOMAIN)) {
                self.reply.rewind(before);
            } else {
                let is_file = source == Source::Config;
                self.note(
                    name,
                    if is_file {
                        Decision::ZoneFile { zone: apex, is_read: true }
                    } else {
                        Decision::ServiceZone(apex)
                    },
                );
                self.vouch(source);
                return Some(found);
            }
        }
        None
    }
}

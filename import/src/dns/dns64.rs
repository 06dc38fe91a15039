//! The `dns64` plugin.

use portolan_common::config::Dns64Config;

use super::server::Server;
use super::{Dns, unknown_options};
use crate::corefile::Line;

impl Dns<'_> {
    pub(super) fn dns64(&mut self, server: &Server, line: &Line) {
        let mut own = Dns64Config { enabled: true, ..Dns64Config::default() };
        let mut prefix = line.arguments().first().copied();
        for option in line.block() {
            match option.words()[..] {
                ["prefix", written] => prefix = Some(written),
                ["translate_all"] => own.translate_all = true,
                ["allow_ipv4"] => own.allow_ipv4 = true,
                _ => unknown_options([option], self.draft),
            }
        }
        match prefix.map(str::parse) {
            Some(Ok(prefix)) => own.prefix = prefix,
            Some(Err(_)) => return self.draft.lost(&line.setting, "expected an IPv6 prefix such as 64:ff9b::/96"),
            None => {}
        }
        if !self.draft.accepts(&line.setting, |config| config.dns.dns64 = own.clone()) {
            return;
        }

        let is_first = !self.draft.config.dns.dns64.enabled;
        self.settle(&line.setting, "dns64", own, |config| &mut config.dns.dns64);
        // The block for `.` comes first, and leaves the list empty.
        let zones = &mut self.draft.config.dns.dns64.zones;
        if !server.is_root() && (is_first || !zones.is_empty()) {
            zones.extend(server.zones.iter().map(|zone| zone.domain()));
        }
        if let Some(other) = server.zones.iter().flat_map(|zone| server.exceptions(zone)).next() {
            self.draft
                .changed(&line.setting, format!("it now applies to the names of other blocks too, such as {other}"));
        }
    }
}

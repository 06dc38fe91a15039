//! The differences that docs/dns.md lists, each drawn as narrowly as it can be.

use portolan_lab::dns::{RecordType, ResponseCode};

use super::cluster::Shape;
use super::{Comparison, Said};

impl Said {
    fn is_nxdomain(&self) -> bool {
        self.code == ResponseCode::NXDomain
    }

    fn is_nodata(&self) -> bool {
        self.code == ResponseCode::NoError && self.answers.is_empty()
    }

    fn has_alias(&self) -> bool {
        self.answers.iter().any(|line| line.contains(" CNAME "))
    }

    fn is_only_aliases(&self) -> bool {
        !self.answers.is_empty() && self.answers.iter().all(|line| line.contains(" CNAME "))
    }
}

impl Comparison<'_> {
    pub(super) fn listed_difference(&self) -> Option<&'static str> {
        let Self { name, shape, kind, ours, theirs, has_records } = *self;
        // CoreDNS gives these types an empty answer without looking the name up.
        let is_unchecked = matches!(kind, RecordType::SOA | RecordType::TXT);
        let listed = [
            ("a name exists for every type", ours.is_nodata() && theirs.is_nxdomain() && has_records),
            ("a name exists for no type", ours.is_nxdomain() && theirs.is_nodata() && !has_records && is_unchecked),
            ("a port has no address", shape == Shape::Port && kind.is_ip_addr() && ours.is_nodata() && has_records),
            ("a pod has no SRV", name.contains(".pod.") && kind == RecordType::SRV && ours.is_nodata() && has_records),
            ("underscores are required", shape == Shape::BarePort && ours.is_nxdomain() && has_records),
            ("no wildcards", shape == Shape::Wildcard && ours.is_nxdomain()),
            ("nothing is below an alias", shape == Shape::BelowAlias && ours.is_nxdomain()),
            ("an alias is always given", shape == Shape::Alias && ours.is_only_aliases() && theirs.answers.is_empty()),
            (
                "an alias holds for every type",
                shape == Shape::Alias && ours.has_alias() && theirs.is_nodata() && !kind.is_ip_addr(),
            ),
            (
                "a circle of aliases fails",
                shape == Shape::Alias && ours.code == ResponseCode::ServFail && theirs.is_nodata(),
            ),
        ];
        listed.into_iter().find(|(_, applies)| *applies).map(|(difference, _)| difference)
    }
}

//! A question for an upstream.

use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use crate::wire::{CLASS_IN, Name, Type, flag, name, opt_record};

/// Small enough never to be fragmented.
const UDP_SIZE: u16 = 1232;

/// The DNSSEC flags change the answer, so they are part of it.
#[derive(Clone)]
pub struct Key {
    pub name: Name,
    pub kind: Type,
    pub dnssec_ok: bool,
    pub checking_disabled: bool,
}

impl Key {
    pub fn new(name: &[u8], kind: Type, dnssec_ok: bool, checking_disabled: bool) -> Self {
        Self { name: Name::lower(name), kind, dnssec_ok, checking_disabled }
    }

    pub(super) fn health_probe() -> Self {
        Self::new(name::ROOT, Type::NS, false, false)
    }

    /// It has a random id, and nothing of the client's but the question and the DNSSEC flags.
    pub fn query(&self, with_edns: bool) -> Vec<u8> {
        let flags = flag::RECURSION_DESIRED
            | if with_edns { flag::AUTHENTIC_DATA } else { 0 }
            | if self.checking_disabled { flag::CHECKING_DISABLED } else { 0 };
        let header = [rand::random(), flags, 1, 0, 0, with_edns.into()].map(u16::to_be_bytes);
        let (ending, opt) = ([self.kind.0, CLASS_IN].map(u16::to_be_bytes), opt_record(UDP_SIZE, 0, self.dnssec_ok));
        [header.as_flattened(), &self.name, ending.as_flattened(), if with_edns { &opt } else { &[] }].concat()
    }

    /// All of it, as the cache keeps it.
    pub(super) fn bytes(&self) -> SmallVec<[u8; name::MAX_NAME + 3]> {
        let (name, rest) = self.parts();
        let mut bytes = SmallVec::from_slice(name);
        bytes.extend_from_slice(&rest);
        bytes
    }

    fn parts(&self) -> (&[u8], [u8; 3]) {
        let [high, low] = self.kind.0.to_be_bytes();
        (&self.name, [high, low, u8::from(self.dnssec_ok) << 1 | u8::from(self.checking_disabled)])
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

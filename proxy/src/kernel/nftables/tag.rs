//! The number that a packet carries through our chains. It rides in `meta priority`, used as a scratch register.
//!
//! Bits 31 to 14 number the Service port, and bit 13 picks its Local list. The low bits are flags in a frontend's
//! value, and the number of a member in an affinity entry.

use portolan_common::model::TrafficPolicy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

impl Tag {
    pub const PORT: u32 = !0 << 14;
    pub const LOCAL: u32 = 1 << 13;
    pub const LIST: u32 = Self::PORT | Self::LOCAL;
    pub const MEMBER: u32 = !Self::LIST;

    pub const EXTERNAL: u32 = 1;
    pub const SOURCE_RANGES: u32 = 2;
    pub const AFFINITY: u32 = 4;

    /// How many Service ports a family can have. Number 0 is left to packets that are not ours.
    pub const MAX_PORTS: u32 = Self::PORT >> 14;

    pub fn of_port(number: u32) -> Self {
        Self(number << 14)
    }

    pub fn port(self) -> Self {
        Self(self.0 & Self::PORT)
    }

    pub fn list(self, policy: TrafficPolicy) -> Self {
        self.with_if(policy == TrafficPolicy::Local, Self::LOCAL)
    }

    pub fn with(self, bits: u32) -> Self {
        Self(self.0 | bits)
    }

    pub fn with_if(self, wanted: bool, bits: u32) -> Self {
        if wanted { self.with(bits) } else { self }
    }
}

//! The parts of a packet and of its flow that rules read.

use portolan_common::model::Family;

/// Something that a rule reads from a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Tag,
    /// The tag without its list and flags.
    PortTag,
    Source,
    Destination,
    Protocol,
    SourcePort,
    /// The destination port.
    Port,
    /// What the client of the packet's flow asked for.
    FlowDestination,
    FlowProtocol,
    FlowPort,
    /// Where the flow was sent.
    FlowBackend,
    FlowBackendPort,
    /// A number below this one.
    Random(u32),
    Mark,
    CtState,
    CtStatus,
}

impl Field {
    /// In bytes, before padding.
    pub fn width(self, family: Family) -> u32 {
        let address = if family == Family::V4 { 4 } else { 16 };
        match self {
            Self::Source | Self::Destination | Self::FlowDestination | Self::FlowBackend => address,
            Self::Protocol | Self::FlowProtocol => 1,
            Self::SourcePort | Self::Port | Self::FlowPort | Self::FlowBackendPort => 2,
            Self::Tag | Self::PortTag | Self::Random(_) | Self::Mark | Self::CtState | Self::CtStatus => 4,
        }
    }
}

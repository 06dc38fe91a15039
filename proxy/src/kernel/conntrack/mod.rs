//! Connection tracking: its settings, its events, and the removal of flows that still lead to a backend that has gone.

mod cleaner;
mod events;
mod flows;
mod settings;
mod stuck;
mod suspects;

pub(crate) use cleaner::{Cleaner, sweep_now};
pub(crate) use events::FlowEvents;
pub(crate) use flows::sweep_backends;
pub(crate) use settings::tune;
pub(crate) use stuck::StuckConnections;

//! The listeners: UDP in batches on threads of its own, and TCP on a runtime of its own.

mod batch;
mod connections;
mod slice;
pub mod tcp;
pub mod udp;

pub use connections::Connections;

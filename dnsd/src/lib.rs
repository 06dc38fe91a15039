//! Portolan's DNS server: cluster answers, listeners and the forwarder.
//!
//! One synchronous function, in `answer`, turns a query into a reply or names what it must wait for. The listeners
//! call it, wait if they must, and call it again.

mod access;
mod activity;
mod answer;
mod engine;
mod error;
mod fairness;
mod files;
mod follow;
mod forward;
mod listen;
mod listening;
mod liveness;
mod offline;
mod per_service;
mod query_log;
mod server;
mod stats;
mod tracer;
mod ttl;
mod wire;

pub use access::Audience;
pub use activity::{Activity, Interest, Queries};
pub use answer::TraceStep;
pub use error::Error;
pub use fairness::{HeldBack, Limit};
pub use forward::Fitness;
pub use listening::Listening;
pub use offline::Offline;
pub use server::{Server, Serving, Sockets};
pub use stats::{Health, Outcome, QueryCount, Source, Stats, UpstreamStats};
pub use tracer::{Traced, Tracer, WorseUpstreams};
pub use wire::Transport;

//! The server on loopback sockets, with upstreams that misbehave on request.
#![allow(clippy::unwrap_used)]

mod allocations;
mod cache;
mod fairness;
mod files;
mod fixture;
mod forwarding;
mod listeners;
mod slow_upstreams;
mod upstream;

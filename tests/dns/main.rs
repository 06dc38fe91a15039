//! DNS from the outside: the real daemon on a lab node, asked by pods.
#![allow(clippy::unwrap_used)]

mod access;
mod differential;
mod interception;
mod load;
mod names;
mod odd_upstreams;
mod resolvers;
mod scene;
mod upstreams;

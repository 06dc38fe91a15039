//! DNS from the outside: the real daemon on a lab node, asked by pods.
#![allow(clippy::unwrap_used)]

mod access;
mod autopath;
mod clusterset;
mod differential;
mod interception;
mod load;
mod names;
mod neighbours;
mod odd_upstreams;
mod resolvers;
mod scene;
mod upstreams;

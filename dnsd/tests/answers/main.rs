//! The function that answers a packet, with no socket around it.
#![allow(clippy::unwrap_used)]

mod autopath;
mod configured;
mod oracle;
mod properties;
mod records;

//! What the proxy and DNS share: the configuration, the cluster model, its sources and the one cache.

pub mod cache;
pub mod config;
pub mod histogram;
pub mod hosts_file;
pub mod model;
pub mod sorted;
pub mod source;
pub mod state_file;
pub mod text_file;
mod yaml;
pub mod zone_file;

//! The daemon from outside: its commands, its life cycle, its sources, and what it does to the kernel.

#![allow(clippy::unwrap_used)]

mod api_client;
mod bad_edits;
mod chaos;
mod commands;
mod conntrack;
mod diagnosis;
mod disk;
mod drift;
mod explain;
mod firewalls;
mod fleet;
mod history;
mod life_cycle;
mod load;
mod manifest_memory;
mod manual;
mod metrics;
mod odd_objects;
mod outages;
mod overrides;
mod policy_watch;
mod refusals;
mod release;
mod resume;
mod rulesets;
mod saved_ruleset;
mod scene;
mod settings;
mod sources;
mod state_file;
mod table;
mod top_dns;
mod traffic;
mod upgrade;
mod vxlan;
mod watches;

const BINARY: &str = env!("CARGO_BIN_EXE_portolan");

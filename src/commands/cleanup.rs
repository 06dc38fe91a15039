//! `portolan cleanup`.

use std::path::Path;

use anyhow::Context;
use portolan_common::config::Config;

use crate::daemon::kube_proxy;
use crate::daemon::state_dir::StateDir;
use crate::process::block_on;

pub fn main(state_dir: &Path) -> anyhow::Result<()> {
    if StateDir::is_in_use(state_dir) {
        anyhow::bail!("a daemon is running with the state directory {state_dir:?}: stop it first");
    }
    if block_on(kube_proxy::portolan_runs())? {
        anyhow::bail!("a daemon is running with another state directory than {state_dir:?}: stop it first");
    }
    let remove = if block_on(kube_proxy::runs(&Config::default()))? {
        portolan_proxy::hand_back
    } else {
        portolan_proxy::clean_up
    };
    remove().context("the clean-up is incomplete")?;
    println!("Portolan's rules and routes are gone.");
    Ok(())
}

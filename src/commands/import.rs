//! `portolan import`: prints the configuration, and the notes on standard error.

use anyhow::ensure;
use portolan_import::{Fate, Input};

use super::output;
use crate::cli::Import;

pub fn main(arguments: &Import) -> anyhow::Result<()> {
    let mut corefile = arguments.corefile.as_deref().map(Input::read).transpose()?;
    // One List may hold both, and a pipe can be read only once.
    let kube_proxy = if arguments.kube_proxy_config == arguments.corefile {
        corefile.clone()
    } else {
        arguments.kube_proxy_config.as_deref().map(Input::read).transpose()?
    };
    if let Some(path) = &arguments.resolv_conf {
        let resolv_conf = Input::read(path)?;
        corefile = corefile.map(|corefile| corefile.with_resolv_conf(resolv_conf));
    }
    let imported = portolan_import::import(corefile.as_ref(), kube_proxy.as_ref())?;
    for note in &imported.notes {
        eprintln!("{note}");
    }
    eprintln!("{}", imported.summary());
    output::print(&imported.yaml)?;
    ensure!(!arguments.strict || imported.count(Fate::Lost) == 0, "--strict: not everything was carried over");
    Ok(())
}

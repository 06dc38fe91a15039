//! What `compare` and `soak` run on: a sealed lab with an API server full of Services, and nodes to start proxies on.

pub mod machine;
pub mod objects;
mod seed;
pub mod site;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Context;
use portolan_lab::{Cluster, KubeProxy, KubeProxyMode, Lab, POD_CIDRS, Portolan, Process, find_tool, json};

use self::machine::Cpus;
use self::site::Site;
use crate::api::Api;

#[derive(clap::Args)]
pub struct Daemon {
    /// The daemon to measure [default: `portolan` beside this program]
    #[arg(long, value_name = "FILE")]
    portolan: Option<PathBuf>,
}

impl Daemon {
    pub fn find(&self) -> anyhow::Result<PathBuf> {
        let path = match &self.portolan {
            Some(path) => path.clone(),
            None => env::current_exe()?.with_file_name("portolan"),
        };
        fs::canonicalize(&path)
            .with_context(|| format!("no daemon at {}: build it, or pass --portolan FILE", path.display()))
    }
}

pub fn require(programs: &[&str]) -> anyhow::Result<()> {
    programs.iter().try_for_each(|program| find_tool(program).map(drop)).map_err(anyhow::Error::msg)
}

pub struct Stage<'a> {
    pub lab: &'a Lab,
    pub cluster: Cluster,
    pub api: Api,
    pub cpus: Cpus,
    pub portolan: PathBuf,
    size: Cell<u32>,
}

impl<'a> Stage<'a> {
    pub fn start(lab: &'a Lab, portolan: PathBuf) -> anyhow::Result<Self> {
        eprintln!("starting the API server");
        let cluster = Cluster::api_server(lab);
        let api = Api::connect(Some(cluster.api().kubeconfig()))?;
        Ok(Self { lab, cluster, api, cpus: Cpus::choose()?, portolan, size: Cell::new(0) })
    }

    /// How many Services the cluster has now, headless ones aside.
    pub fn size(&self) -> u32 {
        self.size.get()
    }

    pub fn grow_to(&self, size: u32) -> anyhow::Result<()> {
        eprintln!("filling the cluster to {size} Services");
        seed::add(&self.cluster, self.size.replace(size)..size)
    }

    pub fn launch_portolan(&self, site: &Site, mode: &str) -> Portolan {
        self.launch_portolan_with(site, json!({"mode": mode}))
    }

    /// `proxy` is that section of its settings.
    pub fn launch_portolan_with(&self, site: &Site, proxy: serde_json::Value) -> Portolan {
        self.launch_portolan_configured(site, json!({"proxy": proxy}))
    }

    pub fn launch_portolan_configured(&self, site: &Site, config: serde_json::Value) -> Portolan {
        self.launch_build(&self.portolan, site, config)
    }

    pub fn launch_build(&self, build: &Path, site: &Site, mut config: serde_json::Value) -> Portolan {
        config["proxy"]["clusterCIDRs"] = json!(POD_CIDRS);
        Portolan::launch(build, &site.node, &self.cluster, config)
    }

    pub fn launch_kube_proxy(&self, site: &Site, mode: KubeProxyMode) -> Process {
        KubeProxy::launch(&site.node, &self.cluster, mode, json!({"clusterCIDR": POD_CIDRS.join(",")}))
    }
}

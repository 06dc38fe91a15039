//! What the parts of one run share: the lab, its cluster, and the results so far.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use portolan_lab::{Cluster, KubeProxy, KubeProxyMode, Lab, POD_CIDRS, Portolan, Process, json};

use super::machine::{self, Cpus};
use super::results::{Figure, Results, Sample, Subject};
use super::site::Site;
use super::{Arguments, RESULTS, seed};
use crate::api::Api;
use crate::output::figure;

pub struct Session<'a> {
    pub lab: &'a Lab,
    pub arguments: &'a Arguments,
    pub cluster: Cluster,
    pub api: Api,
    pub cpus: Cpus,
    pub portolan: PathBuf,
    size: Cell<u32>,
    results: RefCell<Results>,
}

impl<'a> Session<'a> {
    pub fn start(lab: &'a Lab, arguments: &'a Arguments, portolan: PathBuf) -> anyhow::Result<Self> {
        let mut results = Results::new(arguments.services);
        (results.machine, results.versions) = (machine::describe(), machine::versions(&portolan));
        eprintln!("starting the API server");
        let cluster = Cluster::api_server(lab);
        let api = Api::connect(Some(cluster.api().kubeconfig()))?;
        let (size, results) = (Cell::new(0), RefCell::new(results));
        let session = Self { lab, arguments, cluster, api, cpus: Cpus::choose()?, portolan, size, results };
        if session.cpus.server == session.cpus.load {
            session.remark("With one CPU, each server shared it with its load.".into())?;
        }
        Ok(session)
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

    /// Saves at once, since the lab may be stopped at any moment.
    pub fn record(&self, figure_of: Figure, subject: Subject, value: f64) -> anyhow::Result<()> {
        eprintln!("  {}, {}: {} {}", figure_of.title(), subject.name(), figure(value), figure_of.unit());
        self.change(|results| results.samples.push(Sample { figure: figure_of, subject, services: self.size(), value }))
    }

    /// Notes something that a reader of the figures must know.
    pub fn remark(&self, remark: String) -> anyhow::Result<()> {
        self.change(|results| results.remarks.extend([remark]))
    }

    pub fn finish(&self) -> anyhow::Result<()> {
        self.change(|results| results.complete = true)
    }

    fn change(&self, change: impl FnOnce(&mut Results)) -> anyhow::Result<()> {
        let mut results = self.results.borrow_mut();
        change(&mut results);
        results.save(&self.arguments.out.join(RESULTS))
    }
}

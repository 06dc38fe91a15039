//! The command line.

mod moment;
mod subject;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use portolan_common::model::{Labels, ServiceKey};

use self::moment::Moment;
pub use self::subject::Subject;
use crate::admin::MAX_SPAN;
use crate::process;

pub const DEFAULT_STATE_DIR: &str = "/var/lib/portolan";

#[derive(Parser)]
#[command(version = process::BUILD, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the daemon
    Run(Run),
    /// Open port 53 in this pod, for the node's daemon to answer on
    DnsPod(DnsPod),
    /// Show the daemon at work on loopback, with no root, cluster or network
    Demo {
        /// Exit after the tour, with a failure if a step went wrong
        #[arg(long)]
        once: bool,
    },
    /// Show what the running daemon is doing, and which objects have problems
    Status(Query),
    /// Say what a Service, an address, a port or a DNS name is, and what this node does with it
    Explain(Explain),
    /// Show the busiest Services, or DNS clients and names, live
    #[command(subcommand)]
    Top(Top),
    /// Show what has changed on this node, and when
    History(History),
    /// Print the settings in force, with every default
    Config(Query),
    /// Look for what keeps Services and DNS from working on this node. A fault gives a non-zero exit
    Doctor(Doctor),
    /// Check a configuration, and show what a given node would get
    Check(Check),
    /// Turn the settings of CoreDNS and kube-proxy into a configuration. Notes go to standard error
    Import(Import),
    /// Print the JSON Schema of the configuration file
    Schema,
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Remove Portolan's rules and routes from this node
    Cleanup(State),
    /// Set the sysctls that a configuration needs, for a daemon that may not
    Prepare(Prepare),
    /// Ask one daemon, through its --probe-socket, whether it is ready or alive
    Probe {
        probe: Probe,
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
    },
    /// Wait until a step of a migration may go ahead
    Wait(Wait),
}

#[derive(Args)]
pub struct Run {
    /// The configuration, in YAML or JSON [default: every key's default]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How to reach the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Serve the Kubernetes objects in this folder, and follow edits, in place of an API server
    #[arg(long, value_name = "DIR", conflicts_with = "kubeconfig")]
    pub manifests: Option<PathBuf>,
    /// The name of this Node [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    pub node_name: Option<String>,
    /// Answer `portolan probe` on this socket
    #[arg(long, value_name = "PATH")]
    pub probe_socket: Option<PathBuf>,
    /// Overrides log.format
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<Format>,
    #[command(flatten)]
    pub state: State,
}

#[derive(Args)]
pub struct DnsPod {
    /// The port to open, which must be the DNS Service's targetPort
    #[arg(long, default_value = "53")]
    pub port: std::num::NonZeroU16,
    /// Where /readyz and /livez answer
    #[arg(long, value_name = "ADDRESS", default_value = "[::]:10256")]
    pub health_address: std::net::SocketAddr,
    /// How long to go on answering after a signal to stop, until every node has heard that this pod is going
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    pub drain: std::time::Duration,
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: Format,
    #[command(flatten)]
    pub state: State,
}

#[derive(Args)]
pub struct Prepare {
    /// The daemon's configuration [default: every key's default]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// For nodeOverrides: how to read the Node's labels [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// For nodeOverrides: the name of this Node [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    pub node_name: Option<String>,
    #[command(flatten)]
    pub state: State,
}

#[derive(Args)]
pub struct Explain {
    /// NAMESPACE/NAME, an address with or without a port, a NodePort, or a DNS name
    #[arg(value_name = "WHAT")]
    pub subject: Subject,
    /// For a DNS name: ask as this pod would
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pub pod: Option<String>,
    /// For a DNS name: the address that the query comes from [default: that of --pod]
    #[arg(long, value_name = "ADDRESS")]
    pub from: Option<std::net::IpAddr>,
    /// For a DNS name: the type of record [default: A, and AAAA if there is none]
    #[arg(long, value_name = "TYPE")]
    pub r#type: Option<String>,
    #[command(flatten)]
    pub query: Query,
}

#[derive(Subcommand)]
pub enum Top {
    /// New connections, failures and bytes, for each Service and backend
    Services(Paging),
    /// Queries by result, for each pod and name, and the upstreams' latency
    Dns {
        /// Count only this pod's queries. It may be given by its address
        #[arg(long, value_name = "NAMESPACE/NAME")]
        pod: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
}

#[derive(Args)]
pub struct Paging {
    /// Print one page, and exit
    #[arg(long)]
    pub once: bool,
    /// The time that each page covers
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = span)]
    pub interval: Duration,
    #[command(flatten)]
    pub query: Query,
}

#[derive(Args)]
pub struct History {
    /// Only this Service's changes
    #[arg(value_name = "NAMESPACE/NAME", value_parser = service_key)]
    pub service: Option<ServiceKey>,
    /// Only the five minutes on each side of this time: 03:12 (in UTC), 2026-01-31T03:12:00+01:00, or 2h (ago)
    #[arg(long, value_name = "TIME", value_parser = moment::parse, conflicts_with_all = ["since", "until"])]
    pub at: Option<Moment>,
    /// Only from this time on, written as for --at
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    pub since: Option<Moment>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    pub until: Option<Moment>,
    /// Leave out the changes of Services
    #[arg(long, conflicts_with = "service")]
    pub no_services: bool,
    /// How many to show: the latest, or with --at the nearest. 0 is all
    #[arg(long, value_name = "COUNT", default_value = "40")]
    pub limit: usize,
    #[command(flatten)]
    pub query: Query,
}

#[derive(Args)]
pub struct Check {
    /// A configuration, or its ConfigMap as kubectl or `helm template` prints it. `-` is standard input
    pub file: PathBuf,
    /// Show what a node with these labels would get
    #[arg(long, value_name = "LABEL=VALUE,...", value_parser = labels, conflicts_with = "node")]
    pub labels: Option<Labels>,
    /// Show what this node of the cluster would get
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// For --node [default: as kubectl finds it]
    #[arg(long, value_name = "FILE", requires = "node")]
    pub kubeconfig: Option<PathBuf>,
    /// For --node [default: the kubeconfig's current one]
    #[arg(long, value_name = "NAME", requires = "node")]
    pub context: Option<String>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Probe {
    Ready,
    Live,
}

#[derive(Args)]
pub struct Wait {
    #[arg(value_name = "FOR")]
    pub awaited: Awaited,
    /// kube-proxy's metricsBindAddress
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:10249")]
    pub metrics_address: std::net::SocketAddr,
    #[command(flatten)]
    pub state: State,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Awaited {
    /// The daemon is ready, and kube-proxy has stopped
    Ready,
    /// The daemon has stopped, and kube-proxy has written its rules
    KubeProxy,
    /// A signal, which keeps a DaemonSet's pod from being restarted
    Forever,
}

#[derive(Args)]
#[command(group(ArgGroup::new("input").args(["corefile", "kube_proxy_config"]).required(true).multiple(true)))]
pub struct Import {
    /// A Corefile, or the ConfigMap of CoreDNS or kube-dns as kubectl prints it. `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub corefile: Option<PathBuf>,
    /// A KubeProxyConfiguration, or its ConfigMap as kubectl prints it. `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub kube_proxy_config: Option<PathBuf>,
    /// A node's /etc/resolv.conf. Its servers are copied wherever Portolan cannot follow that file
    #[arg(long, value_name = "FILE", requires = "corefile")]
    pub resolv_conf: Option<PathBuf>,
    /// Exit with a failure if anything was not carried over
    #[arg(long)]
    pub strict: bool,
}

#[derive(Args)]
pub struct State {
    /// Where the daemon keeps its files
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct Doctor {
    /// Also probe from this pod's network namespace, such as /proc/PID/ns/net
    #[arg(long, value_name = "PATH")]
    pub netns: Option<PathBuf>,
    /// Where the container runtime finds its CNI config
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    pub cni_conf_dir: PathBuf,
    /// With no daemon running: the configuration that it would have
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// With no daemon running: the name of this Node [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    pub node_name: Option<String>,
    #[command(flatten)]
    pub query: Query,
}

#[derive(Args)]
pub struct Query {
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
    #[command(flatten)]
    pub state: State,
    #[command(flatten)]
    pub cluster: Cluster,
}

#[derive(Args)]
#[command(next_help_heading = "Through the API server")]
pub struct Cluster {
    /// Ask every node's daemon, as `kubectl portolan` does
    #[arg(long, short = 'A')]
    pub all_nodes: bool,
    /// Ask only this node's. It may be repeated
    #[arg(long = "node", value_name = "NAME", conflicts_with = "all_nodes")]
    pub nodes: Vec<String>,
    /// It implies --all-nodes, except that `doctor` on a node checks that node [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// It implies --all-nodes [default: the kubeconfig's current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// Where the daemons' pods are
    #[arg(long, short, value_name = "NAME", default_value = "kube-system", value_parser = namespace)]
    pub namespace: String,
    /// Their labels
    #[arg(long, short = 'l', value_name = "SELECTOR", default_value = DAEMONS)]
    pub selector: String,
    /// How long each node may take [default: 15s, and 45s for doctor]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
}

const DAEMONS: &str = "app.kubernetes.io/name=portolan,app.kubernetes.io/component in (daemon,static)";

impl History {
    /// The start and the end that `--since` and `--until` give.
    pub fn span(&self) -> (Option<jiff::Timestamp>, Option<jiff::Timestamp>) {
        let since = self.since.map(|since| since.time);
        (since, self.until.map(|until| until.after(since)))
    }
}

impl Cluster {
    /// Whether anything but `--kubeconfig` says that the daemons are to be asked through the API server.
    pub fn is_demanded(&self) -> bool {
        let program = std::env::args_os().next().unwrap_or_default();
        let is_plugin =
            Path::new(&program).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"kubectl-"));
        is_plugin || self.all_nodes || !self.nodes.is_empty() || self.context.is_some()
    }

    pub fn is_used(&self) -> bool {
        self.is_demanded() || self.kubeconfig.is_some()
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    portolan_common::model::is_dns_label(text).then(|| text.into()).ok_or("no namespace can be called that")
}

fn span(text: &str) -> Result<Duration, String> {
    let span = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_allowed = (Duration::from_millis(100)..=MAX_SPAN).contains(&span);
    is_allowed.then_some(span).ok_or_else(|| format!("it must be from 100ms to {}s", MAX_SPAN.as_secs()))
}

/// As `kubectl get nodes --show-labels` prints them.
fn labels(text: &str) -> Result<Labels, String> {
    let label = |pair: &str| match pair.split_once('=') {
        Some((label, value)) => Ok((label.trim().into(), value.trim().into())),
        None => Err(format!("expected LABEL=VALUE, and found {pair:?}")),
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(label).collect()
}

fn service_key(text: &str) -> Result<ServiceKey, &'static str> {
    ServiceKey::parse(text).ok_or("expected NAMESPACE/NAME in lower case, such as kube-system/kube-dns")
}

/// As the kubelet makes it: the host name unless one is given, in lower case.
pub fn node_name(given: Option<&str>) -> anyhow::Result<String> {
    let name = match given.filter(|name| !name.is_empty()) {
        Some(name) => name.to_owned(),
        None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
    };
    Ok(name.trim().to_lowercase())
}

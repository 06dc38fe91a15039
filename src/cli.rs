//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use portolan_common::model::ServiceKey;

#[derive(Parser)]
#[command(version, about)]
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
    /// Follow one Service from its endpoints to the kernel and DNS
    Explain {
        #[arg(value_name = "NAMESPACE/NAME", value_parser = service_key)]
        service: ServiceKey,
        #[command(flatten)]
        query: Query,
    },
    /// Look for what keeps Services and DNS from working on this node. A fault gives a non-zero exit
    Doctor(Doctor),
    /// Check a configuration
    Check {
        /// A configuration, or its ConfigMap as kubectl or `helm template` prints it. `-` is standard input
        file: PathBuf,
    },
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
    #[command(flatten)]
    pub state: State,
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
    #[arg(long, value_name = "DIR", default_value = "/var/lib/portolan")]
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
    /// With no daemon running: read the cluster through this kubeconfig
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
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

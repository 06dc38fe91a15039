//! The configuration file. Every key has a default, so an empty file is a valid one.

mod compare;
mod dns;
mod document;
mod error;
mod failover;
mod ipvs;
mod overrides;
mod proxy;
mod restart;
mod schema;
mod userspace;
mod values;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use compare::{Difference, is_section};
pub use dns::*;
pub use document::Document;
pub use error::{ConfigError, Fault};
pub use failover::*;
pub use ipvs::*;
pub use overrides::{NodeConfig, NodeOverride};
pub use proxy::*;
pub use userspace::*;
pub use values::*;

use self::error::Faults;
use self::restart::needs_restart;

/// A ConfigMap holds no more.
pub const MAX_FILE: u64 = 1 << 20;

/// The settings of Portolan. Every key has a default.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    /// The version of this format.
    pub api_version: ApiVersion,
    /// What kind of file this is.
    pub kind: ConfigKind,
    /// The API servers, tried in turn. By default, the one in the kubeconfig. In a pod, always set this.
    #[schemars(transform = needs_restart)]
    pub api_servers: Vec<ServerUrl>,
    pub log: LogConfig,
    pub health: HealthConfig,
    pub metrics: MetricsConfig,
    pub state: StateConfig,
    pub proxy: ProxyConfig,
    pub dns: DnsConfig,
    /// Whether an edit is refused if it would cut the node's pods off from cluster names or from working upstreams.
    pub check_edits: bool,
    /// Other settings for the nodes that have certain labels. Where several apply, the later one wins.
    pub node_overrides: Vec<NodeOverride>,
}

impl Default for Config {
    fn default() -> Self {
        let (api_version, kind, api_servers, log, health, metrics, state, proxy, dns, node_overrides) =
            Default::default();
        Self {
            api_version,
            kind,
            api_servers,
            log,
            health,
            metrics,
            state,
            proxy,
            dns,
            check_edits: true,
            node_overrides,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum ApiVersion {
    #[default]
    #[serde(rename = "portolan/v1alpha1")]
    V1Alpha1,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum ConfigKind {
    #[default]
    Config,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LogConfig {
    /// How each line of the log is written.
    #[schemars(transform = needs_restart)]
    pub format: LogFormat,
    /// The least severe lines to write. `RUST_LOG` replaces it, and can switch on the logs of libraries.
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HealthConfig {
    /// Where `/livez`, `/readyz` and `/healthz` are served. `[::]` stands for every address of both families.
    #[schemars(with = "schema::Socket", transform = needs_restart)]
    pub address: SocketAddr,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self { address: (Ipv6Addr::UNSPECIFIED, 10256).into() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct MetricsConfig {
    /// Where `/metrics` is served.
    #[schemars(with = "schema::Socket", transform = needs_restart)]
    pub address: SocketAddr,
    /// Whether connections, failures and bytes are counted for each Service.
    pub per_service: bool,
    /// Whether connections and failures are counted for each namespace, and so are its pods' DNS queries. Those need
    /// the right to watch Pods.
    pub per_namespace: bool,
    /// The most series that `perService` and `perNamespace` may each add. What finds no room is counted under the name
    /// `(other)`.
    pub max_series: u16,
}

impl Default for MetricsConfig {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 10249).into(),
            per_service: false,
            per_namespace: false,
            max_series: 2000,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct StateConfig {
    /// A state file that is older is not used. Zero switches the file off.
    #[schemars(transform = needs_restart)]
    pub max_age: Period,
    /// A daemon that starts asks the API server only for what has changed since the state file was saved. If this is
    /// false, it lists all Services and EndpointSlices.
    #[schemars(transform = needs_restart)]
    pub resume_watches: bool,
}

impl Default for StateConfig {
    fn default() -> Self {
        Self { max_age: Period::seconds(24 * 3600), resume_watches: true }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let faults = match crate::text_file::read(path, MAX_FILE) {
            Ok(text) => match Self::parse(&text) {
                Ok(config) => return Ok(config),
                Err(faults) => faults,
            },
            Err(error) => vec![Fault::of_file(None, format!("cannot be read: {error}"))],
        };
        Err(ConfigError { path: path.to_owned(), faults })
    }

    /// Reads YAML or JSON. The faults come in the order of their lines.
    pub fn parse(text: &str) -> Result<Self, Vec<Fault>> {
        let mut document = Document::parse(text).map_err(|fault| vec![fault])?;
        if document.value()["kind"] == "KubeProxyConfiguration" {
            let cause = "these are kube-proxy's settings: convert them with `portolan import --kube-proxy-config`";
            return Err(vec![Fault::of_file(document.line_of("kind"), cause)]);
        }
        Self::decode(&mut document).map_err(|faults| faults.locate(&document))
    }

    fn decode(document: &mut Document) -> Result<Self, Faults> {
        let mut faults = Faults::default();
        let config: Self = document.decode(&mut faults);
        if faults.is_empty() {
            config.validate(&mut faults);
        }
        if faults.is_empty() { Ok(config) } else { Err(faults) }
    }

    /// What [`Config::parse`] would hold against these settings, if they were in a file.
    pub fn faults(&self) -> Vec<Fault> {
        let mut faults = Faults::default();
        self.validate(&mut faults);
        faults.locate(&Document::default())
    }

    /// Checks what types alone cannot: values that depend on each other.
    fn validate(&self, faults: &mut Faults) {
        if self.proxy.mode == Mode::Off && !self.dns.enabled {
            faults.add("dns.enabled", "DNS and the proxy are both off, which leaves nothing to do");
        }
        if self.metrics.max_series < 10 {
            faults.add("metrics.maxSeries", "it must be at least 10");
        }
        self.proxy.validate(faults);
        self.dns.validate(faults);
        self.validate_overrides(faults);
    }
}

#[cfg(test)]
mod manual;
#[cfg(test)]
mod tests;

//! What to measure, as the command line names it: an address, a DNS name, or a Service.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, bail};

use crate::api::Api;
use crate::services::{self, Port};

#[derive(Clone)]
pub struct Target {
    text: String,
    place: Place,
    /// A number, or the name of a Service's port.
    port: Option<String>,
}

#[derive(Clone)]
enum Place {
    Address(IpAddr),
    Name(String),
    Service { namespace: String, name: String },
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (place, port) = match text.rsplit_once(':').filter(|_| text.parse::<IpAddr>().is_err()) {
            Some((place, port)) => (place, Some(port.to_owned())),
            None => (text, None),
        };
        let is_name =
            |name: &str| !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it));
        let place = match (place.trim_start_matches('[').trim_end_matches(']').parse(), place.split_once('/')) {
            (Ok(address), _) => Place::Address(address),
            (_, Some((namespace, name))) if is_name(namespace) && is_name(name) => {
                Place::Service { namespace: namespace.into(), name: name.into() }
            }
            // A mistyped address must not pass for a name.
            _ if is_name(place) && place.contains(char::is_alphabetic) => Place::Name(place.into()),
            _ => return Err("expected an IP address, a DNS name or NAMESPACE/SERVICE, and then perhaps :PORT"),
        };
        Ok(Self { text: text.into(), place, port })
    }
}

impl Target {
    /// Without a port of its own it gets `usual_port`, or else a Service's only one.
    pub fn resolve(&self, kubeconfig: Option<&Path>, usual_port: Option<u16>) -> anyhow::Result<SocketAddr> {
        let number = || match &self.port {
            Some(port) => port.parse().with_context(|| format!("{port:?} is no port number")),
            None => usual_port.context("it needs a port, as in NAME:80"),
        };
        let found = || match &self.place {
            Place::Address(address) => Ok(SocketAddr::new(*address, number()?)),
            Place::Name(name) => (&**name, number()?).to_socket_addrs()?.next().context("it has no address"),
            Place::Service { namespace, name } => {
                let (address, ports) = services::cluster_ip(&Api::connect(kubeconfig)?, namespace, name)?;
                let wanted = self.port.clone().or(usual_port.map(|port| port.to_string()));
                Ok(SocketAddr::new(address, choose_port(&ports, wanted.as_deref())?))
            }
        };
        found().with_context(|| format!("cannot use {}", self.text))
    }
}

fn choose_port(ports: &[Port], wanted: Option<&str>) -> anyhow::Result<u16> {
    let fits = |port: &&Port| wanted.is_none_or(|wanted| port.name == wanted || port.port.to_string() == wanted);
    let mut fitting = ports.iter().filter(fits).map(|port| port.port);
    match fitting.next() {
        // TCP and UDP may share one number.
        Some(first) if fitting.all(|other| other == first) => Ok(first),
        _ => {
            let all: Vec<_> = ports.iter().map(|it| format!("{}/{} {:?}", it.port, it.protocol, it.name)).collect();
            bail!("name one of its ports after a colon: {}", all.join(", "))
        }
    }
}

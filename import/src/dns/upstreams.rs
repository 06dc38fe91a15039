//! The upstreams that a `forward` line names: addresses, and files in the format of resolv.conf.

use std::net::SocketAddr;
use std::path::PathBuf;

use portolan_common::config::{Domain, UpstreamAddress, UpstreamTransport};
use resolv_conf::ScopedIp;

use super::Dns;
use super::node_local::UPSTREAM_SERVERS;
use crate::corefile::Line;
use crate::note::{Error, Setting};

/// In CoreDNS's pod, this is a copy of the node's.
pub const RESOLV_CONF: &str = "/etc/resolv.conf";

#[derive(Clone, PartialEq)]
pub enum Target {
    File(PathBuf),
    Servers(Vec<UpstreamAddress>),
}

/// The options of a line that belong to each of its upstreams.
#[derive(Default)]
pub struct Transport<'a> {
    pub force_tcp: Option<&'a Line>,
    pub server_name: Option<Domain>,
}

impl Dns<'_> {
    /// The daemon takes either addresses or one file. So in a mix, each file gives way to a copy of its servers.
    pub(super) fn target(
        &mut self,
        setting: &Setting,
        words: &[&str],
        transport: &Transport,
    ) -> Result<Option<Target>, Error> {
        let mut distinct = Vec::new();
        for word in words.iter().map(|word| if *word == UPSTREAM_SERVERS { RESOLV_CONF } else { word }) {
            if !distinct.contains(&word) {
                distinct.push(word);
            }
        }
        let is_alone = distinct.len() == 1 && transport.force_tcp.is_none();
        let (mut servers, mut missing) = (Vec::new(), Vec::new());
        for &word in &distinct {
            match upstream(word, transport) {
                Ok(server) => servers.push(server),
                Err(_) if is_alone && word.starts_with('/') => missing.push(word),
                Err(cause) => match self.servers_in(setting, word, transport)? {
                    Some(copied) => servers.extend(copied),
                    None if word.starts_with('/') => missing.push(word),
                    None => self.draft.lost(setting, cause),
                },
            }
        }
        // The node's resolvers may know names that no other does, so they stay if they come first.
        let stays = |file: &&str| servers.is_empty() || (*file == RESOLV_CONF && distinct[0] == RESOLV_CONF);
        let followed = missing.iter().copied().find(|file| *file == RESOLV_CONF).or(missing.first().copied());
        let followed = followed.filter(stays);
        for file in missing.iter().filter(|file| Some(**file) != followed) {
            self.draft.lost(setting, format!("{file} was not given. {}", self.advice_for(file)));
        }
        let Some(file) = followed else { return Ok(self.listed(setting, servers)) };
        for server in servers {
            let advice = self.advice_for(file);
            self.draft.lost(setting, format!("{server}: a zone has either addresses or one file. {advice}"));
        }
        if let Some(option) = transport.force_tcp {
            let advice = self.advice_for(file);
            self.draft.lost(&option.setting, format!("the servers of a file are asked over UDP. {advice}"));
        }
        Ok(Some(Target::File(file.into())))
    }

    /// Each server once, in the order given.
    pub(super) fn listed(&mut self, setting: &Setting, servers: Vec<UpstreamAddress>) -> Option<Target> {
        let mut distinct = Vec::new();
        for server in servers {
            if server.address.ip().is_loopback() {
                self.draft.changed(setting, format!("{server} was inside the DNS pod, and is now the node itself"));
            }
            if !distinct.contains(&server) {
                distinct.push(server);
            }
        }
        if distinct.is_empty() {
            self.draft.lost(setting, "it has no upstream that Portolan can use");
            return None;
        }
        Some(Target::Servers(distinct))
    }

    /// A copy of the servers in a file, if that was given.
    pub(super) fn servers_in(
        &mut self,
        setting: &Setting,
        path: &str,
        transport: &Transport,
    ) -> Result<Option<Vec<UpstreamAddress>>, Error> {
        let text = if path == RESOLV_CONF { self.resolv_conf.cloned() } else { self.files.given(path)? };
        let Some(text) = text else { return Ok(None) };
        let (file, _) = resolv_conf::Config::parse_with_errors(text.body.as_bytes());
        if file.nameservers.is_empty() {
            return Err(text.whole().error("expected a resolv.conf, with a line such as `nameserver 192.0.2.53`"));
        }
        let transport = if transport.force_tcp.is_some() { UpstreamTransport::Tcp } else { UpstreamTransport::Udp };
        let mut servers = Vec::new();
        for server in file.nameservers {
            if let ScopedIp::V6(address, Some(link)) = server {
                self.draft.lost(setting, format!("{address}%{link} of {path}: an upstream cannot name a link"));
            } else {
                servers.push(UpstreamAddress {
                    address: SocketAddr::new(server.into(), 53),
                    transport: transport.clone(),
                });
            }
        }
        self.draft.changed(setting, format!("the servers of {path} are copied, so later edits of it have no effect"));
        Ok(Some(servers))
    }

    pub(super) fn advice_for(&self, file: &str) -> String {
        if file == RESOLV_CONF {
            format!("To have the servers of {RESOLV_CONF} copied, pass a node's with --resolv-conf")
        } else {
            format!("To have the servers of {file} copied, {}", self.files.how_to_give())
        }
    }
}

/// `[dns://|tls://]ADDRESS[%SERVER_NAME][:PORT]`
pub fn upstream(word: &str, transport: &Transport) -> Result<UpstreamAddress, String> {
    let (scheme, rest) = word.split_once("://").unwrap_or(("dns", word));
    let text = match (scheme, rest.split_once('%')) {
        ("dns", _) => format!("{}{rest}", if transport.force_tcp.is_some() { "tcp://" } else { "" }),
        ("tls", Some((address, rest))) => match rest.split_once(':') {
            Some((name, port)) => format!("tls://{address}:{port}#{name}"),
            None => format!("tls://{address}#{rest}"),
        },
        ("tls", None) => word.to_owned(),
        _ => return Err(format!("{word}: upstreams are asked over UDP, TCP or TLS")),
    };
    let mut upstream: UpstreamAddress = text.parse()?;
    if let UpstreamTransport::Tls(name @ None) = &mut upstream.transport {
        name.clone_from(&transport.server_name);
    }
    Ok(upstream)
}

//! What a Corefile means, as the `dns` section. CoreDNS has settings for each block where we have one for all names.

mod acl;
mod cache;
mod dns64;
mod forward;
mod hosts;
mod installers;
mod kube_dns;
mod kubernetes;
mod log;
mod node_local;
mod own_zones;
mod pattern;
mod rewrite;
mod routes;
mod server;
mod template;
mod upstreams;
mod zone;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::str::FromStr;

use portolan_common::config::{Config, FixedAnswer};

use self::cache::Cache;
use self::kube_dns::{Beside, KubeDns};
use self::node_local::NodeLocal;
use self::rewrite::Rewrites;
use self::server::Server;
use self::zone::Zone;
use crate::corefile::{self, Line};
use crate::draft::Draft;
use crate::input::{Files, Input, Text};
use crate::note::{Error, Setting};

pub fn import(input: &Input, draft: &mut Draft) -> Result<(), Error> {
    let Sources { texts, files, kube_dns } = sources(input, draft)?;
    let mut corefiles = Vec::new();
    for text in &texts {
        corefiles.push(corefile::parse(text, &files, draft)?);
    }
    let mut corefiles: Vec<_> = corefiles.iter().map(|blocks| Server::all(blocks, draft)).collect();
    // A List may hold the Corefile of NodeLocal DNSCache too. That of the cluster's own DNS wins.
    corefiles.sort_by_key(|servers| !servers.iter().any(|server| server.has("kubernetes")));

    let mut dns = Dns {
        draft,
        files: &files,
        resolv_conf: input.resolv_conf.as_ref(),
        kube_dns: kube_dns.as_ref(),
        settled: HashMap::new(),
        cluster_zones: Vec::new(),
        own_zones: Vec::new(),
        routes: BTreeMap::new(),
        excepted: Vec::new(),
        caching: cache::Caching::default(),
        acl: acl::Acl::default(),
        rewrites: Rewrites::default(),
        answers: Vec::new(),
        logs: Vec::new(),
    };
    for (index, servers) in corefiles.iter().enumerate() {
        let node_local = NodeLocal::detect(servers);
        match servers.first() {
            Some(first) if index > 0 && node_local.is_none() => {
                dns.draft.lost(
                    &first.line.setting,
                    "all of this second Corefile: pass only the ConfigMaps of the cluster's DNS",
                );
            }
            Some(_) => dns.corefile(servers, node_local.as_ref(), index == 0)?,
            None => {}
        }
    }
    let (caches, others): (Vec<_>, Vec<_>) = corefiles.iter().partition(|it| NodeLocal::detect(it).is_some());
    if let Some(kube_dns) = &kube_dns {
        let beside = match (&others[..], &caches[..]) {
            ([], _) => Beside::NoCoreDns,
            (_, []) => Beside::CoreDns,
            _ => Beside::CoreDnsAndNodeLocal,
        };
        dns.kube_dns(kube_dns, beside);
    }
    if let Some(servers) = others.first().filter(|servers| !servers.is_empty()) {
        dns.without_default_route(servers);
    }
    dns.finish_routes()?;
    dns.finish_cache();
    dns.finish_acl();
    dns.finish_rewrites();
    dns.finish_answers();
    dns.finish_log();
    Ok(())
}

/// What an input holds.
struct Sources {
    /// The Corefiles.
    texts: Vec<Text>,
    files: Files,
    kube_dns: Option<KubeDns>,
}

fn sources(input: &Input, draft: &mut Draft) -> Result<Sources, Error> {
    let missing = |cause| Err(input.text.whole().error(format!("{cause}. {}", installers::where_to_look())));
    // This is what kubectl leaves when there is no such ConfigMap.
    if input.text.body.trim().is_empty() {
        return missing("it is empty, with no server block");
    }
    if !input.text.holds_objects() {
        return Ok(Sources { texts: vec![input.text.clone()], files: input.folder(), kube_dns: None });
    }
    let maps = input.text.config_maps(&input.text.documents()?);
    let kube_dns = KubeDns::find(&maps)?;
    let keys: Vec<_> = maps.into_iter().flat_map(|map| map.keys).collect();
    let mut texts = Vec::new();
    for key in keys.iter().filter(|key| key.name == "Corefile") {
        installers::note_service(key, draft);
        texts.push(key.text.clone());
    }
    if texts.is_empty() && kube_dns.is_none() {
        return missing("this is neither a Corefile nor a ConfigMap with the key `Corefile`");
    }
    Ok(Sources { texts, files: Files::Keys(keys), kube_dns })
}

struct Dns<'a> {
    draft: &'a mut Draft,
    files: &'a Files,
    resolv_conf: Option<&'a Text>,
    kube_dns: Option<&'a KubeDns>,
    /// The value of each key that several blocks may ask for, and who asked first.
    settled: HashMap<&'static str, (String, Setting)>,
    /// The zones that `kubernetes` serves, reverse ones too.
    cluster_zones: Vec<Zone>,
    /// Where each zone is forwarded to, and by which line.
    routes: BTreeMap<Zone, routes::Route>,
    own_zones: Vec<own_zones::OwnZone>,
    /// The zones that no `forward` takes, each with the option that excepts it.
    excepted: Vec<(Zone, Setting)>,
    caching: cache::Caching,
    acl: acl::Acl,
    rewrites: Rewrites,
    /// Each after the depth of its block's zone.
    answers: Vec<(usize, FixedAnswer)>,
    logs: Vec<log::Filter>,
}

impl Dns<'_> {
    fn corefile(&mut self, servers: &[Server], node_local: Option<&NodeLocal>, is_first: bool) -> Result<(), Error> {
        let caches: Vec<_> = servers.iter().map(|server| Cache::read(server, self.draft)).collect();
        // The cluster domain comes first, since what a `forward` means depends on it.
        self.cluster_names(servers, &caches);
        match node_local {
            Some(node_local) => self.node_local(node_local, servers, is_first),
            None if servers.iter().any(|server| server.has("kubernetes")) => {}
            None => self
                .draft
                .changed(&servers[0].line.setting, "no block has `kubernetes`, but Portolan serves cluster.local"),
        }

        for (server, cache) in servers.iter().zip(&caches) {
            for line in server.line.block() {
                match line.name() {
                    "kubernetes" | "cache" | "forward" | "proxy" => {}
                    "bind" if node_local.is_some() => {}
                    "hosts" => self.hosts(server, line, cache)?,
                    "rewrite" => self.rewrite(server, line),
                    "template" => self.template(server, line, cache),
                    "log" => self.log(server, line),
                    "bufsize" => self.bufsize(line),
                    "autopath" => self.autopath(server, line),
                    "acl" => self.acl(server, line),
                    "dns64" => self.dns64(server, line),
                    "file" => self.file(server, line)?,
                    "k8s_external" => self.k8s_external(server, line, cache),
                    "multicluster" => self.multicluster(server, line),
                    _ => self.other(line),
                }
            }
            let forwards = self.forwards(server, node_local)?;
            self.cache(server, cache, forwards);
        }
        Ok(())
    }

    /// Sets a key that holds for all blocks. The first to ask wins, and one that asks for another value is told so.
    fn settle<T: Debug + Clone>(
        &mut self,
        setting: &Setting,
        key: &'static str,
        value: T,
        field: fn(&mut Config) -> &mut T,
    ) {
        let shown = format!("{value:?}");
        match self.settled.get(key) {
            Some((first, by)) if *first != shown => {
                self.draft
                    .changed(setting, format!("dns.{key} has one value for all zones, which comes from {}", by.place));
            }
            Some(_) => {}
            None => {
                if self.draft.set(setting, |config| *field(config) = value.clone()) {
                    self.settled.insert(key, (shown, setting.clone()));
                }
            }
        }
    }

    fn cluster_domain(&self) -> Zone {
        Zone::of(&self.draft.config.dns.cluster_domain)
    }

    fn bufsize(&mut self, line: &Line) {
        let size = if line.arguments().is_empty() { Some(1232) } else { number(line, self.draft) };
        if let Some(size) = size {
            self.settle(&line.setting, "maxUdpSize", size, |config| &mut config.dns.max_udp_size);
        }
        unknown_options(line.block(), self.draft);
    }

    /// The plugins that set nothing. One note stands for a plugin and its options.
    fn other(&mut self, line: &Line) {
        let (draft, setting) = (&mut *self.draft, &line.setting);
        match line.words()[..] {
            ["errors", ..] => draft.unneeded(setting, "errors are always logged"),
            ["health", ..] => {
                draft.unneeded(setting, "/livez is served at health.address, and an upgrade hands the listeners over")
            }
            ["ready", ..] => draft.unneeded(setting, "/readyz is served at health.address"),
            ["loop", ..] => draft.unneeded(setting, "loops are always detected"),
            ["reload", ..] => draft.unneeded(setting, "the configuration is always followed"),
            ["loadbalance"] | ["loadbalance", "round_robin"] if line.block().is_empty() => {
                draft.unneeded(setting, "addresses are always shuffled")
            }
            ["cancel", ..] => draft.unneeded(setting, "every query has a deadline"),
            ["multisocket", ..] => draft.unneeded(setting, "dns.threads follows the number of CPUs"),
            ["metadata", ..] => draft.unneeded(setting, "it only feeds other plugins"),
            ["prometheus", ..] => draft.changed(setting, "DNS metrics are served with the proxy's, at metrics.address"),
            ["bind", ..] => {
                draft.lost(setting, "Portolan answers on the DNS Service's addresses. Put others in dns.extraAddresses")
            }
            ["chaos", ..] => draft.lost(setting, "Portolan does not tell its host name or version in class CH"),
            ["debug", ..] => draft.lost(setting, "set log.level, which holds for the proxy too"),
            ["auto", ..] => draft.lost(setting, "list each zone in dns.zoneFiles"),
            ["secondary" | "etcd" | "route53" | "azure" | "clouddns", ..] => {
                draft.lost(
                    setting,
                    "Portolan has no such source of names. Keep a CoreDNS for them, and name it in dns.stubZones",
                );
            }
            _ => draft.lost(setting, "Portolan has nothing like it"),
        }
    }
}

/// The one argument of a line, as a number. A fault is noted.
fn number<T: FromStr>(line: &Line, draft: &mut Draft) -> Option<T> {
    let number = if let [word] = line.arguments()[..] { word.parse().ok() } else { None };
    if number.is_none() {
        draft.lost(&line.setting, "expected one whole number, within the limits of Portolan");
    }
    number
}

fn unknown_options<'a>(options: impl IntoIterator<Item = &'a Line>, draft: &mut Draft) {
    for option in options {
        draft.lost(&option.setting, "Portolan has no such option");
    }
}

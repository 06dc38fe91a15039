//! Puts the decisions of a search into words. It runs only for a query that somebody wants explained.

use std::fmt::Write;

use parking_lot::Mutex;
use portolan_common::config::AclAction;
use portolan_common::model::Target;

use super::Search;
use crate::forward::{Entry, Route};
use crate::stats::Source;
use crate::wire::{Rcode, name};

/// One decision on the way to an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceStep {
    /// The name that it is about, as text with escapes and a final dot.
    pub name: String,
    /// The key that made it, such as `dns.answers[0]`. `None` if the cluster's objects did.
    pub setting: Option<String>,
    pub text: String,
}

/// Each step, and whether it was only for the other family of a search.
#[derive(Default)]
pub struct Trace(Mutex<Vec<(TraceStep, bool)>>);

pub(super) enum Decision<'a> {
    NotAdmitted,
    Unsupported,
    Autopath(&'a [u8]),
    Acl(AclAction),
    Rewritten(&'a [u8]),
    Fixed,
    Host,
    Record,
    ZoneFile {
        zone: &'a [u8],
        is_read: bool,
    },
    ServiceZone(&'a [u8]),
    /// With the labels in front of the cluster domain.
    Cluster(&'a [u8]),
    Reverse,
    Alias(&'a [u8]),
    NotForwarded,
    Forwarded(&'a Route),
    Replayed {
        route: &'a Route,
        entry: &'a Entry,
        ttl: u32,
        source: Source,
    },
    Shed,
    Dns64,
}

impl Trace {
    pub fn take(&self) -> Vec<TraceStep> {
        let all = std::mem::take(&mut *self.0.lock());
        let is_repeated = |draft: &TraceStep| all.iter().any(|(step, is_draft)| !is_draft && step.name == draft.name);
        all.iter().filter(|(step, is_draft)| !is_draft || !is_repeated(step)).map(|(step, _)| step.clone()).collect()
    }
}

impl Search<'_> {
    #[inline]
    pub(super) fn note(&self, name: &[u8], decision: Decision) {
        if let Some(trace) = &self.waited.trace {
            self.write_down(trace, name, decision);
        }
    }

    #[cold]
    fn write_down(&self, trace: &Trace, name: &[u8], decision: Decision) {
        let (setting, text) = self.describe(name, decision);
        let step = TraceStep { name: name::Text(name).to_string(), setting, text };
        trace.0.lock().push((step, self.reply.is_draft));
    }

    fn describe(&self, name: &[u8], decision: Decision) -> (Option<String>, String) {
        let (settings, kind, client) = (self.context.settings, self.reply.kind(), self.client);
        let key = |key: &str| Some(format!("dns.{key}"));
        let item = |list: &str, index: Option<usize>| index.map(|index| format!("dns.{list}[{index}]"));
        match decision {
            Decision::NotAdmitted if settings.access.has_list() => (key("allow"), format!("leaves {client} out")),
            Decision::NotAdmitted => {
                (Some("proxy.clusterCIDRs".into()), format!("leaves {client} out, and dns.allow is not set"))
            }
            Decision::Unsupported => (None, "the server takes no such queries".into()),
            Decision::Autopath(next) => (key("autopath"), format!("goes on to {} for the pod", name::Text(next))),
            Decision::Acl(action) => {
                let verb = match action {
                    AclAction::Allow => "allows it",
                    AclAction::Block => "refuses it",
                    AclAction::Filter => "gives an empty answer",
                    AclAction::Drop => "drops it with no reply",
                };
                (item("acl", settings.acl.position(client, name, kind)), format!("{verb} for the client {client}"))
            }
            Decision::Rewritten(to) => {
                let index = settings.rules.first_rewrite(name).map(|(index, _)| index);
                (item("rewrites", index), format!("rewrites it to {}", name::Text(to)))
            }
            Decision::Fixed => (item("answers", settings.rules.position(name, kind)), "has a fixed answer".into()),
            Decision::Host => (key("hosts"), "or dns.hostsFile has it".into()),
            Decision::Record if settings.records.exact(name).is_some() => (key("records"), "has it".into()),
            Decision::Record => (key("records"), "has a wildcard for it".into()),
            Decision::ZoneFile { zone, is_read } => {
                let unread = if is_read { "" } else { ", whose file cannot be read" };
                (key("zoneFiles"), format!("has the zone {}{unread}", name::Text(zone)))
            }
            Decision::ServiceZone(zone) => {
                (key("externalZones"), format!("or dns.multicluster serves the zone {}", name::Text(zone)))
            }
            Decision::Cluster(front) => (None, self.describe_cluster_name(front)),
            Decision::Reverse => (None, "it is the reverse name of an address in the cluster".into()),
            Decision::Alias(target) => (None, format!("it is an alias of {}", name::Text(target))),
            Decision::NotForwarded if settings.forwarder.default_route().is_some() => {
                (key("forwardExcept"), "keeps it from being forwarded".into())
            }
            Decision::NotForwarded => (key("forward"), "is false, so it is not forwarded".into()),
            Decision::Forwarded(route) => {
                (Some(settings.forwarder.setting_of(route)), format!("sends it to {}", route.describe_upstreams()))
            }
            Decision::Replayed { route, entry, ttl, source } => (None, describe_reply(route, entry, ttl, source)),
            Decision::Shed => (key("maxConcurrent"), "leaves no room for this client's query to wait".into()),
            Decision::Dns64 => (key("dns64"), "makes addresses up from its A records".into()),
        }
    }

    fn describe_cluster_name(&self, front: &[u8]) -> String {
        let view = self.context.view;
        let labels: Vec<_> = name::labels(front).collect();
        let text = |label: &[u8]| label.escape_ascii().to_string();
        match labels[..] {
            _ if !view.is_synced() => "it is a cluster name, and the cluster's objects are not known yet".into(),
            [.., namespace, b"svc"] if !view.has_namespace(namespace) => {
                format!("the cluster has no namespace {}", text(namespace))
            }
            [ref below @ .., name, namespace, b"svc"] => {
                let Some(service) = view.service_named(namespace, name) else {
                    return format!("the cluster has no Service {}/{}", text(namespace), text(name));
                };
                let (key, ready) = (&service.spec.key, service.endpoints().filter(|it| it.ready).count());
                let what =
                    if below.is_empty() { "the Service" } else { "an endpoint's or a port's name below the Service" };
                let mut text = format!("it is {what} {key}");
                let _ = match &service.spec.target {
                    Target::ExternalName(_) => write!(text, ", of type ExternalName"),
                    Target::Headless => write!(text, ", which is headless and has {ready} ready endpoint(s)"),
                    Target::ClusterIps(_) => write!(text, ", which has {ready} ready endpoint(s)"),
                };
                text
            }
            [.., b"pod"] => "it is a pod's name, which dns.podNames and dns.verifyPodNames govern".into(),
            _ => "it is in the cluster domain, but not of the form SERVICE.NAMESPACE.svc".into(),
        }
    }
}

fn describe_reply(route: &Route, entry: &Entry, ttl: u32, source: Source) -> String {
    let rcode = crate::stats::Outcome::of(entry.rcode, 1).name();
    match (source, route.sender_of(entry)) {
        (Source::Stale, _) => format!("no upstream answers, so the cache's expired answer, {rcode}, stands in"),
        (Source::Cache, Some(upstream)) => {
            format!("the cache holds the answer of {upstream}, {rcode}, for {ttl} s more")
        }
        (Source::Cache, None) => format!("no upstream has answered, which the cache remembers for {ttl} s more"),
        (_, Some(upstream)) if entry.rcode == Rcode::SERVFAIL => {
            format!("the cache had no current answer, and {upstream} gave an error or a referral")
        }
        (_, Some(upstream)) => format!("the cache had no current answer, and {upstream} said {rcode}"),
        (_, None) => "the cache had no current answer, and no upstream answered".into(),
    }
}

//! The explanation of a Service.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use portolan_proxy::explain::EndpointReport;

use crate::admin::report::{self, Explanation, listed};
use crate::commands::fleet::Facts;

/// Of each list, in text. JSON has them all.
const ITEMS_PRINTED: usize = 20;

pub fn as_text(f: &mut String, explanation: &Explanation) -> fmt::Result {
    writeln!(f, "Service {}: {}", explanation.service, explanation.summary)?;
    writeln!(f, "Slices: {}", some_of(&explanation.slices.iter().map(|name| name.escape_debug()).collect::<Vec<_>>()))?;
    explanation.notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
    explanation
        .no_pod_names_because
        .iter()
        .try_for_each(|why| writeln!(f, "Note: the pods' names are missing, since {why}"))?;
    explanation.dns_paths.iter().try_for_each(|path| writeln!(f, "From this node's pods: {path}"))?;
    for port in &explanation.ports {
        writeln!(f, "\nPort {:?}, {}", port.name, port.address)?;
        // Those that are left out are what the reader is after.
        let (unused, used): (Vec<_>, Vec<_>) = port.endpoints.iter().partition(|endpoint| !endpoint.used);
        let pod = |endpoint: &EndpointReport| {
            endpoint.pod.as_ref().map(|pod| format!("{}  ", pod.escape_debug())).unwrap_or_default()
        };
        let width = port.endpoints.iter().map(|endpoint| pod(endpoint).len()).max().unwrap_or(0);
        for (verdict, endpoints) in [("used", used), ("UNUSED", unused)] {
            for endpoint in endpoints.iter().take(ITEMS_PRINTED) {
                writeln!(f, "  {verdict:<7}{:<16} {:<width$}{}", endpoint.address, pod(endpoint), endpoint.reason)?;
            }
            if endpoints.len() > ITEMS_PRINTED {
                writeln!(f, "  {verdict:<7}and {} more", endpoints.len() - ITEMS_PRINTED)?;
            }
        }
        for frontend in &port.frontends {
            let held = frontend.held.as_deref().map_or("no such frontend".into(), some_of);
            writeln!(f, "  {} {}: the node holds {held}", frontend.kind, frontend.address)?;
            frontend.fault.iter().try_for_each(|fault| writeln!(f, "    -> {fault}"))?;
        }
    }
    explanation.dns.first().iter().try_for_each(|first| writeln!(f, "\nDNS, {}", first.name))?;
    explanation.dns.iter().try_for_each(|it| writeln!(f, "  {:<5}{:<9} {}", it.r#type, it.result, some_of(&it.records)))
}

fn some_of<T: fmt::Display>(items: &[T]) -> String {
    report::some_of(items, ITEMS_PRINTED)
}

/// Which endpoints a node uses rightly depends on its zone, so only the cluster's data and faults are compared.
impl Facts for Explanation {
    fn facts(&self) -> BTreeSet<String> {
        let mut facts = BTreeSet::from([format!("Service {}: {}", self.service, self.summary)]);
        for port in &self.ports {
            for EndpointReport { address, reason, ejection, .. } in &port.endpoints {
                let state = ["not ready", "terminating"].into_iter().find(|state| reason.starts_with(state));
                let state = state.or(ejection.as_ref().map(|_| "ejected")).map(|state| format!(", {state}"));
                facts.insert(format!("the endpoint {address}{}", state.unwrap_or_default()));
            }
            for frontend in &port.frontends {
                let fault = frontend.fault.as_ref().map(|fault| format!(", {fault}"));
                facts.insert(format!("{} {}{}", frontend.kind, frontend.address, fault.unwrap_or_default()));
            }
        }
        facts.extend(self.dns.iter().map(|it| format!("DNS {} {}: {}", it.r#type, it.result, listed(&it.records))));
        facts
    }
}

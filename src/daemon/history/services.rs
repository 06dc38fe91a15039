//! Says in words how a Service has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use portolan_common::model::{Service, ServiceSpec, Slice, changed_slices};

use crate::admin::history::{Entry, Kind};
use crate::admin::report::{listed, some_of};
use crate::daemon::gather::summary;
use crate::daemon::state::ServiceChange;

/// Of each list in an entry.
const MAX_LISTED: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    NotReady,
    Terminating,
    Ready,
}

pub fn entries(time: Timestamp, ServiceChange { key, old, new }: &ServiceChange) -> impl Iterator<Item = Entry> {
    let (old, new) = (old.as_deref(), new.as_deref());
    let of_spec = match (old.map(|it| &it.spec), new.map(|it| &it.spec)) {
        (None, Some(new)) => Some(format!("created: {}", describe(new))),
        (Some(old), None) => Some(format!("deleted: {}", describe(old))),
        (Some(old), Some(new)) if old != new => {
            let (old, new) = (describe(old), describe(new));
            (old != new).then(|| format!("changed to: {new}. It was: {old}"))
        }
        _ => None,
    };
    let texts = [(Kind::Service, of_spec), (Kind::Backends, backends(old, new))].into_iter();
    texts.filter_map(move |(kind, text)| Some(Entry { time, kind, service: Some(key.clone()), text: text? }))
}

fn describe(spec: &ServiceSpec) -> String {
    let port = |it: &portolan_common::model::ServicePort| {
        let name = if it.name.is_empty() { String::new() } else { format!(" {:?}", it.name) };
        let node_port = it.node_port.map(|port| format!(" (NodePort {port})")).unwrap_or_default();
        format!("{}/{}{name}{node_port}", it.port, it.protocol)
    };
    let mut parts = vec![summary(spec), format!("ports {}", some_of(spec.ports.iter().map(port), MAX_LISTED))];
    let external = spec.exposure.iter().flat_map(|it| it.external_ips.iter().chain(&it.load_balancer_ips));
    parts.extend(external.clone().next().map(|_| format!("external addresses {}", some_of(external, MAX_LISTED))));
    parts.extend(spec.other_proxy.then(|| "left to another proxy".into()));
    parts.extend((!spec.failover).then(|| "no failover".into()));
    parts.join("; ")
}

/// Only the slices that differ are compared. The other slices' endpoints are merely counted.
fn backends(old: Option<&Service>, new: Option<&Service>) -> Option<String> {
    let [old_slices, new_slices] = [old, new].map(|service| service.map_or(&[][..], |it| &it.slices));
    let [before, after] = changed_slices(old_slices, new_slices);
    let (was, is) = (states(&before), states(&after));
    let mut groups = BTreeMap::<&str, Vec<IpAddr>>::new();
    for address in was.keys().chain(is.keys()).collect::<BTreeSet<_>>() {
        let what = match (was.get(address), is.get(address)) {
            (was, is) if was == is => continue,
            (_, None) => "removed",
            (None, Some(State::Ready)) => "added",
            (None, Some(_)) => "added but not ready",
            (_, Some(State::Ready)) => "ready",
            (_, Some(State::NotReady)) => "not ready",
            (_, Some(State::Terminating)) => "terminating",
        };
        groups.entry(what).or_default().push(*address);
    }
    let mut parts: Vec<_> = groups.iter().map(|(what, all)| format!("{what} {}", some_of(all, MAX_LISTED))).collect();
    let (had, has) = (target_ports(&before), target_ports(&after));
    if had != has && !had.is_empty() && !has.is_empty() {
        parts.push(format!("target ports {}, and not {}", listed(has), listed(had)));
    }
    (!parts.is_empty()).then(|| {
        let endpoints = new.iter().flat_map(|it| it.endpoints());
        let (ready, all) = endpoints.fold((0, 0), |(ready, all), it| (ready + u32::from(it.ready), all + 1));
        format!("{} ({ready} of {all} ready)", parts.join("; "))
    })
}

fn states(slices: &[&Slice]) -> BTreeMap<IpAddr, State> {
    let mut states = BTreeMap::new();
    for endpoint in slices.iter().flat_map(|slice| &slice.endpoints) {
        let state = match (endpoint.ready, endpoint.terminating) {
            (true, _) => State::Ready,
            (false, true) => State::Terminating,
            (false, false) => State::NotReady,
        };
        states.entry(endpoint.address).and_modify(|known| *known = state.max(*known)).or_insert(state);
    }
    states
}

fn target_ports(slices: &[&Slice]) -> BTreeSet<String> {
    let ports = slices.iter().flat_map(|slice| &slice.ports).take(MAX_LISTED);
    ports.map(|port| format!("{}/{} {:?}", port.port, port.protocol, port.name)).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use portolan_common::cache::View;
    use portolan_common::model::ServiceKey;
    use portolan_common::source::Manifest;

    use super::*;

    /// Each endpoint is the last byte of its address, and its conditions.
    fn web(port: u16, target: &str, endpoints: &[(u8, &str)]) -> Option<Arc<Service>> {
        let endpoint =
            |(last, conditions): &(u8, &str)| format!("{{addresses: [10.0.0.{last}], conditions: {{{conditions}}}}}");
        let yaml = format!(
            "{{kind: Service, metadata: {{name: web}}, spec: {{clusterIP: 10.96.0.1, ports: [{{port: {port}}}]}}}}\n---\n\
             {{kind: EndpointSlice, metadata: {{name: a, labels: {{kubernetes.io/service-name: web}}}}, \
             addressType: IPv4, ports: [{target}], endpoints: [{}]}}",
            endpoints.iter().map(endpoint).collect::<Vec<_>>().join(", ")
        );
        let view: View = Manifest::parse(&yaml, "node1").unwrap().objects.into_iter().collect();
        view.services().next().cloned()
    }

    #[test]
    fn each_change_is_named_and_what_stays_is_not() {
        let (target, down, ending) = ("{port: 8080}", "ready: false", "ready: false, terminating: true");
        let usual = || web(80, target, &[(1, ""), (2, ""), (3, down), (4, ""), (5, "")]);
        for (old, new, expected) in [
            (usual(), usual(), &[][..]),
            (
                usual(),
                web(80, target, &[(1, ""), (2, down), (3, ""), (4, ending), (6, ""), (7, down)]),
                &["added 10.0.0.6; added but not ready 10.0.0.7; not ready 10.0.0.2; ready 10.0.0.3; \
                   removed 10.0.0.5; terminating 10.0.0.4 (3 of 6 ready)"],
            ),
            (None, web(80, target, &[]), &["created: ClusterIP 10.96.0.1; ports 80/TCP"]),
            (
                web(80, target, &[(1, "")]),
                None,
                &["deleted: ClusterIP 10.96.0.1; ports 80/TCP", "removed 10.0.0.1 (0 of 0 ready)"],
            ),
            (
                web(80, target, &[]),
                web(81, "{name: htp, port: 8080}", &[]),
                &[
                    "changed to: ClusterIP 10.96.0.1; ports 81/TCP. It was: ClusterIP 10.96.0.1; ports 80/TCP",
                    "target ports 8080/TCP \"htp\", and not 8080/TCP \"\" (0 of 0 ready)",
                ],
            ),
        ] {
            let change = ServiceChange { key: ServiceKey::parse("default/web").unwrap(), old, new };
            assert_eq!(entries(Timestamp::UNIX_EPOCH, &change).map(|it| it.text).collect::<Vec<_>>(), expected);
        }
    }
}

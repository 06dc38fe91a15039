//! Where DNS should answer, as the configuration and the cluster say. The reconciler publishes it.

use std::net::IpAddr;
use std::sync::Arc;

use portolan_common::cache::{Index, View};
use portolan_common::config::{DnsConfig, Intercept};
use portolan_common::model::{Protocol, ServiceKey, ServiceSpec};
use portolan_proxy::plan::Address;

/// kubespray uses the second name, and everyone else the first.
const USUAL_SERVICES: [&str; 2] = ["kube-system/kube-dns", "kube-system/coredns"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DnsBinding {
    pub synced: bool,
    pub live: bool,
    pub service: Option<ServiceKey>,
    /// The addresses that we take over from the DNS Service.
    pub addresses: Vec<IpAddr>,
    /// The Service's ports, which a proxy may serve on those addresses.
    pub service_ports: Vec<(Protocol, u16)>,
    /// Whether the Service has ready endpoints, which could answer in our place.
    pub has_pods: bool,
    pub node_addresses: Vec<IpAddr>,
}

impl DnsBinding {
    pub fn find(config: &DnsConfig, view: &View) -> Self {
        Self::with_specs(config, view, |key| view.service(key).map(|service| &service.spec))
    }

    /// Before the first view, when the DNS Service may be known to the index alone.
    pub fn find_unsynced(config: &DnsConfig, index: &Index) -> Self {
        Self::with_specs(config, index.view(), |key| index.spec(key))
    }

    fn with_specs<'a>(
        config: &'a DnsConfig,
        view: &View,
        spec_of: impl Fn(&ServiceKey) -> Option<&'a Arc<ServiceSpec>>,
    ) -> Self {
        let spec = match &config.service {
            Some(key) => spec_of(key),
            None => USUAL_SERVICES.iter().find_map(|name| spec_of(&ServiceKey::parse(name)?)),
        };
        let addresses = match spec {
            _ if !config.enabled || config.intercept == Intercept::Never => &[][..],
            Some(spec) if config.addresses.is_empty() => spec.cluster_ips(),
            _ => &config.addresses,
        };
        let service = spec.and_then(|spec| view.service(&spec.key));
        Self {
            synced: view.is_synced(),
            live: view.is_live(),
            service: spec.map(|spec| spec.key.clone()),
            addresses: addresses.to_vec(),
            service_ports: spec.iter().flat_map(|spec| &spec.ports).map(|port| (port.protocol, port.port)).collect(),
            has_pods: service.is_some_and(|service| service.endpoints().any(|endpoint| endpoint.ready)),
            node_addresses: view.node().map(|node| node.addresses.clone()).unwrap_or_default(),
        }
    }

    /// The frontends of the DNS Service that we answer on.
    pub fn frontends(&self, port: u16) -> Vec<Address> {
        let both = |&ip| [Protocol::Udp, Protocol::Tcp].map(|protocol| Address { ip, protocol, port });
        self.addresses.iter().flat_map(both).collect()
    }
}

#[cfg(test)]
mod tests {
    use portolan_common::cache::Event;
    use portolan_common::config::Config;
    use portolan_common::model::{Kind, Object};
    use portolan_common::source::Manifest;

    use super::*;

    fn services(names: &[(&str, &str)]) -> Vec<Object> {
        let service = |(name, address): &(&str, &str)| {
            let metadata = format!("{{namespace: kube-system, name: {name}}}");
            let yaml = format!("{{kind: Service, metadata: {metadata}, spec: {{clusterIP: {address}}}}}");
            Manifest::parse(&yaml, "node1").unwrap().objects
        };
        names.iter().flat_map(service).collect()
    }

    #[test]
    fn the_addresses_come_from_the_settings_or_else_from_the_dns_service() {
        let all = [("kube-dns", "10.96.0.10"), ("coredns", "10.96.0.3"), ("own", "10.96.0.53")];
        for (settings, cluster, expected) in [
            ("", &all[..], "[10.96.0.10]"),
            ("", &all[1..], "[10.96.0.3]"),
            ("", &all[2..], "[]"),
            ("service: kube-system/own", &all, "[10.96.0.53]"),
            ("service: kube-system/own", &all[..2], "[]"),
            ("addresses: [192.0.2.53]", &all, "[192.0.2.53]"),
            ("addresses: [192.0.2.53]", &[], "[192.0.2.53]"),
            ("intercept: never", &all, "[]"),
            ("enabled: false", &all, "[]"),
        ] {
            let config = Config::parse(&format!("dns: {{{settings}}}")).unwrap();
            let binding = DnsBinding::find(&config.dns, &services(cluster).into_iter().collect());
            assert_eq!(format!("{:?}", binding.addresses), expected, "{settings:?} with {cluster:?}");
        }
    }

    #[test]
    fn the_address_is_known_as_soon_as_services_are_listed() {
        let mut index = Index::default();
        index.handle(Event::Listed(services(&[("kube-dns", "10.96.0.10")])));
        index.handle(Event::ListFinished(Kind::Service));
        let binding = DnsBinding::find_unsynced(&DnsConfig::default(), &index);
        assert_eq!((binding.synced, format!("{:?}", binding.addresses).as_str()), (false, "[10.96.0.10]"));
    }
}

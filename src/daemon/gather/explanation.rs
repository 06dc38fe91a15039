//! Gathers what `portolan explain` tells of a Service.

use std::time::Duration;

use anyhow::Context;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use portolan_common::cache::SharedView;
use portolan_common::config::Config;
use portolan_common::model::{Service, ServiceKey, ServiceSpec, Target, TrafficPolicy};
use portolan_common::source::{PodNames, Source};
use portolan_dnsd::{Offline, Transport};

use super::status::StatusSources;
use crate::admin::report::{Answer, Explanation, listed};

/// The API server may be just what is broken.
const POD_NAMES_DEADLINE: Duration = Duration::from_secs(2);

pub async fn explanation(key: ServiceKey, sources: &StatusSources) -> anyhow::Result<Explanation> {
    let StatusSources { source, inspector, view, published, lookout, .. } = sources;
    let (config, dns) = (&published.config.get(), published.dns.get());
    let is_dns = view.load().dns_service(config.dns.service.as_ref()).is_some_and(|it| it.spec.key == key);
    let (service, mut notes) = inspector.reconciler.service(key.clone()).await?;
    let (mut ports, names) = tokio::join!(inspector.proxy.explain(service.clone()), pod_names(source, &service));
    let pod = |address| Some(names.as_ref().ok()?.get(&address)?.clone());
    ports.iter_mut().flatten().flat_map(|port| &mut port.endpoints).for_each(|it| it.pod = pod(it.address));
    let spec = &service.spec;
    let is_proxied = !spec.cluster_ips().is_empty();
    let named = |address| pod(address).map_or(address.to_string(), |pod| format!("{address} ({})", pod.escape_debug()));
    let unready = || service.endpoints().filter(|it| !it.ready).map(|it| named(it.address));
    for (applies, note) in [
        (!view.load().is_live(), "the data is from the state file, not from the cluster".to_owned()),
        (is_proxied && spec.other_proxy, "its service-proxy-name label leaves it to another proxy".into()),
        (is_proxied && ports.is_none(), "the proxy is not running on this node".into()),
        (service.from_endpoints, "it has no EndpointSlice, and is served from its Endpoints".into()),
        (
            service.endpoints().next().is_none() && !matches!(spec.target, Target::ExternalName(_)),
            "it has no endpoints: check that its selector matches running pods".into(),
        ),
        (!is_proxied && unready().next().is_some(), format!("not ready, so not in DNS: {}", listed(unready()))),
        (!spec.failover, "the annotation portolan/failover turns off retries, ejection and resets".into()),
    ] {
        notes.extend(applies.then_some(note));
    }
    notes.extend(dns.declined.filter(|_| is_dns).map(|why| format!("DNS is left to its pods: {why}")));
    let bypassed_by = match is_dns {
        true => lookout.look(inspector.reconciler.latest_view().await?).await.dns_bypassed_by,
        false => None,
    };
    notes.extend(bypassed_by.iter().map(|other| format!("{other} sends pods' queries straight to its endpoints")));
    Ok(Explanation {
        dns_paths: if is_dns && bypassed_by.is_none() { dns.paths } else { Vec::new() },
        summary: summary(spec),
        no_pod_names_because: names.as_ref().err().cloned(),
        slices: service.slices.iter().map(|slice| slice.name.to_string()).collect(),
        notes,
        ports: ports.unwrap_or_default(),
        dns: if config.dns.enabled { answers(&key, view, config)? } else { Vec::new() },
        service: key,
    })
}

pub(super) async fn pod_names(source: &Source, service: &Service) -> Result<PodNames, String> {
    if service.endpoints().next().is_none() {
        return Ok(PodNames::new());
    }
    match tokio::time::timeout(POD_NAMES_DEADLINE, source.pod_names(service)).await {
        Ok(names) => names.map_err(|error| format!("the API server does not give them: {error}")),
        Err(_) => Err("the API server does not answer".into()),
    }
}

pub fn summary(spec: &ServiceSpec) -> String {
    let mut parts = vec![match &spec.target {
        Target::ClusterIps(addresses) => format!("ClusterIP {}", listed(addresses)),
        Target::Headless => "headless".into(),
        Target::ExternalName(name) => format!("ExternalName {name}"),
    }];
    parts.extend((spec.internal_policy == TrafficPolicy::Local).then(|| "internalTrafficPolicy Local".into()));
    if let Some(exposure) = &spec.exposure {
        parts.extend((exposure.policy == TrafficPolicy::Local).then(|| "externalTrafficPolicy Local".into()));
        parts.extend(exposure.source_ranges.as_ref().map(|ranges| format!("source ranges {}", listed(ranges))));
    }
    parts.extend(spec.affinity.map(|seconds| format!("ClientIP affinity for {seconds} s")));
    parts.join("; ")
}

/// Asks the function that the listeners ask, about the view that they read.
fn answers(key: &ServiceKey, view: &SharedView, config: &Config) -> anyhow::Result<Vec<Answer>> {
    let name = format!("{}.{}.svc.{}", key.name(), key.namespace(), config.dns.cluster_domain);
    let mut server = Offline::new(config)?;
    let ask = |kind: RecordType| {
        let mut query = Message::query();
        query.add_query(Query::query(Name::from_ascii(&name)?.append_domain(&Name::root())?, kind));
        let reply =
            server.answer(&view.load(), &query.to_vec()?, Transport::Tcp, None).context("DNS gave no answer")?;
        let reply = Message::from_vec(reply)?;
        let mut records: Vec<_> = reply.answers.iter().map(|record| record.data.to_string()).collect();
        records.sort();
        let result = format!("{:?}", reply.metadata.response_code).to_uppercase();
        Ok(Answer { name: name.clone(), r#type: kind.to_string(), result, records })
    };
    [RecordType::A, RecordType::AAAA].into_iter().map(ask).collect()
}

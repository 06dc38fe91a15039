//! Single reads of what the cache does not hold, or does not hold yet.

use std::net::IpAddr;

use serde::Deserialize;

use super::pages::Pages;
use super::{Api, ApiError};
use crate::model::{Kind, Labels, Service};
use crate::source::PodNames;
use crate::source::decode::node;

/// An EndpointSlice or an Endpoints object.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listing {
    endpoints: Option<Vec<Member>>,
    subsets: Option<Vec<Subset>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Subset {
    addresses: Vec<Member>,
    not_ready_addresses: Vec<Member>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Member {
    addresses: Vec<String>,
    ip: Option<String>,
    target_ref: Reference,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    name: Option<String>,
}

impl Api {
    /// A Node that does not exist has none.
    pub(in crate::source) async fn node_labels(&self) -> Result<Labels, ApiError> {
        let (path, selector) = (Kind::Node.path(None), format!("metadata.name={}", self.node_name));
        let ask = async |server: std::sync::Arc<super::Server>| {
            let found = Pages::new(&server, &path, Some(selector.clone())).next(|it| node::labels(it.json())).await?;
            Ok(found.into_iter().flatten().next().unwrap_or_default())
        };
        let attempts = self.servers.all().into_iter().map(|server| Box::pin(ask(server)));
        futures_util::future::select_ok(attempts).await.map(|(labels, _)| labels)
    }

    pub(in crate::source) async fn pod_names(&self, service: &Service) -> Result<PodNames, ApiError> {
        let (key, server) = (&service.spec.key, self.servers.current());
        let kind = if service.from_endpoints { Kind::Endpoints } else { Kind::EndpointSlice };
        let by_name = service.from_endpoints.then(|| format!("metadata.name={}", key.name()));
        let mut pages = Pages::new(&server, &kind.path(Some(key.namespace())), by_name);
        let by_label = (!service.from_endpoints).then(|| format!("kubernetes.io/service-name={}", key.name()));
        // From the server's cache, since every node may be asked at once.
        (pages.params.label_selector, pages.params.resource_version, pages.params.limit) =
            (by_label, Some("0".into()), None);
        let mut names = PodNames::new();
        while let Some(page) = pages.next(|it| serde_json::from_str::<Listing>(it.json()).unwrap_or_default()).await? {
            names.extend(page.into_iter().flat_map(Listing::members).filter_map(Member::named));
        }
        Ok(names)
    }
}

impl Listing {
    fn members(self) -> impl Iterator<Item = Member> {
        let subsets = self.subsets.into_iter().flatten();
        let of_subsets = subsets.flat_map(|it| it.addresses.into_iter().chain(it.not_ready_addresses));
        self.endpoints.into_iter().flatten().chain(of_subsets)
    }
}

impl Member {
    fn named(self) -> Option<(IpAddr, String)> {
        Some((self.addresses.first().or(self.ip.as_ref())?.parse().ok()?, self.target_ref.name?))
    }
}

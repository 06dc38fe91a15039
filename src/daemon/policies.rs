//! The NetworkPolicies that decide whether DNS may move to the host, and whether userspace mode may run.

use portolan_common::model::NetworkPolicy;
use portolan_common::source::{ApiError, Source};

use crate::daemon::state::DnsBinding;

pub trait PolicySource: Send + Sync + 'static {
    fn network_policies(&self) -> impl Future<Output = Result<Vec<NetworkPolicy>, ApiError>> + Send;
}

impl PolicySource for Source {
    async fn network_policies(&self) -> Result<Vec<NetworkPolicy>, ApiError> {
        Source::network_policies(self).await
    }
}

/// The names of the policies whose pods may ask the DNS pods, but not us.
pub fn confining_policies(binding: &DnsBinding, policies: &[NetworkPolicy]) -> Vec<String> {
    let namespace = binding.service.as_ref().map_or("kube-system", |service| service.namespace());
    let confines =
        |policy: &&NetworkPolicy| binding.addresses.iter().any(|it| policy.confines_dns_to_pods(namespace, *it));
    policies.iter().filter(confines).map(|policy| policy.name.clone()).collect()
}

#[cfg(test)]
pub mod testdata {
    use parking_lot::Mutex;
    use portolan_common::model::DnsEgress;

    use super::*;

    #[derive(Clone, Copy)]
    pub enum Cluster {
        WithoutPolicies,
        /// It has `shop/dns-to-pods`, which allows port 53 only to the pods of kube-system.
        WithConfiningPolicy,
        Unreachable,
    }

    /// Stands in for the API server, whose real waits a paused clock would cut short.
    pub struct Policies(pub Mutex<Cluster>);

    impl PolicySource for Policies {
        async fn network_policies(&self) -> Result<Vec<NetworkPolicy>, ApiError> {
            match *self.0.lock() {
                Cluster::WithoutPolicies => Ok(Vec::new()),
                Cluster::WithConfiningPolicy => {
                    let dns_egress = vec![DnsEgress::Pods(Some("kube-system".into()))];
                    Ok(vec![NetworkPolicy { name: "shop/dns-to-pods".into(), dns_egress }])
                }
                Cluster::Unreachable => Err(ApiError::Transport("connection refused".into())),
            }
        }
    }
}

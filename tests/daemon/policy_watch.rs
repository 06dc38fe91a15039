//! Policies of every kind, from a real API server and from a folder.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use portolan_common::model::{Policies, PolicyKind};
use portolan_common::source::{Api, ManifestFolder, Source};
use portolan_lab::{Addresses, Cluster, PATIENCE, json, sealed};
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};

/// The source runs only while a test waits on it.
struct Watch {
    runtime: Runtime,
    source: Arc<Source>,
    latest: watch::Receiver<Option<Policies>>,
}

impl Watch {
    fn start(source: impl Future<Output = Source>) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (source, (publish, latest)) = (Arc::new(runtime.block_on(source)), watch::channel(None));
        let watched = source.clone();
        runtime.spawn(async move {
            let changed = |new: Policies| assert_ne!(publish.send_replace(Some(new.clone())), Some(new));
            watched.watch_policies(changed).await;
        });
        Self { runtime, source, latest }
    }

    fn as_user(cluster: &Cluster, rule: Value) -> Self {
        let path = cluster.kubeconfig_with_only(rule);
        Self::start(async { Source::Api(Box::new(Api::new(Some(&path), &[], "node1").await.unwrap())) })
    }

    fn skip_half_a_minute(&self) {
        self.runtime.block_on(async {
            tokio::time::pause();
            tokio::time::advance(Duration::from_secs(30)).await;
            tokio::time::resume();
        });
    }

    /// Waits until the policies are of these kinds and all confine DNS. One look must then give the same.
    #[track_caller]
    fn expect(&mut self, found: &[PolicyKind], unreadable: &[PolicyKind]) -> Policies {
        let is_expected = |policies: &Policies| {
            policies.found.iter().map(|it| &it.kind).eq(found)
                && policies.found.iter().all(|it| it.confines_dns_to_pods("kube-system", Addresses::CLUSTER_DNS.v4))
                && policies.unreadable.iter().map(|it| &it.kind).eq(unreadable)
        };
        let arrival = self.latest.wait_for(|latest| latest.as_ref().is_some_and(is_expected));
        let _ = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, arrival).await });
        let latest = self.latest.borrow().clone().unwrap();
        assert!(is_expected(&latest), "{latest:#?}");
        assert_eq!(self.runtime.block_on(self.source.all_policies()), latest);
        latest
    }
}

/// It allows DNS to the pods of kube-system, in the words of its kind.
fn policy(kind: PolicyKind) -> Value {
    let kube_system = json!({"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}});
    let (version, rule) = match kind {
        PolicyKind::Kubernetes => ("networking.k8s.io/v1", json!({"to": [{"namespaceSelector": kube_system}]})),
        PolicyKind::Calico | PolicyKind::CalicoGlobal => (
            if kind == PolicyKind::Calico { "crd.projectcalico.org/v1" } else { "projectcalico.org/v3" },
            json!({"action": "Allow", "destination": {"namespaceSelector": "all()"}}),
        ),
        PolicyKind::Cilium | PolicyKind::CiliumClusterwide => {
            ("cilium.io/v2", json!({"toEndpoints": [{"matchLabels": {"io.kubernetes.pod.namespace": "kube-system"}}]}))
        }
        PolicyKind::Admin | PolicyKind::BaselineAdmin => {
            ("policy.networking.k8s.io/v1alpha1", json!({"action": "Allow", "to": [{"namespaces": kube_system}]}))
        }
        PolicyKind::Cluster => {
            ("policy.networking.k8s.io/v1alpha2", json!({"action": "Accept", "to": [{"namespaces": kube_system}]}))
        }
    };
    let metadata = json!({"name": "dns", "namespace": kind.is_namespaced().then_some("shop")});
    json!({"apiVersion": version, "kind": kind.name(), "metadata": metadata, "spec": {"egress": [rule]}})
}

/// Defines the kinds, with no schema, and waits until discovery has them.
fn install(cluster: &Cluster, kinds: &[PolicyKind]) {
    for kind in kinds {
        let api_version = policy(*kind)["apiVersion"].as_str().unwrap().to_owned();
        let (group, version) = api_version.split_once('/').unwrap();
        cluster.install_kind(group, version, kind.name(), kind.is_namespaced());
    }
}

#[test]
fn policies_of_every_kind_are_followed_as_far_as_rbac_allows() {
    sealed(|lab| {
        let (cluster, [own, custom @ ..]) = (Cluster::api_server(lab), PolicyKind::ALL);
        // The released chart's rights. They make a list of any other kind fail with 403, installed or not.
        let rule = json!({"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["list"]});
        let mut watch = Watch::as_user(&cluster, rule);
        watch.expect(&[], &[]);

        install(&cluster, &custom);
        cluster.apply(policy(own));
        watch.skip_half_a_minute();
        let cause = watch.expect(&[own], &custom).unreadable[0].to_string();
        assert!(cause.starts_with("Calico NetworkPolicy: status 403"), "{cause}");
        drop(watch);

        let groups: Vec<_> = PolicyKind::ALL.iter().flat_map(|kind| kind.groups()).collect();
        let rule = json!({"apiGroups": groups, "resources": ["*"], "verbs": ["watch", "list"]});
        let mut watch = Watch::as_user(&cluster, rule);
        watch.expect(&[own], &[]);
        cluster.apply_all(custom.map(policy));
        let names = watch.expect(&PolicyKind::ALL, &[]).found.iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(names[1..3], ["Calico NetworkPolicy shop/dns", "Calico GlobalNetworkPolicy dns"]);
        cluster.delete(policy(own));
        watch.expect(&custom, &[]);

        let definition =
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/networkpolicies.crd.projectcalico.org";
        cluster.api().request("DELETE", definition, None).unwrap();
        watch.expect(&custom[1..], &[]);
    });
}

#[test]
fn policies_of_every_kind_are_followed_in_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("policies.json");
    let antrea =
        json!({"apiVersion": "crd.antrea.io/v1beta1", "kind": "ClusterNetworkPolicy", "metadata": {"name": "a"}});
    fs::write(&file, json!([antrea, PolicyKind::ALL.map(policy)]).to_string()).unwrap();
    let mut watch = Watch::start(async { Source::Manifests(ManifestFolder::open(folder.path(), "node1").unwrap()) });
    let (source, (feed, _events)) = (watch.source.clone(), mpsc::channel(8));
    watch.runtime.spawn(async move { source.run(feed, mpsc::unbounded_channel().1).await });
    watch.expect(&PolicyKind::ALL, &[]);

    let item = json!({"metadata": {"name": "dns"}, "spec": policy(PolicyKind::Calico)["spec"]});
    let list = json!({"apiVersion": "projectcalico.org/v3", "kind": "NetworkPolicyList", "items": [item]});
    fs::write(&file, list.to_string()).unwrap();
    watch.expect(&[PolicyKind::Calico], &[]);
}

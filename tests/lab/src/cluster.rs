//! Where a test's objects live: in a real API server, or in a folder of manifests.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{ApiServer, Endpoint, Lab, PodObject, SERVICE_CIDRS, Service, namespace, wait_for, wait_until};

/// Starts with a Node object for each node that the lab has so far. Namespaces are created on first use.
pub struct Cluster {
    store: Store,
    namespaces: Mutex<HashSet<String>>,
}

enum Store {
    Api(Box<ApiServer>),
    Folder(PathBuf),
}

impl Cluster {
    /// Starts etcd and kube-apiserver, which takes a few seconds. No controller runs.
    pub fn api_server(lab: &Lab) -> Self {
        Self::api_server_with(lab, &[])
    }

    pub(crate) fn api_server_with(lab: &Lab, more_arguments: &'static [&'static str]) -> Self {
        Self::new(lab, Store::Api(Box::new(ApiServer::start(lab, more_arguments))))
    }

    /// Keeps each object in a file, for `portolan run --manifests`. It costs nothing, and validates nothing.
    pub fn manifests(lab: &Lab) -> Self {
        let folder = tempfile::Builder::new().prefix("manifests-").tempdir_in(lab.folder()).expect("create a folder");
        let cluster = Self::new(lab, Store::Folder(folder.keep()));
        cluster.apply(json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "ServiceCIDR",
            "metadata": {"name": "kubernetes"},
            "spec": {"cidrs": SERVICE_CIDRS},
        }));
        cluster
    }

    fn new(lab: &Lab, store: Store) -> Self {
        let cluster = Self { store, namespaces: Mutex::default() };
        cluster.apply_all(lab.nodes().iter().map(|node| node.object()));
        cluster
    }

    /// Creates or replaces an object, with its status.
    #[track_caller]
    pub fn apply(&self, object: impl Serialize) {
        let object = json!(object);
        if let Some(name) = object["metadata"]["namespace"].as_str() {
            let mut known = self.namespaces.lock();
            if known.insert(name.into()) {
                self.write(&namespace(name));
            }
        } else if let (Some("Namespace"), Some(name)) = (object["kind"].as_str(), object["metadata"]["name"].as_str()) {
            self.namespaces.lock().insert(name.into());
        }
        self.write(&object);
    }

    #[track_caller]
    pub fn apply_all(&self, objects: impl IntoIterator<Item = impl Serialize>) {
        for object in objects {
            self.apply(object);
        }
    }

    /// Applies a Service's slices, and then the Service.
    #[track_caller]
    pub fn apply_service(&self, service: &Service, endpoints: &[Endpoint]) {
        self.apply_all(service.slices(endpoints));
        self.apply(service);
    }

    /// The API server takes a Pod only once its ServiceAccount exists, which no controller makes here.
    #[track_caller]
    pub fn apply_pod(&self, pod: PodObject) {
        let metadata = json!({"namespace": pod.json()["metadata"]["namespace"], "name": "default"});
        self.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
        self.apply(pod);
    }

    /// Installs a custom kind that takes any fields, and waits until discovery lists it.
    #[track_caller]
    pub fn install_kind(&self, group: &str, version: &str, kind: &str, is_namespaced: bool) {
        let plural = format!("{}s", kind.to_lowercase()).replace("policys", "policies");
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        self.apply(json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": format!("{plural}.{group}"),
                "annotations": {"api-approved.kubernetes.io": "unapproved, a test"},
            },
            "spec": {
                "group": group,
                "names": {"kind": kind, "plural": plural},
                "scope": if is_namespaced { "Namespaced" } else { "Cluster" },
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        }));
        let lists = |path: &str, name: String| {
            self.api().request("GET", path, None).and_then(|it| if it.contains(&name) { Ok(()) } else { Err(it) })
        };
        wait_for("the group", || lists("/apis", format!("\"{group}/{version}\"")));
        wait_for("the kind", || lists(&format!("/apis/{group}/{version}"), format!("{plural:?}")));
    }

    /// A kubeconfig whose user has only this RBAC rule, which must cover NetworkPolicies.
    #[track_caller]
    pub fn kubeconfig_with_only(&self, rule: Value) -> PathBuf {
        let rbac = "rbac.authorization.k8s.io";
        let object = |kind| json!({"apiVersion": format!("{rbac}/v1"), "kind": kind, "metadata": {"name": "reader"}});
        let (mut role, mut binding) = (object("ClusterRole"), object("ClusterRoleBinding"));
        role["rules"] = json!([rule]);
        binding["roleRef"] = json!({"apiGroup": rbac, "kind": "ClusterRole", "name": "reader"});
        binding["subjects"] = json!([{"kind": "User", "name": "reader"}]);
        self.apply_all([role, binding]);
        let access = json!({"group": "networking.k8s.io", "resource": "networkpolicies", "verb": rule["verbs"][0]});
        let review = json!({"spec": {"user": "reader", "resourceAttributes": access}});
        wait_until("the role to apply", || {
            let answer =
                self.api().request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", Some(&review));
            answer.expect("a review").contains(r#""allowed":true"#)
        });
        let admin = fs::read(self.api().kubeconfig()).expect("read the kubeconfig");
        let mut kubeconfig: Value = serde_json::from_slice(&admin).expect("it is JSON");
        kubeconfig["users"][0]["user"]["as"] = "reader".into();
        let path = self.api().kubeconfig().with_extension("reader");
        fs::write(&path, kubeconfig.to_string()).expect("write the kubeconfig");
        path
    }

    #[track_caller]
    pub fn delete(&self, object: impl Serialize) {
        let object = json!(object);
        match &self.store {
            Store::Api(api) => api.delete(&object),
            Store::Folder(folder) => fs::remove_file(folder.join(file_name(&object))).expect("remove a manifest"),
        }
    }

    #[track_caller]
    pub fn api(&self) -> &ApiServer {
        match &self.store {
            Store::Api(api) => api,
            Store::Folder(_) => panic!("this needs Cluster::api_server"),
        }
    }

    #[track_caller]
    pub fn manifest_folder(&self) -> &Path {
        match &self.store {
            Store::Api(_) => panic!("this needs Cluster::manifests"),
            Store::Folder(folder) => folder,
        }
    }

    /// The arguments that point `portolan run` at this cluster.
    pub fn source_arguments(&self) -> [OsString; 2] {
        match &self.store {
            Store::Api(api) => ["--kubeconfig".into(), api.kubeconfig().into()],
            Store::Folder(folder) => ["--manifests".into(), folder.into()],
        }
    }

    #[track_caller]
    fn write(&self, object: &Value) {
        match &self.store {
            Store::Api(api) => api.apply(object),
            Store::Folder(folder) => {
                // Written beside the folder and moved in, so that no reader sees half a file.
                let draft = tempfile::NamedTempFile::new_in(folder.join("..")).expect("create a manifest");
                fs::write(&draft, object.to_string()).expect("write a manifest");
                draft.persist(folder.join(file_name(object))).expect("move a manifest into place");
            }
        }
    }
}

fn file_name(object: &Value) -> String {
    let parts = [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]];
    format!("{}.json", parts.map(|part| part.as_str().unwrap_or_default()).join("_"))
}

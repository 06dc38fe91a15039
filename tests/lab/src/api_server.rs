//! A real etcd and kube-apiserver, on the lab's gateway.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::network::GATEWAY;
use crate::{Host, Lab, PATIENCE, Process, RUNTIME, SERVICE_CIDRS};

const TOKEN: &str = "lab-admin";
/// As kubeadm sets it. Without it, the watch of a kind that does not change gets no bookmarks.
const PROGRESS: &str = "--experimental-watch-progress-notify-interval=5s";
/// Before it is ready, it reads and checks every Service, and a benchmark has tens of thousands.
const START_LIMIT: Duration = Duration::from_secs(300);

/// Serves `https://192.168.50.1:6443`, with RBAC and both families. Its etcd is on the gateway's `127.0.0.1:2379`.
pub struct ApiServer {
    host: Host,
    folder: PathBuf,
    kubeconfig: PathBuf,
    more_arguments: &'static [&'static str],
    client: OnceLock<kube::Client>,
    server: Mutex<Option<Process>>,
    etcd: Mutex<Option<Process>>,
}

impl ApiServer {
    pub(crate) fn start(lab: &Lab, more_arguments: &'static [&'static str]) -> Self {
        let (host, folder) = (lab.gateway().clone(), lab.folder().join("api"));
        fs::create_dir(&folder).expect("a lab has one API server");
        let path = |name| folder.join(name).display().to_string();
        host.run("openssl", &["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", &path("accounts.key")]);
        let (key, certificate) = (path("accounts.key"), path("admin.crt"));
        host.run(
            "openssl",
            &["req", "-x509", "-key", &key, "-subj", "/O=system:masters/CN=admin", "-out", &certificate],
        );
        fs::write(path("tokens"), format!("{TOKEN},admin,admin,system:masters\n")).expect("write the tokens");
        let kubeconfig = folder.join("kubeconfig");
        let server = format!("https://{}:6443", GATEWAY.v4);
        let text = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": path("apiserver.crt")}}],
            "users": [{"name": "admin", "user": {"token": TOKEN}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        });
        fs::write(&kubeconfig, text.to_string()).expect("write the kubeconfig");
        let api = Self {
            host,
            folder,
            kubeconfig,
            more_arguments,
            client: OnceLock::new(),
            server: Mutex::default(),
            etcd: Mutex::default(),
        };
        api.restart();
        api
    }

    /// An administrator's kubeconfig, in JSON. Its context is named `lab`.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// An administrator's client certificate and its key, in PEM.
    pub fn client_certificate(&self) -> [String; 2] {
        ["admin.crt", "accounts.key"].map(|name| fs::read_to_string(self.folder.join(name)).expect("read a PEM file"))
    }

    /// Kills the API server. Its etcd keeps running.
    pub fn stop(&self) {
        *self.server.lock() = None;
    }

    /// The process ids of the API server and of etcd, while they run.
    pub fn process_ids(&self) -> Vec<u32> {
        [&self.server, &self.etcd].into_iter().filter_map(|process| Some(process.lock().as_ref()?.id())).collect()
    }

    /// Copies etcd's data, for [`ApiServer::restore`].
    pub fn back_up(&self) {
        let copy = self.folder.join("etcd-backup").display().to_string();
        self.host.run("etcdctl", &["snapshot", "save", &copy]);
    }

    /// Starts etcd from the backup, and the API server again. Resource versions go back to what they were then.
    pub fn restore(&self) {
        self.stop();
        *self.etcd.lock() = None;
        let (data, backup) = (self.folder.join("etcd"), self.folder.join("etcd-backup"));
        fs::remove_dir_all(&data).expect("remove etcd's data");
        let [data, backup] = [data, backup].map(|path| path.display().to_string());
        self.host.run("etcdctl", &["snapshot", "restore", &backup, "--data-dir", &data]);
        self.restart();
    }

    /// Makes etcd forget every version but the latest.
    pub fn compact(&self) {
        let status: Value =
            serde_json::from_str(&self.host.run("etcdctl", &["endpoint", "status", "-w", "json"])).expect("JSON");
        // It refuses if nothing has changed since the last time, which is as good.
        let _ = self
            .host
            .command("etcdctl")
            .args(["compaction", &status[0]["Status"]["header"]["revision"].to_string()])
            .output();
    }

    /// Starts the API server again, killing it first if it runs, and waits until it is ready.
    pub fn restart(&self) {
        self.stop();
        let folder = self.folder.display();
        self.etcd.lock().get_or_insert_with(|| {
            let mut etcd = self.host.spawn(
                "etcd",
                &["--data-dir", &format!("{folder}/etcd"), "--unsafe-no-fsync", "--log-level=error", PROGRESS],
            );
            etcd.wait_ready(|| self.host.http_ok(2379, "/health"));
            etcd
        });
        let arguments = [
            "--etcd-servers=http://127.0.0.1:2379".into(),
            format!("--cert-dir={folder}"),
            format!("--advertise-address={}", GATEWAY.v4),
            format!("--service-cluster-ip-range={}", SERVICE_CIDRS.join(",")),
            format!("--token-auth-file={folder}/tokens"),
            format!("--client-ca-file={folder}/admin.crt"),
            format!("--service-account-key-file={folder}/accounts.key"),
            format!("--service-account-signing-key-file={folder}/accounts.key"),
            "--service-account-issuer=https://lab.test".into(),
            "--authorization-mode=RBAC".into(),
            "--allow-privileged".into(),
            "--enable-priority-and-fairness=false".into(),
            // With an etcd as old as ours, it fails all the time and fills the log.
            "--feature-gates=SizeBasedListCostEstimate=false".into(),
        ];
        let arguments: Vec<_> =
            arguments.iter().map(String::as_str).chain(self.more_arguments.iter().copied()).collect();
        let mut server = self.host.spawn("kube-apiserver", &arguments);
        server.wait_ready_within(START_LIMIT, || {
            // It writes its certificate, which the client needs, before it listens.
            self.host.enter(|| std::net::TcpStream::connect((GATEWAY.v4, 6443))).map_err(|error| error.to_string())?;
            self.request("GET", "/readyz", None)?;
            self.request("GET", "/api/v1/namespaces/default/services/kubernetes", None).map(drop)
        });
        *self.server.lock() = Some(server);
    }

    /// Makes one request as the administrator, and returns the body. A PATCH is a JSON merge patch.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<String, String> {
        let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
        let request =
            request.body(body.map(Value::to_string).unwrap_or_default().into_bytes()).expect("a valid request");
        let client = self.client.get_or_init(|| RUNTIME.block_on(connect(&self.kubeconfig)));
        match RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, client.request_text(request)).await }) {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer within {PATIENCE:?}")),
        }
    }

    #[track_caller]
    pub(crate) fn apply(&self, object: &Value) {
        let path = path_of(object);
        let mut result = match self.request("GET", &path, None) {
            Ok(_) => self.request("PUT", &path, Some(object)),
            Err(_) => self.request("POST", path.rsplit_once('/').map_or("", |(list, _)| list), Some(object)),
        };
        if !object["status"].is_null() {
            result = result.and_then(|_| self.request("PUT", &format!("{path}/status"), Some(object)));
        }
        if let Err(error) = result {
            panic!("the API server did not take {object}: {error}");
        }
    }

    #[track_caller]
    pub(crate) fn delete(&self, object: &Value) {
        self.request("DELETE", &path_of(object), None).expect("delete an object");
    }
}

async fn connect(kubeconfig: &Path) -> kube::Client {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).expect("read the kubeconfig");
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    config.expect("load the kubeconfig").try_into().expect("create an API client")
}

fn path_of(object: &Value) -> String {
    let text = |value: &Value| value.as_str().expect("an object has apiVersion, kind and a name").to_owned();
    let (version, kind) = (text(&object["apiVersion"]), text(&object["kind"]).to_lowercase());
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let plural = match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind == "endpoints" => kind,
        None if kind.ends_with('s') => format!("{kind}es"),
        None => format!("{kind}s"),
    };
    format!("/{root}/{version}{scope}/{plural}/{}", text(&object["metadata"]["name"]))
}

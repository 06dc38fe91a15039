//! Stands in for the kubelets of many nodes, as far as `kubectl exec` goes. The API server before it is real.

use std::net::{TcpListener, TcpStream};
use std::process::Output;
use std::sync::Arc;
use std::thread;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;
use tungstenite::handshake::server::{Request, Response};

use crate::network::GATEWAY;
use crate::{Cluster, Lab, NodeObject};

const PORT: u16 = 10250;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;

/// Given a pod's name and a command. With `None`, the connection is taken and nothing ever comes.
type Runner = dyn Fn(&str, &[String]) -> Option<Output> + Send + Sync;

pub struct SimulatedKubelet;

impl SimulatedKubelet {
    /// An API server that passes a client's WebSocket on as it is, where it would otherwise speak SPDY to the kubelet.
    pub fn cluster(lab: &Lab) -> Cluster {
        Cluster::api_server_with(lab, &["--feature-gates=TranslateStreamCloseWebsocketRequests=false"])
    }

    /// It runs until the lab ends.
    pub fn start(
        lab: &Lab,
        cluster: &Cluster,
        run: impl Fn(&str, &[String]) -> Option<Output> + Send + Sync + 'static,
    ) {
        // The API server checks no kubelet's certificate.
        let [certificate, key] = cluster.api().client_certificate();
        let certificate = CertificateDer::from_pem_slice(certificate.as_bytes()).expect("a certificate");
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).expect("a key");
        #[expect(deprecated, reason = "ring is the one provider that we link")]
        let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("TLS versions").with_no_client_auth();
        let tls = Arc::new(builder.with_single_cert(vec![certificate], key).expect("a key that fits"));
        let listener = lab.gateway().enter(|| TcpListener::bind((GATEWAY.v4, PORT))).expect("the kubelet's port");
        let run: Arc<Runner> = Arc::new(run);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (tls, run) = (tls.clone(), run.clone());
                thread::spawn(move || serve(stream, tls, &*run));
            }
        });
    }

    /// Makes it this Node's kubelet. If it is not `reachable`, the API server's connections are refused.
    pub fn serves(node: NodeObject, reachable: bool) -> NodeObject {
        let node = node.set("status.addresses", json!([{"type": "InternalIP", "address": GATEWAY.v4}]));
        node.set("status.daemonEndpoints.kubeletEndpoint.Port", PORT + u16::from(!reachable))
    }
}

fn serve(stream: TcpStream, tls: Arc<ServerConfig>, run: &Runner) -> Option<()> {
    let mut target = http::Uri::default();
    let note_target = |request: &Request, mut response: Response| {
        target = request.uri().clone();
        response.headers_mut().insert("Sec-WebSocket-Protocol", http::HeaderValue::from_static("v4.channel.k8s.io"));
        Ok(response)
    };
    let stream = StreamOwned::new(ServerConnection::new(tls).ok()?, stream);
    let mut socket = tungstenite::accept_hdr(stream, note_target).ok()?;
    let words = form_urlencoded::parse(target.query()?.as_bytes()).filter(|(name, _)| name == "command");
    let command: Vec<_> = words.map(|(_, word)| word.into_owned()).collect();
    // `/exec/NAMESPACE/POD/CONTAINER`
    if let Some(Output { status, stdout, stderr }) = run(target.path().split('/').nth(3)?, &command) {
        let status = json!({"metadata": {}, "status": if status.success() { "Success" } else { "Failure" }});
        for (channel, bytes) in [(STDOUT, stdout), (STDERR, stderr), (STATUS, status.to_string().into())] {
            socket.send([&[channel], &bytes[..]].concat().into()).ok()?;
        }
    }
    while socket.read().is_ok() {}
    Some(())
}

//! The demo's cluster: three web servers, and the manifests that put them behind a Service.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use hyper::StatusCode;
use tokio::task::JoinHandle;

use crate::http;

pub const SERVICE_NAME: &str = "web.shop.svc.cluster.local";
pub const HEADLESS_NAME: &str = "web-pods.shop.svc.cluster.local";
pub const PODS: [(&str, Ipv4Addr); 3] = [
    ("web-0", Ipv4Addr::new(127, 244, 0, 10)),
    ("web-1", Ipv4Addr::new(127, 244, 0, 11)),
    ("web-2", Ipv4Addr::new(127, 244, 0, 12)),
];
const CLUSTER_IP: Ipv4Addr = Ipv4Addr::new(127, 96, 0, 80);
const SERVICE_PORT: u16 = 8080;
const ATTEMPTS: usize = 20;

pub struct Shop {
    pub service: SocketAddr,
    pub manifest: PathBuf,
    pod_port: u16,
    servers: Vec<JoinHandle<()>>,
}

impl Shop {
    /// Starts the pods, which serve for as long as the runtime does.
    pub async fn open(folder: &Path) -> anyhow::Result<Self> {
        let pod_port = free_port(PODS[0].1, 0)?;
        let mut servers = Vec::new();
        for pod in PODS {
            servers.push(serve(pod, pod_port).await?);
        }
        let service = (CLUSTER_IP, free_port(CLUSTER_IP, SERVICE_PORT)?).into();
        let shop = Self { service, manifest: folder.join("shop.yaml"), pod_port, servers };
        shop.write_manifest(PODS.len())?;
        Ok(shop)
    }

    /// Stops the server of one of the [`PODS`], and leaves the manifest as it is.
    pub async fn crash(&mut self, pod: usize) {
        self.servers[pod].abort();
        let _cancelled = (&mut self.servers[pod]).await;
    }

    pub async fn restart(&mut self, pod: usize) -> anyhow::Result<()> {
        self.servers[pod] = serve(PODS[pod], self.pod_port).await?;
        Ok(())
    }

    /// Only the first `ready` pods are ready.
    pub fn write_manifest(&self, ready: usize) -> anyhow::Result<()> {
        let endpoint = |(index, (name, address))| {
            let pod = format!("hostname: {name}, targetRef: {{name: {name}}}");
            format!("- {{addresses: [{address}], {pod}, conditions: {{ready: {}}}}}", index < ready)
        };
        let text = include_str!("shop.yaml")
            .replace("$CLUSTER_IP", &CLUSTER_IP.to_string())
            .replace("$SERVICE_PORT", &self.service.port().to_string())
            .replace("$POD_PORT", &self.pod_port.to_string())
            .replace("$ENDPOINTS", &PODS.into_iter().enumerate().map(endpoint).collect::<Vec<_>>().join("\n"));
        fs::write(&self.manifest, text).with_context(|| format!("cannot write {:?}", self.manifest))
    }
}

async fn serve((name, address): (&'static str, Ipv4Addr), port: u16) -> anyhow::Result<JoinHandle<()>> {
    let listener = tokio::net::TcpListener::bind((address, port)).await;
    let listener = listener.with_context(|| format!("cannot start a sample backend on {address}"))?;
    Ok(tokio::spawn(http::serve(listener, move |_| http::text(StatusCode::OK, format!("{name}\n")))))
}

/// A port that is free for TCP and UDP: `preferred` if it is, and otherwise any.
pub fn free_port(address: Ipv4Addr, preferred: u16) -> anyhow::Result<u16> {
    let try_port = |port| {
        let bound = TcpListener::bind((address, port))?.local_addr()?;
        io::Result::Ok(UdpSocket::bind(bound)?.local_addr()?.port())
    };
    (0..ATTEMPTS)
        .fold(try_port(preferred), |found, _| found.or_else(|_| try_port(0)))
        .with_context(|| format!("cannot listen on {address}; is the loopback interface up?"))
}

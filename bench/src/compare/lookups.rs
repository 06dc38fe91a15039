//! What a program waits for: `getaddrinfo` of glibc and of musl, under the resolv.conf that a kubelet writes.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hickory_proto::rr::{Record, RecordType};
use portolan_lab::{Addresses, CoreDns, KubeProxyMode, Pod, Protocol, Service, dns, json, wait_until};

use super::figures::{Figure, Subject};
use super::session::Session;
use super::turns;
use crate::stage::objects::{Numbered, Side};
use crate::stage::site::{CLUSTER_DNS, Site};

const NAMESPACE: &str = "lookups";
/// It has an A record and no AAAA, as most names do.
const EXTERNAL: (&str, IpAddr) = ("www.example.com", Addresses::external(80).v4);
/// The rest of kubeadm's Corefile. That also turns the cache off for cluster names, which this CoreDNS cannot.
const KUBEADM_PLUGINS: &str = "health\nprometheus :9153\ncache 30\nloop\nreload\nloadbalance";

struct Client {
    subject: Subject,
    pod: Pod,
    server: IpAddr,
}

pub fn compare(session: &Session) -> anyhow::Result<()> {
    let (glibc, musl) = (compile(session, "cc", &[])?, compile(session, "musl-gcc", &["-static"])?);
    let record = Record::from_rdata(format!("{}.", EXTERNAL.0).parse()?, 3600, EXTERNAL.1.into());
    session.lab.upstream().add_record(record);

    eprintln!("starting Portolan on two new nodes, and kube-proxy with two CoreDNS on a third");
    let (mut clients, mut daemons, mut peers) = (Vec::new(), Vec::new(), Vec::new());
    for (subject, autopath) in [(Subject::Portolan, false), (Subject::PortolanWithAutopath, true)] {
        let site = Site::new(session)?;
        clients.push(Client::new(session, subject, site.client.clone(), CLUSTER_DNS.ip()));
        daemons.push((session.launch_portolan_configured(&site, json!({"dns": {"autopath": autopath}})), site));
    }
    let site = Site::new(session)?;
    for (subject, number) in [(Subject::Pair, 11), (Subject::PairWithAutopath, 12)] {
        let [client, pod] = ["client", "coredns"].map(|role| site.node.add_pod(&format!("{role}-{number}")));
        let address = Addresses::cluster_ip(number).v4;
        let service = Service::new(NAMESPACE, pod.name()).cluster_ips([address]).port("dns", Protocol::Udp, 53, 53);
        session.cluster.apply_service(&service, &[pod.endpoint()]);
        clients.push(Client::new(session, subject, client, address));
        let mut corefile = CoreDns::corefile(&session.cluster, KUBEADM_PLUGINS);
        if subject == Subject::PairWithAutopath {
            corefile = corefile.replace("pods insecure", "pods verified").replace("errors", "autopath @kubernetes");
        }
        peers.push(CoreDns::start_with(&pod, &corefile));
    }
    peers.push(session.launch_kube_proxy(&site, KubeProxyMode::IptablesLegacy));
    site.first_packet(Instant::now(), Numbered(session.size() - 1), Side::First)?;
    clients.iter().for_each(Client::wait_until_served);

    let service = Numbered(0).in_dns();
    let neighbour = (&*format!("{}.{}", service.name, service.namespace), service.addresses[0]);
    for _ in 0..session.arguments.rounds {
        for (figure, program, name) in [
            (Figure::GlibcExternal, &glibc, EXTERNAL),
            (Figure::MuslExternal, &musl, EXTERNAL),
            (Figure::GlibcOtherNamespace, &glibc, neighbour),
            (Figure::MuslOtherNamespace, &musl, neighbour),
        ] {
            let medians = turns::medians(session, &clients, |client, duration| client.time(program, name, duration))?;
            clients.iter().zip(medians).try_for_each(|(client, time)| session.record(figure, client.subject, time))?;
        }
    }
    Ok(())
}

fn compile(session: &Session, compiler: &str, flags: &[&str]) -> anyhow::Result<PathBuf> {
    let host = session.lab.gateway();
    let (source, program) = (host.path("lookups.c"), host.path(&format!("lookups-{compiler}")));
    fs::write(&source, include_str!("lookups.c"))?;
    let output = host.command(compiler).args(flags).arg("-O2").arg(&source).arg("-o").arg(&program).output()?;
    ensure!(output.status.success(), "{compiler} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(program)
}

impl Client {
    fn new(session: &Session, subject: Subject, pod: Pod, server: IpAddr) -> Self {
        pod.search_as_in(NAMESPACE, server, &[]);
        session.cluster.apply_pod(pod.object(NAMESPACE));
        Self { subject, pod, server }
    }

    /// A server with autopath must know the pod too.
    fn wait_until_served(&self) {
        let has_autopath = matches!(self.subject, Subject::PortolanWithAutopath | Subject::PairWithAutopath);
        let name =
            if has_autopath { format!("{}.{NAMESPACE}.svc.cluster.local", EXTERNAL.0) } else { EXTERNAL.0.into() };
        wait_until(self.subject.name(), || {
            let reply = self.pod.dns_query(self.server, &name, RecordType::A);
            reply.is_ok_and(|reply| dns::addresses(&reply).contains(&EXTERNAL.1))
        });
    }

    /// The median, in microseconds.
    fn time(&self, program: &Path, (name, address): (&str, IpAddr), duration: Duration) -> anyhow::Result<f64> {
        let arguments = [name.to_owned(), address.to_string(), duration.as_secs_f64().to_string()];
        let output = self.pod.command(program).args(arguments).output()?;
        let printed = String::from_utf8_lossy(&output.stdout);
        let fault = || format!("with {}, {}", self.subject.name(), String::from_utf8_lossy(&output.stderr));
        printed.trim().parse().with_context(fault)
    }
}

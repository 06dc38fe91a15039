//! Starts the DNS servers that Portolan is compared with, each with one thread.

use std::fmt::Write;
use std::fs;
use std::net::SocketAddr;

use portolan_lab::{CoreDns, Host, Process};

use crate::services::ServiceName;
use crate::stage::Stage;
use crate::stage::site::NO_NAMES;

fn serve(host: &Host, program: &str, flag: &str, config: &str) -> anyhow::Result<Process> {
    let file = host.path(&format!("{program}.conf"));
    fs::write(&file, config)?;
    Ok(host.spawn(program, &[flag.as_ref(), file.as_os_str()]))
}

pub fn coredns(stage: &Stage, host: &Host, address: SocketAddr, upstream: SocketAddr) -> anyhow::Result<Process> {
    let corefile = CoreDns::corefile(&stage.cluster, &format!("cache 30\nbind {}", address.ip()))
        .replacen(".:53", &format!(".:{}", address.port()), 1)
        .replacen(
            &format!("forward . {}", stage.lab.upstream().addresses()[0].ip()),
            &format!("forward . {upstream}"),
            1,
        );
    serve(host, "coredns", "-conf", &corefile)
}

/// It serves the same names from a zone file.
pub fn knot(host: &Host, address: SocketAddr, services: &[ServiceName]) -> anyhow::Result<Process> {
    let mut zone =
        "$TTL 30\n@ SOA ns.dns hostmaster 1 7200 1800 86400 30\n@ NS ns.dns\nns.dns A 10.96.0.10\n".to_owned();
    for service in services {
        writeln!(zone, "{}. A {}", NO_NAMES.full_name(service), service.addresses[0])?;
    }
    let folder = host.path("knot");
    fs::create_dir(&folder)?;
    fs::write(folder.join("cluster.local.zone"), zone)?;
    let (folder, ip, port) = (folder.display(), address.ip(), address.port());
    let config = format!(
        "server:\n rundir: {folder}\n listen: {ip}@{port}\n udp-workers: 1\n tcp-workers: 1\n background-workers: 1\n\
             database:\n storage: {folder}\n\
             zone:\n - domain: cluster.local\n   storage: {folder}\n"
    );
    serve(host, "knotd", "-c", &config)
}

pub fn unbound(host: &Host, address: SocketAddr, upstream: SocketAddr) -> anyhow::Result<Process> {
    let [address, upstream] = [address, upstream].map(|it| format!("{}@{}", it.ip(), it.port()));
    let config = format!(
        "server:\n interface: {address}\n access-control: 10.0.0.0/8 allow\n num-threads: 1\n so-rcvbuf: 1m\n verbosity: 1\n\
              module-config: iterator\n do-daemonize: no\n use-syslog: no\n\
              chroot: \"\"\n username: \"\"\n pidfile: \"\"\n directory: \"\"\n\
             forward-zone:\n name: .\n forward-addr: {upstream}\n"
    );
    let process = serve(host, "unbound", "-c", &config)?;
    process.wait_for_log("start of service");
    Ok(process)
}

//! The resolvers that pods really use, with a kubelet's search list and `ndots:5`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use portolan_lab::dns::{RecordType, ResponseCode};
use portolan_lab::{Addresses, Lab, json, sealed, tool};

use crate::scene::{DNS, EXTERNAL, EXTERNAL_IP, Scene, WEB, WEB_IPS, service};

/// A program that prints the addresses which musl finds for a name.
pub fn musl_resolver(lab: &Lab) -> PathBuf {
    let program = lab.folder().join("resolve");
    let mut compile = Command::new(tool("musl-gcc"));
    compile.arg("-static").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/dns/resolve.c")).arg("-o").arg(&program);
    assert!(compile.status().unwrap().success());
    program
}

#[test]
fn glibc_musl_nslookup_and_dig_resolve_short_partial_and_external_names() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        let api = Addresses::cluster_ip(21).v4;
        scene.cluster.apply(service("default", "api").cluster_ips([api]));
        scene.cluster.apply(service("default", "db").external_name(EXTERNAL));
        let _daemon = scene.start(json!({}));
        scene.pod.search_as_in("default", DNS.v4, &["corp.test"]);
        let musl = musl_resolver(lab);

        let addresses = |text: String| -> BTreeSet<IpAddr> {
            text.split_whitespace().filter_map(|word| word.parse().ok()).filter(|address| *address != DNS.v4).collect()
        };
        for (name, expected) in [
            ("api", BTreeSet::from([api])),
            ("web.shop", WEB_IPS.into_iter().collect()),
            ("web.shop.svc", WEB_IPS.into_iter().collect()),
            (WEB, WEB_IPS.into_iter().collect()),
            ("db", [EXTERNAL_IP].into()),
            (EXTERNAL, [EXTERNAL_IP].into()),
        ] {
            assert_eq!(scene.pod.resolve(name), expected, "glibc: {name}");
            assert_eq!(addresses(scene.pod.run(&musl, &[name])), expected, "musl: {name}");
            let dig = scene.pod.run("dig", &["+search", "+short", name, "A", name, "AAAA"]);
            assert_eq!(addresses(dig), expected, "dig: {name}");
            assert_eq!(addresses(scene.pod.run("nslookup", &[name])), expected, "nslookup: {name}");

            // busybox uses no search list for a name with a dot. Its status reports the suffixes that were denied.
            if !["web.shop", "web.shop.svc"].contains(&name) {
                let busybox = scene.pod.command("busybox").args(["nslookup", name]).output().unwrap();
                assert_eq!(addresses(String::from_utf8(busybox.stdout).unwrap()), expected, "busybox: {name}");
            }
        }
    });
}

#[test]
fn both_families_agree_on_whether_a_name_exists_and_recursion_is_offered() {
    sealed(|lab| {
        let scene = Scene::new(lab);
        scene.cluster.apply(service("shop", "old").cluster_ips([Addresses::cluster_ip(21).v4]));
        scene.cluster.apply(service("shop", "idle").headless());
        let _daemon = scene.start(json!({"dns": {"hosts": {"git.corp.test": ["192.0.2.9"]}}}));
        for (name, expected) in [
            ("old.shop.svc.cluster.local", ResponseCode::NoError),
            ("idle.shop.svc.cluster.local", ResponseCode::NXDomain),
            ("git.corp.test", ResponseCode::NoError),
            (EXTERNAL, ResponseCode::NoError),
            ("missing.test", ResponseCode::NXDomain),
        ] {
            for reply in [RecordType::A, RecordType::AAAA].map(|kind| scene.ask(name, kind)) {
                assert_eq!((reply.response_code, reply.recursion_available), (expected, true), "{reply}");
            }
        }
    });
}

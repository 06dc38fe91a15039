//! Services churn under constant traffic while one fault follows another. `CHAOS_SECONDS` makes the run longer, and
//! `CHAOS_SEED` chooses other faults and changes. Every kind of fault comes at least once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use portolan_lab::dns::{self, RecordType};
use portolan_lab::{
    Addresses, Arrivals, BlackHole, Cluster, Endpoint, Lab, Outcome, Pod, Portolan, Probe, Protocol, Service, json,
    sealed, wait_for, wait_until,
};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::scene::{POD_PORT, Scene, config, syn_is_answered};

/// The first few always exist. The others come and go, each time with a new name and address.
const LASTING: u16 = 4;
const PASSING: usize = 12;
const MORTAL: u16 = 998;
const CANARY: u16 = 999;
const SERVICES: &str = "/api/v1/namespaces/chaos/services";
const ADDRESSES: &str = "/apis/networking.k8s.io/v1/ipaddresses";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/chaos/endpointslices";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillDaemon,
    Upgrade,
    RestartApiServer,
    KillDaemonWithoutApiServer,
    CompactEtcd,
    BlackHoleWatches,
    FlushRules,
    KillPods,
}

/// A time in which one kind of request may fail. Odd while it lasts.
#[derive(Default)]
struct Excuse(AtomicUsize);

impl Excuse {
    fn during(&self, fault: impl FnOnce()) {
        self.0.fetch_add(1, SeqCst);
        fault();
        self.0.fetch_add(1, SeqCst);
    }

    /// The request's result, and whether it overlapped such a time.
    fn covers<T>(&self, request: impl FnOnce() -> T) -> (T, bool) {
        let before = self.0.load(SeqCst);
        (request(), before % 2 == 1 || self.0.load(SeqCst) != before)
    }
}

struct Chaos<'a> {
    lab: &'a Lab,
    scene: Scene,
    backends: Vec<Endpoint>,
    /// The pods of the Service `MORTAL`.
    mortals: [Pod; 3],
    stop: AtomicBool,
    no_daemon: Excuse,
    no_rules: Excuse,
    /// The passing Services that are being created or exist, and whose deletion has not begun.
    passing: Mutex<BTreeSet<u16>>,
    violations: Mutex<Vec<String>>,
    counts: Mutex<BTreeMap<&'static str, usize>>,
}

fn address(number: u16) -> IpAddr {
    Addresses::cluster_ip(1000 + number).v4
}

fn service(number: u16) -> Service {
    Service::new("chaos", &format!("s{number}")).cluster_ips([address(number)]).port("", Protocol::Tcp, 80, POD_PORT)
}

impl Chaos<'_> {
    fn count(&self, what: &'static str) {
        *self.counts.lock().unwrap().entry(what).or_default() += 1;
    }

    fn violation(&self, what: String) {
        self.violations.lock().unwrap().push(what);
    }

    /// Tries until the API server has it. A write whose answer was lost may have been done already.
    fn write(&self, method: &str, path: &str, body: Option<&Value>) {
        let api = self.scene.cluster.api();
        wait_for("the API server to take a write", || {
            let Err(error) = api.request(method, path, body) else { return Ok(()) };
            match (method, body) {
                ("DELETE", _) if error.contains("not found") => Ok(()),
                ("POST", Some(object)) => self.recover_from_a_failed_post(path, object, error),
                _ => Err(error),
            }
        });
        self.count("writes");
    }

    /// A Service's address is allocated in a write of its own, before the Service is stored. An API server that is
    /// killed between the two leaves the address taken, and refuses the Service until it has cleaned that up.
    fn recover_from_a_failed_post(&self, path: &str, object: &Value, error: String) -> Result<(), String> {
        let api = self.scene.cluster.api();
        match api.request("GET", &format!("{path}/{}", object["metadata"]["name"].as_str().unwrap()), None) {
            Ok(_) => Ok(()),
            Err(missing) if missing.contains("not found") && error.contains("already allocated") => {
                let address = object["spec"]["clusterIP"].as_str().unwrap();
                api.request("DELETE", &format!("{ADDRESSES}/{address}"), None)?;
                self.count("addresses left allocated to no Service");
                Err(error)
            }
            Err(_) => Err(error),
        }
    }

    /// What such a kill leaves, which a short run would seldom meet by chance.
    fn leave_an_address_allocated(&self, number: u16) {
        let parent = json!({"group": "", "resource": "services", "namespace": "chaos", "name": format!("s{number}")});
        let address = json!({"metadata": {"name": address(number)}, "spec": {"parentRef": parent}});
        self.write("POST", ADDRESSES, Some(&address));
    }

    fn set_backends(&self, number: u16, backends: &[Endpoint], new: bool) {
        let slice = json!(service(number).slices(backends)[0]);
        let path = format!("{SLICES}/{}", slice["metadata"]["name"].as_str().unwrap());
        if new { self.write("POST", SLICES, Some(&slice)) } else { self.write("PUT", &path, Some(&slice)) }
    }

    fn churn(&self, mut random: StdRng) {
        for number in (CANARY + 1..60_000).take_while(|_| !self.stop.load(SeqCst)) {
            let mut some = || {
                let count = random.random_range(1..=self.backends.len());
                self.backends.sample(&mut random, count).cloned().collect::<Vec<_>>()
            };
            self.set_backends(number % LASTING, &some(), false);
            self.set_backends(number, &some(), true);
            self.passing.lock().unwrap().insert(number);
            self.write("POST", SERVICES, Some(service(number).json()));
            let oldest =
                Some(self.passing.lock().unwrap()).filter(|it| it.len() > PASSING).and_then(|mut it| it.pop_first());
            if let Some(oldest) = oldest {
                let slice = json!(service(oldest).slices(&[])[0]);
                self.write("DELETE", &format!("{SERVICES}/s{oldest}"), None);
                self.write("DELETE", &format!("{SLICES}/{}", slice["metadata"]["name"].as_str().unwrap()), None);
            }
            std::thread::sleep(Duration::from_millis(150));
        }
    }

    fn resolve(&self, number: u16) -> std::io::Result<BTreeSet<IpAddr>> {
        let name = format!("s{number}.chaos.svc.cluster.local");
        let reply = self.scene.client.dns_query(Addresses::CLUSTER_DNS.v4, &name, RecordType::A)?;
        match reply.metadata.response_code {
            dns::ResponseCode::ServFail => Err(std::io::Error::other("SERVFAIL")),
            _ => Ok(dns::addresses(&reply)),
        }
    }

    fn connects(&self, number: u16) -> bool {
        let (connected, excused) =
            self.no_rules.covers(|| syn_is_answered(&self.scene.client, (address(number), 80).into()));
        self.count(if connected {
            "connections"
        } else if excused {
            "connections lost to a flush"
        } else {
            "connections that failed"
        });
        connected || excused
    }

    /// Never empty by accident: a lasting Service always connects, and is never denied.
    fn use_lasting(&self, number: u16) {
        if !self.connects(number) {
            self.violation(format!("s{number} did not connect"));
        }
    }

    fn resolve_lasting(&self, number: u16) {
        match self.no_daemon.covers(|| self.resolve(number)) {
            (Ok(found), _) if found == [address(number)].into() => self.count("answers"),
            (Err(_), true) => self.count("queries lost with no daemon"),
            (other, _) => self.violation(format!("s{number} resolved to {other:?}")),
        }
    }

    /// Names never run ahead of rules: the newest Service has one as soon as it resolves. If the watch of slices is
    /// behind that of Services, the rule refuses until the slice arrives.
    fn use_newest(&self, _: u16) {
        let Some(number) = self.passing.lock().unwrap().last().copied() else { return };
        if !self.resolve(number).is_ok_and(|found| !found.is_empty()) {
            return;
        }
        let probe = Probe::new(&self.scene.client, Protocol::Tcp, (address(number), 80)).abortive();
        // A second SYN would leave after a second.
        match self.no_rules.covers(|| probe.timeout(Duration::from_millis(900)).connect().map(drop)) {
            (Ok(()), _) => self.count("connections to a new Service"),
            (Err(_), true) => self.count("connections lost to a flush"),
            _ if !self.passing.lock().unwrap().contains(&number) => {}
            (Err(Outcome::Refused), _) => self.count("refusals by a new Service whose slice was yet to arrive"),
            (Err(outcome), _) => self.violation(format!("s{number} resolved before it had a rule: {outcome:?}")),
        }
    }

    /// Never stale in silence: after each fault, a change arrives.
    fn expect_a_change_to_arrive(&self, round: usize) {
        let (pod, name) = [(&self.scene.a, "a"), (&self.scene.b, "b")][round % 2];
        self.set_backends(CANARY, &[pod.endpoint()], false);
        self.scene.wait_for_backends((address(CANARY), 80), &[name]);
    }

    fn inflict(&self, fault: Fault, daemon: &mut Portolan, round: usize) {
        let (api, node) = (self.scene.cluster.api(), &self.scene.node);
        let kill = |daemon: &mut Portolan| {
            self.no_daemon.during(|| {
                daemon.kill();
                daemon.restart();
            });
        };
        match fault {
            Fault::KillDaemon => kill(daemon),
            Fault::Upgrade => {
                let successor = self.scene.launch(config("nftables"));
                daemon.wait_for_log("standing by");
                assert!(std::mem::replace(daemon, successor).stop().success());
            }
            Fault::RestartApiServer => api.restart(),
            Fault::KillDaemonWithoutApiServer => {
                wait_until("the state file", || daemon.state_dir().join("cluster.state").exists());
                api.stop();
                kill(daemon);
                api.restart();
            }
            Fault::CompactEtcd => api.compact(),
            Fault::BlackHoleWatches => {
                let _hole = BlackHole::new(self.lab, node, false);
                return self.expect_a_change_to_arrive(round);
            }
            Fault::KillPods => self.kill_pods(|| kill(daemon)),
            Fault::FlushRules => self.no_rules.during(|| {
                node.run("nft", &["flush ruleset"]);
                wait_until("the rules to return", || portolan_has_rules(node));
            }),
        }
        self.expect_a_change_to_arrive(round);
    }

    /// Each pod dies in another way, and the API server is not told. `meanwhile` comes while the first is dead.
    fn kill_pods(&self, meanwhile: impl FnOnce()) {
        use portolan_lab::Fault::{Refusal, Silence, Unreachable};
        let probe = Probe::new(&self.scene.client, Protocol::Tcp, (address(MORTAL), 81));
        let (traffic, mut meanwhile) = (Arrivals::start(vec![probe], 50), Some(meanwhile));
        let wait_for_ejected = |count| wait_until("the verdict", || self.scene.status()["ejectedCount"] == count);
        traffic.next(10);
        for (pod, fault) in self.mortals.iter().zip([Silence, Refusal, Unreachable]) {
            pod.fail(fault);
            wait_for_ejected(1);
            meanwhile.take().into_iter().for_each(|fault| fault());
            wait_for_ejected(1);
            pod.recover();
            wait_for_ejected(0);
        }
        for attempt in traffic.so_far() {
            match attempt.has_failed() {
                true => self.violation(format!("a dead pod cost a connection: {attempt:?}")),
                false => self.count("connections while a pod was dead"),
            }
        }
    }

    /// What the API server, the kernel and DNS each say of every Service.
    fn disagreements(&self) -> Result<usize, String> {
        let list = |path| {
            serde_json::from_str::<Value>(&self.scene.cluster.api().request("GET", path, None).unwrap()).unwrap()
        };
        let (services, slices) = (list(SERVICES), list(SLICES));
        let mut expected = BTreeSet::new();
        let names: BTreeSet<_> =
            services["items"].as_array().unwrap().iter().map(|it| it["metadata"]["name"].as_str().unwrap()).collect();
        for number in (0..LASTING).chain(CANARY..self.passing.lock().unwrap().last().unwrap() + 2) {
            let name = format!("s{number}");
            let in_api: BTreeSet<_> = names.contains(&*name).then(|| address(number)).into_iter().collect();
            if self.resolve(number).unwrap() != in_api {
                return Err(format!("DNS and the API differ on {name}"));
            }
            let own = slices["items"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["metadata"]["labels"]["kubernetes.io/service-name"] == name);
            let peers = own
                .flat_map(|it| it["endpoints"].as_array().unwrap())
                .map(|it| format!("{} {POD_PORT}", it["addresses"][0].as_str().unwrap()));
            let peers: BTreeSet<_> = peers.collect();
            expected.extend(in_api.iter().map(|address| format!("{address} tcp 80 -> {peers:?}")));
        }
        let in_kernel: BTreeSet<_> =
            crate::table::routes(&self.scene.node, "ip").into_iter().filter(|it| it.contains(" tcp 80 ")).collect();
        match in_kernel.symmetric_difference(&expected).next() {
            None => Ok(expected.len()),
            Some(route) => Err(format!("the kernel and the API differ on {route}")),
        }
    }
}

fn portolan_has_rules(node: &portolan_lab::Host) -> bool {
    node.run("nft", &["list", "tables"]).contains("table ip portolan\n")
}

#[test]
fn the_promises_hold_through_every_fault() {
    sealed(|lab| {
        let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
        let (seed, length) = (setting("CHAOS_SEED", 1), Duration::from_secs(setting("CHAOS_SECONDS", 0)));
        let mut random = StdRng::seed_from_u64(seed);
        let scene = Scene::with(lab, Cluster::api_server);
        let more =
            (0..5).map(|number| scene.node.add_pod(&format!("pod{number}"))).inspect(|pod| drop(pod.serve(POD_PORT)));
        let backends: Vec<_> = more.map(|pod| pod.endpoint()).collect();
        (0..LASTING).chain([CANARY]).for_each(|number| scene.cluster.apply_service(&service(number), &backends));
        let mortals = [0, 1, 2].map(|number| scene.node.add_pod(&format!("mortal{number}")));
        mortals.iter().for_each(|pod| drop(pod.serve(POD_PORT)));
        let mortal =
            Service::new("chaos", "mortal").cluster_ips([address(MORTAL)]).port("", Protocol::Tcp, 81, POD_PORT);
        scene.cluster.apply_service(&mortal, &mortals.each_ref().map(Pod::endpoint));
        let mut daemon = scene.start("nftables");
        let (stop, no_daemon, no_rules, passing, violations, counts) = Default::default();
        let chaos = &Chaos { lab, scene, backends, mortals, stop, no_daemon, no_rules, passing, violations, counts };

        chaos.leave_an_address_allocated(CANARY + 1);
        let churn = StdRng::seed_from_u64(random.random());
        std::thread::scope(|scope| {
            scope.spawn(|| chaos.churn(churn));
            for client in [Chaos::use_lasting, Chaos::resolve_lasting, Chaos::use_newest] {
                scope.spawn(move || {
                    for number in (0..LASTING).cycle().take(10_000_000).take_while(|_| !chaos.stop.load(SeqCst)) {
                        client(chaos, number);
                        std::thread::sleep(Duration::from_millis(5));
                    }
                });
            }
            let faults = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let (started, mut round) = (Instant::now(), 0);
                while round == 0 || started.elapsed() < length {
                    use Fault::*;
                    let mut faults = [
                        KillDaemon,
                        Upgrade,
                        RestartApiServer,
                        KillDaemonWithoutApiServer,
                        CompactEtcd,
                        BlackHoleWatches,
                        FlushRules,
                        KillPods,
                    ];
                    faults.shuffle(&mut random);
                    for fault in faults {
                        chaos.inflict(fault, &mut daemon, round);
                        chaos.count("faults");
                        round += 1;
                        let violations = chaos.violations.lock().unwrap().len();
                        println!(
                            "{:>5} s  {:<27} heap {:.1} MiB, {violations} violations",
                            started.elapsed().as_secs(),
                            format!("{fault:?}"),
                            daemon.kibibytes("RssAnon") as f64 / 1024.0
                        );
                    }
                }
            }));
            chaos.stop.store(true, SeqCst);
            faults.unwrap();
        });
        let counts = chaos.counts.lock().unwrap().clone();
        println!("{counts:?}");
        assert_eq!(*chaos.violations.lock().unwrap(), [""; 0], "seed {seed}");
        for (what, least) in [
            ("faults", 8),
            ("connections while a pod was dead", 100),
            ("writes", 100),
            ("connections", 100),
            ("connections to a new Service", 100),
            ("answers", 100),
            ("addresses left allocated to no Service", 1),
        ] {
            assert!(counts.get(what) >= Some(&least), "too few {what} for the run to show anything");
        }
        let agreed = wait_for("the kernel, DNS and the API to agree", || chaos.disagreements());
        assert_eq!(agreed, usize::from(LASTING) + 1 + PASSING);
    });
}

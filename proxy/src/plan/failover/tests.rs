//! A planner under made-up traffic, with a clock of the test's own.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use portolan_common::cache::View;
use portolan_common::model::Protocol;
use proptest::collection::vec;
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::*;
use crate::plan::planner::Planner;
use crate::plan::testdata::{NODE, object, objects, seeded};
use crate::plan::{Backend, Plan};

const TICK: Duration = Duration::from_millis(200);
const ADDRESS: Address =
    Address { ip: std::net::IpAddr::V4(Ipv4Addr::new(10, 96, 0, 1)), protocol: Protocol::Tcp, port: 80 };

struct World {
    view: View,
    planner: Planner,
    now: Instant,
    random: StdRng,
    /// The last bytes of the addresses of the backends that answer nobody.
    dead: Vec<u8>,
}

/// Some clients: their connections a second, and the share of those that a live backend answers.
#[derive(Clone, Copy)]
enum Clients {
    Known(f64, f64),
    Other(f64, f64),
    /// Known ones that stick to this backend while it is listed, and otherwise to the first. They draw while it is doubted.
    Sticky(f64, u8),
}
use Clients::{Known, Other, Sticky};

fn host(backend: SocketAddr) -> u8 {
    let SocketAddr::V4(backend) = backend else { unreachable!() };
    backend.ip().octets()[3]
}

impl World {
    fn new(backends: u8, affinity: bool) -> Self {
        let endpoints = Vec::from_iter((1..=backends).map(|host| json!({"addresses": [format!("10.244.0.{host}")]})));
        let list = json!({"kind": "List", "items": [
            {"kind": "Service", "metadata": {"namespace": "shop", "name": "web"}, "spec": {
                "clusterIP": ADDRESS.ip, "ports": [{"port": 80}], "sessionAffinity": affinity.then_some("ClientIP"),
            }},
            {"kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"port": 8080}], "endpoints": endpoints,
             "metadata": {"namespace": "shop", "name": "web", "labels": {"kubernetes.io/service-name": "web"}}},
        ]});
        Self::of(objects(&list.to_string()).into_iter().collect())
    }

    fn of(view: View) -> Self {
        let mut planner = Planner::default();
        planner.update(&view, view.services().map(|service| service.spec.key.clone()));
        Self { view, planner, now: Instant::now(), random: StdRng::seed_from_u64(7), dead: Vec::new() }
    }

    fn plan(&self) -> Arc<Plan> {
        self.planner.plans()[&ADDRESS].clone()
    }

    fn listed(&self) -> Vec<u8> {
        self.plan().cluster.iter().map(|backend| host(backend.socket())).collect()
    }

    fn ejections(&self) -> u64 {
        self.planner.judge().ejections
    }

    fn report(&mut self, evidence: &Evidence) {
        self.now += TICK;
        let stale = self.planner.weigh(self.now, evidence, &FailoverConfig::default());
        self.planner.update(&self.view, stale);
    }

    /// Gives how many attempts met a dead backend.
    fn tick(&mut self, traffic: &[Clients]) -> usize {
        let (plan, mut counts, mut wasted) = (self.plan(), HashMap::<_, Counts>::default(), 0);
        for clients in traffic {
            let (Known(rate, _) | Other(rate, _) | Sticky(rate, _)) = *clients;
            for _ in 0..(rate * TICK.as_secs_f64() + self.random.random::<f64>()) as usize {
                let mut list = plan.cluster.iter().map(|backend| backend.socket());
                let (backend, answered) = match *clients {
                    Sticky(_, own) => match list.clone().find(|it| host(*it) == own).or(list.clone().next()) {
                        Some(own) if !plan.failover.doubted.contains(&own) => (Some(own), 1.0),
                        _ => (list.nth(self.random.random_range(..plan.cluster.len())), 1.0),
                    },
                    Known(_, share) | Other(_, share) => {
                        (list.nth(self.random.random_range(..plan.cluster.len())), share)
                    }
                };
                let (is_dead, counts) =
                    (self.dead.contains(&host(backend.unwrap())), counts.entry(backend.unwrap()).or_default());
                *if matches!(clients, Other(..)) { &mut counts.other_tries } else { &mut counts.known_tries } += 1;
                counts.answers += u64::from(!is_dead && self.random.random_bool(answered));
                wasted += usize::from(is_dead);
            }
        }
        self.report(&[(ADDRESS, counts)].into_iter().collect());
        wasted
    }

    fn run(&mut self, seconds: u32, traffic: &[Clients]) -> usize {
        (0..seconds * 5).map(|_| self.tick(traffic)).sum()
    }

    /// How many seconds it takes.
    #[track_caller]
    fn until(&mut self, traffic: &[Clients], is_done: impl Fn(&Self) -> bool) -> f64 {
        let ticks = (1..10_000).find(|_| (self.tick(traffic), is_done(self)).1);
        f64::from(ticks.unwrap()) * TICK.as_secs_f64()
    }
}

#[test]
fn a_dead_backend_goes_within_2_seconds_takes_a_trickle_and_returns_within_6() {
    let (mut world, traffic) = (World::new(3, false), [Known(50.0, 1.0)]);
    for round in 1..=100 {
        world.dead = vec![2];
        assert!((1.0..=1.6).contains(&world.until(&traffic, |world| world.listed() == [1, 3])));
        assert!((10..60).contains(&world.run(60, &traffic)), "of 3000");
        world.dead.clear();
        assert!(world.until(&traffic, |world| world.planner.judge().readmissions == round) < 6.0);
        assert_eq!((world.listed(), world.ejections()), (vec![1, 2, 3], round));
    }
}

#[test]
fn most_backends_may_die_at_once_and_little_traffic_is_enough() {
    let mut world = World::new(10, false);
    world.dead = (2..=10).collect();
    assert!(world.until(&[Known(50.0, 1.0)], |world| world.ejections() == 9) < 4.0);

    let mut world = World::new(3, false);
    world.dead = vec![1];
    assert!(world.until(&[Known(0.2, 1.0)], |world| world.ejections() == 1) < 180.0);
}

#[test]
fn packet_loss_ejects_nobody_at_any_rate() {
    for (backends, rate) in [(2, 1.0), (3, 5.0), (3, 50.0), (50, 50.0)] {
        let mut world = World::new(backends, false);
        world.run(3600, &[Known(rate, 0.98)]);
        assert_eq!(world.ejections(), 0, "{backends} backends, {rate} a second");
    }
}

#[test]
fn a_denied_client_ejects_nobody_and_hides_no_death() {
    for (backends, affinity, allowed) in [(2, false, 0.5), (3, false, 20.0), (30, false, 5.0), (3, true, 0.5)] {
        let (mut world, traffic) = (World::new(backends, affinity), [Other(50.0, 0.0), Known(allowed, 1.0)]);
        world.run(1800, &traffic);
        assert_eq!(world.ejections(), 0, "{backends} backends, {allowed} a second");
        world.dead = vec![2];
        // Under affinity, the evidence lapses between such rare attempts, and clients merely draw again.
        let is_avoided = |world: &World| affinity && !world.plan().failover.doubted.is_empty();
        world.until(&traffic, |world| is_avoided(world) || !world.listed().contains(&2));
    }
}

#[test]
fn a_client_that_was_allowed_until_now_ejects_nobody() {
    for (backends, denied, allowed) in [(2, 50.0, 1.0), (3, 50.0, 0.0), (3, 1.0, 1.0), (3, 50.0, 50.0), (10, 50.0, 5.0)]
    {
        let mut world = World::new(backends, false);
        world.run(600, &[Known(denied, 0.0), Known(allowed, 1.0)]);
        assert_eq!(world.ejections(), 0, "{backends} backends, {denied} and {allowed} a second");
    }
}

#[test]
fn clients_that_never_return_need_more_evidence() {
    let mut world = World::new(3, false);
    world.dead = vec![3];
    assert!((5.0..15.0).contains(&world.until(&[Other(5.0, 1.0)], |world| world.listed() == [1, 2])));
}

#[test]
fn an_outage_of_all_backends_ejects_none_and_frees_those_that_were_ejected() {
    for traffic in [&[Known(50.0, 1.0)][..], &[Sticky(20.0, 1), Sticky(20.0, 2), Sticky(20.0, 3)]] {
        let mut world = World::new(3, traffic.len() > 1);
        for back in [vec![2, 3], vec![]] {
            world.dead = vec![1, 2, 3];
            world.run(10, traffic);
            world.dead = back;
            world.tick(traffic);
            assert_eq!((world.ejections(), world.listed()), (0, vec![1, 2, 3]));
        }
        world.dead = vec![1];
        world.until(traffic, |world| world.listed() == [2, 3]);
        world.dead = vec![1, 2, 3];
        assert!(world.until(traffic, |world| world.listed() == [1, 2, 3]) < 2.0);
    }
}

#[test]
fn clients_with_affinity_find_a_live_backend_that_nobody_uses() {
    for traffic in [&[Sticky(20.0, 1)][..], &[Sticky(20.0, 1), Sticky(20.0, 2)]] {
        let mut world = World::new(3, true);
        world.run(5, &[Other(10.0, 0.0)]);
        world.dead = vec![1, 2];
        assert!(world.until(traffic, |world| !world.listed().contains(&1)) < 4.0);
    }
}

#[test]
fn an_outage_of_the_network_costs_a_lone_client_no_affinity() {
    let (mut world, traffic) = (World::new(3, true), [Sticky(5.0, 1)]);
    for seconds in [1, 2, 3, 10, 30].repeat(20) {
        world.dead = vec![1, 2, 3];
        world.run(seconds, &traffic);
        world.dead.clear();
        world.run(10, &traffic);
        assert_eq!((world.ejections(), world.plan().failover.doubted.len()), (0, 0), "after {seconds} s");
    }
}

#[test]
fn a_denied_client_casts_doubt_only_while_it_tries_and_never_on_affinity() {
    let mut world = World::new(2, true);
    let doubts = |world: &World| world.planner.judge().verdicts(ADDRESS).map_or(0, |it| it.standings.len());
    world.run(3, &[Other(50.0, 0.0)]);
    assert_eq!((doubts(&world), world.plan().failover.doubted.len()), (2, 0));
    assert_eq!(world.until(&[], |world| doubts(world) == 0), 5.0);
}

#[test]
fn a_distant_backend_is_ejected_only_once() {
    let mut world = World::new(2, false);
    let [near, far] = [0, 1].map(|index| world.plan().cluster[index].socket());
    let mut under_way = std::collections::VecDeque::from([0; 8]);
    for _ in 0..1500 {
        let known_tries = if world.listed().contains(&2) { 5 } else { 0 };
        under_way.push_back(known_tries);
        let late = Counts { known_tries, answers: under_way.pop_front().unwrap(), ..Counts::default() };
        let prompt = Counts { known_tries: 5, answers: 5, ..Counts::default() };
        let counts = [(near, prompt), (far, late)].into_iter().filter(|(_, it)| *it != Counts::default());
        world.report(&[(ADDRESS, counts.collect())].into_iter().collect());
    }
    assert_eq!((world.ejections(), world.listed()), (1, vec![1, 2]));
}

#[test]
fn an_ejected_backend_that_nobody_tries_is_forgotten() {
    let mut world = World::new(2, false);
    world.dead = vec![1];
    world.until(&[Known(50.0, 1.0)], |world| world.listed() == [2]);
    assert!(!world.plan().keeps(world.plan().failover.ejected[0].socket()), "unanswered attempts must move");
    assert_eq!(world.until(&[], |world| world.listed() == [1, 2]), 5.0);
    assert_eq!(world.until(&[], |world| !world.plan().failover.is_suspected), 129.8);
    assert_eq!(world.planner.judge().verdicts(ADDRESS), None);
}

#[test]
fn refusals_are_passed_on_once_every_backend_has_refused() {
    let mut world = World::new(2, false);
    let (refused, answered) =
        (Counts { other_tries: 1, refusals: 1, ..Counts::default() }, Counts { answers: 1, ..Counts::default() });
    let steps = [(0, refused), (1, refused), (0, answered)].map(|(index, counts)| {
        let backend = world.plan().cluster[index].socket();
        world.report(&[(ADDRESS, [(backend, counts)].into_iter().collect())].into_iter().collect());
        world.plan().failover.refusals[0]
    });
    assert_eq!(steps, [Refusals::RetriedWhileAnswering, Refusals::PassedOn, Refusals::RetriedWhileAnswering]);
}

fn sockets(list: &[Backend]) -> Vec<SocketAddr> {
    list.iter().map(|backend| backend.socket()).collect()
}

#[test]
fn no_evidence_ever_empties_a_list_or_leads_off_the_node() {
    let ejections = std::cell::Cell::new(0);
    // Each step has the cluster as it is then, and a bit for each address that is dead.
    let steps = vec((proptest::option::weighted(0.3, object()), any::<u16>(), 1..12u32), 1..12);
    proptest!(seeded(400), |(mut cluster in vec(object(), 15..40), steps in steps)| {
        cluster.extend(objects(&json!({"kind": "Node", "metadata": {"name": NODE}}).to_string()));
        let mut world = World::of(View::default());
        for (change, dead, ticks) in steps {
            cluster.extend(change);
            let old = std::mem::replace(&mut world.view, cluster.iter().cloned().collect());
            world.planner.update(&world.view, old.services().chain(world.view.services()).map(|it| it.spec.key.clone()));
            let unjudged = World::of(world.view.clone()).planner;
            for _ in 0..ticks {
                let counts = |backend: SocketAddr| {
                    let is_dead = dead >> (backend.ip().to_string().bytes().last().unwrap() % 16) & 1 == 1;
                    (backend, Counts { known_tries: 9, answers: if is_dead { 0 } else { 9 }, ..Counts::default() })
                };
                let tried = |plan: &Plan| sockets(&plan.cluster).into_iter().chain(sockets(&plan.local)).map(counts).collect();
                world.report(&world.planner.plans().values().map(|plan| (plan.address, tried(plan))).collect());
                for (address, plain) in unjudged.plans() {
                    let plan = &world.planner.plans()[address];
                    prop_assert_eq!(plan.cluster.is_empty(), plain.cluster.is_empty());
                    prop_assert_eq!(plan.local.is_empty(), plain.local.is_empty());
                    prop_assert!(plan.local.iter().all(|backend| plain.local.contains(backend)));
                    prop_assert!(sockets(&plan.cluster).into_iter().all(|backend| plain.keeps(backend)));
                    prop_assert!(!sockets(&plain.cluster).into_iter().any(|backend| plan.has_lost(backend)));
                    prop_assert!(address.protocol != Protocol::Udp || plan == plain);
                }
            }
        }
        ejections.set(ejections.get() + world.ejections());
    });
    assert!(ejections.get() > 300, "{ejections:?} ejections show too little");
}

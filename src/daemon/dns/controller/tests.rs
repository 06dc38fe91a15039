//! The controller's decisions and timers. The lab's tests cover real sockets, routes and rules.

use std::net::{IpAddr, Ipv4Addr};

use tempfile::TempDir;
use tokio::time::sleep;

use super::*;
use crate::daemon::part;
use crate::daemon::policies::testdata::Cluster;
use crate::daemon::state::Readiness;
use crate::daemon::state::testdata::{OLD_POD, REMOTE_POD, binding, pod};

const CLUSTER_DNS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));
/// Shorter than any of the controller's timers.
const MOMENT: Duration = Duration::from_millis(1);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Kernel {
    answering: Vec<IpAddr>,
    binds: usize,
    fault: Option<String>,
    is_leaving: bool,
    route_lost: bool,
    lacks_rules: bool,
    /// Each way that was written.
    ways: Vec<Way>,
}

type SharedKernel = Arc<parking_lot::Mutex<Kernel>>;

impl Bind for SharedKernel {
    fn bind(&mut self, Wanted { config, binding, paths, .. }: &Wanted) -> Bound {
        let kernel = &mut *self.lock();
        kernel.ways.extend(paths.iter().map(|path| path.way));
        (kernel.answering, kernel.binds, kernel.route_lost) = (binding.addresses.clone(), kernel.binds + 1, false);
        let addresses = binding.addresses.iter().map(|ip| SocketAddr::new(*ip, config.dns.port)).collect();
        Bound { addresses, fault: kernel.fault.clone(), is_leaving: kernel.is_leaving, has_rules: !kernel.lacks_rules }
    }

    fn has_drifted(&mut self) -> bool {
        self.lock().route_lost
    }

    fn pause(&mut self) {
        self.lock().answering.clear();
    }

    fn release(&mut self) {}
}

struct Node {
    kernel: SharedKernel,
    policies: Publisher<Option<Policies>>,
    pods: Publisher<Vec<DnsPod>>,
    config: Publisher<Arc<Config>>,
    binding: Publisher<DnsBinding>,
    state: Subscriber<DnsState>,
    readiness: Readiness,
    switch: Switch,
}

/// A DNS Service with ready pods.
fn live() -> DnsBinding {
    binding(&[REMOTE_POD])
}

impl Node {
    async fn start(folder: &TempDir, cluster: Cluster, binding: DnsBinding) -> Self {
        let ((switch, switched), state) = (part::switch(), Publisher::default());
        let node = Self {
            kernel: SharedKernel::default(),
            policies: Publisher::new(Some(cluster.policies())),
            pods: Publisher::default(),
            config: Publisher::default(),
            binding: Publisher::new(binding),
            state: state.subscribe(),
            readiness: Readiness::default(),
            switch,
        };
        let handles = Handles {
            config: node.config.subscribe(),
            binding: node.binding.subscribe(),
            proxy: Publisher::default().subscribe(),
            leadership: Publisher::default().subscribe(),
            stopping: Publisher::default().subscribe(),
            pods: node.pods.subscribe(),
            serving_pods: part::switch().0,
            policies: node.policies.subscribe(),
            watching_policies: part::switch().0,
            state_dir: StateDir::open(folder.path()).unwrap(),
            state,
            condition: node.readiness.register("DNS"),
        };
        tokio::spawn(DnsController::new(node.kernel.clone(), handles).run(switched));
        node.switch.on().await;
        sleep(MOMENT).await;
        node
    }

    fn answers(&self) -> bool {
        self.kernel.lock().answering == [CLUSTER_DNS]
    }

    async fn configure(&self, yaml: &str) {
        self.config.set(Arc::new(Config::parse(yaml).unwrap()));
        sleep(TICK).await;
    }
}

#[tokio::test(start_paused = true)]
async fn it_binds_before_the_first_view_but_is_ready_only_with_it() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, DnsBinding { synced: false, ..live() }).await;
    assert!(node.answers());
    assert_eq!(node.readiness.waiting_for(), ["DNS is waiting for the cache"]);
    node.binding.set(live());
    sleep(MOMENT).await;
    assert!(node.readiness.is_ready());
    assert_eq!(node.state.get().addresses, [SocketAddr::new(CLUSTER_DNS, 53)]);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(node.kernel.lock().binds, 2, "nothing is written while nothing changes");
}

#[tokio::test(start_paused = true)]
async fn dns_is_left_to_its_pods_for_as_long_as_a_policy_confines_it_to_them() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithConfiningPolicy, live()).await;
    assert!(!node.answers() && node.readiness.is_ready());
    assert!(node.state.get().declined.unwrap().contains("shop/dns-to-pods"));
    for (cluster, answers) in [(Cluster::WithoutPolicies, true), (Cluster::WithConfiningPolicy, false)] {
        node.policies.set(Some(cluster.policies()));
        sleep(MOMENT).await;
        assert_eq!((node.answers(), node.state.get().declined.is_none()), (answers, answers));
    }
    for settings in ["dns: {intercept: always}", "dns: {via: pod}"] {
        node.configure(settings).await;
        assert_eq!((node.answers(), node.state.get().declined), (true, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_start_waits_for_the_policies_but_not_for_ever() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, DnsBinding { synced: false, ..live() }).await;
    node.policies.set(None);
    node.binding.set(live());
    sleep(POLICY_WAIT - TICK).await;
    assert!(!node.readiness.is_ready());
    sleep(2 * TICK).await;
    assert!(node.readiness.is_ready() && node.state.get().declined.unwrap().contains("has not answered"));
}

#[tokio::test(start_paused = true)]
async fn the_rules_follow_this_nodes_pod_at_once_and_not_other_nodes_pods() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, binding(&[OLD_POD, REMOTE_POD])).await;
    node.pods.set(vec![pod(OLD_POD)]);
    node.configure("dns: {via: pod}").await;
    node.binding.set(binding(&[OLD_POD, REMOTE_POD, "10.244.3.5"]));
    sleep(MOMENT).await;
    node.pods.set(Vec::new());
    sleep(MOMENT).await;
    let to_pod = Way::Pod { listener: pod(OLD_POD).listeners[0] };
    assert_eq!(node.kernel.lock().ways, [Way::Host, to_pod, Way::Endpoints]);

    node.kernel.lock().lacks_rules = true;
    node.pods.set(vec![pod(OLD_POD)]);
    sleep(MOMENT).await;
    assert_eq!(node.state.get().paths[0].to_string(), "10.96.0.10:53 goes to the host (any other way needs nftables)");
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_gives_the_pod_time_to_find_it() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, binding(&[])).await;
    node.configure("dns: {via: pod}").await;
    node.switch.off().await;
    node.kernel.lock().ways.clear();
    node.switch.on().await;
    sleep(POD_WAIT - MOMENT).await;
    node.pods.set(vec![pod(OLD_POD)]);
    sleep(TICK).await;
    assert!(matches!(node.kernel.lock().ways[..], [Way::Pod { .. }]));
}

#[tokio::test(start_paused = true)]
async fn policies_do_not_matter_without_dns_pods_to_leave_queries_to() {
    let folder = TempDir::new().unwrap();
    assert!(Node::start(&folder, Cluster::WithConfiningPolicy, binding(&[])).await.answers());
}

#[tokio::test(start_paused = true)]
async fn a_start_that_cannot_read_the_policies_goes_by_the_last_decision() {
    let folder = TempDir::new().unwrap();
    for (cluster, answers) in [
        (Cluster::Unreachable, false),
        (Cluster::WithoutPolicies, true),
        (Cluster::Unreachable, true),
        (Cluster::WithConfiningPolicy, false),
        (Cluster::Unreachable, false),
    ] {
        let node = Node::start(&folder, cluster, live()).await;
        assert_eq!(node.answers(), answers);
        node.switch.off().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_makes_it_unready_and_is_tried_again_at_every_tick() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, live()).await;
    node.kernel.lock().fault = Some("the port is taken".into());
    node.configure("dns: {port: 5353}").await;
    sleep(4 * TICK).await;
    assert_eq!((node.kernel.lock().binds, node.readiness.waiting_for()), (6, vec!["the port is taken".to_owned()]));
    node.kernel.lock().fault = None;
    sleep(TICK).await;
    assert!(node.readiness.is_ready());
}

#[tokio::test(start_paused = true)]
async fn it_comes_back_until_an_old_address_has_been_left() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, live()).await;
    node.kernel.lock().is_leaving = true;
    node.configure("dns: {ttl: 9s}").await;
    node.kernel.lock().is_leaving = false;
    sleep(10 * TICK).await;
    assert_eq!(node.kernel.lock().binds, 3);
}

#[tokio::test(start_paused = true)]
async fn a_lost_route_is_repaired_within_a_tick_and_counted() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, live()).await;
    node.kernel.lock().route_lost = true;
    sleep(TICK).await;
    assert_eq!((node.kernel.lock().route_lost, node.state.get().drift_repairs), (false, 1));
}

#[tokio::test(start_paused = true)]
async fn while_it_is_switched_off_it_answers_nowhere() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, live()).await;
    node.switch.off().await;
    assert!(!node.answers());
    node.binding.set(binding(&[]));
    sleep(HOUR).await;
    assert!(!node.answers());
    node.switch.on().await;
    sleep(MOMENT).await;
    assert!(node.answers());
}

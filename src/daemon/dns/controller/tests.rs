//! The controller's decisions and timers. The lab's tests cover real sockets, routes and rules.

use std::net::{IpAddr, Ipv4Addr};

use tempfile::TempDir;
use tokio::time::sleep;

use super::*;
use crate::daemon::part::{self, Switch};
use crate::daemon::policies::testdata::{Cluster, Policies};
use crate::daemon::state::Readiness;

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
}

type SharedKernel = Arc<parking_lot::Mutex<Kernel>>;

impl Bind for SharedKernel {
    fn bind(&mut self, config: &DnsConfig, binding: &DnsBinding) -> Bound {
        let kernel = &mut *self.lock();
        (kernel.answering, kernel.binds, kernel.route_lost) = (binding.addresses.clone(), kernel.binds + 1, false);
        let addresses = binding.addresses.iter().map(|ip| SocketAddr::new(*ip, config.port)).collect();
        Bound { addresses, fault: kernel.fault.clone(), is_leaving: kernel.is_leaving }
    }

    fn has_drifted(&mut self) -> bool {
        self.lock().route_lost
    }

    fn pause(&mut self) {
        self.lock().answering.clear();
    }
}

struct Node {
    kernel: SharedKernel,
    policies: Arc<Policies>,
    config: Publisher<Arc<Config>>,
    binding: Publisher<DnsBinding>,
    state: Subscriber<DnsState>,
    readiness: Readiness,
    switch: Switch,
}

/// A DNS Service with ready pods.
fn live() -> DnsBinding {
    DnsBinding { synced: true, live: true, addresses: vec![CLUSTER_DNS], has_pods: true, ..DnsBinding::default() }
}

impl Node {
    async fn start(folder: &TempDir, cluster: Cluster, binding: DnsBinding) -> Self {
        let ((switch, switched), state) = (part::switch(), Publisher::default());
        let node = Self {
            kernel: SharedKernel::default(),
            policies: Arc::new(Policies(cluster.into())),
            config: Publisher::default(),
            binding: Publisher::new(binding),
            state: state.subscribe(),
            readiness: Readiness::default(),
            switch,
        };
        let handles = Handles {
            config: node.config.subscribe(),
            binding: node.binding.subscribe(),
            policies: node.policies.clone(),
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
async fn a_confining_policy_leaves_dns_to_its_pods_until_a_later_look_finds_it_gone() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithConfiningPolicy, live()).await;
    assert!(!node.answers() && node.readiness.is_ready());
    assert!(node.state.get().declined.unwrap().contains("shop/dns-to-pods"));
    *node.policies.0.lock() = Cluster::WithoutPolicies;
    sleep(POLICY_RETRY - TICK).await;
    assert!(!node.answers());
    sleep(TICK).await;
    assert_eq!((node.answers(), node.state.get().declined), (true, None));
}

#[tokio::test(start_paused = true)]
async fn once_it_answers_only_the_settings_make_it_stop() {
    let folder = TempDir::new().unwrap();
    let node = Node::start(&folder, Cluster::WithoutPolicies, live()).await;
    *node.policies.0.lock() = Cluster::WithConfiningPolicy;
    node.configure("dns: {ttl: 9s}").await;
    assert!(node.answers());
    node.binding.set(DnsBinding { addresses: Vec::new(), ..live() });
    node.configure("dns: {intercept: never}").await;
    node.configure("dns: {intercept: auto}").await;
    node.binding.set(live());
    sleep(MOMENT).await;
    assert!(!node.answers());
    node.configure("dns: {intercept: always}").await;
    assert_eq!((node.answers(), node.state.get().declined), (true, None));
}

#[tokio::test(start_paused = true)]
async fn policies_do_not_matter_without_dns_pods_to_leave_queries_to() {
    let folder = TempDir::new().unwrap();
    assert!(
        Node::start(&folder, Cluster::WithConfiningPolicy, DnsBinding { has_pods: false, ..live() }).await.answers()
    );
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
    node.binding.set(DnsBinding { has_pods: false, ..live() });
    sleep(HOUR).await;
    assert!(!node.answers());
    node.switch.on().await;
    sleep(MOMENT).await;
    assert!(node.answers());
}

use std::fs;

use parking_lot::Mutex;
use portolan_common::cache::SharedView;
use portolan_common::config::Mode;
use tempfile::TempDir;

use super::*;
use crate::daemon::state::Subscriber;

/// What the node is like. The real guard is tested in the lab.
#[derive(Default)]
struct World {
    labels: Option<Labels>,
    has_no_view: bool,
    /// Settings with these TTLs are found harmful before they apply, and after.
    refused_ttl: Option<u64>,
    harmful_ttl: Option<u64>,
    is_broken_anyway: bool,
    checks: u32,
}

struct Scripted(Arc<Mutex<World>>, Subscriber<Arc<Config>>);

impl Guard for Scripted {
    type Baseline = ();

    async fn node_labels(&self) -> Option<Labels> {
        self.0.lock().labels.clone()
    }

    async fn started(&self) {}

    async fn before(&self, _: &Arc<Config>, edited: &Config) -> Result<(), Objection> {
        if self.0.lock().has_no_view {
            sleep(POLL / 10).await;
            return Err(Objection::NoView);
        }
        let world = &mut self.0.lock();
        world.checks += 1;
        if world.refused_ttl == Some(edited.dns.ttl.0.as_secs()) {
            Err(Objection::Harmful("it is bad".into()))
        } else {
            Ok(())
        }
    }

    async fn after(&self, (): &()) -> Option<String> {
        let world = self.0.lock();
        (world.is_broken_anyway || world.harmful_ttl == Some(self.1.get().dns.ttl.0.as_secs()))
            .then(|| "it broke".into())
    }
}

struct Node {
    folder: TempDir,
    file: ConfigFile,
    config: Subscriber<Arc<Config>>,
    state: Subscriber<ConfigFileState>,
    readiness: Readiness,
    condition: Condition,
    world: Arc<Mutex<World>>,
    _tasks: Tasks,
}

impl Node {
    async fn start(text: &str, dns: Option<Server>) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.yaml"), text).unwrap();
        Self::start_in(folder, dns, World::default()).await
    }

    /// Returns halfway between two readings, so that each later `POLL` holds exactly one.
    async fn start_in(folder: TempDir, dns: Option<Server>, world: World) -> Self {
        let file = ConfigFile::new(&folder.path().join("config.yaml"), folder.path());
        let mut start = Start::load(Some(file.clone()), |_| Ok(())).unwrap();
        start.apply_overrides(None, |_| Ok(())).await;
        start.hold_unchecked(|_| Ok(()));
        let (config, state) = (Publisher::new(Arc::new(start.config)), Publisher::new(start.state));
        let (mut tasks, readiness, world) = (Tasks::new(), Readiness::default(), Arc::new(Mutex::new(world)));
        let (subscribers, condition) = ((config.subscribe(), state.subscribe()), readiness.register("the proxy"));
        let (following, guard) = (start.following.unwrap(), Scripted(world.clone(), config.subscribe()));
        spawn(
            &mut tasks,
            Handles { following, dns: dns.map(Arc::new), guard, readiness: readiness.clone(), config, state },
        );
        sleep(POLL * 3 / 2).await;
        Self { folder, file, config: subscribers.0, state: subscribers.1, readiness, condition, world, _tasks: tasks }
    }

    /// Once its settings have been kept as good.
    async fn restart(self, text: &str, world: World) -> Self {
        self.condition.met();
        sleep(2 * SETTLE).await;
        self.write(text, 0).await;
        drop(self._tasks);
        let node = Self::start_in(self.folder, None, world).await;
        node.condition.met();
        node
    }

    fn fault(&self) -> String {
        self.state.get().fault.unwrap_or_default()
    }

    async fn write(&self, text: &str, readings: u32) {
        fs::write(self.folder.path().join("config.yaml"), text).unwrap();
        sleep(readings * POLL).await;
    }

    fn ttl(&self) -> u64 {
        self.config.get().dns.ttl.0.as_secs()
    }

    /// What a start would use if the file were broken now.
    async fn last_good(&self) -> Option<Config> {
        self.write("dns: [", 0).await;
        self.file.load(|_| Ok(())).ok().map(|(last, _)| last.config)
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_applies_once_two_readings_agree() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    node.write("dns: {ttl: 2s}", 1).await;
    node.write("dns: {ttl: 3s}", 1).await;
    assert_eq!(node.ttl(), 1);
    sleep(POLL).await;
    assert_eq!(node.ttl(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_changes_no_setting_wakes_nobody() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    let before = node.config.get();
    node.write("# a comment\ndns:\n  ttl: 1000ms\n", 4).await;
    assert!(Arc::ptr_eq(&before, &node.config.get()));
}

#[tokio::test(start_paused = true)]
async fn a_broken_emptied_or_missing_file_changes_nothing_and_is_reported_until_it_is_good() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    let expect_fault = |cause| {
        let fault = node.state.get().fault.unwrap();
        assert!(fault.contains(cause) && node.ttl() == 1, "{fault}");
    };
    node.write("dns: {ttl: 2s, tll: 2s}", 2).await;
    expect_fault("line 1: dns.tll: unknown key");
    node.write("", 2).await;
    expect_fault("it has become empty");
    fs::remove_file(node.folder.path().join("config.yaml")).unwrap();
    sleep(2 * POLL).await;
    expect_fault("cannot be read");
    node.write("dns: {ttl: 1s}", 2).await;
    assert_eq!(node.fault(), "");
}

#[tokio::test(start_paused = true)]
async fn settings_that_dns_refuses_apply_nowhere() {
    let text = "dns: {ttl: 1s, forward: false}";
    let server = Server::start(&Config::parse(text).unwrap(), SharedView::default()).unwrap();
    let node = Node::start(text, Some(server)).await;
    node.write("dns: {ttl: 2s, upstreams: ['tls://127.0.0.1#dns.test'], caFile: /proc/none}", 2).await;
    assert!(node.state.get().fault.unwrap().starts_with("dns.caFile: no certificate"));
    assert_eq!(node.ttl(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_needs_a_restart_waits_and_is_named_while_the_rest_applies() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    node.write("dns: {ttl: 2s, threads: 3}\nproxy: {mode: ipvs}", 2).await;
    assert_eq!((node.ttl(), node.config.get().proxy.mode), (2, Mode::Auto));
    let warning = node.state.get().restart_warning().unwrap();
    assert_eq!(warning, "a change of dns.threads, proxy.mode takes effect only after a restart");
    node.write("dns: {ttl: 2s}", 4).await;
    assert_eq!(node.state.get().restart_warning(), None);
}

#[tokio::test(start_paused = true)]
async fn only_settings_that_were_in_force_while_ready_are_kept_as_the_last_good_ones() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    assert_eq!(node.last_good().await, None);
    node.condition.met();
    node.write("dns: {ttl: 2s}\nproxy: {mode: ipvs}", 5).await;
    let good = Config::parse("dns: {ttl: 2s}").ok();
    assert_eq!(node.last_good().await, good);
    node.condition.unmet("the kernel refuses");
    node.write("dns: {ttl: 3s}", 4).await;
    assert_eq!((node.ttl(), node.last_good().await), (3, good));
}

#[tokio::test(start_paused = true)]
async fn a_refused_edit_never_applies_and_is_checked_again_now_and_then() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    node.world.lock().refused_ttl = Some(2);
    let before = node.config.get();
    node.write("dns: {ttl: 2s}", 50).await;
    assert!(node.fault().ends_with(&format!("the edit is refused, because it is bad. {OVERRIDE}")), "{}", node.fault());
    assert!(Arc::ptr_eq(&before, &node.config.get()) && node.world.lock().checks == 1);
    node.world.lock().refused_ttl = None;
    sleep(RECHECK).await;
    assert_eq!((node.ttl(), node.fault()), (2, String::new()));
}

#[tokio::test(start_paused = true)]
async fn one_who_means_it_is_not_checked() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    *node.world.lock() = World { refused_ttl: Some(2), harmful_ttl: Some(2), ..World::default() };
    node.write("{dns: {ttl: 2s}, checkEdits: false}", 20).await;
    assert_eq!((node.ttl(), node.fault()), (2, String::new()));
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_does_harm_is_undone_for_good_and_never_kept() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    node.condition.met();
    node.world.lock().harmful_ttl = Some(2);
    node.write("dns: {ttl: 2s, threads: 3}", 2).await;
    assert_eq!(node.ttl(), 2);
    sleep(10 * RECHECK).await;
    assert!(node.fault().contains("the edit is undone, because once it applied, it broke"), "{}", node.fault());
    assert_eq!((node.ttl(), node.world.lock().checks, node.state.get().restart_warning()), (1, 1, None));
    assert_eq!(node.last_good().await, Config::parse("dns: {ttl: 1s}").ok());
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_was_not_to_blame_gets_another_chance() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    node.world.lock().is_broken_anyway = true;
    node.write("dns: {ttl: 2s}", 20).await;
    assert_eq!(node.ttl(), 1);
    node.world.lock().is_broken_anyway = false;
    sleep(2 * RECHECK).await;
    assert_eq!((node.ttl(), node.fault()), (2, String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_restart_brings_in_no_part_of_a_refused_edit_but_its_restart_keys() {
    let good = "nodeOverrides: [{name: good, nodeSelector: {a: b}, settings: {dns: {ttl: 1s}}}]";
    let bad = "{proxy: {masqueradeAll: true}, nodeOverrides: [{name: bad, nodeSelector: {a: b}, settings: {dns: {ttl: 2s, threads: 3}}}]}";
    let node = Node::start(good, None).await;
    node.world.lock().labels = Some([("a".into(), "b".into())].into());
    let node = node.restart(bad, World { has_no_view: true, refused_ttl: Some(2), ..World::default() }).await;
    assert!(node.fault().contains("cannot be checked until the cluster's objects are known"), "{}", node.fault());
    node.world.lock().has_no_view = false;
    sleep(2 * POLL).await;
    assert!(node.readiness.is_ready() && node.fault().contains("refused"));
    assert_eq!(Ok(Config::clone(&node.config.get())), Config::parse("dns: {ttl: 1s, threads: 3}"));
    assert_eq!(node.state.get().overrides, ["good"]);
}

#[tokio::test(start_paused = true)]
async fn a_restart_with_a_good_edit_is_ready_once_that_has_been_seen_to_work() {
    let node = Node::start("dns: {ttl: 1s}", None).await.restart("dns: {ttl: 3s}", World::default()).await;
    assert_eq!((node.ttl(), node.readiness.is_ready()), (3, false));
    sleep(SETTLE).await;
    assert_eq!((node.readiness.is_ready(), node.fault()), (true, String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_restart_does_not_try_an_undone_edit_again_and_another_edit_does() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    node.condition.met();
    node.world.lock().harmful_ttl = Some(2);
    node.write("dns: {ttl: 2s}", 20).await;
    let node = node.restart("dns: {ttl: 2s}", World::default()).await;
    sleep(10 * RECHECK).await;
    assert!(node.readiness.is_ready() && node.fault().contains("the edit is undone"), "{}", node.fault());
    assert_eq!((node.ttl(), node.world.lock().checks), (1, 0));
    node.write("dns: {ttl: 2s} # The firewall is open now.", 6).await;
    assert_eq!((node.ttl(), node.fault()), (2, String::new()));
}

#[tokio::test(start_paused = true)]
async fn shared_settings_that_an_override_replaces_need_not_be_usable() {
    let folder = TempDir::new().unwrap();
    let text = "{dns: {ttl: 1s}, nodeOverrides: [{name: a, nodeSelector: {a: b}, settings: {dns: {ttl: 2s}}}]}";
    fs::write(folder.path().join("config.yaml"), text).unwrap();
    let file = ConfigFile::new(&folder.path().join("config.yaml"), folder.path());
    file.keep_labels(&[("a".into(), "b".into())].into());
    let usable = |config: &Config| (config.dns.ttl.0.as_secs() == 2).then_some(()).ok_or("unusable".to_owned());
    let mut start = Start::load(Some(file), usable).unwrap();
    start.apply_overrides(None, usable).await;
    assert_eq!((start.config.dns.ttl.0.as_secs(), start.state.fault), (2, None));
}

#[tokio::test(start_paused = true)]
async fn an_override_follows_the_nodes_labels_and_a_restart_remembers_them() {
    let text = "nodeOverrides: [{name: a, nodeSelector: {pool: a}, settings: {dns: {ttl: 2s}, proxy: {mode: ipvs}}}]";
    let node = Node::start(text, None).await;
    node.world.lock().labels = Some([("pool".into(), "a".into())].into());
    sleep(POLL).await;
    assert_eq!(
        (node.ttl(), node.config.get().proxy.mode, node.state.get().overrides),
        (2, Mode::Auto, vec!["a".into()])
    );

    let node = node.restart(text, World::default()).await;
    assert_eq!((node.ttl(), node.config.get().proxy.mode, node.state.get().restart_warning()), (2, Mode::Ipvs, None));
    node.world.lock().labels = Some(Labels::new());
    sleep(POLL).await;
    assert_eq!((node.ttl(), node.state.get().overrides), (5, Vec::new()));
}

use std::fs;

use portolan_common::cache::SharedView;
use portolan_common::config::Mode;
use tempfile::TempDir;
use tokio::time::sleep;

use super::*;
use crate::daemon::state::{Condition, Subscriber};

struct Node {
    folder: TempDir,
    file: ConfigFile,
    config: Subscriber<Arc<Config>>,
    state: Subscriber<ConfigFileState>,
    condition: Condition,
    _tasks: Tasks,
}

impl Node {
    /// Returns halfway between two readings, so that each later `POLL` holds exactly one.
    async fn start(text: &str, dns: Option<Server>) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.yaml"), text).unwrap();
        let file = ConfigFile::new(&folder.path().join("config.yaml"), folder.path());
        let (config, state) = (Publisher::new(Arc::new(Config::parse(text).unwrap())), Publisher::default());
        let (mut tasks, readiness) = (Tasks::new(), Readiness::default());
        let (subscribers, condition) = ((config.subscribe(), state.subscribe()), readiness.register("the proxy"));
        spawn(&mut tasks, Handles { file: file.clone(), dns: dns.map(Arc::new), readiness, config, state });
        sleep(POLL * 3 / 2).await;
        Self { folder, file, config: subscribers.0, state: subscribers.1, condition, _tasks: tasks }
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
        self.file.load(|_| Ok(())).ok().map(|(config, _)| config)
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
    assert_eq!(node.state.get(), ConfigFileState::default());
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
    node.write("dns: {ttl: 2s}", 2).await;
    assert_eq!(node.state.get().restart_warning(), None);
}

#[tokio::test(start_paused = true)]
async fn only_settings_that_were_in_force_while_ready_are_kept_as_the_last_good_ones() {
    let node = Node::start("dns: {ttl: 1s}", None).await;
    assert_eq!(node.last_good().await, None);
    node.condition.met();
    node.write("dns: {ttl: 2s}\nproxy: {mode: ipvs}", 2).await;
    let good = Config::parse("dns: {ttl: 2s}").ok();
    assert_eq!(node.last_good().await, good);
    node.condition.unmet("the kernel refuses");
    node.write("dns: {ttl: 3s}", 4).await;
    assert_eq!((node.ttl(), node.last_good().await), (3, good));
}

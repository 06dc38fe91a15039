//! The test plays the reconciler and the proxy thread.

use std::sync::mpsc as blocking;

use portolan_common::source::Manifest;
use tokio::time::sleep;

use super::*;
use crate::daemon::state::Readiness;

const MOMENT: Duration = Duration::from_millis(1);

struct Rig {
    updates: mpsc::UnboundedSender<Update>,
    generation: Generation,
    to_reconciler: mpsc::UnboundedReceiver<sync::Command>,
    to_thread: blocking::Receiver<Command>,
    from_thread: mpsc::Sender<Event>,
    config: Publisher<Arc<Config>>,
    dns: Publisher<DnsState>,
    state: Subscriber<ProxyState>,
    readiness: Readiness,
}

impl Rig {
    async fn start() -> Self {
        let ((commands, to_thread), (from_thread, events)) = (blocking::channel(), mpsc::channel(1));
        let ((reconciler, mut to_reconciler), readiness) = (sync::Handle::channel(), Readiness::default());
        let (state, health_checks, condition) = (Publisher::default(), Publisher::default(), readiness.register("it"));
        let outputs = Outputs { reconciler, state, health_checks, condition };
        let (config, dns, state) = (Publisher::default(), Publisher::default(), outputs.state.subscribe());
        let (mut thread, inputs) =
            (ProxyThread { commands: Arc::new(commands), events }, (config.subscribe(), dns.subscribe()));
        tokio::spawn(async move { run(&mut thread, inputs.0, inputs.1, &outputs).await });
        let Some(sync::Command::SetRole(Role::Proxy(updates))) = to_reconciler.recv().await else { panic!("no role") };
        let generation = Generation::default();
        Self { updates, generation, to_reconciler, to_thread, from_thread, config, dns, state, readiness }
    }

    fn change(&mut self, name: &str) {
        let dns = "{kind: Service, metadata: {namespace: kube-system, name: kube-dns}, spec: {clusterIP: 10.96.0.10}}";
        let view = Manifest::parse(dns, "node1").unwrap().objects.into_iter().collect();
        self.generation = self.generation.next();
        let changed = vec![ServiceKey::parse(&format!("shop/{name}")).unwrap()];
        assert!(self.updates.send(Update { view, changed, generation: self.generation }).is_ok());
    }

    /// The batch that the thread has been given within that time.
    async fn batch_within(&self, time: Duration) -> Option<Batch> {
        sleep(time).await;
        let mut batches = self.to_thread.try_iter().filter_map(|command| match command {
            Command::Sync(batch) => Some(batch),
            _ => None,
        });
        batches.next().inspect(|_| assert!(batches.next().is_none(), "two batches are under way"))
    }

    async fn finish(&self, batch: Batch, works: bool) {
        let error = portolan_proxy::Error { action: "cannot write".into(), cause: std::io::Error::other("busy") };
        let outcome = if works { Ok(None) } else { Err(error) };
        let event = Event::Synced { generation: batch.generation, took: MOMENT, outcome };
        assert!(self.from_thread.send(event).await.is_ok());
    }

    fn acknowledged(&mut self) -> Option<Generation> {
        match self.to_reconciler.try_recv() {
            Ok(sync::Command::Programmed(generation)) => Some(generation),
            _ => None,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_arrives_while_the_kernel_is_busy_is_merged_into_one_batch() {
    let mut rig = Rig::start().await;
    assert!(rig.batch_within(MOMENT).await.is_none(), "nothing is written before there is a view");
    rig.change("web");
    let (first, first_generation) = (rig.batch_within(MOMENT).await.unwrap(), rig.generation);
    ["cart", "web", "cart"].into_iter().for_each(|name| rig.change(name));
    assert!(rig.batch_within(LONGEST_PAUSE).await.is_none());
    assert_eq!((rig.acknowledged(), rig.readiness.is_ready()), (None, false));

    rig.finish(first, true).await;
    let second = rig.batch_within(MOMENT).await.unwrap();
    assert_eq!((rig.acknowledged(), rig.readiness.is_ready()), (Some(first_generation), true));
    assert_eq!((second.changed.len(), second.generation), (2, rig.generation));
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_is_tried_again_after_a_pause_that_doubles_up_to_five_seconds() {
    let mut rig = Rig::start().await;
    rig.change("web");
    let mut batch = rig.batch_within(MOMENT).await.unwrap();
    for pause in [20, 40, 80, 160, 320, 640, 1280, 2560, 5000, 5000].map(Duration::from_millis) {
        rig.finish(batch, false).await;
        assert!(rig.batch_within(pause - MOMENT).await.is_none(), "{pause:?}");
        batch = rig.batch_within(2 * MOMENT).await.unwrap();
    }
    assert_eq!((rig.acknowledged(), rig.readiness.waiting_for()), (None, vec!["cannot write: busy".to_owned()]));
    assert_eq!(rig.state.read(|state| state.sync_failures), 10);

    rig.finish(batch, false).await;
    assert!(rig.from_thread.send(Event::Drifted(Drift::Seen)).await.is_ok());
    assert!(rig.batch_within(MOMENT).await.is_some(), "another program's change ends the pause");
}

#[tokio::test(start_paused = true)]
async fn the_proxy_is_unhealthy_while_its_oldest_change_is_a_minute_late() {
    let mut rig = Rig::start().await;
    sleep(Duration::from_secs(1000)).await;
    assert!(rig.state.read(ProxyState::is_healthy));
    rig.change("web");
    rig.finish(rig.batch_within(Duration::from_secs(30)).await.unwrap(), false).await;
    let again = rig.batch_within(Duration::from_secs(29)).await.unwrap();
    assert!(rig.state.read(ProxyState::is_healthy));
    sleep(Duration::from_secs(1)).await;
    assert!(!rig.state.read(ProxyState::is_healthy));
    rig.finish(again, true).await;
    sleep(MOMENT).await;
    assert!(rig.state.read(ProxyState::is_healthy));
}

#[tokio::test(start_paused = true)]
async fn the_proxy_hears_where_dns_answers_whenever_that_changes() {
    let mut rig = Rig::start().await;
    rig.change("web");
    let dns_ports = async || {
        let batch = rig.batch_within(MOMENT).await.unwrap();
        let ports: Vec<_> = batch.dns.iter().map(|address| address.port).collect();
        rig.finish(batch, true).await;
        ports
    };
    assert_eq!(dns_ports().await, [53, 53]);
    rig.config.set(Arc::new(Config::parse("dns: {port: 5353}").unwrap()));
    assert_eq!(dns_ports().await, [5353, 5353]);
    rig.dns.update(|dns| dns.declined = Some("a policy".into()));
    assert!(dns_ports().await.is_empty());
    rig.dns.update(|dns| dns.drift_repairs += 1);
    assert!(rig.batch_within(MOMENT).await.is_none());
}

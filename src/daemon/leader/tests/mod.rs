//! Several leaders on one state directory, with its real lock and socket. Their parts only note when they run.

mod any_order;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;
use portolan_common::config::Mode;
use tempfile::TempDir;

use super::machine::{ASK_AGAIN, FIRST_PAUSE, GIVE_BACK_AFTER, RECLAIM_WITHIN, SPARES_KEPT, SPARES_KEPT_UNREADY};
use super::*;
use crate::admin::{self, Request};
use crate::daemon::listeners::Wildcard;
use crate::daemon::part;
use crate::daemon::state::Condition;

/// Time for whatever waits for no timer, or only for the lock.
const MOMENT: Duration = Duration::from_millis(150);
const HOUR: Duration = Duration::from_secs(3600);
const ANSWERING: [&str; 2] = ["dns", "http"];
const WRITING: [&str; 4] = ["control", "events", "proxy", "state_file"];
const LEADING: [&str; 6] = ["control", "dns", "events", "http", "proxy", "state_file"];

struct Daemon {
    running: Arc<Mutex<BTreeSet<&'static str>>>,
    leadership: Subscriber<Leadership>,
    proxy: Publisher<ProxyState>,
    view: SharedView,
    condition: Condition,
    listeners: Listeners,
    /// Dropping them is how a daemon dies.
    _tasks: Tasks,
}

impl Daemon {
    /// Its proxy has not chosen a mode yet, and takes `stopping` to stop.
    fn launch(folder: &TempDir, stopping: Duration) -> Self {
        Self::listening(folder, stopping, None)
    }

    /// Its DNS part listens on `address`, and notes that as if it were one more part.
    fn listening(folder: &TempDir, stopping: Duration, address: Option<SocketAddr>) -> Self {
        let listeners = Listeners::default();
        let (mut tasks, running) = (Tasks::new(), Arc::new(Mutex::new(BTreeSet::new())));
        let (to_leader, successors) = mpsc::channel(1);
        let mut part = |name: &'static str| {
            let (switch, mut switched) = part::switch();
            let (running, to_leader, socket) = (running.clone(), to_leader.clone(), folder.path().join(admin::SOCKET));
            let listeners = listeners.clone();
            tasks.spawn(async move {
                loop {
                    let work = async {
                        running.lock().insert(name);
                        while let ("dns", Some(address)) = (name, address) {
                            if let Ok(_listener) = listeners.tcp(address, Wildcard::OwnFamily) {
                                running.lock().insert("listening");
                                pending::<()>().await;
                            }
                            sleep(LOCK_POLL).await;
                        }
                        if name == "control" {
                            let (mut stream, _) = admin::listen(&socket)?.accept().await?;
                            assert!(matches!(admin::read_request(&mut stream).await?, Request::TakeOver));
                            to_leader.send(stream).await?;
                        }
                        Ok(())
                    };
                    let _stopping = switched.while_on(work).await.unwrap();
                    if name == "proxy" {
                        sleep(stopping).await;
                    }
                    running.lock().retain(|part| *part != name && (name, *part) != ("dns", "listening"));
                }
            });
            switch
        };
        let switches = Switches {
            dns: part("dns"),
            http: part("http"),
            proxy: part("proxy"),
            state_file: part("state_file"),
            events: part("events"),
            control: part("control"),
            kube_proxy: part("kube_proxy"),
        };
        let (readiness, state, proxy) = (Readiness::default(), Publisher::default(), Publisher::default());
        let (condition, leadership) = (readiness.register("the cache"), state.subscribe());
        let view = SharedView::default();
        let handles = Handles {
            state_dir: StateDir::open(folder.path()).unwrap(),
            listeners: listeners.clone(),
            readiness,
            view: view.clone(),
            proxy: proxy.subscribe(),
            switches,
            state,
        };
        spawn(&mut tasks, handles, successors);
        Self { running, leadership, proxy, view, condition, listeners, _tasks: tasks }
    }

    /// One that has found a mode, and would take another's place.
    async fn able(folder: &TempDir, stopping: Duration) -> Self {
        let daemon = Self::launch(folder, stopping);
        daemon.proxy.update(|proxy| (proxy.mode, proxy.can_take_over) = (Some(Mode::Nftables), true));
        sleep(MOMENT).await;
        daemon
    }

    async fn publish_view(&self) {
        self.view.publish(std::iter::empty().collect());
        sleep(MOMENT).await;
    }

    async fn become_ready(&self) {
        self.condition.met();
        self.publish_view().await;
    }

    fn work(&self) {
        self.view.publish(std::iter::empty().collect());
        self.proxy.update(|proxy| proxy.is_failing = false);
        self.condition.met();
    }

    fn fail(&self) {
        self.proxy.update(|proxy| proxy.is_failing = true);
        self.condition.unmet("the kernel refuses");
    }

    #[track_caller]
    fn expect(&self, leadership: Leadership, parts: &[&str]) {
        let running: Vec<_> = self.running.lock().iter().copied().collect();
        assert_eq!((self.leadership.get(), &running[..]), (leadership, parts));
    }
}

#[tokio::test(start_paused = true)]
async fn alone_it_leads_as_soon_as_it_has_a_mode_and_removes_kube_proxys_rules_only_when_ready() {
    let folder = TempDir::new().unwrap();
    let daemon = Daemon::launch(&folder, Duration::ZERO);
    sleep(HOUR).await;
    daemon.expect(Leadership::Starting, &[]);
    assert!(!StateDir::is_in_use(folder.path()));

    daemon.proxy.update(|proxy| proxy.mode = Some(Mode::Nftables));
    sleep(HOUR).await;
    daemon.expect(Leadership::Leading, &LEADING);
    assert!(StateDir::is_in_use(folder.path()));

    daemon.become_ready().await;
    daemon.expect(Leadership::Leading, &LEADING);
    sleep(SPARES_KEPT).await;
    assert!(daemon.running.lock().contains("kube_proxy"));
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_cannot_take_over_disturbs_nobody_and_leads_when_the_lock_falls_free() {
    let folder = TempDir::new().unwrap();
    let (old, new) = (Daemon::able(&folder, Duration::ZERO).await, Daemon::launch(&folder, Duration::ZERO));
    new.proxy.update(|proxy| proxy.mode = Some(Mode::Userspace));
    sleep(Duration::from_secs(60)).await;
    old.expect(Leadership::Leading, &LEADING);
    new.expect(Leadership::TakingOver, &[]);
    drop(old);
    sleep(MOMENT).await;
    new.expect(Leadership::Leading, &LEADING);
}

#[tokio::test(start_paused = true)]
async fn in_a_handover_the_two_never_both_write_and_one_always_answers() {
    let folder = TempDir::new().unwrap();
    let last_batch = Duration::from_secs(5);
    let old = Daemon::able(&folder, last_batch).await;
    let new = Daemon::able(&folder, Duration::ZERO).await;
    old.expect(Leadership::HandingOver, &["dns", "http", "proxy"]);
    new.expect(Leadership::TakingOver, &[]);

    sleep(last_batch + HOUR).await;
    old.expect(Leadership::HandingOver, &ANSWERING);
    new.expect(Leadership::Leading, &WRITING);

    new.publish_view().await;
    old.expect(Leadership::HandingOver, &ANSWERING);
    new.expect(Leadership::Leading, &["control", "dns", "events", "proxy", "state_file"]);

    new.become_ready().await;
    old.expect(Leadership::StandingBy, &[]);
    new.expect(Leadership::Leading, &LEADING);
}

#[tokio::test(start_paused = true)]
async fn the_predecessor_leads_again_whether_its_successor_dies_before_or_after_it_served() {
    let folder = TempDir::new().unwrap();
    let old = Daemon::able(&folder, Duration::ZERO).await;
    for serves in [false, true] {
        let new = Daemon::able(&folder, Duration::ZERO).await;
        if serves {
            new.become_ready().await;
        }
        assert_eq!(old.leadership.get(), if serves { Leadership::StandingBy } else { Leadership::HandingOver });
        drop(new);
        sleep(MOMENT).await;
        old.expect(Leadership::Leading, &LEADING);
    }
}

#[tokio::test(start_paused = true)]
async fn a_takeover_that_finds_no_control_socket_is_tried_again_every_second() {
    let folder = TempDir::new().unwrap();
    let old = Daemon::able(&folder, Duration::ZERO).await;
    let (socket, aside) = (folder.path().join(admin::SOCKET), folder.path().join("aside"));
    std::fs::rename(&socket, &aside).unwrap();
    let new = Daemon::able(&folder, Duration::ZERO).await;
    std::fs::rename(&aside, &socket).unwrap();
    sleep(ASK_AGAIN / 2).await;
    old.expect(Leadership::Leading, &LEADING);
    sleep(ASK_AGAIN / 2).await;
    new.expect(Leadership::Leading, &WRITING);
}

#[tokio::test(start_paused = true)]
async fn a_successor_gets_the_very_sockets_and_closes_those_that_it_does_not_claim() {
    let folder = TempDir::new().unwrap();
    let old = Daemon::able(&folder, Duration::ZERO).await;
    let open = |daemon: &Daemon, address| daemon.listeners.tcp(address, Wildcard::OwnFamily).unwrap();
    let sockets = [(); 2].map(|()| open(&old, (Ipv4Addr::LOCALHOST, 0).into()));
    let [claimed, unclaimed] = sockets.each_ref().map(|(socket, _)| socket.local_addr().unwrap());
    let queued = TcpStream::connect(claimed).unwrap();

    let new = Daemon::able(&folder, Duration::ZERO).await;
    drop((old, sockets));
    let (inherited, _entry) = open(&new, claimed);
    assert_eq!(inherited.accept().unwrap().1, queued.local_addr().unwrap());

    new.become_ready().await;
    assert!(TcpStream::connect(unclaimed).is_ok());
    sleep(SPARES_KEPT).await;
    assert!(TcpStream::connect(unclaimed).is_err() && TcpStream::connect(claimed).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_successor_that_cannot_write_gives_the_lead_back_and_tries_ever_more_seldom() {
    let folder = TempDir::new().unwrap();
    let (old, new) = (Daemon::able(&folder, Duration::ZERO).await, Daemon::able(&folder, Duration::ZERO).await);
    new.fail();
    for pause in [FIRST_PAUSE, 2 * FIRST_PAUSE, 4 * FIRST_PAUSE] {
        old.expect(Leadership::HandingOver, &ANSWERING);
        sleep(GIVE_BACK_AFTER + MOMENT).await;
        new.expect(Leadership::TakingOver, &[]);
        sleep(pause - 4 * MOMENT).await;
        old.expect(Leadership::Leading, &LEADING);
        sleep(4 * MOMENT).await;
    }
    new.work();
    sleep(MOMENT).await;
    old.expect(Leadership::StandingBy, &[]);
}

#[tokio::test(start_paused = true)]
async fn a_successor_whose_predecessor_ends_answers_at_once_and_has_nobody_to_give_the_lead_to() {
    let folder = TempDir::new().unwrap();
    let old = Daemon::able(&folder, Duration::ZERO).await;
    let _listener = old.listeners.tcp((Ipv4Addr::LOCALHOST, 0).into(), Wildcard::OwnFamily).unwrap();
    let new = Daemon::able(&folder, Duration::ZERO).await;
    new.fail();
    drop(old);
    sleep(MOMENT).await;
    assert_eq!(new.listeners.count(), 1);
    sleep(SPARES_KEPT_UNREADY).await;
    new.expect(Leadership::Leading, &LEADING);
    assert_eq!(new.listeners.count(), 0);
}

#[test]
fn a_successor_is_overdue_only_while_it_does_not_serve() {
    let (start, facts) =
        (Instant::now(), Facts { can_take_over: true, has_view: true, is_ready: true, cannot_write: false });
    let mut machine = Machine::new(start);
    machine.handle(Event::Locked, start);
    machine.handle(Event::SuccessorAsks, start);
    let duties = machine.duties(facts, start);
    assert_eq!((duties.successor_is_overdue, duties.until), (false, Some(start + OVERDUE_AFTER)));
    assert!(machine.duties(facts, start + OVERDUE_AFTER).successor_is_overdue);
    machine.handle(Event::SuccessorServes, start + HOUR);
    assert!(!machine.duties(facts, start + HOUR).successor_is_overdue);
}

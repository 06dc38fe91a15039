//! Up to three daemons start, die, become ready and fail in seeded random orders, often within a handover.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

const SAMPLE: Duration = Duration::from_millis(10);
/// A stranger that wins the lock has to wait until the others have let go of the address.
const LONGEST_GAP: Duration = RECLAIM_WITHIN.saturating_add(MOMENT);

struct Node {
    folder: TempDir,
    address: SocketAddr,
    daemons: [Option<Daemon>; 3],
    unserved_for: Duration,
    story: Vec<String>,
}

impl Node {
    fn act(&mut self, rng: &mut SmallRng) {
        let number = rng.random_range(0..3);
        let what = match (&self.daemons[number], rng.random_range(0..6)) {
            (None, _) => {
                let stopping = Duration::from_millis([0, 0, 5, 100][rng.random_range(0..4)]);
                let daemon = Daemon::listening(&self.folder, stopping, Some(self.address));
                daemon.proxy.update(|proxy| (proxy.mode, proxy.can_take_over) = (Some(Mode::Nftables), true));
                self.daemons[number] = Some(daemon);
                "starts"
            }
            (Some(_), 0 | 1) => self.daemons[number].take().map(|_| "dies").unwrap(),
            (Some(daemon), 2) => {
                daemon.view.publish(std::iter::empty().collect());
                "gets a view"
            }
            (Some(daemon), 3) => {
                daemon.fail();
                "cannot write"
            }
            (Some(daemon), _) => {
                daemon.work();
                "works"
            }
        };
        self.story.push(format!("{number} {what}"));
    }

    async fn watch(&mut self, time: Duration) {
        self.story.push(format!("{time:?}"));
        for _ in 0..time.as_millis() / SAMPLE.as_millis() {
            sleep(SAMPLE).await;
            assert!(self.running("proxy") <= 1, "two write at once, after {:?}", self.story);
            // The table is kept, or not, along with the listeners.
            let is_held = self.alive().any(|daemon| daemon.listeners.count() > 0);
            self.unserved_for =
                if is_held && self.running("listening") == 0 { self.unserved_for + SAMPLE } else { Duration::ZERO };
            assert!(self.unserved_for <= LONGEST_GAP, "the listener is held and not served, after {:?}", self.story);
        }
    }

    fn alive(&self) -> impl Iterator<Item = &Daemon> {
        self.daemons.iter().flatten()
    }

    fn running(&self, part: &str) -> usize {
        self.alive().filter(|daemon| daemon.running.lock().contains(part)).count()
    }
}

#[tokio::test(start_paused = true)]
async fn whoever_holds_a_listener_serves_it_and_in_the_end_one_daemon_leads() {
    for seed in 0..150 {
        let mut rng = SmallRng::seed_from_u64(seed);
        // No other test listens on this address, so the port stays free.
        let address = std::net::TcpListener::bind("127.0.12.1:0").unwrap().local_addr().unwrap();
        let (folder, daemons, story) = (TempDir::new().unwrap(), Default::default(), vec![format!("seed {seed}")]);
        let mut node = Node { folder, address, daemons, unserved_for: Duration::ZERO, story };
        for _ in 0..16 {
            node.act(&mut rng);
            let pause = [0, 0, 0, 10, 20, 100, 300, 1100, 2500][rng.random_range(0..9)];
            node.watch(Duration::from_millis(pause)).await;
            (0..rng.random_range(0..3)).for_each(|_| node.story.push("a turn".into()));
            for _ in node.story.iter().rev().take_while(|step| *step == "a turn") {
                tokio::task::yield_now().await;
            }
        }
        node.alive().for_each(Daemon::work);
        node.watch(Duration::from_secs(5)).await;

        let (one, story) = (node.alive().count().min(1), &node.story);
        assert_eq!(["proxy", "listening", "http"].map(|part| node.running(part)), [one; 3], "{story:?}");
        let holders = node.alive().filter(|daemon| daemon.listeners.count() > 0);
        let mut holders: Vec<_> = holders.map(|daemon| daemon.leadership.get()).collect();
        holders.retain(|it| *it != Leadership::Leading);
        assert!(matches!(holders[..], [] | [Leadership::StandingBy]), "{holders:?} hold listeners, after {story:?}");
    }
}

//! Gives the DNS server what it needs beside the view, and watches that only while it does: the node's Pods, and the
//! cluster set. A daemon that is about to take over does so too, so that it has them by then.

use std::sync::Arc;
use std::time::Duration;

use portolan_common::config::Config;
use portolan_common::model::Watched;
use portolan_common::source::Source;
use portolan_dnsd::Server;
use tokio::time::timeout;

use crate::daemon::part::Tasks;
use crate::daemon::state::Subscriber;

/// How often the server is asked whether it holds a client back.
const TICK: Duration = Duration::from_millis(500);

pub fn spawn(tasks: &mut Tasks, server: Arc<Server>, source: Arc<Source>, config: Subscriber<Arc<Config>>) {
    tasks.spawn(async move {
        // Beyond the settings that need them, Pods give names to the clients in the query log and in `status`.
        let wants_pods =
            |config: &Config| config.dns.needs_pods() || config.dns.query_log.enabled || !server.held_back().is_empty();
        tokio::join!(
            while_wanted(
                config.clone(),
                wants_pods,
                || source.watch_pods(|it| server.set_pods(it)),
                || {
                    server.set_pods(Watched::default());
                }
            ),
            while_wanted(
                config,
                |it| it.dns.multicluster,
                || source.watch_clusterset(|it| server.set_clusterset(it)),
                || {
                    server.set_clusterset(Watched::default());
                }
            ),
        );
        Ok(())
    });
}

async fn while_wanted<Watch: Future>(
    mut config: Subscriber<Arc<Config>>,
    is_wanted: impl Fn(&Config) -> bool,
    watch: impl Fn() -> Watch,
    forget: impl Fn(),
) {
    loop {
        until(&mut config, &is_wanted).await;
        tokio::select! {
            _ = watch() => {}
            () = until(&mut config, |config| !is_wanted(config)) => {}
        }
        forget();
    }
}

async fn until(config: &mut Subscriber<Arc<Config>>, holds: impl Fn(&Config) -> bool) {
    while !holds(&config.latest()) {
        let _ = timeout(TICK, config.changed()).await;
    }
}

//! The DNS part. It puts the server where pods ask: it listens on those addresses, and draws their traffic here.

mod controller;
mod frontends;
mod guard;
mod linger;
mod paths;
pub mod pods;
mod renewal;

use std::sync::Arc;

use portolan_dnsd::Server;
use portolan_proxy::Leftovers;

use self::controller::DnsController;
pub use self::controller::Handles;
use self::frontends::Frontends;
pub use self::pods::Prober;
use crate::daemon::listeners::Listeners;
use crate::daemon::part::{self, Switch, Tasks};

/// `server` is `None` if DNS is switched off in the configuration.
pub fn spawn(
    tasks: &mut Tasks,
    server: Option<Arc<Server>>,
    listeners: Listeners,
    leftovers: Leftovers,
    handles: Handles,
) -> std::io::Result<Switch> {
    let (switch, mut switched) = part::switch();
    match server {
        Some(server) => {
            tasks.spawn(DnsController::new(Frontends::new(server, listeners, leftovers)?, handles).run(switched))
        }
        None => tasks.spawn(async move {
            switched.on().await;
            handles.condition.met();
            Ok(())
        }),
    };
    Ok(switch)
}

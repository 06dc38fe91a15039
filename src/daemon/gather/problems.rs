//! The objects that are not served in full.

use std::time::Duration;

use portolan_common::model::{Kind, ObjectRef};

use crate::daemon::proxy;
use crate::daemon::state::{Subscriber, UnservedChecks};
use crate::daemon::sync::{self, Problem};

/// A proxy thread that is stuck must not keep `status` from saying so.
const PROXY_DEADLINE: Duration = Duration::from_secs(2);

/// Asks the parts that know about single objects.
#[derive(Clone)]
pub struct Inspector {
    pub reconciler: sync::Handle,
    pub proxy: proxy::Handle,
    pub checks: Subscriber<UnservedChecks>,
}

pub struct Problems {
    /// Sorted by kind and name.
    pub objects: Vec<Problem>,
    /// If not, the Services that the proxy does not serve in full are missing.
    pub proxy_answered: bool,
}

impl Inspector {
    pub async fn problems(&self) -> anyhow::Result<Problems> {
        let mut objects = self.reconciler.problems().await?;
        let conflicts = tokio::time::timeout(PROXY_DEADLINE, self.proxy.conflicts()).await;
        let proxy_answered = conflicts.is_ok();
        let conflicts = conflicts.into_iter().flatten().flatten().chain(self.checks.get().0);
        objects.extend(conflicts.map(|(key, cause)| Problem { object: ObjectRef::of(Kind::Service, &key), cause }));
        objects.sort_by(|a, b| (a.object.kind.name(), &a.object.name).cmp(&(b.object.kind.name(), &b.object.name)));
        Ok(Problems { objects, proxy_answered })
    }
}

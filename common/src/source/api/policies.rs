//! Reads and follows the network policies of every kind.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::Instant;

use super::discovery::Discovery;
use super::pages::Pages;
use super::paths::NETWORK_POLICIES;
use super::watch::{Collection, Store, Update, Watcher};
use super::{Api, ApiError, retry};
use crate::model::{NetworkPolicy, Policies, Policy, PolicyKind, Unreadable};
use crate::source::decode::{Encoded, policy};

/// How long one look waits on `Retry-After`. A server asks for a second while it fills its cache for a kind.
const THROTTLE_PATIENCE: Duration = Duration::from_secs(4);

/// It has an entry for each kind that has been read, or has failed.
type Picture = BTreeMap<PolicyKind, Known>;

#[derive(Default)]
struct Known {
    /// By name. `None` until they have been read.
    policies: Option<BTreeMap<String, Policy>>,
    fault: Option<String>,
}

impl Api {
    pub(in crate::source) async fn network_policies(&self) -> Result<Vec<NetworkPolicy>, ApiError> {
        self.list(NETWORK_POLICIES, policy::kubernetes::decode).await
    }

    pub(in crate::source) async fn all_policies(&self) -> Policies {
        let discovery = &Discovery::new(self);
        let read = |kind| async move {
            let listed = match discovery.locate(kind).await {
                Ok(Some(path)) => match self.list(&path, |json| policy::decode(kind, json).policy).await {
                    // Discovery still names a kind for a moment after its CRD has gone.
                    Err(ApiError::Status { code: 404, .. }) => Ok(Vec::new()),
                    listed => listed.map_err(|error| error.to_string()),
                },
                absent => absent.map(|_| Vec::new()),
            };
            (kind, Known { fault: listed.as_ref().err().cloned(), policies: listed.ok().map(by_name) })
        };
        summarise(&join_all(PolicyKind::ALL.map(read)).await.into_iter().collect())
    }

    pub(in crate::source) async fn watch_policies(&self, mut changed: impl FnMut(Policies)) {
        let (discovery, (picture, mut changes)) = (Discovery::new(self), watch::channel(Picture::new()));
        let report = async {
            let mut last = None;
            while changes.changed().await.is_ok() {
                let whole = Some(changes.borrow_and_update()).filter(|picture| picture.len() == PolicyKind::ALL.len());
                if let Some(policies) = whole.map(|picture| summarise(&picture)).filter(|it| last.as_ref() != Some(it))
                {
                    last = Some(policies.clone());
                    changed(policies);
                }
            }
        };
        let follow = |kind| follow(self, &discovery, OneKind { kind, picture: &picture, listed: Vec::new() });
        tokio::join!(report, join_all(PolicyKind::ALL.map(follow)));
    }

    async fn list<T>(&self, path: &str, decode: impl Fn(&str) -> T) -> Result<Vec<T>, ApiError> {
        let server = self.servers.current();
        let (mut pages, mut all, started) = (Pages::new(&server, path, None), Vec::new(), Instant::now());
        loop {
            match pages.next(|object| decode(object.json())).await {
                Ok(Some(page)) => all.extend(page),
                Ok(None) => return Ok(all),
                Err(error) => {
                    let asked = server.asked_to_wait(path);
                    if asked.is_zero() || started.elapsed() + asked > THROTTLE_PATIENCE {
                        return Err(error);
                    }
                    tokio::time::sleep(retry::pause(0, asked)).await;
                }
            }
        }
    }
}

fn by_name(policies: Vec<Policy>) -> BTreeMap<String, Policy> {
    policies.into_iter().map(|policy| (policy.name.clone(), policy)).collect()
}

fn summarise(picture: &Picture) -> Policies {
    let found = picture.values().flat_map(|known| &known.policies).flat_map(BTreeMap::values);
    let unreadable = picture.iter().filter_map(|(kind, it)| Some(Unreadable { kind: *kind, cause: it.fault.clone()? }));
    Policies { found: found.cloned().collect(), unreadable: unreadable.collect() }
}

/// Each round ends at once unless the kind can be watched. So one that may only be listed is listed once a round.
async fn follow(api: &Api, discovery: &Discovery<'_>, mut store: OneKind<'_>) {
    let mut failures = 0;
    loop {
        match discovery.locate(store.kind).await {
            Ok(Some(path)) => store = follow_until_refused(api, path, store).await,
            Ok(None) => store.replace(Vec::new()),
            Err(cause) => {
                store.fail_unless_read(cause);
                tokio::time::sleep(retry::pause(failures, Duration::ZERO)).await;
                failures += 1;
                continue;
            }
        }
        failures = 0;
        tokio::time::sleep_until(discovery.next_round()).await;
    }
}

async fn follow_until_refused<'a>(api: &Api, path: String, store: OneKind<'a>) -> OneKind<'a> {
    let collection = Collection::json(&format!("policies of kind {}", store.kind), &path);
    let mut watcher = Watcher::new(api, collection, store);
    loop {
        let server = api.servers.current();
        let Err(error) = watcher.follow(&server).await else { continue };
        match error {
            // If it is more than the watch that is forbidden, the next list shows so.
            ApiError::Status { code: 403, .. } if watcher.has_ever_listed() => {}
            ApiError::Status { code: 403, .. } => watcher.store.edit(|known| known.fault = Some(error.to_string())),
            ApiError::Status { code: 404, .. } => watcher.store.replace(Vec::new()),
            _ => {
                let pause = watcher.recover(&server, &error);
                // A server says 429 while it fills its cache for a kind.
                if watcher.is_starved() || !matches!(error, ApiError::Status { code: 429, .. }) {
                    watcher.store.fail_unless_read(error.to_string());
                }
                tokio::time::sleep(pause).await;
                continue;
            }
        }
        return watcher.store;
    }
}

/// Keeps one kind's part of the picture.
struct OneKind<'a> {
    kind: PolicyKind,
    picture: &'a watch::Sender<Picture>,
    /// The pages of a list that has not finished.
    listed: Vec<Policy>,
}

impl OneKind<'_> {
    fn edit(&self, edit: impl FnOnce(&mut Known)) {
        self.picture.send_modify(|picture| edit(picture.entry(self.kind).or_default()));
    }

    fn replace(&self, policies: Vec<Policy>) {
        self.edit(|known| *known = Known { policies: Some(by_name(policies)), fault: None });
    }

    fn fail_unless_read(&self, cause: String) {
        self.edit(|known| {
            if known.policies.is_none() {
                known.fault = Some(cause);
            }
        });
    }

    /// Cilium's agents write a policy's status often, which must not cost a summary of all policies each time.
    fn edit_policies(&self, edit: impl FnOnce(&mut BTreeMap<String, Policy>) -> bool) {
        self.picture
            .send_if_modified(|all| all.get_mut(&self.kind).and_then(|it| it.policies.as_mut()).is_some_and(edit));
    }
}

impl Store for OneKind<'_> {
    type Item = Policy;

    fn decode(&self, object: Encoded<'_>) -> (Policy, String) {
        let decoded = policy::decode(self.kind, object.json());
        (decoded.policy, decoded.resource_version)
    }

    async fn update(&mut self, updates: Vec<Update<Policy>>) {
        for update in updates {
            match update {
                Update::ListStarted => self.listed.clear(),
                Update::Listed(page) => self.listed.extend(page),
                Update::ListFinished => {
                    let listed = std::mem::take(&mut self.listed);
                    self.replace(listed);
                }
                Update::Changed(new) => {
                    self.edit_policies(|all| all.insert(new.name.clone(), new.clone()) != Some(new))
                }
                Update::Deleted(old) => self.edit_policies(|all| all.remove(&old.name).is_some()),
                Update::Reached(_) => {}
            }
        }
    }
}

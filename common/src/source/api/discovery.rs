//! Finds which custom kinds are installed, and in which version. A list cannot tell: RBAC refuses it with 403
//! whether or not the kind exists. Any client may read the discovery documents.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::pages::{read_more, within};
use super::paths::NETWORK_POLICIES;
use super::{Api, ApiError};
use crate::model::PolicyKind;

/// Each document is read at most once in a round, however many kinds need it.
const ROUND: Duration = Duration::from_secs(30);
/// Long enough for the kinds that waited on a request to share its failure.
const FAILURE_KEPT: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_DOCUMENT: usize = 16 << 20;

pub(super) struct Discovery<'a> {
    api: &'a Api,
    started: Instant,
    /// By path, each with the time until which it counts.
    documents: Mutex<BTreeMap<String, (Instant, Reading)>>,
}

type Reading = Result<Document, String>;

/// The list of groups, or of one group version's resources.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Document {
    groups: Option<Vec<Group>>,
    resources: Option<Vec<Resource>>,
}

#[derive(Clone, Deserialize)]
struct Group {
    name: String,
    /// The preferred one is first.
    versions: Vec<Version>,
}

#[derive(Clone, Deserialize)]
struct Version {
    version: String,
}

#[derive(Clone, Deserialize)]
struct Resource {
    name: String,
}

impl<'a> Discovery<'a> {
    pub fn new(api: &'a Api) -> Self {
        Self { api, started: Instant::now(), documents: Mutex::default() }
    }

    /// When the answers that we have now are read again.
    pub fn next_round(&self) -> Instant {
        self.started + ROUND * (self.started.elapsed().div_duration_f64(ROUND) as u32 + 1)
    }

    /// The path that lists the kind, if it is installed.
    pub async fn locate(&self, kind: PolicyKind) -> Result<Option<String>, String> {
        if kind == PolicyKind::Kubernetes {
            return Ok(Some(NETWORK_POLICIES.into()));
        }
        self.find(kind.groups(), &kind.resource()).await
    }

    /// The path that lists a resource, in the first of these groups that has it.
    pub async fn find(&self, groups: &[&str], resource: &str) -> Result<Option<String>, String> {
        let installed = self.document("/apis").await?.groups.unwrap_or_default();
        for name in groups {
            let Some(group) = installed.iter().find(|group| group.name == *name) else { continue };
            for Version { version } in &group.versions {
                let path = format!("/apis/{name}/{version}");
                if self.document(&path).await?.resources.iter().flatten().any(|it| it.name == resource) {
                    return Ok(Some(format!("{path}/{resource}")));
                }
            }
        }
        Ok(None)
    }

    async fn document(&self, path: &str) -> Reading {
        let mut documents = self.documents.lock().await;
        if let Some((_, document)) = documents.get(path).filter(|(until, _)| *until > Instant::now()) {
            return document.clone();
        }
        let document = within(DEADLINE, self.read(path)).await;
        let document = document.map_err(|error| format!("cannot tell whether it is installed: {error}"));
        let until = if document.is_ok() { self.next_round() } else { Instant::now() + FAILURE_KEPT };
        documents.insert(path.into(), (until, document.clone()));
        document
    }

    async fn read(&self, path: &str) -> Result<Document, ApiError> {
        let (mut body, mut bytes) = match self.api.servers.current().get(path).await {
            // The group has gone since it was listed.
            Err(ApiError::Status { code: 404, .. }) => return Ok(Document::default()),
            body => (body?, Vec::new()),
        };
        while read_more(&mut body, &mut bytes, MAX_DOCUMENT).await? {}
        serde_json::from_slice(&bytes).map_err(|error| ApiError::Malformed(error.to_string()))
    }
}

//! The query log. A thread of its own writes it, so that a slow log drops lines and never delays an answer.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use hickory_proto::rr::RecordType;
use portolan_common::config::{QueryLogConfig, QueryResult};
use portolan_common::model::{NodePods, Watched};

use crate::Error;
use crate::access::Client;
use crate::stats::{Counters, Outcome, Source};
use crate::wire::{Name, Query, Type, name};

const MAX_QUEUED: usize = 4096;

pub struct QueryLog {
    zones: Vec<Box<[u8]>>,
    results: Vec<QueryResult>,
    queue: SyncSender<Line>,
}

struct Line {
    client: Client,
    pods: Arc<Watched<NodePods>>,
    name: Box<[u8]>,
    kind: Type,
    outcome: Outcome,
    source: Source,
}

impl QueryLog {
    /// The thread ends when the log is dropped.
    pub fn start(config: &QueryLogConfig) -> Result<Self, Error> {
        let (queue, lines) = sync_channel(MAX_QUEUED);
        let thread = std::thread::Builder::new().name("dns-log".into());
        thread.spawn(|| lines.into_iter().for_each(Line::write)).map_err(Error::Thread)?;
        Ok(Self { zones: config.zones.iter().map(name::of).collect(), results: config.results.clone(), queue })
    }

    pub fn note(
        &self,
        query: &Query,
        client: Client,
        pods: &Arc<Watched<NodePods>>,
        outcome: Outcome,
        source: Source,
        counters: &Counters,
    ) {
        let result = match outcome {
            Outcome::Answered => QueryResult::Success,
            Outcome::NoData | Outcome::NxDomain => QueryResult::Denial,
            _ => QueryResult::Error,
        };
        let name = Name::lower(&query.name);
        let wanted =
            (self.results.is_empty() || self.results.contains(&result)) && name::is_covered(&name, &self.zones);
        let line = || Line { client, pods: pods.clone(), name: name[..].into(), kind: query.kind, outcome, source };
        if wanted && self.queue.try_send(line()).is_err() {
            counters.unlogged.add();
        }
    }
}

impl Line {
    fn write(self) {
        let kind = match RecordType::from(self.kind.0) {
            RecordType::Unknown(number) => format!("TYPE{number}"),
            known => known.to_string(),
        };
        let client = self.client.address.ip().to_canonical();
        tracing::info!(
            %client,
            protocol = %self.client.transport.name(),
            name = %name::Text(&self.name),
            r#type = %kind,
            result = %self.outcome.name(),
            source = %self.source.name(),
            pod = self.pods.known.as_ref().and_then(|pods| pods.sender(client)).map(tracing::field::display),
            "DNS query",
        );
    }
}

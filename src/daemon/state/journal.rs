//! The way to the history's writer. Whoever records something never waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use jiff::Timestamp;
use portolan_common::model::{Service, ServiceKey};
use tokio::sync::oneshot;

use crate::admin::history::{Entry, Kind};

const MAX_QUEUED: usize = 4096;

#[derive(Clone)]
pub struct Journal {
    queue: SyncSender<Record>,
    lost: Arc<AtomicU64>,
}

pub enum Record {
    Entry(Entry),
    /// The writer works out what differs.
    Services(Timestamp, Vec<ServiceChange>),
    /// Acknowledged by dropping the sender.
    Flush(#[expect(dead_code)] oneshot::Sender<()>),
}

pub struct ServiceChange {
    pub key: ServiceKey,
    pub old: Option<Arc<Service>>,
    pub new: Option<Arc<Service>>,
}

impl Journal {
    /// With the queue's other end, and the count of changes that it had no room for.
    pub fn channel() -> (Self, Receiver<Record>, Arc<AtomicU64>) {
        let ((queue, records), lost) = (sync_channel(MAX_QUEUED), Arc::<AtomicU64>::default());
        (Self { queue, lost: lost.clone() }, records, lost)
    }

    pub fn record(&self, kind: Kind, service: Option<ServiceKey>, text: String) {
        self.send(Record::Entry(Entry { time: Timestamp::now(), kind, service, text }), 1);
    }

    pub fn record_services(&self, changes: Vec<ServiceChange>) {
        if let count @ 1.. = changes.len() as u64 {
            self.send(Record::Services(Timestamp::now(), changes), count);
        }
    }

    pub async fn flush(&self) {
        let (acknowledge, acknowledged) = oneshot::channel();
        self.send(Record::Flush(acknowledge), 0);
        let _ = acknowledged.await;
    }

    fn send(&self, record: Record, changes: u64) {
        if self.queue.try_send(record).is_err() {
            self.lost.fetch_add(changes, Relaxed);
        }
    }
}

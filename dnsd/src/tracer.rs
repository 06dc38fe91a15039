//! Asks questions as a client would, and says how each answer came about. It can do so with settings that are not in
//! force yet.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use hickory_proto::op::Message;
use hickory_proto::rr::RecordType;
use portolan_common::cache::View;
use portolan_common::config::UpstreamAddress;

use crate::access::Client;
use crate::answer::{Beside, Need, PATIENCE, Settings, Step, Trace, TraceStep, Waited};
use crate::engine::Engine;
use crate::forward::{Entry, Fitness, Key, Route};
use crate::stats::{Counters, Outcome};
use crate::wire::{Name, Rcode, Shuffler, Type, name};
use crate::{Audience, Error, Transport};

/// No counter, log or limit takes notice of its questions. Upstreams are really asked, and the cache keeps what they say.
pub struct Tracer {
    engine: Arc<Engine>,
    settings: Arc<Settings>,
    is_candidate: bool,
}

#[derive(Clone, Debug)]
pub struct Traced {
    pub steps: Vec<TraceStep>,
    /// `None` if the client gets no reply.
    pub outcome: Option<Outcome>,
    /// The answer section, a record in each, as in a zone file.
    pub records: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

/// A zone whose upstreams work less well than those that they would replace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorseUpstreams {
    /// The key that names them.
    pub setting: String,
    pub upstreams: Vec<(UpstreamAddress, Fitness)>,
}

impl Tracer {
    pub(crate) fn in_force(engine: Arc<Engine>) -> Self {
        Self { settings: engine.settings.load_full(), engine, is_candidate: false }
    }

    /// Until it is dropped, the listeners know its probes for loops when they come back.
    pub(crate) fn candidate(engine: Arc<Engine>, settings: Settings) -> Self {
        engine.change_beside(|old| Beside { candidate: Some(settings.forwarder.clone()), ..old.clone() });
        Self { engine, settings: settings.into(), is_candidate: true }
    }

    /// `name` is taken as fully qualified. `client` asks on the DNS Service's address.
    pub async fn ask(&self, view: &View, client: IpAddr, name: &str, kind: RecordType) -> Result<Traced, Error> {
        let wire = Name::parse(name).ok_or_else(|| Error::NoName(name.into()))?;
        let packet = Key::new(&wire, Type(kind.into()), false, false).query(false);
        let client = Client { address: (client, 0).into(), transport: Transport::Tcp, audience: Audience::Cluster };
        let asking = trace(self.engine.clone(), self.settings.clone(), view.clone(), packet, client);
        self.engine.forwarding.spawn(asking).await.map_err(|error| Error::Thread(error.into()))
    }

    /// Probes each zone whose upstreams are others in `self` than in `old`.
    pub async fn worse_upstreams(&self, old: &Self) -> Vec<WorseUpstreams> {
        let (new, old) = (self.settings.forwarder.clone(), old.settings.forwarder.clone());
        let comparing = async move {
            let compare = async |route: &Arc<Route>| {
                let before = old.stub_for(&route.zone).or(old.default_route())?;
                if before.zone == route.zone && before.has_upstreams_of(route) && old.trusts_as(&new) {
                    return None;
                }
                let best = |all: &[(_, Fitness)]| all.iter().map(|(_, it)| *it).max().unwrap_or(Fitness::Silent);
                // The servers of a new stub zone may well know a few names in it, and turn our questions down.
                let enough = if before.zone == route.zone { Fitness::Answering } else { Fitness::Failing };
                let upstreams = route.try_upstreams().await;
                let is_worse = best(&upstreams) < enough
                    && best(&upstreams).max(Fitness::Silent) < best(&before.try_upstreams().await);
                is_worse.then(|| WorseUpstreams { setting: new.setting_of(route), upstreams })
            };
            let mut worse: Vec<_> = join_all(new.routes().map(compare)).await.into_iter().flatten().collect();
            worse.sort_by(|a, b| a.setting.cmp(&b.setting));
            worse
        };
        self.engine.forwarding.spawn(comparing).await.unwrap_or_default()
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        if self.is_candidate {
            self.engine.change_beside(|old| Beside { candidate: None, ..old.clone() });
        }
    }
}

async fn trace(engine: Arc<Engine>, settings: Arc<Settings>, view: View, packet: Vec<u8>, client: Client) -> Traced {
    let (counters, beside, started) = (Box::<Counters>::default(), engine.beside.load_full(), Instant::now());
    let mut waited = Waited { trace: Some(Trace::default()), ..Waited::default() };
    loop {
        let mut out = vec![0; u16::MAX.into()];
        let context = engine.context((&settings, &view, &beside), &counters, Instant::now());
        let step = context.answer(&packet, client, &waited, &mut Shuffler::default(), &mut out);
        // Each round starts again, so the last has all the steps.
        let steps = waited.trace.iter().flat_map(Trace::take).collect();
        match step {
            Step::Send { len, .. } => return Traced::of(steps, Message::from_vec(&out[..len]).ok()),
            Step::Silence => return Traced::of(steps, None),
            Step::Wait(Need::Sync(..)) => waited.in_vain = true,
            Step::Wait(Need::Upstream(lookup)) => {
                drop(out);
                let (key, entry) =
                    (lookup.key.clone(), lookup.resolve(PATIENCE.saturating_sub(started.elapsed())).await);
                waited.fetched.push((key, entry.unwrap_or_else(|| Entry::failure(Rcode::SERVFAIL, started).into())));
            }
        }
        waited.next_round(started);
    }
}

impl Traced {
    fn of(steps: Vec<TraceStep>, reply: Option<Message>) -> Self {
        let answers = reply.as_ref().map_or(&[][..], |reply| &reply.answers);
        let line = |record: &hickory_proto::rr::Record| {
            let owner = Name::join(record.name.iter(), name::ROOT).map(|it| name::Text(&it).to_string());
            format!("{} {} {} {}", owner.unwrap_or_default(), record.ttl, record.record_type(), record.data)
        };
        let outcome = |reply: &Message| Outcome::of(Rcode(reply.metadata.response_code.into()), answers.len() as u16);
        Self {
            steps,
            outcome: reply.as_ref().map(outcome),
            records: answers.iter().map(line).collect(),
            addresses: answers.iter().filter_map(|record| record.data.ip_addr()).collect(),
        }
    }
}

//! The part that measures traffic, while `top services` looks or the metrics for each Service or namespace are on.

mod span;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use portolan_common::cache::SharedView;
use portolan_common::config::{Config, MetricsConfig};
use portolan_common::model::ServiceKey;
use portolan_dnsd::{Interest, Listening, Outcome, Server};
use portolan_proxy::{Meter, Reading, Traffic};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use self::span::Span;
use crate::admin::report::TopServices;
use crate::daemon::part::{Tasks, until};
use crate::daemon::proxy;
use crate::daemon::state::{Breakdown, Leadership, Publisher, Subscriber};
use crate::daemon::watches::Pods;

/// How often the metrics are brought up to date.
const PERIOD: Duration = Duration::from_secs(1);
/// Where readings are slow, the part rests this many times as long as one takes.
const REST: u32 = 20;
/// How long the meter outlasts a page of `top`, for the next one.
const LINGER: Duration = Duration::from_secs(5);

pub struct Handles {
    pub node_name: String,
    pub config: Subscriber<Arc<Config>>,
    pub leadership: Subscriber<Leadership>,
    pub view: SharedView,
    pub proxy: proxy::Handle,
    pub dns: Option<Arc<Server>>,
    pub pods: Pods,
    pub breakdown: Publisher<Breakdown>,
}

type Reply = oneshot::Sender<anyhow::Result<TopServices>>;

#[derive(Clone)]
pub struct Handle(mpsc::Sender<(Duration, Reply)>);

/// What has happened since the last reading.
struct Sample {
    rows: Vec<(ServiceKey, Option<SocketAddr>, Traffic)>,
    has_bytes: bool,
    gaps: Vec<String>,
}

struct Part {
    handles: Handles,
    meter: Option<Arc<Meter>>,
    queries: Option<Listening>,
    /// Each with its end.
    spans: Vec<(Span, Instant, Reply)>,
    keep_until: Option<Instant>,
}

impl Handle {
    /// Takes that long.
    pub async fn top(&self, span: Duration) -> anyhow::Result<TopServices> {
        let (reply, page) = oneshot::channel();
        self.0.send((span, reply)).await?;
        page.await?
    }
}

pub fn spawn(tasks: &mut Tasks, handles: Handles) -> Handle {
    let (handle, requests) = mpsc::channel(1);
    tasks.spawn(Part { handles, meter: None, queries: None, spans: Vec::new(), keep_until: None }.run(requests));
    Handle(handle)
}

impl Part {
    async fn run(mut self, mut requests: mpsc::Receiver<(Duration, Reply)>) -> anyhow::Result<()> {
        let mut request = None;
        loop {
            let (metrics, started) = (self.handles.config.latest().metrics.clone(), Instant::now());
            let leads = self.handles.leadership.latest() == Leadership::Leading;
            let counts = leads && (metrics.per_service || metrics.per_namespace);
            self.keep_until.take_if(|until| started >= *until);
            let is_wanted = counts || request.is_some() || !self.spans.is_empty() || self.keep_until.is_some();
            let sample =
                if leads && is_wanted { self.read().await } else { Err(anyhow!("this daemon no longer leads")) };
            self.meter.take_if(|_| sample.is_err());
            self.count(&metrics, counts, sample.as_ref().ok());
            self.advance_spans(&sample, request.take());

            let next_count = counts.then(|| started + PERIOD.max(started.elapsed() * REST));
            let ends = self.spans.iter().map(|(_, end, _)| *end);
            tokio::select! {
                asked = requests.recv() => request = Some(asked.context("the control socket's task has ended")?),
                () = until(ends.chain(next_count).chain(self.keep_until).min()) => {}
                () = self.handles.config.changed() => {}
                // The proxy that it was made for is gone by the time that we lead again.
                () = self.handles.leadership.changed() => self.meter = None,
            }
        }
    }

    async fn read(&mut self) -> anyhow::Result<Sample> {
        const NO_PROXY: &str = "the proxy is not running on this node: `portolan status` says why";
        let meter = match &self.meter {
            Some(meter) => meter.clone(),
            None => self.meter.insert(self.handles.proxy.meter().await.context(NO_PROXY)??.into()).clone(),
        };
        let Reading { tally, has_bytes, mut gaps } = tokio::task::spawn_blocking(move || meter.read()).await?;
        gaps.extend(
            tally.is_partial.then(|| "there was more traffic than could be counted, so the counts are too low".into()),
        );
        let paths = Vec::from_iter(tally.paths);
        let frontends = paths.iter().map(|(path, _)| path.frontend).collect();
        let services = self.handles.proxy.services_at(frontends).await.context(NO_PROXY)?;
        let rows =
            services.into_iter().zip(paths).filter_map(|(key, (path, traffic))| Some((key?, path.backend, traffic)));
        Ok(Sample { rows: rows.collect(), has_bytes, gaps })
    }

    /// A new span begins after this sample.
    fn advance_spans(&mut self, sample: &anyhow::Result<Sample>, request: Option<(Duration, Reply)>) {
        let now = Instant::now();
        self.spans.iter_mut().for_each(|(span, ..)| sample.iter().for_each(|sample| span.add(sample)));
        self.spans.extend(request.map(|(length, reply)| (Span::starting(now), now + length, reply)));
        for (span, _, reply) in self.spans.extract_if(.., |(_, end, _)| now >= *end || sample.is_err()) {
            let page = sample.as_ref().map(|_| span.finish(&self.handles.node_name, now));
            let _ = reply.send(page.map_err(|error| anyhow!("{error:#}")));
            self.keep_until = Some(now + LINGER);
        }
    }

    fn count(&mut self, metrics: &MetricsConfig, is_on: bool, sample: Option<&Sample>) {
        let Handles { dns, pods, view, breakdown, .. } = &self.handles;
        let server = dns.as_ref().filter(|_| is_on && metrics.per_namespace);
        self.queries = server.map(|dns| self.queries.take().unwrap_or_else(|| dns.listen_in(Interest::default())));
        let (asked, view) = (self.queries.as_ref().map(|it| (it.take(), pods.now())), view.load());
        breakdown.update(|breakdown| {
            let series = |wanted| if is_on && wanted { metrics.max_series.into() } else { 0 };
            breakdown.set_limits(series(metrics.per_service), series(metrics.per_namespace));
            breakdown.services.retain(|key| view.service(key).is_some());
            breakdown.namespaces.retain(|name| view.has_namespace(name.as_bytes()));
            breakdown.has_bytes = sample.map_or(breakdown.has_bytes, |sample| sample.has_bytes);
            for (key, _, traffic) in sample.iter().flat_map(|sample| &sample.rows) {
                breakdown.namespaces.row(Some(key.namespace().into())).traffic += *traffic;
                *breakdown.services.row(Some(key.clone())) += *traffic;
            }
            let Some((activity, pods)) = asked else { return };
            for (client, queries) in activity.clients {
                let row = breakdown.namespaces.row(pods.sender(client).map(|pod| pod.namespace.clone()));
                let (answers, denials) =
                    (queries.with(Outcome::Answered), queries.with(Outcome::NoData) + queries.with(Outcome::NxDomain));
                let more = [answers, denials, queries.count() - answers - denials];
                row.queries.iter_mut().zip(more).for_each(|(count, more)| *count += more);
            }
        });
    }
}

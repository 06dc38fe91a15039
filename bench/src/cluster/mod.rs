//! `portolan-bench cluster`: the time from an API write to the first right packet and answer, for any proxy and DNS.

mod sandbox;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::value_parser;
use hickory_proto::rr::RecordType;
use serde::Serialize;

use self::sandbox::{SERVICE_PORT, Sandbox};
use crate::api::{Api, Write};
use crate::churn::{self, Churned};
use crate::converge::{answers_rightly, backend_behind, first_success};
use crate::dns::{self, Expect, Question};
use crate::latency::{Latencies, Percentiles};
use crate::output::{self, Output, figure};
use crate::{interrupt, serve};

/// How many Services the churn is spread over.
const CHURNING: usize = 32;

#[derive(clap::Args)]
pub struct Arguments {
    /// The cluster [default: $KUBECONFIG, ~/.kube/config, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    server: dns::Server,
    /// This pod's address, which the Services lead back to [default: the one that reaches the DNS server]
    #[arg(long)]
    address: Option<IpAddr>,
    /// How many Services to create and change, idle and again under churn
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
    samples: u32,
    /// Slice writes a second in the second half. 0 leaves that half out
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(0..=1000))]
    churn: u32,
    /// The pause before each measured write. The default outlasts kube-proxy's limit of one sync a second
    #[arg(long, default_value = "1100ms", value_parser = output::duration)]
    pause: Duration,
    /// How long to wait for a right packet or answer
    #[arg(long, default_value = "60s", value_parser = output::duration)]
    limit: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Default)]
struct Times {
    write: Latencies,
    first_packet: Latencies,
    first_answer: Latencies,
    moved_packet: Latencies,
}

/// Every time counts from just before the write.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Phase {
    churn: Option<Churned>,
    /// The API server, and not the proxy, was the limit.
    churn_shortfall: Option<String>,
    api_write: Option<Percentiles>,
    new_service_to_packet: Option<Percentiles>,
    new_service_to_answer: Option<Percentiles>,
    slice_write_to_packet: Option<Percentiles>,
}

#[derive(Serialize)]
struct Report {
    namespace: String,
    interrupted: bool,
    phases: Vec<Phase>,
}

struct Trial<'a> {
    arguments: &'a Arguments,
    sandbox: &'a Sandbox<'a>,
    server: SocketAddr,
}

pub fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let (api, server) =
        (Api::connect(arguments.kubeconfig.as_deref())?, arguments.server.address(arguments.kubeconfig.as_deref())?);
    let towards_server = || dns::link::connect_udp(server, 0)?.local_addr().map(|own| own.ip());
    let own =
        arguments.address.map_or_else(towards_server, Ok).context("cannot tell this pod's address: pass --address")?;
    let listen = || serve::echo_streams((own, 0).into()).with_context(|| format!("cannot listen on {own}"));
    let sandbox = Sandbox::create(&api, [listen()?, listen()?])?;
    let namespace = sandbox.objects.namespace.clone();
    eprintln!("working in the namespace {namespace}");

    let mut phases = Vec::new();
    let outcome = Trial { arguments, sandbox: &sandbox, server }.run(&mut phases);
    let removal = sandbox.remove();
    arguments.output.print(&Report { namespace, interrupted: interrupt::is_requested(), phases })?;
    if let (Err(error), Err(_)) = (&outcome, &removal) {
        eprintln!("{error:#}");
    }
    removal.and(outcome)
}

impl Trial<'_> {
    fn run(&self, phases: &mut Vec<Phase>) -> anyhow::Result<()> {
        let (mut idle, mut churned, rate) = (Times::default(), Times::default(), self.arguments.churn);
        let outcome = self.samples("idle", &mut idle);
        phases.push(idle.phase(None, rate));
        if outcome.is_err() || rate == 0 || interrupt::is_requested() {
            return outcome;
        }
        let (api, objects, name) =
            (self.sandbox.api, self.sandbox.objects.clone(), |number| format!("churning-{number}"));
        for number in 0..CHURNING {
            api.write(&Write::create(objects.slice(&name(number), 0)))?;
            self.sandbox.create_service(&name(number))?;
        }
        let mut turn = CHURNING - 1;
        let next = move || {
            turn += 1;
            Write::replace(objects.slice(&name(turn % CHURNING), turn / CHURNING))
        };
        let (outcome, churn) = churn::during(api, rate, next, || self.samples("churn", &mut churned))?;
        phases.push(churned.phase(Some(churn), rate));
        outcome
    }

    fn samples(&self, phase: &str, times: &mut Times) -> anyhow::Result<()> {
        for number in 1..=self.arguments.samples {
            let outcome = self.sample(&format!("{phase}-{number}"), times);
            if interrupt::is_requested() {
                break;
            }
            outcome?;
        }
        Ok(())
    }

    /// Creates a Service whose slice is already there, and then moves that slice.
    fn sample(&self, name: &str, times: &mut Times) -> anyhow::Result<()> {
        let (Sandbox { api, objects }, &Arguments { pause, limit, .. }) = (self.sandbox, self.arguments);
        api.write(&Write::create(objects.slice(name, 0)))?;
        interrupt::sleep(pause);
        ensure!(!interrupt::is_requested(), "interrupted");
        let started = Instant::now();
        let address = self.sandbox.create_service(name)?;
        let frontend = SocketAddr::new(address, SERVICE_PORT);
        let reach = |started, moves| {
            let backend = objects.backend(moves);
            first_success(started, limit, |patience| backend_behind(frontend, patience) == Some(backend)).with_context(|| {
                format!("{frontend} did not lead to {backend} within {limit:?}: is a proxy running, and can a pod reach itself through a Service?")
            })
        };
        let full_name = format!("{name}.{}.svc.{}", objects.namespace, self.arguments.server.cluster_domain);
        let kind = if address.is_ipv4() { RecordType::A } else { RecordType::AAAA };
        let (question, server) = (Question::new(&full_name, kind, Expect::Addresses(vec![address]))?, self.server);
        let (packet, answer) = std::thread::scope(|scope| {
            let answer =
                scope.spawn(|| first_success(started, limit, |patience| answers_rightly(server, &question, patience)));
            (reach(started, 0), answer.join().expect("the asking thread panicked"))
        });
        let packet = packet?;
        times.first_packet.record(packet);
        let answer =
            answer.with_context(|| format!("{server} did not give {address} for {full_name} within {limit:?}"))?;
        times.first_answer.record(answer);

        interrupt::sleep(pause);
        ensure!(!interrupt::is_requested(), "interrupted");
        let (write, started) = (Write::replace(objects.slice(name, 1)), Instant::now());
        api.write(&write)?;
        times.write.record(started.elapsed());
        let moved = reach(started, 1)?;
        times.moved_packet.record(moved);
        let [packet, answer, moved] = [packet, answer, moved].map(|time| figure(time.as_secs_f64() * 1e3));
        eprintln!("{name}: first packet after {packet} ms, first answer after {answer} ms, moved after {moved} ms");
        Ok(())
    }
}

impl Times {
    fn phase(&self, churn: Option<Churned>, rate: u32) -> Phase {
        Phase {
            churn,
            churn_shortfall: churn.and_then(|churn| churn.shortfall(rate)),
            api_write: self.write.percentiles(),
            new_service_to_packet: self.first_packet.percentiles(),
            new_service_to_answer: self.first_answer.percentiles(),
            slice_write_to_packet: self.moved_packet.percentiles(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for phase in &self.phases {
            match phase.churn {
                None => writeln!(f, "Idle")?,
                Some(churn) => writeln!(f, "While {:.0} slices change a second", churn.per_second)?,
            }
            for (name, times) in [
                ("new Service to first right packet", phase.new_service_to_packet),
                ("new Service to first right answer", phase.new_service_to_answer),
                ("slice write to first right packet", phase.slice_write_to_packet),
                ("the slice write alone", phase.api_write),
            ] {
                match times {
                    Some(it) => writeln!(
                        f,
                        "  {name:<34} median {} ms, max {} ms, of {}",
                        figure(it.p50_ms),
                        figure(it.max_ms),
                        it.count
                    )?,
                    None => writeln!(f, "  {name:<34} not measured")?,
                }
            }
            if let Some(shortfall) = &phase.churn_shortfall {
                writeln!(f, "  The load was the limit: {shortfall}.")?;
            }
        }
        if self.interrupted {
            writeln!(f, "Interrupted: these results are partial.")?;
        }
        Ok(())
    }
}

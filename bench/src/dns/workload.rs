//! The queries of a run, each with its right answer.

use std::net::IpAddr;

use anyhow::{Context, bail, ensure};
use hickory_proto::rr::RecordType::{self, A, AAAA, SRV};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::question::{Expect, Question, wire_name};
use crate::services::ServiceName;

/// So that a small cluster gets each kind of look-up in its share.
const FEWEST_LOOKUPS: usize = 1000;
/// For each Service, on average.
const LOOKUPS_EACH: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// What pods ask under ndots:5: A and AAAA for each entry of the search list, up to the one that exists
    Mix,
    /// The ClusterIPs of Services
    Hits,
    /// Cluster names that do not exist
    Denials,
    /// The endpoints of headless Services
    Headless,
    /// The named ports of Services
    Srv,
    /// The names given with --outside
    Outside,
}

pub struct Names<'a> {
    pub domain: &'a str,
    pub services: &'a [ServiceName],
    pub outside: &'a [String],
}

impl Names<'_> {
    /// The order is random, and the same on every run.
    pub fn questions(&self, workload: Workload) -> anyhow::Result<Vec<Question>> {
        let mut random = StdRng::seed_from_u64(1);
        let mut services: Vec<_> =
            self.services.iter().filter(|it| it.headless == (workload == Workload::Headless)).collect();
        services.shuffle(&mut random);
        let (each, mut questions) = (services.iter().copied(), Vec::new());
        match workload {
            Workload::Mix => {
                // Taking them in turn would keep each one out of a small cache, which real clients do not.
                for _ in 0..(LOOKUPS_EACH * services.len()).max(FEWEST_LOOKUPS) {
                    let Some(service) = services.choose(&mut random) else { break };
                    self.look_up(service, &mut random, &mut questions)?;
                }
            }
            Workload::Hits | Workload::Headless => {
                for service in each {
                    questions.push(self.hit(service, if service.addresses[0].is_ipv4() { A } else { AAAA })?);
                }
            }
            Workload::Denials => {
                for service in each {
                    let name = format!("{}.svc.{}", self.full_name(service), self.domain);
                    questions.push(Question::new(&name, A, Expect::NxDomain)?);
                }
            }
            Workload::Srv => {
                for (service, port) in each.flat_map(|service| service.ports.iter().map(move |port| (service, port))) {
                    if !port.name.is_empty() {
                        let target = self.full_name(service);
                        let name = format!("_{}._{}.{target}", port.name, port.protocol.to_lowercase());
                        questions.push(Question::new(
                            &name,
                            SRV,
                            Expect::Service { port: port.port, target: wire_name(&target) },
                        )?);
                    }
                }
            }
            Workload::Outside => {
                ensure!(!self.outside.is_empty(), "this workload needs names: pass --outside NAME");
                for name in self.outside {
                    questions.extend(outside(name)?);
                }
            }
        }
        ensure!(!questions.is_empty(), "the cluster has no Service that fits this workload");
        Ok(questions)
    }

    pub fn hit(&self, service: &ServiceName, kind: RecordType) -> anyhow::Result<Question> {
        let addresses = service.addresses.iter().copied().filter(|address| address.is_ipv4() == (kind == A));
        Question::new(&self.full_name(service), kind, Expect::Addresses(addresses.collect()))
    }

    pub fn full_name(&self, service: &ServiceName) -> String {
        format!("{}.{}.svc.{}", service.name, service.namespace, self.domain)
    }

    /// One call of `getaddrinfo` by a pod in the Service's namespace.
    fn look_up(&self, service: &ServiceName, random: &mut StdRng, questions: &mut Vec<Question>) -> anyhow::Result<()> {
        let (ServiceName { name, namespace, .. }, domain) = (service, self.domain);
        let search = [format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.to_owned()];
        let elsewhere = self.outside.get(random.random_range(0..self.outside.len().max(1)));
        let (written, denials, found) = match random.random_range(0..10) {
            0..4 => (name.clone(), 0, vec![self.hit(service, A)?, self.hit(service, AAAA)?]),
            4..7 => (format!("{name}.{namespace}"), 1, vec![self.hit(service, A)?, self.hit(service, AAAA)?]),
            7..9 => (self.full_name(service), 3, vec![self.hit(service, A)?, self.hit(service, AAAA)?]),
            // With no external name to ask for, only its way through the search list is left.
            _ => match elsewhere {
                Some(name) => (name.trim_end_matches('.').to_owned(), 3, outside(name)?.into()),
                None => (format!("{name}.api.outside.example"), 3, Vec::new()),
            },
        };
        for suffix in &search[..denials] {
            for kind in [A, AAAA] {
                // A resolver passes over a name that has grown too long.
                questions.extend(Question::new(&format!("{written}.{suffix}"), kind, Expect::NxDomain).ok());
            }
        }
        questions.extend(found);
        Ok(())
    }
}

fn outside(name: &str) -> anyhow::Result<[Question; 2]> {
    Ok([Question::new(name, A, Expect::Records)?, Question::new(name, AAAA, Expect::Existence)?])
}

/// Reads dnsperf's format, `NAME TYPE` on each line. After the type may come the right answer.
pub fn parse_queries(text: &str) -> anyhow::Result<Vec<Question>> {
    let lines =
        text.trim_start_matches('\u{feff}').lines().map(|line| line.split(';').next().unwrap_or_default()).zip(1..);
    let parse = |(line, number)| parse_query(line).with_context(|| format!("line {number}"));
    let questions: Vec<_> = lines.filter(|(line, _)| !line.trim().is_empty()).map(parse).collect::<Result<_, _>>()?;
    ensure!(!questions.is_empty(), "it has no query");
    Ok(questions)
}

fn parse_query(line: &str) -> anyhow::Result<Question> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [name, kind, answer @ ..] = &words[..] else { bail!("expected NAME TYPE") };
    let kind: RecordType = kind.to_uppercase().parse().ok().with_context(|| format!("{kind:?} is no record type"))?;
    let address = |text: &&str| {
        let fits = |address: &IpAddr| kind == if address.is_ipv4() { A } else { AAAA };
        text.parse()
            .ok()
            .filter(fits)
            .with_context(|| format!("{text:?} is not NXDOMAIN, NODATA or an address of type {kind}"))
    };
    let expect = match answer {
        [] => Expect::Reply,
        ["NXDOMAIN"] => Expect::NxDomain,
        ["NODATA"] => Expect::Addresses(Vec::new()),
        addresses => Expect::Addresses(addresses.iter().map(address).collect::<Result<_, _>>()?),
    };
    Question::new(name, kind, expect)
}

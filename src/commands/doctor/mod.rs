//! `portolan doctor`: finds what keeps Services and DNS from working on this node, with the cause and the fix.

mod cluster;
mod node;
mod obstacles;
mod offline;
mod openings;
mod probe;

use std::fmt::{self, Write};
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::admin::report::{Diagnosis, Facts, Finding, Severity, Skipped, listed};
use crate::admin::{self, Request};
use crate::cli;
use crate::commands::fleet::{self, Daemon, Daemons};
use crate::commands::output;
use crate::daemon::gather::obstacles::{Node, Verdict, dead_zones, in_dns_settings};

/// What no check covers, on any node.
const LIMITS: [&str; 3] = [
    "other nodes, and firewalls outside this one, such as a cloud's security groups",
    "filters in eBPF or tc, and netfilter's chains other than input and forward",
    "the policies of each pod: one pod stands for all of this node",
];
const STUB_ZONE_LIMIT: &str = "the upstreams of a stub zone that no client has asked for yet";
/// Its probes and upstreams may each take seconds to fail.
const REMOTE_TIMEOUT: Duration = Duration::from_secs(45);

/// What one check found: how bad it is, its cause and its fix. An error says why the check could not be made.
type Checked = anyhow::Result<Vec<(Severity, String, String)>>;

impl Diagnosis {
    fn add(&mut self, check: &'static str, checked: Checked) {
        match checked {
            Ok(found) if found.is_empty() => self.passed.push(check.into()),
            Ok(found) => {
                self.findings.extend(found.into_iter().map(|(severity, cause, fix)| Finding {
                    check: check.into(),
                    severity,
                    cause,
                    fix,
                }));
            }
            Err(reason) => self.skipped.push(Skipped { check: check.into(), reason: format!("{reason:#}") }),
        }
    }

    /// A check with a doubt has not passed.
    fn add_firewall(&mut self, check: &'static str, verdict: anyhow::Result<Verdict>, at_worst: Severity) {
        let Verdict { obstacles, doubts } = match verdict {
            Ok(verdict) => verdict,
            Err(reason) => return self.add(check, Err(reason)),
        };
        if !obstacles.is_empty() || doubts.is_empty() {
            let found = obstacles::findings(obstacles).into_iter();
            self.add(check, Ok(found.map(|(severity, cause, fix)| (severity.max(at_worst), cause, fix)).collect()));
        }
        self.skipped.extend(doubts.into_iter().map(|reason| Skipped { check: check.into(), reason }));
    }

    /// The checks that `status` makes too, apart from that of the upstreams.
    fn add_obstacles(&mut self, facts: anyhow::Result<&Facts>, pod_connects: bool) {
        let dns_ends_at_host = facts.as_ref().is_ok_and(|facts| facts.dns_ends_at_host);
        let local = facts.and_then(|facts| facts.local.as_ref().context("the daemon is too old to tell"));
        let node = Node::read().context("the node's links and routes cannot be read");
        let (known, local, node) = (local.as_ref().ok().copied(), || again(&local).copied(), || again(&node));
        let both = || Ok((node()?, local()?));

        let input = both().and_then(|(node, local)| node.input(local, dns_ends_at_host));
        self.add_firewall("input-policy", input, Severity::Fault);
        // A real packet outweighs one that was only described, but the probe's are all translated here.
        let is_refuted = pod_connects && node().is_ok_and(|node| !node.drops_untranslated(known));
        let at_worst = if is_refuted { Severity::Warning } else { Severity::Fault };
        self.add_firewall("forward-policy", node().and_then(|node| node.forward(known)), at_worst);
        for (check, found) in [
            ("dns-settings", local().map(in_dns_settings)),
            ("hairpin", node().map(|node| node.ports_without_hairpin(known))),
            ("node-local-dns", both().map(|(node, local)| node.held_dns_addresses(local))),
            ("calico", both().map(|(node, local)| node.calico(local).into_iter().collect())),
            ("cilium", node().map(|node| node.cilium(known).into_iter().collect())),
        ] {
            self.add(check, found.map(obstacles::findings));
        }
    }
}

/// Lends an outcome to one more check.
fn again<T>(outcome: &anyhow::Result<T>) -> anyhow::Result<&T> {
    outcome.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))
}

/// Each upstream by itself, and then each zone that has none left.
fn upstreams(facts: &Facts, ask_daemon: impl Fn() -> Option<Facts>) -> Checked {
    let mut latest = facts.upstreams.clone();
    let again =
        || obstacles::once_upstreams_are_judged(ask_daemon).inspect(|later| latest.clone_from(&later.upstreams));
    let each = cluster::upstreams(facts, again)?;
    Ok([each, obstacles::findings(dead_zones(&latest))].concat())
}

pub fn main(arguments: &cli::Doctor) -> anyhow::Result<()> {
    let (format, command) =
        (arguments.query.output, ["doctor".into(), format!("--cni-conf-dir={}", arguments.cni_conf_dir.display())]);
    let diagnosis = match daemons(arguments)? {
        Daemons::Many(fleet) => return fleet::doctor(&fleet, &command, fleet.allowance(REMOTE_TIMEOUT), format),
        Daemons::One(Daemon::Remote(fleet)) => fleet.ask_one(&command, fleet.allowance(REMOTE_TIMEOUT))?,
        Daemons::One(Daemon::Here(_)) => diagnose(arguments)?,
    };
    output::report(&diagnosis, format, as_text)?;
    ensure!(diagnosis.faults() == 0, "{} fault(s) found", diagnosis.faults());
    Ok(())
}

/// On a node, `--kubeconfig` alone lets it read the cluster with no daemon. On any other machine, it asks the daemons.
fn daemons(cli::Doctor { netns, config, node_name, query, .. }: &cli::Doctor) -> anyhow::Result<Daemons> {
    let here = Daemons::One(Daemon::Here(query.state.state_dir.clone()));
    if query.cluster.is_demanded() {
        ensure!(netns.is_none() && config.is_none(), "--netns and --config are for a `doctor` that runs on the node");
        return Daemons::find(query, None);
    }
    if netns.is_some() || config.is_some() || node_name.is_some() || admin::has_leader(&query.state.state_dir) {
        return Ok(here);
    }
    Ok(match Daemons::find(query, None) {
        Ok(Daemons::Many(fleet)) if !fleet.has_node(&cli::node_name(None)?) => Daemons::Many(fleet),
        _ => here,
    })
}

fn diagnose(arguments: &cli::Doctor) -> anyhow::Result<Diagnosis> {
    let pod = arguments.netns.as_deref().map(probe::Namespace::open).transpose()?;
    let ask_daemon = || admin::ask::<Facts>(&arguments.query.state.state_dir, &Request::Facts);
    let mut diagnosis = Diagnosis::default();
    let facts = match ask_daemon() {
        Ok(facts) => {
            diagnosis.add("daemon", Ok(cluster::daemon(&facts)));
            Some(facts)
        }
        Err(error) => {
            let fix = "Start Portolan, or name its state directory. What needs no daemon is still checked.";
            diagnosis.add("daemon", Ok(vec![(Severity::Warning, format!("{error:#}"), fix.into())]));
            offline::facts(arguments)?
        }
    };
    let known = || facts.as_ref().ok_or_else(|| anyhow::anyhow!("it needs a daemon, or --kubeconfig"));
    let synced = || {
        known().and_then(|facts| {
            facts.synced.then_some(facts).ok_or_else(|| anyhow::anyhow!("the cluster cannot be read"))
        })
    };

    diagnosis.add("api-servers", known().map(cluster::api_servers));
    diagnosis.add("endpoint-slices", synced().map(cluster::missing_slices));
    diagnosis.add("network-policies", synced().and_then(cluster::network_policies));
    diagnosis.add("upstreams", known().and_then(|facts| upstreams(facts, || ask_daemon().ok())));
    diagnosis.add("dns-path", known().and_then(cluster::dns_path));

    let from_host = synced().and_then(probe::from_host);
    let pod = pod.as_ref().map_or(probe::Pod::Dns(&arguments.query.state.state_dir), probe::Pod::Given);
    let from_pod = synced().and_then(|facts| probe::from_pod(facts, pod));
    let pod_connects = from_pod.as_ref().is_ok_and(Vec::is_empty);
    diagnosis.add("host-probe", from_host);
    diagnosis.add("pod-probe", from_pod);

    diagnosis.add("routes", node::overlapping_routes());
    diagnosis.add("cni-configs", node::cni_configs(&arguments.cni_conf_dir));
    diagnosis.add("host-ports", node::host_ports(&arguments.cni_conf_dir));
    diagnosis.add("sysctls", node::sysctls(facts.as_ref()));
    diagnosis.add_obstacles(synced(), pod_connects);
    diagnosis.add("conntrack", node::conntrack());
    diagnosis.add("kube-proxy", node::kube_proxy(facts.as_ref()));
    let has_stub_zones = facts.iter().flat_map(|facts| &facts.upstreams).any(|upstream| upstream.zone.len() > 1);
    diagnosis.limits = has_stub_zones.then_some(STUB_ZONE_LIMIT).into_iter().chain(LIMITS).map(Into::into).collect();

    diagnosis.findings.sort_by_key(|finding| finding.severity);
    Ok(diagnosis)
}

fn as_text(f: &mut String, diagnosis: &Diagnosis) -> fmt::Result {
    for finding in &diagnosis.findings {
        writeln!(f, "{} {}\n{}\n", finding.severity, finding.check, finding.advice())?;
    }
    writeln!(f, "Passed: {}", listed(&diagnosis.passed))?;
    if diagnosis.findings.is_empty() {
        writeln!(f, "Nothing found.")?;
    }
    writeln!(f, "\nNot checked:")?;
    diagnosis.skipped.iter().try_for_each(|Skipped { check, reason }| writeln!(f, "  {check}: {reason}"))?;
    diagnosis.limits.iter().try_for_each(|limit| writeln!(f, "  {limit}"))
}

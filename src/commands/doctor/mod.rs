//! `portolan doctor`: finds what keeps Services and DNS from working on this node, with the cause and the fix.

mod cluster;
mod node;
mod offline;
mod probe;

use std::fmt::{self, Write};

use anyhow::ensure;
use serde::Serialize;

use crate::admin::report::{Facts, listed};
use crate::admin::{self, Request};
use crate::cli;
use crate::commands::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
enum Severity {
    Fault,
    Warning,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    severity: Severity,
    cause: String,
    fix: String,
}

#[derive(Debug, Default, Serialize)]
struct Diagnosis {
    findings: Vec<Finding>,
    passed: Vec<&'static str>,
    skipped: Vec<Skipped>,
}

#[derive(Debug, Serialize)]
struct Skipped {
    check: &'static str,
    reason: String,
}

/// What one check found: how bad it is, its cause and its fix. An error says why the check could not be made.
type Checked = anyhow::Result<Vec<(Severity, String, String)>>;

impl Diagnosis {
    fn add(&mut self, check: &'static str, checked: Checked) {
        match checked {
            Ok(found) if found.is_empty() => self.passed.push(check),
            Ok(found) => {
                self.findings.extend(found.into_iter().map(|(severity, cause, fix)| Finding {
                    check,
                    severity,
                    cause,
                    fix,
                }));
            }
            Err(reason) => self.skipped.push(Skipped { check, reason: format!("{reason:#}") }),
        }
    }
}

pub fn main(arguments: &cli::Doctor) -> anyhow::Result<()> {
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
    diagnosis.add("upstreams", known().and_then(|facts| cluster::upstreams(facts, || ask_daemon().ok())));

    let from_host = synced().and_then(probe::from_host);
    let from_pod = match &pod {
        Some(pod) => synced().and_then(|facts| probe::from_pod(facts, pod)),
        None => Err(anyhow::anyhow!("pass --netns PATH, a pod's network namespace")),
    };
    let pod_connects = from_pod.as_ref().is_ok_and(Vec::is_empty);
    diagnosis.add("host-probe", from_host);
    diagnosis.add("pod-probe", from_pod);

    diagnosis.add("routes", node::overlapping_routes());
    diagnosis.add("cni-configs", node::cni_configs(&arguments.cni_conf_dir));
    diagnosis.add("sysctls", node::sysctls(facts.as_ref()));
    diagnosis.add("forward-policy", node::forward_policy(pod_connects));
    diagnosis.add("conntrack", node::conntrack());
    diagnosis.add("kube-proxy", node::kube_proxy(facts.as_ref()));

    diagnosis.findings.sort_by_key(|finding| finding.severity);
    output::report(&diagnosis, arguments.query.output, as_text)?;
    let faults = diagnosis.findings.iter().filter(|finding| finding.severity == Severity::Fault).count();
    ensure!(faults == 0, "{faults} fault(s) found");
    Ok(())
}

fn as_text(f: &mut String, diagnosis: &Diagnosis) -> fmt::Result {
    for Finding { check, severity, cause, fix } in &diagnosis.findings {
        let severity = if *severity == Severity::Fault { "FAULT" } else { "WARNING" };
        writeln!(f, "{severity} {check}\n  Cause: {cause}\n  Fix:   {}\n", fix.replace('\n', "\n         "))?;
    }
    writeln!(f, "Passed: {}", listed(&diagnosis.passed))?;
    diagnosis.skipped.iter().try_for_each(|Skipped { check, reason }| writeln!(f, "Skipped {check}: {reason}"))?;
    if diagnosis.findings.is_empty() { writeln!(f, "Nothing found.") } else { Ok(()) }
}

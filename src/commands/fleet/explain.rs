//! `explain` for all nodes: what most of them say, and which disagree.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Fleet, Silence};
use crate::admin::report::some_of;
use crate::cli::Format;
use crate::commands::output::{self, one_line};

const NODES_NAMED: usize = 10;
/// Of groups, and of the differences of each. JSON has them all.
const PRINTED: usize = 10;

/// What every node should say alike. That leaves out what depends on where a node is, or on when it was asked.
pub trait Facts {
    fn facts(&self) -> BTreeSet<String>;
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Comparison<T> {
    /// The largest group, and what the first of them says.
    agreeing: Vec<String>,
    explanation: Option<T>,
    error: Option<String>,
    disagreeing: Vec<Group>,
    /// Each node with its cause.
    unreachable: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    nodes: Vec<String>,
    /// What only these say, and what only the largest group says.
    has: Vec<String>,
    lacks: Vec<String>,
}

pub fn explain<T: Facts + Serialize + DeserializeOwned>(
    fleet: &Fleet,
    command: &[String],
    format: Format,
    as_text: fn(&mut String, &T) -> fmt::Result,
) -> anyhow::Result<()> {
    let comparison = compare(fleet.ask_all(async |pod| fleet.run::<T>(pod, command, Duration::ZERO).await)?);
    output::report(&comparison, format, |f, comparison| {
        comparison.explanation.iter().try_for_each(|explanation| as_text(f, explanation))?;
        comparison.error.iter().try_for_each(|error| writeln!(f, "{}", one_line(error)))?;
        verdict(f, comparison)
    })?;
    anyhow::ensure!(comparison.explanation.is_some(), "most nodes cannot explain it");
    Ok(())
}

fn compare<T: Facts>(answers: Vec<(&str, Result<T, Silence>)>) -> Comparison<T> {
    let (mut groups, mut unreachable) = (BTreeMap::<_, (Vec<String>, _)>::new(), BTreeMap::new());
    for (node, answer) in answers {
        let facts = match &answer {
            Ok(explanation) => explanation.facts(),
            Err(Silence::Failed(error)) => [error.clone()].into(),
            Err(Silence::NoDaemon) => continue,
            Err(Silence::Unreachable(cause) | Silence::Unable(cause)) => {
                unreachable.insert(node.to_owned(), cause.clone());
                continue;
            }
        };
        groups.entry(facts).or_insert((Vec::new(), answer)).0.push(node.into());
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, (nodes, answer))| std::cmp::Reverse((nodes.len(), answer.is_ok())));
    let mut groups = groups.into_iter();
    let (usual, (agreeing, answer)) = groups.next().unwrap_or((BTreeSet::new(), (Vec::new(), Err(Silence::NoDaemon))));
    let group = |(facts, (nodes, own)): (BTreeSet<String>, (_, Result<T, _>))| Group {
        nodes,
        has: facts.difference(&usual).cloned().collect(),
        // One that could only give an error lacks everything.
        lacks: usual.difference(&facts).filter(|_| own.is_ok()).cloned().collect(),
    };
    let (disagreeing, error) = (groups.map(group).collect(), answer.as_ref().err().map(ToString::to_string));
    Comparison { agreeing, explanation: answer.ok(), error, disagreeing, unreachable }
}

fn verdict<T>(f: &mut String, Comparison { agreeing, disagreeing, unreachable, .. }: &Comparison<T>) -> fmt::Result {
    let first = agreeing.first().map_or("", |node| node);
    let others = if disagreeing.is_empty() { "None disagrees." } else { "These disagree:" };
    writeln!(f, "\nThat is from {first}. {} node(s) agree. {others}", agreeing.len())?;
    for Group { nodes, has, lacks } in disagreeing.iter().take(PRINTED) {
        writeln!(f, "  {}", some_of(nodes, NODES_NAMED))?;
        let lines: Vec<_> = has.iter().map(|it| ("has", it)).chain(lacks.iter().map(|it| ("lacks", it))).collect();
        lines.iter().take(PRINTED).try_for_each(|(verb, fact)| writeln!(f, "    {verb:<6}{}", one_line(fact)))?;
        if let more @ 1.. = lines.len().saturating_sub(PRINTED) {
            writeln!(f, "    and {more} more: see --output json")?;
        }
    }
    if let more @ 1.. = disagreeing.len().saturating_sub(PRINTED) {
        writeln!(f, "  and {more} more group(s): see --output json")?;
    }
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    unreachable.iter().for_each(|(node, cause)| by_cause.entry(cause).or_default().push(node));
    let mut causes = Vec::from_iter(by_cause);
    causes.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    for (cause, nodes) in causes.iter().take(PRINTED) {
        writeln!(f, "No report from {}: {}", some_of(nodes, NODES_NAMED), one_line(cause))?;
    }
    match causes.iter().skip(PRINTED).map(|(_, nodes)| nodes.len()).sum() {
        0_usize => Ok(()),
        more => writeln!(f, "No report from {more} more: see --output json"),
    }
}

//! Everything that a run has measured, as results.json holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::figures::{Figure, Subject};

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub figure: Figure,
    pub subject: Subject,
    pub services: u32,
    pub value: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub date: String,
    pub machine: String,
    pub versions: BTreeMap<String, String>,
    /// The size at which the peers are measured.
    pub services: u32,
    pub complete: bool,
    /// Why the run ended early, if it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    pub remarks: BTreeSet<String>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
    pub count: usize,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (least, most, count) = (*values.first()?, *values.last()?, values.len());
        Some(Self { median: values[(count - 1) / 2].midpoint(values[count / 2]), least, most, count })
    }
}

impl Results {
    pub fn new(services: u32) -> Self {
        let date = jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
        let (machine, versions, remarks, samples) = Default::default();
        Self { date, machine, versions, services, complete: false, failure: None, remarks, samples }
    }

    pub fn load(file: &Path) -> anyhow::Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    /// Replaces the file whole, so that a run that is killed leaves a readable one.
    pub fn save(&self, file: &Path) -> anyhow::Result<()> {
        let draft = file.with_extension("json.new");
        let written =
            fs::write(&draft, serde_json::to_string_pretty(self)? + "\n").and_then(|()| fs::rename(&draft, file));
        written.with_context(|| format!("cannot write {}", file.display()))
    }

    pub fn spread(&self, figure: Figure, subject: Subject, services: u32) -> Option<Spread> {
        let samples =
            self.samples.iter().filter(|it| (it.figure, it.subject, it.services) == (figure, subject, services));
        Spread::of(samples.map(|sample| sample.value))
    }

    /// What was measured at the main size, figure by figure.
    pub fn figures(&self) -> BTreeMap<Figure, BTreeMap<Subject, Spread>> {
        let mut figures = BTreeMap::<_, BTreeMap<_, _>>::new();
        for &Sample { figure, subject, .. } in &self.samples {
            if let Some(spread) = self.spread(figure, subject, self.services) {
                figures.entry(figure).or_default().insert(subject, spread);
            }
        }
        figures
    }

    pub fn sizes(&self) -> BTreeSet<u32> {
        self.samples.iter().map(|sample| sample.services).collect()
    }
}

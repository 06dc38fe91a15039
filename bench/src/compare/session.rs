//! What the parts of one run share: the stage, and the results so far.

use std::cell::RefCell;
use std::ops::Deref;
use std::path::PathBuf;

use portolan_lab::Lab;

use super::figures::{Figure, Subject};
use super::results::{Results, Sample};
use super::{Arguments, RESULTS};
use crate::output::figure;
use crate::stage::{Stage, machine};

pub struct Session<'a> {
    stage: Stage<'a>,
    pub arguments: &'a Arguments,
    results: RefCell<Results>,
}

impl<'a> Deref for Session<'a> {
    type Target = Stage<'a>;

    fn deref(&self) -> &Stage<'a> {
        &self.stage
    }
}

impl<'a> Session<'a> {
    pub fn start(lab: &'a Lab, arguments: &'a Arguments, portolan: PathBuf) -> anyhow::Result<Self> {
        let mut results = Results::new(arguments.services);
        (results.machine, results.versions) = (machine::describe(), machine::versions(&portolan));
        let session = Self { stage: Stage::start(lab, portolan)?, arguments, results: RefCell::new(results) };
        if session.cpus.server == session.cpus.load {
            session.remark("With one CPU, each server shared it with its load.".into())?;
        }
        Ok(session)
    }

    /// Saves at once, since the lab may be stopped at any moment.
    pub fn record(&self, figure_of: Figure, subject: Subject, value: f64) -> anyhow::Result<()> {
        eprintln!("  {}, {}: {} {}", figure_of.title(), subject.name(), figure(value), figure_of.unit());
        self.change(|results| results.samples.push(Sample { figure: figure_of, subject, services: self.size(), value }))
    }

    /// Notes something that a reader of the figures must know.
    pub fn remark(&self, remark: String) -> anyhow::Result<()> {
        self.change(|results| results.remarks.extend([remark]))
    }

    pub fn finish(&self) -> anyhow::Result<()> {
        self.change(|results| results.complete = true)
    }

    fn change(&self, change: impl FnOnce(&mut Results)) -> anyhow::Result<()> {
        let mut results = self.results.borrow_mut();
        change(&mut results);
        results.save(&self.arguments.out.join(RESULTS))
    }
}

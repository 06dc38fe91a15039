//! What `portolan doctor` tells.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    pub passed: Vec<String>,
    /// Checks that could not be made, in whole or in part.
    pub skipped: Vec<Skipped>,
    pub limits: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub severity: Severity,
    pub cause: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Fault,
    Warning,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Skipped {
    pub check: String,
    pub reason: String,
}

impl Diagnosis {
    pub fn faults(&self) -> usize {
        self.findings.iter().filter(|finding| finding.severity == Severity::Fault).count()
    }
}

impl Finding {
    /// The cause and the fix, as indented lines.
    pub fn advice(&self) -> String {
        format!("  Cause: {}\n  Fix:   {}", self.cause, self.fix.replace('\n', "\n         "))
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Fault { "FAULT" } else { "WARNING" })
    }
}

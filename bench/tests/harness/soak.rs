//! `soak`, for seconds. It makes its own sealed lab.

use std::process::Command;

use serde_json::Value;

use crate::{BENCH, portolan};

#[test]
fn a_soak_that_ends_while_the_tables_still_fill_says_what_grew() {
    let mut soak = Command::new(BENCH);
    soak.args("soak --services 20 --duration 6s --output json --portolan".split(' ')).arg(portolan());
    let output = soak.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{errors}"));
    assert!(!output.status.success() && errors.contains("conntrack entries grew from"), "{errors}");
    assert_eq!([&report["failedQueries"], &report["failedConnections"]], [0, 0], "{report}");
    assert!(["writes", "queries", "connections"].iter().all(|total| report[total].as_u64() > Some(0)), "{report}");
    let readings = report["readings"].as_array().unwrap();
    assert!(readings.len() == 12 && readings.iter().all(|it| it["setElements"].as_f64() > Some(100.0)), "{report}");
}

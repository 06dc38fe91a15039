//! `portolan check`.

use std::path::Path;

use anyhow::ensure;
use portolan_import::{Checked, Input};

use super::output;

pub fn main(file: &Path) -> anyhow::Result<()> {
    let input = Input::read(file)?;
    let mut all_faults = Vec::new();
    for Checked { config_map, faults } in portolan_import::check(&input)? {
        if faults.is_empty() {
            let within = config_map.map(|name| format!(" in the ConfigMap {}", name.escape_debug()));
            output::print(format!("{}: no fault found{}\n", input.place(), within.unwrap_or_default()))?;
        }
        all_faults.extend(faults.iter().map(ToString::to_string));
    }
    ensure!(all_faults.is_empty(), "{}", all_faults.join("\n"));
    Ok(())
}

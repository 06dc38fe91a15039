//! `portolan check`.

use std::path::Path;

use portolan_common::config::Config;

use super::output;

pub fn main(file: &Path) -> anyhow::Result<()> {
    Config::load(file)?;
    output::print(format!("{}: no fault found\n", file.display()))
}

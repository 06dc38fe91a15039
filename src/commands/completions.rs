//! `portolan completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use super::output;
use crate::cli::Cli;

pub fn main(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "portolan", &mut script);
    output::print(script)
}

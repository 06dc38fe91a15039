//! The `portolan` command. Imports run one way: `commands` use the `daemon`, and both use `admin`.

mod admin;
mod cli;
mod commands;
mod daemon;
mod http;
mod process;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match commands::execute(cli::Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}", commands::harmless(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

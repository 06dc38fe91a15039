//! The `portolan` command.

mod cli;
mod control;
mod control_part;
mod daemon;
mod demo;
mod dns;
mod doctor;
mod events;
mod explain;
mod gather;
mod health;
mod http;
mod http_listener;
mod import;
mod kube_proxy;
mod listeners;
mod logging;
mod memory;
mod metrics;
mod node_steps;
mod output;
mod part;
mod policies;
mod probe;
mod process;
mod proxy;
mod reconcile;
mod report;
mod run;
mod serve;
mod settings;
mod snapshot;
mod state;
mod state_dir;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use portolan_common::config::Config;

use crate::cli::{Cli, Command};
use crate::output::print;

fn main() -> ExitCode {
    match execute(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(arguments) => run::main(&arguments),
        Command::Demo { once } => demo::main(once),
        Command::Status(query) => status::main(&query),
        Command::Explain { service, query } => explain::main(service, &query),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Check { file } => {
            Config::load(&file)?;
            println!("{}: no fault found", file.display());
            Ok(())
        }
        Command::Cleanup(state) => node_steps::clean_up(&state.state_dir),
        Command::Prepare(arguments) => node_steps::prepare(&arguments),
        Command::Probe { probe, socket } => probe::main(probe, &socket),
        Command::Wait(arguments) => node_steps::wait(&arguments),
        Command::Import(arguments) => print(import::main(&arguments)?),
        Command::Schema => print(Config::schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "portolan", &mut script);
            print(&script)
        }
    }
}

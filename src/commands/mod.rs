//! A file or folder for each command. All printing happens here.

mod check;
mod cleanup;
mod completions;
mod config;
mod demo;
mod dns_pod;
mod doctor;
mod explain;
mod fleet;
mod history;
mod import;
mod output;
mod prepare;
mod probe;
mod reach;
mod run;
mod schema;
mod status;
mod table;
mod top;
mod wait;

pub use self::output::harmless;
use crate::cli::Command;

pub fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(arguments) => run::main(&arguments),
        Command::DnsPod(arguments) => dns_pod::main(&arguments),
        Command::Demo { once } => demo::main(once),
        Command::Status(query) => status::main(&query),
        Command::Explain(arguments) => explain::main(&arguments),
        Command::Top(what) => top::main(&what),
        Command::History(arguments) => history::main(&arguments),
        Command::Config(query) => config::main(&query),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Check(arguments) => check::main(&arguments),
        Command::Import(arguments) => import::main(&arguments),
        Command::Schema => schema::main(),
        Command::Completions { shell } => completions::main(shell),
        Command::Cleanup(state) => cleanup::main(&state.state_dir),
        Command::Prepare(arguments) => prepare::main(&arguments),
        Command::Probe { probe, socket } => probe::main(probe, &socket),
        Command::Wait(arguments) => wait::main(&arguments),
    }
}

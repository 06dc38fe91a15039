//! The `portolan-bench` command.

mod api;
mod churn;
mod cluster;
mod compare;
mod converge;
mod dns;
mod interrupt;
mod latency;
mod output;
mod proxy;
mod serve;
mod services;
mod soak;
mod stage;
mod sys;
mod target;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Measures any DNS server or Service proxy, and compares Portolan with its peers.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measures a DNS server's rate and latency, and checks each answer
    Dns(dns::Arguments),
    /// Measures connections per second, round trips and throughput through an address
    Proxy(proxy::Arguments),
    /// Runs the TCP and UDP echo that `proxy` talks to
    Serve(serve::Arguments),
    /// Measures the time from an API write to the first right packet and answer
    Cluster(cluster::Arguments),
    /// Runs Portolan and its peers in turn in a sealed lab, and writes JSON, a table and charts
    Compare(compare::Arguments),
    /// Runs one daemon under churn and load in a sealed lab, and checks that nothing grows
    Soak(soak::Arguments),
    /// Writes the table and charts again from the results of `compare`
    Report(compare::ReportArguments),
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = interrupt::listen().and_then(|()| match command {
        Command::Dns(arguments) => dns::main(&arguments),
        Command::Proxy(arguments) => proxy::main(&arguments),
        Command::Serve(arguments) => serve::main(&arguments),
        Command::Cluster(arguments) => cluster::main(&arguments),
        Command::Compare(arguments) => compare::main(&arguments),
        Command::Soak(arguments) => soak::main(&arguments),
        Command::Report(arguments) => compare::report(&arguments),
    });
    if let Err(error) = &outcome {
        eprintln!("{error:#}");
    }
    match outcome {
        _ if interrupt::is_requested() => ExitCode::from(interrupt::EXIT_STATUS),
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

//! The command line.

mod operator;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::{agent, keeper};

/// Devices, GPU sharing, gangs and NVLink domains for Kubernetes.
#[derive(Parser)]
#[command(name = "oarlock", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The least severe messages to log: error, warn, info, debug or trace.
    #[arg(long, env = "OARLOCK_LOG_LEVEL", default_value = "info", global = true)]
    log_level: LevelFilter,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the scheduler and the controllers.
    Operator(operator::Options),
    /// Serve this node's devices to its kubelet.
    Agent(agent::options::Options),
    /// Keep this node's MPS and IMEX daemons running while the agent restarts.
    Keeper(keeper::Options),
    /// Show what is on this node and what to fix. Needs no cluster and changes nothing. Exits with 1 when something needs fixing.
    Doctor(agent::doctor::Options),
    #[command(hide = true)]
    KeeperExec(keeper::Exec),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // The libraries' own messages repeat what Oarlock reports, unless more detail is asked for.
    let libraries = if cli.log_level > LevelFilter::INFO { cli.log_level } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(libraries).with_target("oarlock", cli.log_level);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr))
        .with(filter)
        .init();
    run(cli.command).unwrap_or_else(|error| {
        eprintln!("oarlock: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Operator(options) => {
            serve(Builder::new_multi_thread(), async { operator::run(options, shutdown()?).await })
        }
        Command::Agent(options) => {
            serve(Builder::new_current_thread(), async { agent::run(options, shutdown()?).await })
        }
        // A daemon is killed when the thread that started it ends, so that must be the main one.
        Command::Keeper(options) => {
            serve(Builder::new_current_thread(), async { keeper::run(options, shutdown()?).await })
        }
        Command::KeeperExec(exec) => exec.run().map(|()| ExitCode::SUCCESS),
        Command::Doctor(options) => {
            let findings =
                Builder::new_current_thread().enable_all().build()?.block_on(agent::doctor::examine(&options));
            write!(std::io::stdout(), "{findings}")?;
            Ok(if findings.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}

fn serve(mut builder: Builder, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<ExitCode> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(Box::pin(work));
    // A hung driver call must not keep the process alive.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

fn shutdown() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_flag_has_its_environment_variable() {
        let cli = super::Cli::command();
        cli.clone().debug_assert();
        for flag in
            cli.get_subcommands().filter(|command| !command.is_hide_set()).flat_map(clap::Command::get_arguments)
        {
            let expected = format!("OARLOCK_{}", flag.get_long().unwrap().replace('-', "_").to_uppercase());
            assert_eq!(flag.get_env(), Some(expected.as_ref()));
        }
    }
}

//! The command line.

mod audit;
mod capacity;
mod connection;
mod device;
mod drain;
mod explain;
mod idlest;
mod leader;
mod manifest;
mod node_choice;
mod operator;
mod output;
mod pause;
mod queues;
#[cfg(test)]
mod reference;
mod replay;
mod replay_trace;
mod status;
mod top;
mod uninstall;
mod usage;
mod view;

use std::io::IsTerminal;
use std::num::NonZeroU32;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::{agent, keeper, timers, vendors};

const EXIT_CODES: &str = "\
Exit codes: 0 for success; 1 when a check finds something wrong, or a daemon fails; 2 for bad arguments, a bad file, \
or a cluster that cannot be used.";

/// Devices, GPU sharing, gangs and NVLink domains for Kubernetes.
#[derive(Parser)]
#[command(name = "oarlock", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Cluster")]
    connection: connection::Options,
    /// The least severe messages to log: error, warn, info, debug or trace.
    #[arg(
        long,
        env = "OARLOCK_LOG_LEVEL",
        default_value = "info",
        global = true,
        help_heading = "Logs"
    )]
    log_level: LevelFilter,
    /// How to write the log.
    #[arg(
        long,
        env = "OARLOCK_LOG_FORMAT",
        value_enum,
        default_value = "text",
        global = true,
        help_heading = "Logs"
    )]
    log_format: LogFormat,
    /// For tests: divides the times of polling and patience.
    #[arg(long, env = "OARLOCK_TIMER_DIVISOR", default_value = "1", hide = true)]
    timer_divisor: NonZeroU32,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Verb(Verb),
    /// Print the completion script for a shell.
    #[command(after_help = "Example:\n  source <(oarlock completion bash)")]
    Completion { shell: clap_complete::Shell },
    /// Show what is on this node and what to fix. Needs no cluster and changes nothing. Exits with 1 when something needs fixing.
    Doctor(agent::doctor::Options),
    /// Put this node's GPUs back as the agent found them. Needs no cluster; the agent and the keeper must have stopped.
    Release(vendors::options::NodeOptions),
    /// Run the scheduler and the controllers.
    Operator(operator::Options),
    /// Serve this node's devices to its kubelet.
    Agent(agent::options::Options),
    /// Keep this node's MPS and IMEX daemons running while the agent restarts.
    Keeper(keeper::Options),
    #[command(hide = true)]
    KeeperExec(keeper::Exec),
    #[command(hide = true)]
    Replay { script: std::path::PathBuf },
    #[command(hide = true)]
    ReplayTrace(crate::scheduler::Settings),
}

/// What a person asks of a cluster.
#[derive(clap::Subcommand)]
enum Verb {
    /// Show the fleet by clique and node, and the gangs that wait.
    #[command(after_help = "Examples:\n  oarlock status\n  oarlock status -n research -o json")]
    Status(status::Options),
    /// Show the tree of queues, who holds what, and who waits.
    #[command(after_help = "Examples:\n  oarlock queues\n  oarlock queues research -o wide")]
    Queues(queues::Options),
    /// Watch the fleet, the queues and the waiting gangs, live.
    #[command(after_help = "Examples:\n  oarlock top\n  oarlock top -n research")]
    Top(top::Options),
    /// Say why a workload, a gang or a pod waits, and what would let it start.
    #[command(
        after_help = "Examples:\n  oarlock explain train\n  oarlock explain jobset/train\n  oarlock explain pod/train-0 -n research"
    )]
    Explain(explain::Options),
    /// Count how many more copies of a pod, Job or Deployment fit.
    #[command(
        after_help = "Examples:\n  oarlock capacity -f job.yaml\n  kubectl get deploy/serve -o yaml | oarlock capacity -f -"
    )]
    Capacity(capacity::Options),
    /// List the least used nodes.
    #[command(
        after_help = "Examples:\n  oarlock idlest -l pool=training --limit 3\n  oarlock idlest node-1 node-2"
    )]
    Idlest(idlest::Options),
    /// List every difference between the ledgers, the kubelets and the pods. Exits with 1 when there is one.
    #[command(
        after_help = "Examples:\n  oarlock audit\n  oarlock audit node-1 --resource nvidia.com/gpu --fix"
    )]
    Audit(audit::Options),
    /// Cordon a node or a device, and move its gangs away or wait for their end. Exits with 1 when pods are left at the deadline.
    #[command(
        after_help = "Examples:\n  oarlock drain node-1 --dry-run\n  oarlock drain node-1 3 --wait"
    )]
    Drain(drain::Options),
    /// Take a device off offer. Its pods stay.
    #[command(after_help = "Example:\n  oarlock cordon node-1 3")]
    Cordon(device::Options),
    /// Put a cordoned device back on offer.
    #[command(after_help = "Example:\n  oarlock uncordon node-1 3")]
    Uncordon(device::Options),
    /// Return a device to service after a fatal fault, or forget one that has gone.
    #[command(after_help = "Example:\n  oarlock clear-fault node-1 3")]
    ClearFault(device::Options),
    /// Have a node's agent let go of the driver, so that a GPU can be reset. Its pods stay, and it takes no new ones. Exits with 1 when the agent has not done so in a minute.
    #[command(after_help = "Example:\n  oarlock pause node-1 --minutes 5")]
    Pause(pause::Options),
    /// End a node's pause early. Exits with 1 when the driver is not back in a minute.
    #[command(after_help = "Example:\n  oarlock resume node-1")]
    Resume(pause::Target),
    /// Stop Oarlock, and undo all that it did to the nodes and to its objects. Exits with 1 when a node could not be reached.
    #[command(
        after_help = "Examples:\n  oarlock uninstall --dry-run\n  oarlock uninstall -n oarlock-system"
    )]
    Uninstall(uninstall::Options),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    timers::shrink_by(cli.timer_divisor);
    // A line of the log would tear the screen of `top`.
    let is_drawing =
        matches!(cli.command, Command::Verb(Verb::Top(_))) && std::io::stderr().is_terminal();
    let level = if is_drawing {
        LevelFilter::OFF
    } else {
        cli.log_level
    };
    // The libraries' own messages repeat what Oarlock reports, unless more detail is asked for.
    let libraries = if level > LevelFilter::INFO {
        level
    } else {
        LevelFilter::OFF
    };
    let filter = Targets::new()
        .with_default(libraries)
        .with_target("oarlock", level);
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(std::io::stderr);
    let json = cli.log_format == LogFormat::Json;
    let layer = if json {
        layer.json().flatten_event(true).boxed()
    } else {
        layer.boxed()
    };
    tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .init();

    let trouble = if matches!(cli.command, Command::Verb(_)) {
        2
    } else {
        1
    };
    match run(cli.command, &cli.connection) {
        Ok(clean) => ExitCode::from(u8::from(!clean)),
        Err(error) => {
            if json {
                tracing::error!("{error:#}");
            } else {
                eprintln!("oarlock: {}", output::line(&format!("{error:#}")));
            }
            ExitCode::from(trouble)
        }
    }
}

/// False when a check found something wrong.
fn run(command: Command, connection: &connection::Options) -> anyhow::Result<bool> {
    let one_thread = Builder::new_current_thread;
    match command {
        Command::Verb(verb) => return block_on(one_thread(), ask(verb, connection)),
        Command::Doctor(options) => {
            let findings = block_on(one_thread(), async {
                Ok(agent::doctor::examine(&options).await)
            })?;
            return output::write(&findings.to_string()).map(|()| findings.is_clean());
        }
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "oarlock", &mut script);
            output::write(&String::from_utf8_lossy(&script))
        }
        Command::Release(options) => agent::release::run(&options),
        Command::Operator(options) => block_on(Builder::new_multi_thread(), async {
            operator::run(options, connection, shutdown()?).await
        }),
        Command::Agent(options) => block_on(one_thread(), async {
            agent::run(options, connection.open().await?.client, shutdown()?).await
        }),
        // A daemon is killed when the thread that started it ends, so that must be the main one.
        Command::Keeper(options) => block_on(one_thread(), async {
            keeper::run(options, shutdown()?).await
        }),
        Command::KeeperExec(exec) => exec.run(),
        Command::Replay { script } => replay::run(&script),
        Command::ReplayTrace(settings) => replay_trace::run(settings),
    }
    .map(|()| true)
}

async fn ask(verb: Verb, connection: &connection::Options) -> anyhow::Result<bool> {
    match verb {
        Verb::Status(options) => Box::pin(status::run(options, connection.open().await?)).await,
        Verb::Queues(options) => Box::pin(queues::run(options, connection.open().await?)).await,
        Verb::Top(options) => {
            Box::pin(top::run(options, connection.open().await?, shutdown()?)).await
        }
        Verb::Explain(options) => Box::pin(explain::run(options, connection.open().await?)).await,
        Verb::Capacity(options) => capacity::run(options, connection).await,
        Verb::Idlest(options) => idlest::run(options, connection.open().await?).await,
        Verb::Audit(options) => audit::run(options, connection.open().await?).await,
        Verb::Drain(options) => Box::pin(drain::run(options, connection.open().await?)).await,
        Verb::Cordon(options) => {
            device::run(options, device::Action::Cordon, connection.open().await?).await
        }
        Verb::Uncordon(options) => {
            device::run(options, device::Action::Uncordon, connection.open().await?).await
        }
        Verb::ClearFault(options) => {
            device::run(
                options,
                device::Action::ClearFault,
                connection.open().await?,
            )
            .await
        }
        Verb::Pause(options) => pause::pause(options, connection.open().await?).await,
        Verb::Resume(target) => pause::resume(target, connection.open().await?).await,
        Verb::Uninstall(options) => {
            Box::pin(uninstall::run(options, connection.open().await?)).await
        }
    }
}

fn block_on<T>(
    mut builder: Builder,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(Box::pin(work));
    // A hung driver call must not keep the process alive.
    runtime.shutdown_background();
    result
}

fn shutdown() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The variables of this process's environment that a command would read.
fn settings_of(command: &str) -> Vec<String> {
    let cli = Cli::command();
    let logs = cli
        .get_arguments()
        .filter(|flag| flag.get_id().as_str().starts_with("log_"));
    let flags = cli
        .find_subcommand(command)
        .into_iter()
        .flat_map(clap::Command::get_arguments)
        .chain(logs);
    let set = flags
        .filter_map(clap::Arg::get_env)
        .filter_map(|name| Some((name, std::env::var_os(name)?)));
    set.map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_flag_has_its_environment_variable() {
        let cli = super::Cli::command();
        cli.clone().debug_assert();
        let commands = cli
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .chain([&cli]);
        for flag in commands
            .flat_map(clap::Command::get_arguments)
            .filter(|flag| !flag.is_positional())
        {
            let expected = format!(
                "OARLOCK_{}",
                flag.get_long().unwrap().replace('-', "_").to_uppercase()
            );
            assert_eq!(flag.get_env(), Some(expected.as_ref()));
        }
    }
}

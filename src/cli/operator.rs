//! `oarlock operator`: wins the Lease, fills the index, then runs the scheduler and the controllers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::anyhow;
use kube::Client;

use tokio::task::JoinSet;

use crate::cluster::metrics::Metrics;
use crate::cluster::{self, Cluster};
use crate::controllers::leader::Election;
use crate::controllers::{self, compute_domain, daemon_sets};
use crate::model::constraints::Labels;
use crate::scheduler::{self, Scheduler};
use crate::{client, telemetry};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The namespace of the Lease and the DaemonSets.
    #[arg(long, env = "OARLOCK_NAMESPACE", default_value = "oarlock-system")]
    namespace: String,
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, env = "OARLOCK_METRICS_ADDR", default_value = "[::]:8080")]
    metrics_addr: SocketAddr,
    /// The values of schedulerName that Oarlock answers to.
    #[arg(long, env = "OARLOCK_SCHEDULER_NAMES", value_delimiter = ',', default_value = "oarlock")]
    scheduler_names: Vec<String>,
    #[command(flatten)]
    scheduling: scheduler::Settings,
    #[command(flatten)]
    domains: compute_domain::Settings,
    /// Create the agent's and the keeper's DaemonSets.
    #[arg(long, env = "OARLOCK_MANAGE_DAEMONSETS", default_value_t = true, action = clap::ArgAction::Set)]
    manage_daemonsets: bool,
    /// The DaemonSets' image. By default the operator's own.
    #[arg(long, env = "OARLOCK_IMAGE")]
    image: Option<String>,
    /// The labels of the nodes that get an agent, as key=value with commas. Empty is every node.
    #[arg(long, env = "OARLOCK_AGENT_NODE_SELECTOR", default_value = "oarlock.dev/agent=true", value_parser = selector)]
    agent_node_selector: Labels,
    /// The kubelet's root folder on the nodes.
    #[arg(long, env = "OARLOCK_KUBELET_DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Oarlock's state folder on the nodes.
    #[arg(long, env = "OARLOCK_STATE_DIR", default_value = "/var/lib/oarlock")]
    state_dir: PathBuf,
}

fn selector(text: &str) -> Result<Labels, String> {
    let pair = |item: &String| {
        item.split_once('=')
            .map(|(key, value)| (key.trim().into(), value.trim().into()))
            .ok_or(format!("{item:?} is not key=value"))
    };
    crate::api::workload::comma_list(text).iter().map(pair).collect()
}

pub async fn run(options: Options, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
    let client = client::connect().await?;
    let mut registry = telemetry::registry();
    let cluster = Arc::new(Cluster::new(Metrics::register(&mut registry)));
    // A standby is ready once it has seen the Lease, and the leader once its index is full.
    let ready = Arc::new(AtomicBool::new(false));
    let is_ready = Arc::clone(&ready);
    let readiness =
        move || is_ready.load(Ordering::Relaxed).then_some(()).ok_or_else(|| "waiting for the API server".into());

    let mut election = Election::new(client.clone(), &options.namespace);
    let mut tasks = JoinSet::new();
    let lead = async {
        election.win(|| ready.store(true, Ordering::Relaxed)).await;
        tracing::info!("leading");
        cluster.metrics.leader.set(1);
        // The watches start only now, so that they hold everything the last leader wrote.
        let work = async {
            start(&options, client, cluster, &mut tasks).await;
            ready.store(true, Ordering::Relaxed);
            tasks.join_next().await
        };
        tokio::select! {
            biased;
            () = election.hold() => anyhow!("lost the Lease"),
            ended = work => anyhow!("a task ended: {ended:?}"),
        }
    };
    tokio::select! {
        error = lead => return Err(error),
        result = telemetry::serve(options.metrics_addr, registry, readiness) => return result,
        () = shutdown => {}
    }
    tasks.shutdown().await;
    election.resign().await;
    Ok(())
}

async fn start(options: &Options, client: Client, cluster: Arc<Cluster>, tasks: &mut JoinSet<()>) {
    let stores = cluster::feed(&client, &cluster, options.scheduler_names.clone(), tasks).await;

    tasks.spawn(Scheduler::new(client.clone(), Arc::clone(&cluster), options.scheduling).run());
    tasks.spawn(scheduler::report::run(client.clone(), Arc::clone(&cluster)));
    if options.manage_daemonsets {
        let settings = daemon_sets::Settings {
            namespace: options.namespace.clone(),
            image: options.image.clone(),
            selector: options.agent_node_selector.clone(),
            kubelet_dir: options.kubelet_dir.clone(),
            state_dir: options.state_dir.clone(),
        };
        tasks.spawn(daemon_sets::run(client.clone(), settings));
    }
    let agent_selector = options.manage_daemonsets.then(|| options.agent_node_selector.clone());
    controllers::start(
        controllers::Context {
            client,
            cluster,
            domains: options.domains,
            clocks: compute_domain::Clocks::default(),
            agent_selector,
        },
        stores,
        tasks,
    );
}

//! `oarlock operator`: wins the Lease, fills the cache, then runs the scheduler and the controllers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::anyhow;
use kube::Client;
use tokio::task::JoinSet;

use super::connection::{self, Schedulers};
use crate::client::{self, Fence};
use crate::scheduler::metrics::Metrics;

use crate::controllers::leader::Election;
use crate::controllers::{self, admission, compute_domain, daemon_sets, provisioning};
use crate::scheduler::{self, Scheduler};
use crate::telemetry;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to serve /metrics, /healthz and /readyz.
    #[arg(long, env = "OARLOCK_METRICS_ADDR", default_value = "[::]:8080")]
    metrics_addr: SocketAddr,
    #[command(flatten)]
    schedulers: Schedulers,
    #[command(flatten)]
    scheduling: scheduler::Settings,
    /// Have a gang that lacks room ask the cluster's autoscaler for it, through a ProvisioningRequest of this class.
    #[arg(long, env = "OARLOCK_PROVISIONING_CLASS")]
    provisioning_class: Option<String>,
    #[command(flatten)]
    domains: compute_domain::Settings,
    /// When to serve NVIDIA's ComputeDomains, in a cluster that has their CRD.
    #[arg(
        long,
        env = "OARLOCK_NVIDIA_DOMAINS",
        value_enum,
        default_value = "auto"
    )]
    nvidia_domains: controllers::nvidia_domains::Mode,
    /// How long a standby waits for a silent leader. The leader stops after two thirds of it.
    #[arg(long, env = "OARLOCK_LEASE_SECONDS", default_value_t = 15, value_parser = clap::value_parser!(u16).range(3..))]
    lease_seconds: u16,
    /// Create the agent's and the keeper's DaemonSets.
    #[arg(long, env = "OARLOCK_MANAGE_DAEMONSETS", default_value_t = true, action = clap::ArgAction::Set)]
    manage_daemonsets: bool,
    #[command(flatten)]
    daemon_sets: daemon_sets::Options,
    /// Apply the admission policies that keep each agent to its own node and the operator to the devices' labels, and that warn of mistakes in workloads. An OLM bundle cannot hold them.
    #[arg(long, env = "OARLOCK_MANAGE_ADMISSION_POLICY", default_value_t = false, action = clap::ArgAction::Set)]
    manage_admission_policy: bool,
    /// Apply the quota without which GKE refuses the DaemonSets' priority class. An OLM bundle cannot hold it.
    #[arg(long, env = "OARLOCK_MANAGE_QUOTA", default_value_t = false, action = clap::ArgAction::Set)]
    manage_quota: bool,
}

pub async fn run(
    options: Options,
    connection: &connection::Options,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let connection = connection.open().await?;
    let (fence, namespace) = (Fence::default(), connection.own_namespace());
    let client = client::open(connection.config.clone(), Some(fence.clone()))?;
    let mut registry = telemetry::registry();
    let metrics = Arc::new(Metrics::register(&mut registry));
    // A standby is ready once it has seen the Lease, and the leader once its cache is full.
    let ready = Arc::new(AtomicBool::new(false));
    let is_ready = Arc::clone(&ready);
    let readiness = move || {
        is_ready
            .load(Ordering::Relaxed)
            .then_some(())
            .ok_or_else(|| "waiting for the API server".into())
    };

    let mut election = Election::new(
        connection.client.clone(),
        namespace,
        options.lease_seconds,
        fence,
    );
    let mut tasks = JoinSet::new();
    let lead = async {
        election.win(|| ready.store(true, Ordering::Relaxed)).await;
        tracing::info!("leading");
        metrics.leader.set(1);
        // The watches start only now, so that they hold everything the last leader wrote.
        let work = async {
            start(&options, namespace, client, metrics, &mut tasks).await?;
            ready.store(true, Ordering::Relaxed);
            anyhow::Ok(tasks.join_next().await)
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

async fn start(
    options: &Options,
    namespace: &str,
    client: Client,
    metrics: Arc<Metrics>,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    let names = options.schedulers.names.clone();
    let class = options
        .provisioning_class
        .clone()
        .filter(|class| !class.is_empty());
    let (scheduler, stores) = Scheduler::start(
        &client,
        options.scheduling,
        names,
        class.clone(),
        metrics,
        tasks,
    )
    .await?;
    let agent_selector = options
        .manage_daemonsets
        .then(|| options.daemon_sets.agent_node_selector.clone());
    let clocks = compute_domain::Clocks::default();
    let context = Arc::new(controllers::Context {
        client,
        scheduler,
        domains: options.domains,
        nvidia_domains: options.nvidia_domains,
        clocks,
        agent_selector,
    });
    controllers::start(&context, stores, tasks);
    if let Some(class) = class {
        tasks.spawn(provisioning::run(Arc::clone(&context), class));
    }
    if options.manage_admission_policy {
        let (client, namespace, names) = (
            context.client.clone(),
            namespace.to_owned(),
            options.schedulers.names.clone(),
        );
        tasks.spawn(async move {
            admission::WORKLOADS_POLICY
                .apply(&client, &namespace, &names)
                .await;
            std::future::pending::<()>().await;
        });
    }
    if options.manage_daemonsets {
        let environments = ["agent", "keeper"].map(super::settings_of);
        let settings = daemon_sets::Settings {
            namespace: namespace.into(),
            options: options.daemon_sets.clone(),
            environments,
        };
        let (with_policies, with_quota) = (options.manage_admission_policy, options.manage_quota);
        tasks.spawn(async move {
            let (client, namespace) = (context.client.clone(), settings.namespace.clone());
            let apply = async |is_wanted: bool, manifest: admission::Manifest| {
                if is_wanted {
                    manifest.apply(&client, &namespace, &[]).await;
                }
            };
            let agents = async {
                apply(with_policies, admission::AGENT_POLICY).await;
                apply(with_quota, admission::QUOTA).await;
                daemon_sets::run(context, settings).await;
            };
            // A role from release 0.1.0 does not cover this one, and the agents must not wait for it.
            tokio::join!(agents, apply(with_policies, admission::OPERATOR_POLICY));
        });
    }
    Ok(())
}

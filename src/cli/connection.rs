//! kubectl's flags for choosing a cluster.

use std::path::PathBuf;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::client;

const OWN_NAMESPACE: &str = "oarlock-system";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The kubeconfig file. By default KUBECONFIG, ~/.kube/config, or the pod's own account.
    #[arg(long, env = "OARLOCK_KUBECONFIG", global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use.
    #[arg(long, env = "OARLOCK_CONTEXT", global = true)]
    context: Option<String>,
    /// The namespace of the gangs and pods. For operator and uninstall it is Oarlock's own, oarlock-system by default.
    #[arg(short, long, env = "OARLOCK_NAMESPACE", global = true)]
    namespace: Option<String>,
    /// Look in every namespace.
    #[arg(short = 'A', long, env = "OARLOCK_ALL_NAMESPACES", global = true)]
    all_namespaces: bool,
}

pub struct Connection {
    pub client: Client,
    pub config: Config,
    /// The one that was asked for, unless all were.
    pub namespace: Option<String>,
    pub all_namespaces: bool,
}

impl Options {
    pub async fn open(&self) -> anyhow::Result<Connection> {
        let choice = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        // kube's errors already hold their causes' words.
        let plain = |error: &dyn std::error::Error| anyhow::anyhow!("{error}");
        let config = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => {
                let file = Kubeconfig::read_from(path).map_err(|error| plain(&error))?;
                Config::from_custom_kubeconfig(file, &choice)
                    .await
                    .map_err(|error| plain(&error))?
            }
            (None, Some(_)) => Config::from_kubeconfig(&choice)
                .await
                .map_err(|error| plain(&error))?,
            (None, None) => {
                let inferred = Config::infer().await.map_err(|error| plain(&error));
                inferred.context("no cluster is configured (set KUBECONFIG, or run in a pod)")?
            }
        };
        let namespace = self.namespace.clone().filter(|_| !self.all_namespaces);
        Ok(Connection {
            client: client::open(config.clone(), None)?,
            config,
            namespace,
            all_namespaces: self.all_namespaces,
        })
    }
}

impl Connection {
    pub fn workload_namespace(&self) -> &str {
        self.namespace
            .as_deref()
            .unwrap_or(self.client.default_namespace())
    }

    pub fn own_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(OWN_NAMESPACE)
    }

    /// For a verb about the whole fleet, which narrows to a namespace only when asked to.
    pub fn covers(&self, namespace: &str) -> bool {
        self.namespace
            .as_ref()
            .is_none_or(|chosen| chosen == namespace)
    }
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Schedulers {
    /// The values of schedulerName that Oarlock answers to.
    #[arg(
        long = "scheduler-names",
        env = "OARLOCK_SCHEDULER_NAMES",
        value_delimiter = ',',
        default_value = "oarlock"
    )]
    pub names: Vec<String>,
}

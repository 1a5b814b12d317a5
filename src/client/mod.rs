//! Talking to the API server: calls with deadlines, and watches that miss no deletion.

pub mod events;
mod lenient;
mod repair;
pub mod request;
mod skip;
pub mod watch;
pub mod write;

use std::sync::Arc;

use anyhow::{Context, anyhow};
use kube::client::ClientBuilder;
use kube::{Client, Config, Resource};
use parking_lot::Mutex;
use rustls::NamedGroup;
use tokio::time::Instant;
use tower::filter::FilterLayer;

use crate::timers;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        /// The types of the Status's causes, such as `DisruptionBudget`.
        causes: Vec<String>,
    },
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("cannot read the API server's reply: {0}")]
    Unreadable(String),
}

/// What a refusal for want of rights becomes in [`Error::about`].
#[derive(Debug, thiserror::Error)]
#[error("a permission is missing: {0}")]
pub struct Forbidden(String);

impl Error {
    /// One line for a person, about a call on this kind.
    pub fn about<K: Resource<DynamicType = ()>>(self, verb: &str) -> anyhow::Error {
        match self {
            Self::Refused { code: 404, .. } if verb == "list" && K::group(&()) == "oarlock.dev" => {
                anyhow!(
                    "Oarlock is not installed in this cluster: it has no CRD {}.oarlock.dev",
                    K::plural(&())
                )
            }
            Self::Refused { code: 401, .. } => {
                anyhow!("the cluster does not accept your credentials")
            }
            Self::Refused {
                code: 403, message, ..
            } => Forbidden(message).into(),
            Self::Refused { message, .. } => anyhow!("cannot {verb} {}: {message}", K::plural(&())),
            Self::Unreachable(_) | Self::Unreadable(_) => self.into(),
        }
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { code: 404, .. })
    }

    /// The same call may well succeed, or may have.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Refused {
                code: 429 | 500..,
                ..
            } | Self::Unreachable(_)
        )
    }

    /// Someone else wrote first, or the object exists already.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { code: 409, .. })
    }

    /// A PodDisruptionBudget refused the eviction. That has the code of a busy server, so it is transient too.
    pub fn is_disruption_budget(&self) -> bool {
        self.has_cause("DisruptionBudget")
    }

    /// Nothing can be created in the namespace, because it is being deleted.
    pub fn is_namespace_terminating(&self) -> bool {
        self.has_cause("NamespaceTerminating")
    }

    fn has_cause(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { causes, .. } if causes.iter().any(|cause| cause == wanted))
    }
}

/// The time until which a leader may rely on its Lease.
#[derive(Clone, Default)]
pub struct Fence(Arc<Mutex<Option<Instant>>>);

impl Fence {
    pub fn set(&self, until: Option<Instant>) {
        *self.0.lock() = until;
    }

    fn is_open(&self) -> bool {
        self.0.lock().is_some_and(|until| Instant::now() < until)
    }
}

/// Past its `fence` the client sends nothing, so a leader that wakes from a pause cannot act on what it knew before.
pub fn open(mut config: Config, fence: Option<Fence>) -> anyhow::Result<Client> {
    // The client would repeat a refused eviction for minutes. Each caller has its own retries.
    config.default_retry = false;
    prefer_x25519();
    let check = move |request| {
        if fence.as_ref().is_none_or(Fence::is_open) {
            Ok(request)
        } else {
            Err("this replica no longer leads")
        }
    };
    let builder =
        ClientBuilder::try_from(config).context("cannot use the cluster's configuration")?;
    Ok(builder.with_layer(&FilterLayer::new(check)).build())
}

/// Each call on its way has a connection of its own, so a backlog of Bindings opens hundreds at once. rustls offers
/// P-384 first, with which each handshake costs both ends milliseconds. A server can still ask for another group.
fn prefer_x25519() {
    #[expect(deprecated, reason = "kube takes this provider in any case")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider
        .kx_groups
        .sort_by_key(|group| group.name() != NamedGroup::X25519);
    // It fails only when an earlier client has done this.
    _ = provider.install_default();
}

/// Every call but a watch goes through here, since the client has no deadline of its own.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let deadline = timers::CALL_DEADLINE.get();
    match tokio::time::timeout(deadline, Box::pin(request)).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => {
            let causes = status
                .details
                .into_iter()
                .flat_map(|details| details.causes);
            Err(Error::Refused {
                code: status.code,
                message: status.message,
                causes: causes.map(|cause| cause.reason).collect(),
            })
        }
        Ok(Err(error)) => Err(Error::Unreachable(
            anyhow::Error::from(error).root_cause().to_string(),
        )),
        Err(_) => Err(Error::Unreachable(format!("no reply in {deadline:?}"))),
    }
}

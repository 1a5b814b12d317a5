//! Leader election on a Lease, by compare-and-swap and this process's own monotonic clock.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::client::{Error, Fence, request};
use crate::timers;

const NAME: &str = crate::api::names::object::LEASE;

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's last version, and when this process first saw it.
    observed: Option<(Option<String>, Instant)>,
    renewed: Instant,
    /// The Lease as this process last wrote it.
    written: Option<Lease>,
    /// A rival waits this long after it last saw the Lease change.
    seconds: u16,
    /// Another process had the Lease when it was last there.
    contested: bool,
    fence: Fence,
}

impl Election {
    pub fn new(client: Client, namespace: &str, seconds: u16, fence: Fence) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| NAME.into());
        let identity = format!("{host}_{:08x}", rand::random::<u32>());
        Self {
            leases: Api::namespaced(client, namespace),
            identity,
            observed: None,
            renewed: Instant::now(),
            written: None,
            seconds,
            contested: false,
            fence,
        }
    }

    fn period(&self) -> Duration {
        Duration::from_secs(self.seconds.into()) * 2 / 15
    }

    /// Well before a rival would take over.
    fn deadline(&self) -> Instant {
        self.renewed + self.period() * 5
    }

    /// Returns once this process leads. `standing_by` is called each time that another is seen to.
    pub async fn win(&mut self, standing_by: impl Fn()) {
        loop {
            match self.claim().await {
                Ok(true) => return,
                Ok(false) => standing_by(),
                Err(error) if error.is_conflict() => {}
                Err(error) => {
                    tracing::warn!("cannot take the Lease {NAME} (check --namespace): {error}");
                }
            }
            sleep(self.period()).await;
        }
    }

    /// Returns when leadership can no longer be relied on.
    pub async fn hold(&mut self) {
        let mut next = self.renewed + self.period();
        loop {
            let deadline = self.deadline();
            let renewal = async {
                sleep_until(next).await;
                self.claim().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(true)) => next = self.renewed + self.period(),
                Ok(Err(error)) => {
                    tracing::warn!("cannot renew the Lease {NAME}: {error}");
                    next = Instant::now() + self.period() / 4;
                }
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    /// Lets a successor start at once.
    pub async fn resign(&self) {
        self.fence.set(None);
        let resign = async {
            let mut lease = request::get(&self.leases, NAME).await?;
            let spec = lease.spec.get_or_insert_default();
            if spec
                .holder_identity
                .take_if(|holder| *holder == self.identity)
                .is_some()
            {
                request::replace(&self.leases, &lease).await?;
            }
            Ok::<_, Error>(())
        };
        if let Ok(Err(error)) = timeout(timers::RESIGN_DEADLINE.get(), resign).await {
            tracing::warn!("cannot give up the Lease {NAME}: {error}");
        }
    }

    async fn claim(&mut self) -> Result<bool, Error> {
        // Behind a large gang's Bindings every call is slow, so a renewal takes only one where it can.
        if let Some(lease) = self.written.take() {
            match self.claim_over(Some(lease)).await {
                Err(error) if error.is_conflict() || error.is_not_found() => {}
                result => return result,
            }
        }
        let existing = request::get_opt(&self.leases, NAME).await?;
        self.claim_over(existing).await
    }

    async fn claim_over(&mut self, existing: Option<Lease>) -> Result<bool, Error> {
        let began = Instant::now();
        let old = existing
            .as_ref()
            .and_then(|lease| lease.spec.clone())
            .unwrap_or_default();
        let version = existing
            .as_ref()
            .and_then(|lease| lease.metadata.resource_version.clone());
        if self
            .observed
            .as_ref()
            .is_none_or(|(seen, _)| *seen != version)
        {
            self.observed = Some((version, Instant::now()));
        }
        let seconds = old
            .lease_duration_seconds
            .map_or(0, i32::unsigned_abs)
            .max(self.seconds.into())
            .into();
        let expired = self
            .observed
            .as_ref()
            .is_some_and(|(_, since)| since.elapsed().as_secs() >= seconds);
        let ours = old.holder_identity.as_ref() == Some(&self.identity);
        // Deleting the Lease does not stop its holder.
        if existing.is_some() {
            self.contested = !ours
                && old
                    .holder_identity
                    .as_ref()
                    .is_some_and(|holder| !holder.is_empty());
        }
        if self.contested && !expired {
            return Ok(false);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(self.seconds.into()),
            acquire_time: if ours { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(
                old.lease_transitions
                    .map_or(0, |count| count.saturating_add((!ours).into())),
            ),
            ..LeaseSpec::default()
        });
        if let Some(lease) = existing {
            self.written = Some(request::replace(&self.leases, &Lease { spec, ..lease }).await?);
        } else {
            let metadata = ObjectMeta {
                name: Some(NAME.into()),
                ..ObjectMeta::default()
            };
            request::create(&self.leases, &Lease { metadata, spec }).await?;
        }
        self.renewed = began;
        self.fence.set(Some(self.deadline()));
        Ok(true)
    }
}

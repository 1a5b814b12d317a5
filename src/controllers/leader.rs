//! Leader election on a Lease, by compare-and-swap and this process's own monotonic clock.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::client::{Error, call};

const NAME: &str = crate::api::names::object::LEASE;
/// A rival waits this long after it last saw the Lease change.
const DURATION_SECONDS: u8 = 15;
/// The leader stops this long after it began its last good renewal, which is well before that.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);

pub struct Election {
    leases: Api<Lease>,
    identity: String,
    /// The Lease's last version, and when this process first saw it.
    observed: Option<(Option<String>, Instant)>,
    renewed: Instant,
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| NAME.into());
        let identity = format!("{host}_{:08x}", rand::random::<u32>());
        Self { leases: Api::namespaced(client, namespace), identity, observed: None, renewed: Instant::now() }
    }

    /// Returns once this process leads. `standing_by` is called each time that another is seen to.
    pub async fn win(&mut self, standing_by: impl Fn()) {
        loop {
            match self.claim().await {
                Ok(true) => return,
                Ok(false) => standing_by(),
                Err(error) if error.is_conflict() => {}
                Err(error) => tracing::warn!("cannot take the Lease {NAME} (check --namespace): {error}"),
            }
            sleep(PERIOD).await;
        }
    }

    /// Returns when leadership can no longer be relied on.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.renewed + RENEW_DEADLINE;
            let renewal = async {
                sleep(PERIOD).await;
                self.claim().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(true)) => {}
                Ok(Err(error)) => tracing::warn!("cannot renew the Lease {NAME}: {error}"),
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    /// Lets a successor start at once.
    pub async fn resign(&self) {
        let resign = async {
            let mut lease = call(self.leases.get(NAME)).await?;
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.take_if(|holder| *holder == self.identity).is_some() {
                call(self.leases.replace(NAME, &PostParams::default(), &lease)).await?;
            }
            Ok::<_, Error>(())
        };
        if let Ok(Err(error)) = timeout(PERIOD, resign).await {
            tracing::warn!("cannot give up the Lease {NAME}: {error}");
        }
    }

    async fn claim(&mut self) -> Result<bool, Error> {
        let began = Instant::now();
        let existing = call(self.leases.get_opt(NAME)).await?;
        let old = existing.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let version = existing.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        if self.observed.as_ref().is_none_or(|(seen, _)| *seen != version) {
            self.observed = Some((version, Instant::now()));
        }
        let expired =
            self.observed.as_ref().is_some_and(|(_, since)| since.elapsed().as_secs() >= DURATION_SECONDS.into());
        let ours = old.holder_identity.as_ref() == Some(&self.identity);
        if !ours && !expired && old.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()) {
            return Ok(false);
        }
        let now = Some(MicroTime(Timestamp::now()));
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION_SECONDS.into()),
            acquire_time: if ours { old.acquire_time } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(old.lease_transitions.map_or(0, |count| count.saturating_add((!ours).into()))),
            ..LeaseSpec::default()
        });
        let params = PostParams::default();
        if let Some(lease) = existing {
            call(self.leases.replace(NAME, &params, &Lease { spec, ..lease })).await?;
        } else {
            let metadata = ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() };
            call(self.leases.create(&params, &Lease { metadata, spec })).await?;
        }
        self.renewed = began;
        Ok(true)
    }
}

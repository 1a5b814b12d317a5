//! Prepares and unprepares claims. Each step can be repeated, and what must be undone is stored before it is done.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use anyhow::{Context, anyhow};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use uuid::Uuid;

use super::Serving;
use super::allocated::Allocated;
use super::cdi;
use crate::agent::injection::spec::Edits;
use crate::agent::kubelet::proto::dra::Device as Prepared;
use crate::agent::ledger::{ClaimId, Driver, Holding, Setup};
use crate::agent::sharing::time_slice;
use crate::agent::state::State;
use crate::agent::{allocations, fabric, sharing};
use crate::api::names::resource;
use crate::api::nvidia_config::Interval;
use crate::api::nvidia_domain::backing_key;
use crate::client::request;
use crate::timers;
use crate::vendors::{Clique, node_clique};

/// Lets one call at a time work on a claim, and holds up no other claim.
#[derive(Default)]
pub struct Turns(parking_lot::Mutex<BTreeMap<Uuid, Weak<Mutex<()>>>>);

impl Turns {
    async fn take(&self, uid: Uuid) -> OwnedMutexGuard<()> {
        let lock = {
            let mut all = self.0.lock();
            all.retain(|_, lock| lock.strong_count() > 0);
            let lock = all.get(&uid).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(uid, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

impl Serving {
    pub(super) async fn prepare(&self, id: &ClaimId) -> anyhow::Result<Vec<Prepared>> {
        let (agent, deadline) = (&self.agent, Instant::now() + timers::PREPARE_DEADLINE.get());
        let _turn = self.turns.take(id.uid).await;
        agent.bookkeeper.change(|_, ledger| ledger.expect_claim(id));
        agent.save_or_warn();
        let claim = self.read_claim(id).await?;
        let allocated =
            Allocated::read(claim, id, &agent.options.node_name).map_err(|why| anyhow!(why))?;
        let edits = match id.driver {
            Driver::Gpu => self.prepare_gpus(id, &allocated).await?,
            Driver::Channel => self.prepare_channels(id, &allocated, deadline).await?,
        };
        cdi::write(
            &agent.options.node,
            id,
            &agent.options.node_name,
            allocated.devices.iter().zip(edits),
        )
    }

    async fn read_claim(&self, id: &ClaimId) -> anyhow::Result<ResourceClaim> {
        let (api, began) = (
            Api::namespaced(self.agent.client.clone(), &id.key.namespace),
            Instant::now(),
        );
        loop {
            match request::get(&api, &id.key.name).await {
                Err(error)
                    if error.is_transient() && began.elapsed() < timers::PREPARE_PATIENCE.get() =>
                {
                    sleep(timers::FIRST_BACKOFF.get()).await;
                }
                reply => return reply.context("cannot read it"),
            }
        }
    }

    async fn prepare_gpus(
        &self,
        id: &ClaimId,
        allocated: &Allocated,
    ) -> anyhow::Result<Vec<Edits>> {
        let agent = &self.agent;
        // With a lost record, only the kubelet knows who holds the GPUs.
        if !agent.state.read().allocations.synced {
            allocations::sync(agent).await?;
        }
        agent.bookkeeper.change(|state, ledger| {
            if state.has_renumbered(id, allocated) {
                ledger.empty_claim(id);
            }
        });
        let is_free = agent
            .state
            .until(|state| state.grant_claim(id, allocated).is_ok());
        _ = timeout(timers::PREPARE_PATIENCE.get(), is_free).await;
        let grant = agent.bookkeeper.change(|state, ledger| {
            let grant = state
                .grant_claim(id, allocated)
                .map_err(|why| anyhow!(why))?;
            ledger.set_claim(id, grant.holdings.clone());
            anyhow::Ok(grant)
        })?;
        // Unlike Allocate, this is tried again, so it need not go on without a record.
        agent.save()?;
        for holding in grant.holdings.iter().filter(|own| !own.ids.is_empty()) {
            match holding.setup() {
                Some(Setup::Mps(limits)) => sharing::await_daemon(agent, limits).await?,
                Some(Setup::TimeSlice(interval)) => {
                    self.set_time_slice(&holding.ids, *interval).await?;
                }
                None => sharing::admit(agent, &holding.ids).await?,
            }
        }
        let edits = |handout| Edits::of_gpu(handout, &agent.options.node);
        Ok(grant.handouts.iter().map(edits).collect())
    }

    async fn prepare_channels(
        &self,
        id: &ClaimId,
        allocated: &Allocated,
        deadline: Instant,
    ) -> anyhow::Result<Vec<Edits>> {
        let (agent, config) = (
            &self.agent,
            allocated.channel().map_err(|why| anyhow!(why))?,
        );
        let domain = backing_key(&id.key.namespace, config.domain_id);
        _ = timeout_at(
            deadline,
            agent
                .state
                .until(|state| state.admission_to(&domain).is_ok()),
        )
        .await;
        let in_clique = agent.bookkeeper.change(|state, ledger| {
            let holding = Holding {
                domain: Some(state.admission_to(&domain).map_err(|why| anyhow!(why))?),
                ..id.holding(
                    resource::CHANNEL,
                    [format!("claim-{}", id.uid)].into(),
                    None,
                )
            };
            ledger.set_claim(id, vec![holding]);
            anyhow::Ok(matches!(
                node_clique(&state.hardware.devices),
                Clique::Member(_)
            ))
        })?;
        agent.save()?;
        let major = in_clique
            .then(|| fabric::channel_major(&agent.options.node))
            .transpose()?;
        let edits = |_| {
            major
                .map(|major| Edits::of_channels(config.allocation_mode, major))
                .unwrap_or_default()
        };
        Ok(allocated.devices.iter().map(edits).collect())
    }

    async fn set_time_slice(
        &self,
        gpus: &BTreeSet<String>,
        interval: Interval,
    ) -> anyhow::Result<()> {
        let is_noted = self
            .agent
            .state
            .until(|state| gpus.iter().all(|gpu| state.is_sliced(gpu)));
        timeout(timers::SHARE_ADMIT_DEADLINE.get(), is_noted)
            .await
            .ok()
            .context("the GPUs' time slices cannot be changed yet")?;
        for gpu in gpus {
            time_slice::set(&self.agent.keeper, gpu, interval).await?;
        }
        Ok(())
    }

    /// It cannot fail, since the pod would never end. What cannot be undone now, each GPU's own task undoes later.
    pub(super) async fn unprepare(&self, id: &ClaimId) {
        let (agent, _turn) = (&self.agent, self.turns.take(id.uid).await);
        let holdings = agent
            .state
            .read()
            .allocations
            .ledger
            .of_claim(id)
            .cloned()
            .collect_vec();
        // The claim keeps its GPUs until they are as they were, so that the next holder finds them so.
        agent.bookkeeper.change(|_, ledger| ledger.end_setups(id));
        let held = holdings
            .iter()
            .filter(|own| !own.is_adopted())
            .flat_map(|own| &own.ids);
        let is_undone = |state: &State| {
            state.are_gpus_suspended()
                || held
                    .clone()
                    .all(|gpu| !state.is_touched(gpu) && !state.is_sliced(gpu))
        };
        _ = timeout(timers::PREPARE_PATIENCE.get(), agent.state.until(is_undone)).await;
        cdi::remove(&agent.options.node, id);
        agent
            .bookkeeper
            .change(|_, ledger| ledger.set_claim(id, Vec::new()));
        agent.save_or_warn();
    }

    /// Ends the claims of which the kubelet will never speak again: it has lost its record, or told another driver.
    pub(super) async fn sweep(&self) {
        let patience = timers::ABANDONED_CLAIM.get();
        let abandoned = |state: &State| {
            let is_abandoned = |own: &&Holding| {
                let waited = own
                    .unexplained_since
                    .map(|since| Timestamp::now().as_second().saturating_sub(since));
                waited.is_some_and(|seconds| seconds > patience.as_secs().cast_signed())
                    && state.holders_of(own).is_empty()
            };
            let ids = state
                .allocations
                .ledger
                .holdings()
                .iter()
                .filter(is_abandoned)
                .filter_map(Holding::claim_id);
            ids.filter(|id| id.driver == self.driver)
                .collect::<BTreeSet<_>>()
        };
        self.agent.state.until(|state| state.pods.synced).await;
        loop {
            let ids = abandoned(&self.agent.state.read());
            for id in ids {
                tracing::warn!(
                    "unpreparing the claim {}, which no pod has had for {patience:?}",
                    id.key
                );
                self.unprepare(&id).await;
            }
            sleep(patience / 10).await;
        }
    }
}

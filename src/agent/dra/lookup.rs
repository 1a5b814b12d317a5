//! What only the API server knows of claims that this agent has not prepared.

use std::collections::BTreeSet;

use futures::future::join_all;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::Api;
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::agent::ledger::{ClaimId, Driver};
use crate::agent::pods::Stage;
use crate::agent::state::State;
use crate::api::key::Key;
use crate::api::sharing_policy::OfferAs;
use crate::client::{Error, request};
use crate::timers;

/// The kubelet admits no other pod while these are read.
const MOST_CLAIMS_READ: usize = 16;

async fn read(agent: &Agent, claim: &Key) -> Result<ResourceClaim, Error> {
    request::get(
        &Api::namespaced(agent.client.clone(), &claim.namespace),
        &claim.name,
    )
    .await
}

/// Its devices of the GPUs' driver, but for those of administrative access.
fn held_gpus(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim
        .status
        .as_ref()
        .and_then(|own| own.allocation.as_ref()?.devices.as_ref());
    let results = allocation
        .into_iter()
        .flat_map(|own| own.results.iter().flatten());
    results.filter(|own| own.driver == Driver::Gpu.name() && own.admin_access != Some(true))
}

impl State {
    /// The claims of pods that have come, and that hold nothing here yet.
    fn coming_claims(&self) -> BTreeSet<Key> {
        let mut gpus = self.hardware.devices.iter();
        if gpus.all(|gpu| self.offer_as(gpu) != OfferAs::Both) {
            return BTreeSet::new();
        }
        let pods = self
            .pods
            .all
            .iter()
            .filter(|(_, pod)| matches!(pod.stage, Stage::Bound | Stage::Admitted));
        let claims = pods.flat_map(|(key, pod)| {
            pod.claims
                .iter()
                .map(|own| Key::new(&key.namespace, &own.claim))
        });
        let holdings = self
            .allocations
            .ledger
            .holdings()
            .iter()
            .filter(|own| own.is_for(Driver::Gpu) && !own.ids.is_empty());
        let prepared: BTreeSet<&Key> = holdings
            .filter_map(|own| Some(&own.claim.as_ref()?.key))
            .collect();
        claims.filter(|key| !prepared.contains(key)).collect()
    }
}

/// The GPUs that claims are about to ask for. The kubelet admits a pod before it prepares that pod's claims, so the
/// device plugin could otherwise give it the very GPU that its own claim has.
pub async fn allocated_gpus(agent: &Agent) -> BTreeSet<String> {
    let claims = agent.state.read().coming_claims();
    let reads = claims
        .iter()
        .take(MOST_CLAIMS_READ)
        .map(|key| timeout(timers::IDENTIFY_DEADLINE.get(), read(agent, key)));
    let claims: Vec<ResourceClaim> = join_all(reads)
        .await
        .into_iter()
        .flatten()
        .flatten()
        .collect();
    let state = agent.state.read();
    let names = claims
        .iter()
        .flat_map(held_gpus)
        .filter_map(|own| own.device.parse().ok());
    names
        .filter_map(|name| Some(state.unit_named(name)?.0.id.clone()))
        .collect()
}

/// The kubelet lists a monitor's claim like any other, though it holds none of its GPUs.
pub(super) async fn release_admin_claims(agent: &Agent, driver: Driver) {
    if driver != Driver::Gpu {
        return;
    }
    let adopted = |state: &State| {
        let holdings = state.allocations.ledger.holdings().iter();
        let own = holdings.filter(|own| own.is_adopted() && own.is_for(Driver::Gpu));
        own.filter_map(|own| Some(own.claim.as_ref()?.key.clone()))
            .collect::<BTreeSet<Key>>()
    };
    let mut checked = BTreeSet::new();
    loop {
        let all = agent
            .state
            .next(|state| Some(adopted(state)).filter(|all| *all != checked))
            .await;
        checked.retain(|key| all.contains(key));
        for key in &all - &checked {
            let Ok(claim) = read(agent, &key).await else {
                sleep(timers::STATUS_RETRY.get()).await;
                continue;
            };
            let uid = claim.metadata.uid.as_ref().and_then(|uid| uid.parse().ok());
            if let Some(uid) = uid.filter(|_| held_gpus(&claim).next().is_none()) {
                let id = ClaimId {
                    driver,
                    key: key.clone(),
                    uid,
                };
                agent.bookkeeper.change(|_, ledger| ledger.empty_claim(&id));
                agent.save_or_warn();
            }
            checked.insert(key);
        }
    }
}

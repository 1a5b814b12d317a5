//! Keeps the ledger: records what the agent gives out, and brings that in line with the kubelet's own record.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::{Mutex, Notify};

use super::Agent;
use super::kubelet::{self, checkpoint, pod_resources};
use super::ledger::{Driver, Holding, Ledger, Listing};
use super::state::{Owner, State};
use crate::api::names::resource::CHANNEL;
use crate::model::list_of;
use crate::timers;

#[derive(Clone, Default, PartialEq)]
pub struct Allocations {
    pub ledger: Ledger,
    /// The kubelet has answered since the agent started, and the ledger has all that it said.
    pub synced: bool,
    pub unknown_holders: Vec<String>,
    /// The kubelet lists MIG instances that the ledger could not take in, so no GPU in MIG mode is known to be idle.
    pub has_unknown_instances: bool,
}

pub struct Bookkeeper {
    own: Owner<Allocations>,
    due: Notify,
    turn: Mutex<()>,
}

impl Bookkeeper {
    pub fn new(own: Owner<Allocations>) -> Self {
        Self {
            own,
            due: Notify::new(),
            turn: Mutex::default(),
        }
    }

    /// Has the kubelet asked soon.
    pub fn recheck(&self) {
        self.due.notify_one();
    }

    /// Checks and records in one step, so that no change to the device can begin in between.
    pub fn record<T>(
        &self,
        grant: impl FnOnce(&State) -> Result<(Holding, T), String>,
    ) -> Result<T, String> {
        self.own.update(|state, own| {
            let (holding, reply) = grant(state)?;
            own.ledger.record(holding);
            Ok(reply)
        })
    }

    /// For claims and channels. Like `record`, it decides and changes in one step.
    pub fn change<T>(&self, change: impl FnOnce(&State, &mut Ledger) -> T) -> T {
        self.own.update(|state, own| change(state, &mut own.ledger))
    }
}

/// Asks the kubelet, corrects the ledger, and returns the answer.
pub async fn sync(agent: &Agent) -> anyhow::Result<Listing> {
    // One at a time, so that an older answer cannot undo a newer one.
    let _turn = agent.bookkeeper.turn.lock().await;
    let options = &agent.options.node;
    let mut listing = pod_resources::list(options).await?;
    let unrecorded = {
        let state = agent.state.read();
        let ledger = &state.allocations.ledger;
        ledger.unrecorded_init_containers(&state.pods.all, |_| true)
    };
    if !unrecorded.is_empty() {
        let held = checkpoint::holdings(&kubelet::plugin_dir(options), &unrecorded);
        listing
            .holdings
            .extend(held.into_iter().filter(pod_resources::is_ours));
    }
    let now = Timestamp::now().as_second();
    let changed = agent.bookkeeper.own.update(|state, own| {
        let pods = state.pods.synced.then_some(&state.pods.all);
        let has_strange_ids = state.name_instances(&mut listing);
        own.ledger.adopt(state.listed_claims(&listing), pods);
        let mut claimed_instances = listing
            .claimed
            .iter()
            .filter(|(_, name)| name.instance().is_some());
        own.has_unknown_instances = has_strange_ids
            || claimed_instances.any(|(_, name)| {
                state
                    .unit_named(*name)
                    .is_none_or(|(gpu, ..)| !own.ledger.is_claimed(&gpu.id))
            });
        own.ledger.reconcile(&listing, pods, now);
        // A claim's devices mean nothing until the GPUs and their rules are known.
        own.synced |= (listing.claimed.is_empty() && !has_strange_ids)
            || (state.are_gpus_surveyed() && state.orders.spec.is_some());
        let holdings = own.ledger.holdings().iter();
        own.unknown_holders = holdings
            .filter(|holding| holding.is_overdue(now) && !holding.ids.is_empty())
            .map(describe)
            .collect();
        *own != *state.allocations
    });
    if changed {
        agent.save_or_warn();
    } else {
        // It writes only what an earlier try could not.
        _ = agent.save();
    }
    Ok(listing)
}

impl State {
    /// Gives the instances of NVIDIA's plugin their IDs in the ledger. True when some are not known, and so are left out.
    fn name_instances(&self, listing: &mut Listing) -> bool {
        let mut has_strange_ids = false;
        for holding in &mut listing.holdings {
            let ids = holding.ids.iter().map(|id| self.own_id(id));
            let (strange, known): (BTreeSet<_>, _) = ids.partition(|id| id.starts_with("MIG-"));
            has_strange_ids |= !strange.is_empty();
            holding.ids = known;
        }
        listing.holdings.retain(|holding| !holding.ids.is_empty());
        has_strange_ids
    }

    /// Only of the drivers that this node is asked for. Any others are NVIDIA's own business.
    fn listed_claims(&self, listing: &Listing) -> Vec<Holding> {
        let gpus = listing.claimed.iter().filter_map(|(claim, name)| {
            let (gpu, resource, id) = self.unit_named(*name)?;
            // A lost ledger may have had claims from before the rules changed.
            (self.offer_as(gpu).has_claims() || !self.audit.losses.is_empty())
                .then(|| Holding::adopted(Driver::Gpu, claim, resource, id))
        });
        let channels = listing.channel_claims.iter().filter_map(|claim| {
            let fabric = self
                .domain
                .fabric
                .as_ref()
                .filter(|own| own.namespace == claim.namespace)?;
            self.has_no_rival(Driver::Channel).then(|| Holding {
                domain: Some(fabric.domain_uid.clone()),
                ..Holding::adopted(
                    Driver::Channel,
                    claim,
                    CHANNEL,
                    format!("claim-{}", claim.name),
                )
            })
        });
        gpus.chain(channels).collect()
    }
}

fn describe(holding: &Holding) -> String {
    let who = match (&holding.holder, &holding.claim) {
        (Some(holder), _) => format!("pod {}", holder.pod),
        (None, Some(claim)) => format!("a pod of the claim {}", claim.key),
        (None, None) => "an unknown container".into(),
    };
    format!("{who} holds {}", list_of(&holding.ids))
}

/// The kubelet has no watch, so this asks when a pod changes, and now and then.
pub async fn run(agent: Arc<Agent>) {
    loop {
        let answered = sync(&agent).await.is_ok() && agent.state.read().allocations.synced;
        let now = Timestamp::now().as_second();
        let is_unsettled =
            |held: &Holding| held.unexplained_since.is_some() && !held.is_overdue(now);
        let unsettled = (agent.state.read().allocations.ledger.holdings().iter()).any(is_unsettled);
        let pause = if unsettled || !answered {
            timers::LEDGER_POLL_UNSETTLED
        } else {
            timers::LEDGER_POLL_AT_REST
        };
        tokio::time::sleep(timers::POD_RESOURCES_SPACING.get()).await;
        _ = tokio::time::timeout(pause.get(), agent.bookkeeper.due.notified()).await;
    }
}

//! The ledger's entries for resource claims. The kubelet says when one ends, so only a claim that it has forgotten
//! needs correcting.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Holder, Holding, Ledger};
use crate::agent::pods::{Pods, Stage};
use crate::agent::sharing::mps::DaemonLimits;
use crate::api::key::Key;
use crate::api::names::dra;
use crate::api::nvidia_config::Interval;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Driver {
    Gpu,
    Channel,
}

impl Driver {
    pub const ALL: [Self; 2] = [Self::Gpu, Self::Channel];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => dra::GPU_DRIVER,
            Self::Channel => dra::CHANNEL_DRIVER,
        }
    }
}

/// One driver's part of a claim. A claim can have devices of both.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimId {
    pub driver: Driver,
    pub key: Key,
    pub uid: Uuid,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimUse {
    pub driver: Driver,
    /// Its name is empty once another claim has taken that.
    pub key: Key,
    /// Absent for one that only the kubelet's list tells of: NVIDIA's driver prepared it, or its record was lost.
    pub uid: Option<Uuid>,
    pub setup: Option<Setup>,
}

/// What is done to whole GPUs for a claim, and must be undone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Setup {
    TimeSlice(Interval),
    Mps(DaemonLimits),
}

impl ClaimId {
    pub fn holding(&self, resource: &str, ids: BTreeSet<String>, setup: Option<Setup>) -> Holding {
        Holding {
            resource: resource.into(),
            ids,
            claim: Some(Box::new(ClaimUse {
                driver: self.driver,
                key: self.key.clone(),
                uid: Some(self.uid),
                setup,
            })),
            ..Holding::default()
        }
    }

    /// The entry of a claim that holds no device. It keeps the driver registered until the claim is unprepared.
    pub fn empty_holding(&self) -> Holding {
        self.holding("", BTreeSet::new(), None)
    }
}

impl Holding {
    pub fn is_of(&self, id: &ClaimId) -> bool {
        self.claim.as_ref().is_some_and(|claim| {
            claim.driver == id.driver && claim.uid.map_or(claim.key == id.key, |uid| uid == id.uid)
        })
    }

    pub fn claim_id(&self) -> Option<ClaimId> {
        let claim = self.claim.as_ref()?;
        Some(ClaimId {
            driver: claim.driver,
            key: claim.key.clone(),
            uid: claim.uid?,
        })
    }

    pub fn is_for(&self, driver: Driver) -> bool {
        self.claim
            .as_ref()
            .is_some_and(|claim| claim.driver == driver)
    }

    /// An entry for a claim that only the kubelet's list tells of.
    pub fn adopted(driver: Driver, key: &Key, resource: &str, id: String) -> Self {
        Self {
            resource: resource.into(),
            ids: [id].into(),
            claim: Some(Box::new(ClaimUse {
                driver,
                key: key.clone(),
                uid: None,
                setup: None,
            })),
            ..Self::default()
        }
    }

    fn has_the_claim_of(&self, other: &Self) -> bool {
        let both = self.claim.as_ref().zip(other.claim.as_ref());
        both.is_some_and(|(a, b)| (a.driver, &a.key) == (b.driver, &b.key))
    }

    pub fn is_adopted(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.uid.is_none())
    }

    pub fn setup(&self) -> Option<&Setup> {
        self.claim.as_ref()?.setup.as_ref()
    }

    /// The containers of unfinished pods that name its claim.
    pub fn users(&self, pods: &Pods) -> Vec<Holder> {
        let Some(claim) = &self.claim else {
            return Vec::new();
        };
        let mut users = Vec::new();
        for (key, pod) in pods {
            if key.namespace == claim.key.namespace && pod.stage != Stage::Finished {
                let uses = pod.claims.iter().filter(|own| own.claim == claim.key.name);
                users.extend(uses.map(|own| Holder {
                    pod: key.clone(),
                    uid: Some(pod.uid.clone()),
                    container: own.container.clone(),
                }));
            }
        }
        users
    }
}

impl Ledger {
    pub fn of_claim<'a>(&'a self, id: &'a ClaimId) -> impl Iterator<Item = &'a Holding> + Clone {
        self.0.iter().filter(move |holding| holding.is_of(id))
    }

    pub fn claim_holds(&self, claim: &ClaimId, unit: &str) -> bool {
        self.of_claim(claim).any(|own| own.ids.contains(unit))
    }

    pub fn is_claimed(&self, gpu: &str) -> bool {
        self.on(gpu).any(|holding| holding.claim.is_some())
    }

    pub fn is_held_by_plugin(&self, gpu: &str) -> bool {
        self.on(gpu).any(|holding| holding.claim.is_none())
    }

    /// Notes a claim that holds nothing yet. Its pod cannot end until this driver has unprepared it, even after a refusal.
    pub fn expect_claim(&mut self, id: &ClaimId) {
        for claim in self.0.iter_mut().filter_map(|own| own.claim.as_mut()) {
            if claim.key == id.key && claim.uid.is_some_and(|uid| uid != id.uid) {
                claim.key.name.clear();
            }
        }
        if self.of_claim(id).next().is_none() {
            self.0.push(id.empty_holding());
        }
    }

    pub fn set_claim(&mut self, id: &ClaimId, holdings: Vec<Holding>) {
        self.0.retain(|holding| !holding.is_of(id));
        self.0.extend(holdings);
    }

    pub fn empty_claim(&mut self, id: &ClaimId) {
        self.set_claim(id, vec![id.empty_holding()]);
    }

    /// The claim keeps its GPUs, but no longer wants anything done to them.
    pub fn end_setups(&mut self, id: &ClaimId) {
        let own = self.0.iter_mut().filter(|holding| holding.is_of(id));
        for claim in own.filter_map(|holding| holding.claim.as_mut()) {
            claim.setup = None;
        }
    }

    /// Takes over the claims that the kubelet lists and that are not recorded. They end when neither the kubelet nor a
    /// pod has them.
    pub fn adopt(&mut self, listed: Vec<Holding>, pods: Option<&Pods>) {
        self.0.retain(|holding| {
            !holding.is_adopted()
                || listed.iter().any(|own| own.has_the_claim_of(holding))
                || pods.is_none_or(|pods| !holding.users(pods).is_empty())
        });
        for new in listed {
            if self
                .0
                .iter()
                .any(|own| own.has_the_claim_of(&new) && !own.is_adopted())
            {
                continue;
            }
            match self
                .0
                .iter_mut()
                .find(|own| own.has_the_claim_of(&new) && own.resource == new.resource)
            {
                Some(known) => known.ids.extend(new.ids),
                None => self.0.push(new),
            }
        }
    }
}

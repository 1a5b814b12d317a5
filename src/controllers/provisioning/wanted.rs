//! Which gangs lack room, and for which pods.

use k8s_openapi::api::core::v1::PodSpec;

use crate::api::condition::{self, Reason, SCHEDULED};
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
use crate::model::Signature;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::gang::GangView;
use crate::scheduler::order::GangId;
use crate::scheduler::place::at_the_peak;

/// A ProvisioningRequest may have no more.
const MOST_POD_SETS: usize = 32;

pub struct Wanted {
    pub gang: Key,
    pub gang_uid: String,
    /// A pod of the gang, whose image stands in where a template needs one.
    pub sample: String,
    pub sets: Vec<PodSet>,
}

pub struct PodSet {
    pub count: usize,
    pub model: Model,
    shape: String,
}

pub enum Model {
    Pod(String),
    /// For pods of a later stage.
    Spec(Box<PodSpec>),
}

impl Wanted {
    /// Differs whenever the request would. It is stored, so that a new leader keeps the requests that it finds.
    pub fn revision(&self) -> String {
        let sets: Vec<_> = self
            .sets
            .iter()
            .map(|set| (set.count, &set.shape))
            .collect();
        crate::api::key::digest(&format!("{}{sets:?}", self.gang_uid))
    }
}

pub fn all(cache: &Cache) -> Vec<Wanted> {
    cache
        .groups()
        .filter_map(|(key, group)| of(cache, key, group))
        .collect()
}

fn of(cache: &Cache, key: &Key, group: &PodGroup) -> Option<Wanted> {
    let scheduled = condition::find(&group.status.as_ref()?.conditions, SCHEDULED)?;
    let id = GangId::Group(key.clone());
    let lacks_room = |pod: &PodEntry| {
        let report = pod
            .unbound
            .as_ref()
            .filter(|_| pod.placed.is_none() && pod.is_active())
            .map(|unbound| &unbound.report);
        // Kueue, for one, makes requests of its own.
        report.is_some_and(|report| report.provisioned_by.as_ref() == Some(&key.name))
    };
    // A started gang's replacements and spare members carry the annotation too, so nothing else would ask for them.
    let is_waiting = scheduled.reason == Reason::Unschedulable.name() || scheduled.status == "True";
    if !is_waiting || !cache.members(&id).any(|pod| lacks_room(&cache[pod])) {
        return None;
    }

    let gang = GangView::of(cache, &id);
    let mut waiting: Vec<&PodEntry> = gang.pending.iter().map(|member| member.pod).collect();
    waiting.sort_by_key(|pod| &pod.key);
    let later = if gang.has_begun() {
        Vec::new()
    } else {
        gang.stand_ins()
    };
    let mut sets: Vec<(Signature, PodSet)> = Vec::new();
    for pod in at_the_peak(&gang, waiting.iter().copied().chain(&later).collect()) {
        let constraints = pod.unbound.as_ref()?.constraints.as_ref().ok()?;
        let signature = Signature::of(&(&pod.requests, constraints.signature));
        if let Some((_, set)) = sets.iter_mut().find(|(own, _)| *own == signature) {
            set.count += 1;
        } else if sets.len() < MOST_POD_SETS {
            let model = match &pod.expected {
                Some(expected) => Model::Spec(Box::new(expected.spec.clone())),
                None => Model::Pod(pod.key.name.clone()),
            };
            let shape = format!("{:?}{:?}", pod.requests.total, constraints.node_rules());
            sets.push((
                signature,
                PodSet {
                    count: 1,
                    model,
                    shape,
                },
            ));
        }
    }
    Some(Wanted {
        gang: key.clone(),
        gang_uid: group.metadata.uid.clone()?,
        sample: waiting.first()?.key.name.clone(),
        sets: sets.into_iter().map(|(_, set)| set).collect(),
    })
}

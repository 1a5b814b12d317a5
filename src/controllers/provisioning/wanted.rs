//! Which gangs lack room, and for which pods.

use std::cmp::Reverse;
use std::collections::HashMap;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::api::ObjectMeta;

use crate::api::condition::Reason;
use crate::api::key::{Key, digest};
use crate::api::pod_group::{GangState, PodGroup};
use crate::model::constraints::Constraints;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::gang::{GangView, Member};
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
    /// All its pods have the same claims, so a template can have them too.
    pub shares_claims: bool,
    shape: String,
}

pub enum Model {
    Pod(String),
    /// For pods of a later stage.
    Template(Box<PodTemplateSpec>),
}

impl Wanted {
    /// Differs whenever the request would. It is stored, so that a new leader keeps the requests that it finds.
    pub fn revision(&self) -> String {
        let sets: Vec<_> = self
            .sets
            .iter()
            .map(|set| (set.count, &set.shape))
            .collect();
        digest(&format!("{}{sets:?}", self.gang_uid))
    }
}

pub fn all(cache: &Cache) -> Vec<Wanted> {
    cache
        .groups()
        .filter_map(|(key, group)| of(cache, key, group))
        .collect()
}

fn of(cache: &Cache, key: &Key, group: &PodGroup) -> Option<Wanted> {
    if group.status.as_ref()?.state != Some(GangState::Queued) {
        return None;
    }
    let id = GangId::Group(key.clone());
    let gang = GangView::of(cache, &id);
    let is_asked_for = gang.provisioned_members();
    // A pod's condition outlasts a change of leader. Its annotation may also name another's request, such as Kueue's.
    let lacks_room = |member: &Member| {
        member.unbound.as_ref().is_some_and(|unbound| {
            unbound.report.reason == Some(Reason::Unschedulable.name())
                && unbound.report.provisioned_by.as_ref()
                    == is_asked_for(member).then_some(&key.name)
        })
    };
    if !gang.live.is_empty() || !gang.pending.iter().any(lacks_room) {
        return None;
    }

    // The request is all or nothing, so it is for the minimum alone.
    let mut waiting: Vec<&PodEntry> = gang.pending.iter().map(|member| member.pod).collect();
    waiting.retain(|pod| {
        pod.unbound
            .as_ref()
            .is_some_and(|unbound| unbound.gates.is_empty())
    });
    waiting.sort_by_key(|pod| {
        (
            is_asked_for(pod),
            Reverse(pod.priority),
            pod.tier,
            pod.rank,
            &pod.key,
        )
    });
    // Where its roles make up the minimum, their spare members are no part of it.
    let mut short: HashMap<&str, usize> = gang
        .composition
        .roles
        .iter()
        .map(|role| (role.name, role.short))
        .collect();
    if short.values().sum::<usize>() >= gang.min_member()? {
        let mut needed = Vec::new();
        for pod in waiting {
            if let Some(short @ 1..) = short.get_mut(pod.role()) {
                *short -= 1;
                needed.push(pod);
            }
        }
        waiting = needed;
    }
    let others = waiting.iter().filter(|pod| !is_asked_for(pod)).count();
    waiting.truncate(gang.min_member()?.max(others + 1));
    let later = gang.stand_ins();
    let mut pods = at_the_peak(&gang, waiting.iter().copied().chain(&later).collect());
    pods.retain(|pod| is_asked_for(pod));
    Some(Wanted {
        gang: key.clone(),
        gang_uid: group.metadata.uid.clone()?,
        sample: waiting.first()?.key.name.clone(),
        sets: pod_sets(&pods).filter(|sets| !sets.is_empty())?,
    })
}

fn pod_sets(pods: &[&PodEntry]) -> Option<Vec<PodSet>> {
    let mut sets: Vec<(&PodEntry, &Constraints, PodSet)> = Vec::new();
    for &pod in pods {
        let constraints: &Constraints = pod.unbound.as_ref()?.constraints.as_ref().ok()?;
        let alike = sets
            .iter_mut()
            .find(|(first, own, _)| first.requests == pod.requests && *own == constraints);
        if let Some((first, _, set)) = alike {
            set.count += 1;
            set.shares_claims &= first.claims == pod.claims;
        } else if sets.len() < MOST_POD_SETS {
            let model = match &pod.expected {
                Some(expected) => Model::Template(Box::new(PodTemplateSpec {
                    metadata: Some(ObjectMeta {
                        labels: Some((*pod.labels).clone()),
                        ..ObjectMeta::default()
                    }),
                    spec: Some(expected.spec.clone()),
                })),
                None => Model::Pod(pod.key.name.clone()),
            };
            let shape = format!("{:?}{:?}", pod.requests.total, constraints.node_rules());
            sets.push((
                pod,
                constraints,
                PodSet {
                    count: 1,
                    model,
                    shares_claims: true,
                    shape,
                },
            ));
        }
    }
    Some(sets.into_iter().map(|(.., set)| set).collect())
}

//! Fills the index with copies of a workload, as the scheduler would, and empties it again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::workload::Workload;
use super::{Count, NodeCount};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
use crate::api::workload::{Link, Membership};
use crate::cli::usage;
use crate::cluster::gang::{GangId, GroupEntry};
use crate::cluster::index::Cache;
use crate::cluster::node::{DEPARTURE_LAG, NodeEntry};
use crate::cluster::pod::PodEntry;
use crate::model::planner;
use crate::model::planner::fit::{self, Refusal};
use crate::scheduler::{GANG_LIMIT, offline};

/// Where the pods must be placed one gang at a time, the count stops here.
const PLACING_LIMIT: usize = 20_000;
/// No real object has a slash in its name or its UID.
const OWNER: &str = "capacity/owner";

pub fn count(index: &mut Cache, workload: &Workload, pod: Pod) -> Count {
    let (mut notes, mut nodes) = (Vec::new(), Vec::new());
    let namespace = pod.metadata.namespace.clone().unwrap_or_default();
    let mut filler = Filler {
        index,
        namespace: &namespace,
        added: Vec::new(),
        placed: BTreeMap::new(),
        whole_gangs: None,
    };
    let mut size = workload.size;
    if let Some(mut template) = template(pod, &mut notes) {
        let usage = |entry: &NodeEntry| {
            Some(usage::part(
                &usage::requested(filler.index, entry),
                &entry.node()?.allocatable,
            ))
        };
        let usages: Vec<_> = filler
            .index
            .nodes
            .iter()
            .filter_map(|(name, entry)| Some((name.clone(), usage(entry)?)))
            .collect();
        template.owner = Some(OWNER.into());
        let singly = filler.fill(&template, &mut size).unwrap_or_else(|cause| {
            notes.extend(filler.placed.is_empty().then_some(cause.message));
            false
        });
        notes.extend(
            (filler.added.len() >= PLACING_LIMIT)
                .then(|| format!("the count stopped at {PLACING_LIMIT} pods")),
        );
        nodes.extend(usages.into_iter().filter_map(|(name, usage)| {
            let entry = filler.index.nodes.get(&name)?;
            let (more, limited_by) = limit(entry, &template, singly);
            let share = usage::part(&template.requests.total, &entry.node()?.allocatable);
            Some(NodeCount {
                pods: more + filler.placed.get(&*name).unwrap_or(&0),
                name: name.to_string(),
                limited_by,
                usage,
                share,
            })
        }));
    }
    for key in filler.added {
        filler.index.observe_pod(&key, None);
    }
    for node in filler.placed.keys() {
        filler
            .index
            .forget_departed(node, Instant::now() + DEPARTURE_LAG);
    }
    nodes.sort_by_key(|node: &NodeCount| Reverse(node.pods));
    let pods = nodes
        .iter()
        .fold(0, |sum: u64, node| sum.saturating_add(node.pods));
    let (kind, name) = (
        workload.document.kind().into(),
        workload.document.name().into(),
    );
    Count {
        kind,
        name,
        pods_per_copy: size,
        copies: filler.whole_gangs.unwrap_or(pods / u64::from(size)),
        pods,
        notes,
        nodes,
    }
}

fn template(mut pod: Pod, notes: &mut Vec<String>) -> Option<PodEntry> {
    (pod.metadata.name, pod.metadata.uid) = (Some("copy".into()), Some(OWNER.into()));
    pod.metadata.owner_references = Some(vec![OwnerReference {
        uid: OWNER.into(),
        controller: Some(true),
        ..OwnerReference::default()
    }]);
    let scheduler = pod
        .spec
        .as_mut()?
        .scheduler_name
        .get_or_insert_default()
        .clone();
    let mut template = PodEntry::of(&pod, &[scheduler])?;
    if template
        .claims
        .extract_if(.., |claim| claim.ephemeral)
        .count()
        > 0
    {
        notes.push("its ephemeral volumes are not counted".into());
    }
    Some(template)
}

struct Filler<'a> {
    index: &'a mut Cache,
    namespace: &'a str,
    added: Vec<Key>,
    /// By node.
    placed: BTreeMap<String, u64>,
    /// For gangs, those of which every member fits.
    whole_gangs: Option<u64>,
}

impl Filler<'_> {
    /// True when the pods are free of each other, so that each node can be counted by itself. Otherwise it places
    /// copies until one fails, and the error says why. A gang may make `size` larger.
    fn fill(&mut self, template: &PodEntry, size: &mut u32) -> Result<bool, Cause> {
        let spec = match &template.membership {
            Some(membership @ (Membership::Named(key) | Membership::Derived(key, _))) => {
                self.index.set_owner_size(OWNER, Some(*size));
                Some(self.index.wish(key, membership)?)
            }
            _ => None,
        };
        *size = spec
            .as_ref()
            .map_or(*size, |spec| spec.min_member.max(*size));
        let members = spec.as_ref().map_or(1, |_| *size as usize);
        if members > GANG_LIMIT {
            return Err(
                Reason::InvalidGang.because(format!("a gang may have at most {GANG_LIMIT} pods"))
            );
        }
        while self.added.len() < PLACING_LIMIT {
            let copy = Key::new(self.namespace, &format!("capacity/{}", self.added.len()));
            let mut pod = template.clone();
            if let Some(spec) = &spec {
                self.index.set_group(
                    &copy,
                    Some(GroupEntry::of(&PodGroup::new("", spec.clone()))),
                );
                pod.membership = Some(Membership::Named(copy.clone()));
            }
            pod.domain = pod.domain.map(|link| {
                if link.derived {
                    Link {
                        key: copy.clone(),
                        ..link
                    }
                } else {
                    link
                }
            });
            let keys: Vec<_> = (0..members)
                .map(|rank| Key::new(self.namespace, &format!("{}/{rank:05}", copy.name)))
                .collect();
            for key in &keys {
                self.index.observe_pod(
                    key,
                    Some(PodEntry {
                        uid: key.name.clone(),
                        ..pod.clone()
                    }),
                );
            }
            let id = if spec.is_some() {
                GangId::Group(copy)
            } else {
                GangId::Pod(keys[0].clone())
            };
            self.added.extend(keys);
            let independent =
                spec.is_none() && pod.domain.is_none() && offline::is_independent(self.index, &id);
            let places = offline::place(self.index, &id)?;
            if spec.is_some() {
                *self.whole_gangs.get_or_insert(0) += u64::from(places.len() == members);
            }
            for (_, place) in places {
                *self.placed.entry(place.node).or_default() += 1;
            }
            if independent {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// How many more pods the node takes if they are counted `singly`, and what stops the next one.
fn limit(entry: &NodeEntry, pod: &PodEntry, singly: bool) -> (u64, String) {
    let (Some(node), Some(Ok(constraints))) = (
        entry.node(),
        pod.unbound.as_ref().map(|unbound| &unbound.constraints),
    ) else {
        return (0, "the pod itself".into());
    };
    let (mut room, domain, mut more) = (
        entry.room.clone(),
        pod.domain.as_ref().map(|link| &link.key),
        0,
    );
    loop {
        match fit::allows(constraints, node)
            .and_then(|()| fit::room_for(&pod.requests, domain, node, &room))
        {
            Ok(gpus) if singly && more < PLACING_LIMIT as u64 => {
                fit::take(&pod.requests, domain, &gpus, &mut room)
            }
            Ok(_) => {
                return (
                    more,
                    "the gang, or a rule about other pods or volumes".into(),
                );
            }
            Err(
                Refusal::Short(resource) | Refusal::Lacks(resource) | Refusal::InPieces(resource),
            ) => {
                return (more, resource.into());
            }
            Err(other) => return (more, format!("it{}", &planner::describe(&other, 1)[1..])),
        }
        more += 1;
    }
}

//! Fills the cache with copies of a workload, as the scheduler would, and empties it again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::workload::Workload;
use super::{Count, NodeCount};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::api::workload::Membership;
use crate::cli::usage;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::NodeId;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::order::GangId;
use crate::scheduler::{GANG_LIMIT, offline};

/// Where the pods must be placed one gang at a time, the count stops here.
const PLACING_LIMIT: usize = 20_000;
/// No real object has a slash in its name or its UID.
const OWNER: &str = "capacity/owner";

pub fn count(cache: &mut Cache, workload: &Workload, pod: Pod) -> Count {
    let mut count = Count {
        kind: workload.document.kind().into(),
        name: workload.document.name().into(),
        pods_per_copy: workload.size,
        copies: 0,
        pods: 0,
        notes: Vec::new(),
        nodes: Vec::new(),
    };
    let Some(template) = template(pod, &mut count.notes) else {
        return count;
    };
    let usage = |id: NodeId| {
        Some((
            id,
            usage::part(
                &usage::requested(cache, &cache[id]),
                &cache[id].node()?.allocatable,
            ),
        ))
    };
    let usages: HashMap<NodeId, f64> = cache.existing_nodes().iter().filter_map(usage).collect();

    let mut filler = Filler {
        cache,
        template: &template,
        added: Vec::new(),
        placed: BTreeMap::new(),
        whole_gangs: None,
    };
    let singly = filler
        .fill(&mut count.pods_per_copy)
        .unwrap_or_else(|cause| {
            count
                .notes
                .extend(filler.placed.is_empty().then_some(cause.message));
            false
        });
    if filler.added.len() >= PLACING_LIMIT {
        count
            .notes
            .push(format!("the count stopped at {PLACING_LIMIT} pods"));
    }
    count.nodes = filler.count_nodes(singly, &usages);
    count.pods = count
        .nodes
        .iter()
        .map(|node| node.pods)
        .fold(0, u64::saturating_add);
    count.copies = filler
        .whole_gangs
        .unwrap_or(count.pods / u64::from(count.pods_per_copy));
    filler.empty();
    count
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
    cache: &'a mut Cache,
    template: &'a PodEntry,
    added: Vec<Key>,
    /// By node.
    placed: BTreeMap<String, u64>,
    /// For gangs, those of which every member fits.
    whole_gangs: Option<u64>,
}

impl Filler<'_> {
    /// True when the pods are free of each other, so that each node can be counted by itself. Otherwise it places
    /// copies until one fails, and the error says why. A gang may make `size` larger.
    fn fill(&mut self, size: &mut u32) -> Result<bool, Cause> {
        let spec = match self.template.membership.as_deref() {
            Some(membership @ (Membership::Named(key) | Membership::Derived(key, _))) => {
                self.cache
                    .set_owner(&key.namespace, OWNER, Some(Owner::Replicas(*size as usize)));
                Some(self.cache.spec_of(key, membership)?)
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
            let id = self.add_copy(spec.as_ref(), members);
            let is_independent = spec.is_none()
                && self.template.domain.is_none()
                && offline::is_independent(self.cache, &id);
            let places = offline::plan(self.cache, &id, false)?.places;
            if spec.is_some() {
                *self.whole_gangs.get_or_insert(0) += u64::from(places.len() == members);
            }
            for (_, place) in &places {
                *self.placed.entry(place.node.clone()).or_default() += 1;
            }
            self.cache
                .assume(places.into_iter().map(|(pod, place)| (pod, Some(place))));
            self.cache.take_events();
            if is_independent {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn add_copy(&mut self, spec: Option<&PodGroupSpec>, members: usize) -> GangId {
        let namespace = &self.template.key.namespace;
        let copy = Key::new(namespace, &format!("capacity/{}", self.added.len()));
        let mut pod = self.template.clone();
        if let Some(spec) = spec {
            self.cache
                .set_group(&copy, Some(Arc::new(PodGroup::new("", spec.clone()))));
            pod.membership = Some(Arc::new(Membership::Named(copy.clone())));
        }
        if let Some(link) = pod.domain.as_mut().filter(|link| link.derived) {
            link.key = copy.clone();
        }
        for rank in 0..members {
            pod.key = Key::new(namespace, &format!("{}/{rank:05}", copy.name));
            pod.uid.clone_from(&pod.key.name);
            self.cache.observe_pod(&pod.key, Some(pod.clone()));
            self.added.push(pod.key.clone());
        }
        pod.gang().unwrap_or(GangId::Group(copy))
    }

    /// The nodes that take the most come first.
    fn count_nodes(&mut self, singly: bool, usages: &HashMap<NodeId, f64>) -> Vec<NodeCount> {
        self.add_copy(None, 1);
        let cache = &*self.cache;
        let next = self
            .added
            .last()
            .and_then(|key| cache.find(&cache.pod(key)?.reference()));
        let limits = next
            .map(|pod| offline::limits(cache, pod, singly, PLACING_LIMIT as u64))
            .unwrap_or_default();
        let count = |(id, more, limited_by): (NodeId, u64, String)| {
            let node = cache[id].node()?;
            Some(NodeCount {
                name: node.name.clone(),
                pods: more + self.placed.get(&node.name).unwrap_or(&0),
                limited_by,
                usage: *usages.get(&id)?,
                share: usage::part(&self.template.requests.total, &node.allocatable),
            })
        };
        let mut nodes: Vec<_> = limits.into_iter().filter_map(count).collect();
        nodes.sort_by(|a, b| (Reverse(a.pods), &a.name).cmp(&(Reverse(b.pods), &b.name)));
        nodes
    }

    fn empty(self) {
        for key in &self.added {
            // A pod that was never bound leaves no GPU to be withheld.
            let pod = self
                .cache
                .pod(key)
                .and_then(|pod| self.cache.find(&pod.reference()));
            self.cache.assume(pod.map(|pod| (pod, None)));
            self.cache.observe_pod(key, None);
        }
        self.cache.take_events();
    }
}

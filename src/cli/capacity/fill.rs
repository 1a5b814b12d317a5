//! Fills the cache with copies of a workload, as the scheduler would, and empties it again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};

use super::unit::{self, Gang, PodSet, Unit};
use super::workload::Exclusive;
use super::{Count, NodeCount};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::api::workload::Membership;
use crate::cli::usage;
use crate::model::{count as as_count, list_of};
use crate::scheduler::cache::dra::PodClaim;
use crate::scheduler::cache::index::NodeId;
use crate::scheduler::cache::pod::VolumeClaim;
use crate::scheduler::cache::storage::{ClaimEntry, StorageUpdate, VolumeEntry};
use crate::scheduler::cache::{Cache, Update};
use crate::scheduler::gang::colocate;
use crate::scheduler::order::GangId;
use crate::scheduler::{offline, selectors};

/// Where the pods must be placed one gang at a time, the count stops here.
const PLACING_LIMIT: usize = 20_000;

/// How many copies a namespace's ResourceQuotas allow.
struct QuotaLimit {
    copies: u64,
    /// For pods that are alike, and start one by one.
    pods: u64,
    name: String,
    note: String,
}

pub fn count(cache: &mut Cache, mut unit: Unit) -> Count {
    let gangs = unit.gangs(cache);
    let (kind, name) = title(&mut unit);
    let mut count = Count {
        kind,
        name,
        pods_per_copy: unit.size(),
        copies: 0,
        pods: 0,
        notes: unit.notes.clone(),
        nodes: Vec::new(),
    };
    let Some(largest) = unit.sets.iter().position_max_by_key(|set| {
        (
            set.entry.requests.accelerators(),
            set.entry.device_claims.len(),
            set.entry.requests.total.get("cpu"),
        )
    }) else {
        return count;
    };
    if unit
        .sets
        .iter()
        .flat_map(|set| &set.claims)
        .any(|claim| !is_planned(cache, claim))
    {
        count
            .notes
            .push("its claims are taken to get volumes that every node can reach".into());
    }
    let (quota, usages) = (quota_limit(cache, &unit), usages(cache));
    let is_loose = unit.sets.len() == 1
        && gangs
            .as_ref()
            .is_ok_and(|gangs| gangs.iter().all(|(spec, _)| spec.is_none()));
    let most = quota.as_ref().map_or(
        u64::MAX,
        |quota| if is_loose { quota.pods } else { quota.copies },
    );

    let mut filler = Filler {
        cache,
        sets: &unit.sets,
        added: Vec::new(),
        taken: Vec::new(),
        placed: BTreeMap::new(),
        copies: 0,
        singly: false,
    };
    let required = gangs.as_deref().ok().and_then(required_level);
    let filled = gangs.and_then(|gangs| {
        if is_loose {
            filler.fill_with_pods(most)
        } else {
            filler.fill_with_copies(&gangs, most)
        }
    });
    let of_the_whole = limit_of_the_whole(&filled, required);
    if let Err(cause) = filled
        && (filler.copies == 0 || OF_ITS_QUEUE.contains(&cause.reason))
    {
        count.notes.push(cause.message);
    }
    if filler.added.len() >= PLACING_LIMIT {
        count
            .notes
            .push(format!("the count stopped at {PLACING_LIMIT} pods"));
    }
    count.nodes = filler.count_nodes(largest, &usages, &of_the_whole);
    let mut left = if is_loose { most } else { u64::MAX };
    for node in &mut count.nodes {
        let room = node.pods;
        node.pods = room.min(left);
        left -= node.pods;
        count.pods = count.pods.saturating_add(node.pods);
        if let Some(quota) = quota
            .as_ref()
            .filter(|_| node.pods < room || (!filler.singly && filler.copies == most))
        {
            node.limited_by = format!("the ResourceQuota {}", quota.name);
        }
    }
    count.copies = if is_loose {
        count.pods / u64::from(count.pods_per_copy)
    } else {
        filler.copies
    };
    count.notes.extend(
        quota
            .filter(|quota| quota.copies == count.copies)
            .map(|quota| quota.note),
    );
    count.notes = count.notes.into_iter().unique().collect();
    filler.empty();
    count
}

const OF_ITS_QUEUE: [Reason; 2] = [Reason::QueueLimitReached, Reason::OutsideGuarantee];

/// A node label that some of a copy's pods must have one value of.
fn required_level(gangs: &[Gang]) -> Option<String> {
    let mut specs = gangs
        .iter()
        .filter_map(|(spec, _)| spec.as_ref()?.topology.as_ref());
    specs.find_map(|own| {
        own.required
            .clone()
            .or(own.segment.as_ref().map(|own| own.key.clone()))
    })
}

/// What keeps the next pod off a node that would take it alone.
fn limit_of_the_whole(filled: &Result<(), Cause>, required: Option<String>) -> String {
    match (filled, required) {
        (Ok(()), _) => "the end of the count".into(),
        (Err(cause), _) if OF_ITS_QUEUE.contains(&cause.reason) => "its Queue's quota".into(),
        (Err(cause), _) if cause.reason != Reason::Unschedulable => {
            format!("the gang ({})", cause.reason)
        }
        (Err(_), Some(key)) => format!("no one {key} has room for another whole copy"),
        (Err(_), None) => "the room that is left is too little for a whole copy".into(),
    }
}

/// Its kind and name. Several workloads are listed in a note.
fn title(unit: &mut Unit) -> (String, String) {
    match unit.workloads.as_slice() {
        [only] => only.clone(),
        several => {
            let members = list_of(several.iter().map(|(kind, name)| format!("{kind} {name}")));
            unit.notes.insert(0, format!("{members} are one gang"));
            (
                "Gang".into(),
                several.iter().map(|(_, name)| name).join("+"),
            )
        }
    }
}

fn usages(cache: &Cache) -> HashMap<NodeId, f64> {
    let usage = |id: NodeId| {
        Some((
            id,
            usage::part_of_node(
                &usage::requested(cache, &cache[id]),
                &cache[id].node()?.allocatable,
                &cache[id],
            ),
        ))
    };
    cache.existing_nodes().iter().filter_map(usage).collect()
}

fn quota_limit(cache: &Cache, unit: &Unit) -> Option<QuotaLimit> {
    let usages = unit.sets.iter().map(PodSet::usage).collect_vec();
    let pods = usages
        .iter()
        .zip(&unit.sets)
        .map(|(usage, set)| (usage, set.count as usize))
        .collect_vec();
    let mut limits = Vec::new();
    for (name, quota) in cache.quotas(&unit.sets.first()?.entry.key.namespace) {
        for (limit, amount) in quota.demands(&pods) {
            let [left, hard, needed] =
                [limit.left(), limit.hard, amount].map(|amount| limit.show(amount));
            limits.push(QuotaLimit {
                copies: limit.left() / amount,
                pods: limit.left() / amount.div_ceil(unit.size().into()),
                name: name.clone(),
                note: format!("limited by the ResourceQuota {name}: {left} of {hard} {} are left, and a copy needs {needed}", limit.name),
            });
        }
    }
    // The API server also knows the quotas that the user may not list, and the defaults that a refused pod does not show.
    limits.extend(unit.over_quota.as_ref().map(|message| QuotaLimit {
        copies: 0,
        pods: 0,
        name: "that refuses its pods".into(),
        note: format!("limited by a ResourceQuota: {message}"),
    }));
    limits.into_iter().min_by_key(|limit| limit.pods)
}

/// Any other claim is bound before its pod is placed, to a volume that is not known yet.
fn is_planned(cache: &Cache, claim: &PersistentVolumeClaimSpec) -> bool {
    claim
        .storage_class_name
        .as_ref()
        .is_some_and(|class| cache.storage().waits_for_consumer(class))
}

struct Filler<'a> {
    cache: &'a mut Cache,
    sets: &'a [PodSet],
    added: Vec<Key>,
    /// The volumes that the copies' claims have got.
    taken: Vec<(String, VolumeEntry)>,
    /// By node.
    placed: BTreeMap<String, u64>,
    /// Those of which every pod fits.
    copies: u64,
    /// The pods are free of each other, so that each node can be counted by itself.
    singly: bool,
}

impl Filler<'_> {
    /// For alike pods that are no gang. The error says why the next one does not fit.
    fn fill_with_pods(&mut self, most: u64) -> Result<(), Cause> {
        while self.added.len() < PLACING_LIMIT && self.copies < most && !self.singly {
            let id = self.add_gang(None, &[(0, 1)]);
            let is_independent =
                self.sets[0].entry.domain.is_none() && offline::is_independent(self.cache, &id);
            self.place(&id)?;
            (self.copies, self.singly) = (self.copies + 1, is_independent);
        }
        Ok(())
    }

    fn fill_with_copies(&mut self, gangs: &[Gang], most: u64) -> Result<(), Cause> {
        let mut is_whole = true;
        for _ in 0..most {
            if self.added.len() >= PLACING_LIMIT {
                break;
            }
            for (spec, sets) in gangs {
                let sets = sets
                    .iter()
                    .map(|&set| (set, self.sets[set].count))
                    .collect_vec();
                let pods: u32 = sets.iter().map(|(_, count)| count).sum();
                if spec.is_some() {
                    let id = self.add_gang(spec.as_ref(), &sets);
                    is_whole &= self.place(&id)? == pods as usize;
                    continue;
                }
                for _ in 0..pods.min(as_count(PLACING_LIMIT)) {
                    let id = self.add_gang(None, &[(sets[0].0, 1)]);
                    self.place(&id)?;
                }
            }
            self.copies += u64::from(is_whole);
        }
        Ok(())
    }

    /// Returns how many of its pods got a node.
    fn place(&mut self, id: &GangId) -> Result<usize, Cause> {
        let members = self.cache.members(id).collect_vec();
        selectors::evaluate_for(self.cache, &members);
        self.cache.settle_queues();
        let plan = offline::plan(self.cache, id, false)?;
        for (_, place) in &plan.places {
            *self.placed.entry(place.node.clone()).or_default() += 1;
        }
        for name in plan.volumes {
            self.taken.extend(
                self.cache
                    .storage()
                    .volume(&name)
                    .map(|volume| (name.clone(), volume.clone())),
            );
            self.cache.apply(
                &Key::new("", &name),
                Update::Storage(StorageUpdate::Volume(None)),
            );
        }
        let placed = plan.places.len();
        self.cache.assume(
            plan.places
                .into_iter()
                .map(|(pod, place)| (pod, Some(place))),
        );
        self.cache.take_events();
        Ok(placed)
    }

    /// Adds so many pods of each of these sets.
    fn add_gang(&mut self, spec: Option<&PodGroupSpec>, sets: &[(usize, u32)]) -> GangId {
        let namespace = &self.sets[0].entry.key.namespace;
        let gang = Key::new(namespace, &format!("capacity/{}", self.added.len()));
        let mut id = GangId::Group(gang.clone());
        if let Some(spec) = spec {
            self.cache
                .set_group(&gang, Some(Arc::new(PodGroup::new("", spec.clone()))));
        }
        for &(index, count) in sets {
            let set = &self.sets[index];
            let mut model = set.entry.clone();
            if let Some(Exclusive { key, label, value }) = &set.exclusive {
                let mut pod = set.pod.clone();
                colocate(
                    &mut pod,
                    key,
                    label,
                    &format!("{}-{value}", self.copies),
                    true,
                );
                model = unit::entry(&pod).unwrap_or(model);
            }
            for claim in &mut model.device_claims {
                if let Some(template) = claim.template() {
                    *claim = PodClaim::Imagined(template.clone());
                }
            }
            if spec.is_some() {
                model.membership = Some(Arc::new(Membership::Named(gang.clone())));
            }
            if let Some(link) = model.domain.as_mut().filter(|link| link.derived) {
                link.key = gang.clone();
            }
            for rank in 0..count {
                let mut pod = model.clone();
                pod.key = Key::new(namespace, &format!("{}/{index}/{rank:05}", gang.name));
                (pod.uid, pod.tier, pod.rank) = (pod.key.name.clone(), as_count(index), Some(rank));
                pod.claims.extend(self.add_claims(&pod.key, set));
                id = pod.gang().unwrap_or(id);
                self.added.push(pod.key.clone());
                self.cache.observe_pod(&pod.key.clone(), Some(pod));
            }
        }
        id
    }

    fn add_claims(&mut self, pod: &Key, set: &PodSet) -> Vec<VolumeClaim> {
        let mut claims = Vec::new();
        for (index, spec) in set.claims.iter().enumerate() {
            if is_planned(self.cache, spec) {
                let key = Key::new(&pod.namespace, &format!("{}/{index}", pod.name));
                let claim = ClaimEntry::of(PersistentVolumeClaim {
                    spec: Some(spec.clone()),
                    ..PersistentVolumeClaim::default()
                });
                self.cache.apply(
                    &key,
                    Update::Storage(StorageUpdate::Claim(Some(Box::new(claim)))),
                );
                claims.push(VolumeClaim {
                    key,
                    ephemeral: false,
                });
            }
        }
        claims
    }

    /// Each node's limit is what stops the next pod of this set, or else `of_the_whole`. The nodes that take the most come first.
    fn count_nodes(
        &mut self,
        set: usize,
        usages: &HashMap<NodeId, f64>,
        of_the_whole: &str,
    ) -> Vec<NodeCount> {
        self.add_gang(None, &[(set, 1)]);
        let cache = &*self.cache;
        let next = self
            .added
            .last()
            .and_then(|key| cache.find(&cache.pod(key)?.reference()));
        let limits = next
            .map(|pod| offline::limits(cache, pod, self.singly, PLACING_LIMIT as u64))
            .unwrap_or_default();
        let count = |(id, more, limited_by): (NodeId, u64, Option<String>)| {
            let node = cache[id].node()?;
            Some(NodeCount {
                name: node.name.clone(),
                pods: more + self.placed.get(&node.name).unwrap_or(&0),
                limited_by: limited_by.unwrap_or_else(|| of_the_whole.into()),
                usage: *usages.get(&id)?,
                share: usage::part_of_node(
                    &self.sets[set].entry.requests.total,
                    &node.allocatable,
                    &cache[id],
                ),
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
        for (name, volume) in self.taken {
            self.cache.apply(
                &Key::new("", &name),
                Update::Storage(StorageUpdate::Volume(Some(Box::new(volume)))),
            );
        }
        self.cache.take_events();
    }
}

//! What is counted as one copy: a workload, or several whose pods share a gang.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{PersistentVolumeClaimSpec, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::template::Admitted;
use super::workload::{Exclusive, Workload};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::volcano;
use crate::api::pod_group::{PodGroupSpec, Segment};
use crate::api::workload::{Membership, Size, SourceKind, Template};
use crate::model::quota::Usage;
use crate::scheduler::GANG_LIMIT;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::gang::spec_of;

#[derive(Default)]
pub struct Unit {
    /// Each one's kind and name.
    pub workloads: Vec<(String, String)>,
    pub sets: Vec<PodSet>,
    pub notes: Vec<String>,
    /// The API server's words, when a quota has no room for one of its pods.
    pub over_quota: Option<String>,
}

pub struct PodSet {
    pub pod: Pod,
    pub entry: PodEntry,
    pub count: u32,
    pub claims: Vec<PersistentVolumeClaimSpec>,
    pub exclusive: Option<Exclusive>,
}

/// Pod sets that are placed together, by their indices. With no spec, each pod is placed by itself.
pub type Gang = (Option<PodGroupSpec>, Vec<usize>);

/// Any scheduler's pod is counted as Oarlock would place it.
pub fn entry(pod: &Pod) -> Option<PodEntry> {
    let scheduler = pod
        .spec
        .as_ref()?
        .scheduler_name
        .clone()
        .unwrap_or_default();
    let mut entry = PodEntry::of(pod, &[scheduler, volcano::SCHEDULER.into()])?;
    entry.claims.retain(|claim| !claim.ephemeral);
    Some(entry)
}

impl PodSet {
    fn gang(&self) -> Option<&Key> {
        match self.entry.membership.as_deref()? {
            Membership::Named(key) | Membership::Derived(key, _) => Some(key),
            Membership::Alone | Membership::Invalid(_) => None,
        }
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::of(&self.pod);
        for claim in &self.claims {
            usage.add_claim(claim);
        }
        usage
    }
}

impl Unit {
    /// `number` differs for each workload. `quotas` are those that the file replaces.
    pub fn of(number: usize, workload: Workload, admitted: &[Admitted], quotas: &[&str]) -> Self {
        let is_over_quota = |message: &str| {
            message.contains("exceeded quota")
                && !quotas
                    .iter()
                    .any(|name| message.contains(&format!("exceeded quota: {name},")))
        };
        let document = workload.document;
        let mut unit = Self {
            workloads: vec![(document.kind().into(), document.name().into())],
            notes: workload.notes,
            ..Self::default()
        };
        for own in admitted {
            let mut volumes = own
                .pod
                .spec
                .iter()
                .flat_map(|spec| spec.volumes.iter().flatten());
            if volumes.any(|volume| volume.ephemeral.is_some()) {
                unit.notes
                    .push("its ephemeral volumes are not counted".into());
            }
            match &own.refusal {
                Some(message) if is_over_quota(message) => unit.over_quota = Some(message.clone()),
                Some(message) => unit.notes.push(format!("counted without the cluster's defaults, since a dry run of the pod failed: {message}")),
                None => {}
            }
        }
        for part in workload.parts {
            let Admitted { pod, claims, .. } = &admitted[part.template];
            // No real object has a slash in its UID.
            let (mut pod, owner) = (pod.clone(), format!("capacity/{number}/{}", part.owner));
            (pod.metadata.name, pod.metadata.uid) = (Some("copy".into()), Some(owner.clone()));
            pod.metadata.owner_references = Some(vec![OwnerReference {
                uid: owner,
                controller: Some(true),
                ..OwnerReference::default()
            }]);
            pod.spec
                .get_or_insert_default()
                .scheduler_name
                .get_or_insert_default();
            let exclusive = part.exclusive.map(|own| Exclusive {
                value: format!("{number}-{}", own.value),
                ..own
            });
            let set = entry(&pod).map(|entry| PodSet {
                pod,
                entry,
                count: part.count,
                claims: claims.clone(),
                exclusive,
            });
            unit.sets.extend(set);
        }
        unit
    }

    /// An operator that does not answer to `volcano` runs such pods one by one.
    pub fn leave_missing_volcano_groups(&mut self, cache: &Cache) {
        for set in &mut self.sets {
            let group = set
                .entry
                .template()
                .and_then(Template::group)
                .filter(|group| group.kind == SourceKind::VolcanoGroup);
            let is_volcanos = set
                .pod
                .spec
                .as_ref()
                .is_some_and(|spec| spec.scheduler_name.as_deref() == Some(volcano::SCHEDULER));
            if let Some(group) =
                group.filter(|_| !is_volcanos && cache.group_of(&set.entry).is_none())
            {
                self.notes.push(format!(
                    "counted without Volcano's PodGroup {}, which does not exist",
                    group.name
                ));
                set.entry.membership = Some(Membership::Alone.into());
            }
        }
    }

    /// Adds it to the units, as a part of the first that shares a gang with it.
    pub fn join(self, units: &mut Vec<Self>) {
        let own: Vec<&Key> = self.sets.iter().filter_map(PodSet::gang).dedup().collect();
        let shares_a_gang = |unit: &&mut Self| {
            unit.sets
                .iter()
                .filter_map(PodSet::gang)
                .any(|gang| own.contains(&gang))
        };
        let Some(unit) = units.iter_mut().find(shares_a_gang) else {
            return units.push(self);
        };
        unit.workloads.extend(self.workloads);
        unit.sets.extend(self.sets);
        unit.notes.extend(self.notes);
        unit.over_quota = unit.over_quota.take().or(self.over_quota);
    }

    pub fn size(&self) -> u32 {
        self.sets
            .iter()
            .map(|set| set.count)
            .fold(0, u32::saturating_add)
    }

    /// A gang whose only workload has too few pods is filled up with more of them.
    pub fn gangs(&mut self, cache: &Cache) -> Result<Vec<Gang>, Cause> {
        let (mut gangs, mut by_gang) = (Vec::new(), BTreeMap::<Key, Vec<usize>>::new());
        for (index, set) in self.sets.iter().enumerate() {
            match set.gang() {
                Some(key) => by_gang.entry(key.clone()).or_default().push(index),
                None => gangs.push((None, vec![index])),
            }
        }
        for (key, sets) in by_gang {
            let size = sets
                .iter()
                .map(|&set| self.sets[set].count)
                .fold(0, u32::saturating_add);
            let Some(membership) = self.sets[sets[0]].entry.membership.as_deref() else {
                continue;
            };
            let mut spec = match membership.template() {
                Some(template) if !matches!(template.size, Size::Given | Size::OfGroup(_)) => {
                    PodGroupSpec {
                        min_member: size.max(template.spec.min_member),
                        ..template.spec.clone()
                    }
                }
                _ => spec_of(cache, &key, membership)?,
            };
            if spec.min_member.max(size) as usize > GANG_LIMIT {
                return Err(Reason::InvalidGang
                    .because(format!("a gang may have at most {GANG_LIMIT} pods")));
            }
            if self.sets.len() == 1 && size < spec.min_member {
                self.sets[0].count = spec.min_member;
                self.notes.push(format!(
                    "its gang needs {} pods and it has {size}, so the others are counted as alike",
                    spec.min_member
                ));
            }
            self.keep_exclusive(&sets, &mut spec);
            gangs.push((Some(spec), sets));
        }
        gangs.sort_by_key(|(spec, _)| spec.is_none());
        Ok(gangs)
    }

    /// As the scheduler does, it looks for domains that hold all the pods that must share one.
    fn keep_exclusive(&self, sets: &[usize], spec: &mut PodGroupSpec) {
        let sets = || sets.iter().map(|&set| &self.sets[set]);
        if let Ok(Some(Exclusive { key, .. })) = sets().map(|set| &set.exclusive).all_equal_value()
        {
            spec.topology
                .get_or_insert_default()
                .required
                .get_or_insert_with(|| key.clone());
        } else if let Ok((Some(key), size)) = sets()
            .map(|set| (set.exclusive.as_ref().map(|own| &own.key), set.count))
            .all_equal_value()
        {
            spec.topology
                .get_or_insert_default()
                .segment
                .get_or_insert_with(|| Segment {
                    key: key.clone(),
                    size,
                });
        }
    }
}

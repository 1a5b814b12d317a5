//! Which pods a gang has, and what it asks for.

use std::sync::Arc;

use super::owner::{Owner, Revision};
use super::pod::{PodEntry, PodId};
use super::{Cache, ClusterEvent};
use crate::api::condition::{Cause, Reason};
use crate::api::coscheduling::ForeignGroup;
use crate::api::key::Key;
use crate::api::names::annotation;
use crate::api::pod_group::{PodGroup, PodGroupSpec};
use crate::api::workload::{self, Membership, Size, Template};
use crate::model::count;
use crate::scheduler::order::GangId;

impl Cache {
    /// The gangs that have pods.
    pub fn gangs(&self) -> impl Iterator<Item = &GangId> {
        self.members.keys()
    }

    pub fn members(&self, gang: &GangId) -> impl ExactSizeIterator<Item = PodId> + use<'_> {
        self.members
            .get(gang)
            .map(|pods| pods.iter())
            .unwrap_or_default()
            .copied()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Key, &PodGroup)> {
        self.groups.iter().map(|(key, group)| (key, &**group))
    }

    pub fn group(&self, gang: &GangId) -> Option<&Arc<PodGroup>> {
        match gang {
            GangId::Group(key) => self.groups.get(key),
            GangId::Pod(_) => None,
        }
    }

    /// The `scheduling.x-k8s.io` group that this one is derived from.
    pub fn foreign_group(&self, derived: &Key) -> Option<&ForeignGroup> {
        self.foreign_groups.get(derived)
    }

    pub fn owner_of(&self, pod: &PodEntry) -> Option<&Owner> {
        self.owners.get(&pod.key.namespace, pod.owner.as_deref()?)
    }

    /// A Deployment's ReplicaSets, with their UIDs.
    pub fn revisions(&self, namespace: &str, deployment: &str) -> Vec<(&str, &Revision)> {
        let revision = |uid| match self.owners.get(namespace, uid)? {
            Owner::Revision(revision) => Some((uid, revision)),
            _ => None,
        };
        self.owners
            .revisions(deployment)
            .map(String::as_str)
            .filter_map(revision)
            .collect()
    }

    /// Those of an owner's pods that are Oarlock's.
    pub fn pods_of_owner<'a>(&'a self, uid: &'a str) -> impl Iterator<Item = PodId> {
        let members = self.owners.gangs(uid).flat_map(|gang| self.members(gang));
        members.filter(move |pod| self[*pod].owner.as_deref() == Some(uid))
    }

    pub fn set_group(&mut self, key: &Key, group: Option<Arc<PodGroup>>) {
        let old = match group {
            Some(group) => self.groups.insert(key.clone(), group),
            None => self.groups.remove(key),
        };
        let same_terms = old
            .as_ref()
            .zip(self.groups.get(key))
            .is_some_and(|(old, new)| {
                old.spec == new.spec
                    && old.metadata.uid == new.metadata.uid
                    && old.metadata.deletion_timestamp == new.metadata.deletion_timestamp
            });
        let gang = GangId::Group(key.clone());
        self.events.push(if same_terms {
            ClusterEvent::GangStatus(gang)
        } else {
            ClusterEvent::Gang(gang)
        });
    }

    pub fn set_foreign_group(&mut self, key: &Key, group: Option<ForeignGroup>) {
        let derived = workload::derived_from_foreign(key);
        match group {
            Some(group) => self.foreign_groups.insert(derived.clone(), group),
            None => self.foreign_groups.remove(&derived),
        };
        self.events.push(ClusterEvent::Gang(GangId::Group(derived)));
    }

    pub fn set_owner(&mut self, namespace: &str, uid: &str, owner: Option<Owner>) {
        let gangs = self.owners.set(namespace, uid, owner);
        self.events
            .extend(gangs.into_iter().map(ClusterEvent::Gang));
    }

    /// What one member of the gang `key` says that it is. A derived gang need not wait for its PodGroup to be written.
    pub fn spec_of(&self, key: &Key, membership: &Membership) -> Result<PodGroupSpec, Cause> {
        match membership {
            Membership::Alone => Ok(PodGroupSpec {
                min_member: 1,
                ..PodGroupSpec::default()
            }),
            Membership::Invalid(why) => Err(Reason::InvalidGang.because(why)),
            Membership::Named(_) => match self.groups.get(key) {
                Some(group) => Ok(group.spec.clone()),
                None => {
                    Err(Reason::PodGroupMissing.because(format!("PodGroup {key} does not exist")))
                }
            },
            Membership::Derived(key, template) => self.fill_in(key, template),
        }
    }

    fn fill_in(
        &self,
        key: &Key,
        Template { spec, size }: &Template,
    ) -> Result<PodGroupSpec, Cause> {
        match size {
            Size::Given => Ok(spec.clone()),
            Size::OfOwner(uid) => {
                let Some(size) = self.owners.get(&key.namespace, uid).and_then(Owner::size) else {
                    let why = "is `all`, but the pod's owner is not a known Job, StatefulSet or ReplicaSet: give a number";
                    return Err(
                        Reason::InvalidGang.because(format!("{} {why}", annotation::MIN_MEMBER))
                    );
                };
                Ok(PodGroupSpec {
                    min_member: count(size).max(1),
                    ..spec.clone()
                })
            }
            Size::OfForeignGroup(name) => {
                let Some(ForeignGroup { spec: foreign, .. }) = self.foreign_groups.get(key) else {
                    return Err(Reason::PodGroupMissing.because(format!(
                        "the scheduling.x-k8s.io PodGroup {name} does not exist"
                    )));
                };
                Ok(PodGroupSpec {
                    min_member: foreign.min_member.unwrap_or(1).max(1).unsigned_abs(),
                    min_resources: foreign.min_resources.clone().unwrap_or_default(),
                    schedule_timeout_seconds: foreign
                        .schedule_timeout_seconds
                        .filter(|seconds| *seconds > 0)
                        .map(i32::unsigned_abs),
                    ..spec.clone()
                })
            }
        }
    }
}

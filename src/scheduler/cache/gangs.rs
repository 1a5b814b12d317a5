//! Which pods a gang has, and who owns them.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::owner::{Owner, Revision};
use super::pod::{PodEntry, PodId};
use super::{Cache, ClusterEvent};
use crate::api::condition::{self, DEGRADED};
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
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

    pub fn named_group(&self, key: &Key) -> Option<&Arc<PodGroup>> {
        self.groups.get(key)
    }

    pub fn group(&self, gang: &GangId) -> Option<&Arc<PodGroup>> {
        match gang {
            GangId::Group(key) => self.groups.get(key),
            GangId::Pod(_) => None,
        }
    }

    /// Its stored Degraded condition, if that is true.
    pub fn degradation(&self, gang: &GangId) -> Option<&Condition> {
        let conditions = &self.group(gang)?.status.as_ref()?.conditions;
        condition::find_true(conditions, DEGRADED)
    }

    pub fn owner(&self, namespace: &str, uid: &str) -> Option<&Owner> {
        self.owners.get(namespace, uid)
    }

    /// The UIDs of the unfinished owners whose templates put their pods in this gang, with `min-member: all`.
    pub fn declared_owners(&self, gang: &Key) -> impl Iterator<Item = &String> + use<'_> {
        self.owners.declared(gang)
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
        if !same_terms {
            self.recharge_gang(&gang);
        }
        self.events.push(if same_terms {
            ClusterEvent::GangStatus(gang)
        } else {
            ClusterEvent::Gang(gang)
        });
    }

    pub fn set_owner(&mut self, namespace: &str, uid: &str, owner: Option<Owner>) {
        let gangs = self.owners.set(namespace, uid, owner);
        self.events
            .extend(gangs.into_iter().map(ClusterEvent::Gang));
    }
}

//! What other projects' objects say about gangs, and which gangs depend on each.

use std::collections::{BTreeMap, HashMap};

use super::pod::{PodEntry, PodId};
use super::{Cache, ClusterEvent};
use crate::api::key::Key;
use crate::api::workload::{self, SourceKind, SourceRef};
use crate::scheduler::collections::tally;
use crate::scheduler::order::GangId;
use crate::scheduler::source::{Blueprint, Description, Priority, SourceGroup};

type SourceId = (SourceKind, Key);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PriorityClass {
    pub value: i32,
    pub never_preempts: bool,
}

#[derive(Default)]
pub(super) struct Sources {
    described: HashMap<SourceId, Description>,
    /// The groups that have a status, by the PodGroup that is derived from each.
    reported: HashMap<Key, SourceId>,
    /// For each object, how many pods of each gang name it.
    dependents: HashMap<SourceId, BTreeMap<GangId, usize>>,
    priority_classes: HashMap<String, PriorityClass>,
}

fn id(namespace: &str, source: &SourceRef) -> SourceId {
    (source.kind, Key::new(namespace, source.object_name()))
}

impl Sources {
    pub fn count_member(&mut self, pod: &PodEntry, gang: &GangId, present: bool) {
        for source in pod
            .template()
            .into_iter()
            .flat_map(workload::Template::sources)
        {
            let id = id(&pod.key.namespace, source);
            let gangs = self.dependents.entry(id.clone()).or_default();
            tally(gangs, gang.clone(), present);
            if gangs.is_empty() {
                self.dependents.remove(&id);
            }
        }
    }

    fn dependents(&self, id: &SourceId) -> Vec<GangId> {
        self.dependents
            .get(id)
            .into_iter()
            .flat_map(BTreeMap::keys)
            .cloned()
            .collect()
    }
}

impl Cache {
    pub fn source_group(&self, namespace: &str, group: &SourceRef) -> Option<&SourceGroup> {
        match self.sources.described.get(&id(namespace, group))? {
            Description::Group(own) => Some(own),
            Description::Groups(all) => all.get(group.entry()),
            Description::Workload(_) => None,
        }
    }

    pub fn blueprint(&self, namespace: &str, workload: &SourceRef) -> Option<&Blueprint> {
        match self.sources.described.get(&id(namespace, workload))? {
            Description::Workload(blueprint) => Some(blueprint),
            _ => None,
        }
    }

    /// The other API's group that is told how this gang stands.
    pub fn reported_group(&self, gang: &GangId) -> Option<&SourceGroup> {
        let GangId::Group(key) = gang else {
            return None;
        };
        match self
            .sources
            .described
            .get(self.sources.reported.get(key)?)?
        {
            Description::Group(group) => Some(group),
            _ => None,
        }
    }

    /// `None` where the group gives none, or names a class that does not exist.
    pub fn priority_of(&self, group: &SourceGroup) -> Option<PriorityClass> {
        match *group.priority.as_ref()? {
            Priority::Class(ref name) => self.sources.priority_classes.get(name).copied(),
            Priority::Value {
                value,
                never_preempts,
            } => Some(PriorityClass {
                value,
                never_preempts,
            }),
        }
    }

    pub fn set_source(&mut self, kind: SourceKind, key: &Key, new: Option<Description>) {
        let id = (kind, key.clone());
        let old = self.sources.described.remove(&id);
        let same_terms = match (&old, &new) {
            (Some(Description::Group(old)), Some(Description::Group(new))) => {
                old.has_the_terms_of(new)
            }
            (old, new) => old == new,
        };
        if matches!(new.as_ref().or(old.as_ref()), Some(Description::Group(_))) {
            let derived = workload::derived_from(&key.namespace, &SourceRef::new(kind, &key.name));
            match new {
                Some(_) => self.sources.reported.insert(derived.clone(), id.clone()),
                None => self.sources.reported.remove(&derived),
            };
            self.events
                .push(ClusterEvent::GangStatus(GangId::Group(derived)));
        }
        self.sources
            .described
            .extend(new.map(|new| (id.clone(), new)));
        if !same_terms {
            self.follow_source(&id);
        }
    }

    pub(super) fn set_priority_class(&mut self, name: &str, class: Option<PriorityClass>) {
        match class {
            Some(class) => self.sources.priority_classes.insert(name.into(), class),
            None => self.sources.priority_classes.remove(name),
        };
        let named = Some(Priority::Class(name.into()));
        let names_it = |description: &Description| matches!(description, Description::Group(group) if group.priority == named);
        let concerned: Vec<SourceId> = self
            .sources
            .described
            .iter()
            .filter(|(_, own)| names_it(own))
            .map(|(id, _)| id.clone())
            .collect();
        for id in concerned {
            self.follow_source(&id);
        }
    }

    fn follow_source(&mut self, id: &SourceId) {
        for gang in self.sources.dependents(id) {
            let members: Vec<PodId> = self.members(&gang).collect();
            for member in members {
                let mut pod = self[member].clone();
                self.give_group_priority(&mut pod);
                if pod != self[member] {
                    self.replace_pod(member, &pod);
                }
            }
            self.recharge_gang(&gang);
            self.events.push(ClusterEvent::Gang(gang));
        }
        self.refresh_stale_nodes();
    }

    /// A group's priority stands in for its pods', in the queue and against preemption.
    pub(super) fn give_group_priority(&self, pod: &mut PodEntry) {
        let class = self
            .group_of(pod)
            .and_then(|group| self.priority_of(group))
            .unwrap_or(pod.own_class);
        pod.priority = class.value;
        pod.never_preempts = class.never_preempts || pod.own_class.never_preempts;
    }

    /// The other API's group that gives the pod's gang its terms.
    pub fn group_of(&self, pod: &PodEntry) -> Option<&SourceGroup> {
        self.source_group(&pod.key.namespace, pod.template()?.group()?)
    }
}

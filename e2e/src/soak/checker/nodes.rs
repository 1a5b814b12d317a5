//! The invariants of devices, daemons and domains.

use std::collections::{BTreeMap, BTreeSet};

use super::{Checker, KILL_MILLIS, Running, gpu_of, holds_room};
use crate::soak::history::{Daemons, Domain, Start};

impl<'a> Checker<'a> {
    pub(super) fn domain(&mut self, domain: &'a Domain) {
        let seats: BTreeSet<_> = domain
            .members
            .iter()
            .map(|(_, clique, index)| (clique, index))
            .collect();
        self.require(4, seats.len() == domain.members.len(), || {
            format!("two members have one index: {:?}", domain.members)
        });
        let before = self.domains.insert(&domain.uid, domain);
        for (node, clique, index) in &domain.members {
            let moved = before
                .iter()
                .flat_map(|old| &old.members)
                .any(|(n, c, i)| (n, c) == (node, clique) && i != index);
            self.require(4, !moved, || format!("the index of {node} changed"));
            let listing = self
                .domains
                .values()
                .filter(|other| other.members.iter().any(|(own, ..)| own == node))
                .count();
            self.require(4, listing == 1, || {
                format!("{node} is in {listing} domains")
            });
        }
    }

    pub(super) fn start(&mut self, start: &'a Start) {
        let collide =
            |one: &str, other: &str| one == other || gpu_of(one) == other || one == gpu_of(other);
        let others: Vec<_> = self
            .running
            .values()
            .flat_map(|other| &other.start.ids)
            .collect();
        for id in &start.ids {
            self.require(1, !others.iter().any(|other| collide(id, other)), || {
                format!("{id} was given out twice")
            });
        }
        if let Some(limit) = &start.mps_limit {
            let gpus: BTreeSet<_> = start.ids.iter().map(|id| gpu_of(id)).collect();
            self.require(1, gpus.len() == 1, || {
                format!("one container's shares are on {gpus:?}")
            });
            let excused = self
                .keeper_killed
                .get(&*start.node)
                .is_some_and(|at| at + KILL_MILLIS > self.now);
            self.require(6, !limit.is_empty() || excused, || {
                format!("a sharer of {gpus:?} started with no daemon or no limit")
            });
        }
        self.running.insert(
            &start.pod,
            Running {
                start,
                since: self.now,
                pids: BTreeMap::new(),
            },
        );
    }

    pub(super) fn daemons(&mut self, daemons: &'a Daemons) {
        let node = daemons.node.as_str();
        self.daemons.insert(node, daemons);
        let twins = self
            .daemons
            .values()
            .filter(|other| other.slot.is_some() && other.slot == daemons.slot)
            .count();
        self.require(4, twins <= 1, || {
            format!("two daemons have the slot {:?}", daemons.slot)
        });
        let killed = self.keeper_killed.get(node).map(|at| at + KILL_MILLIS);
        for running in self
            .running
            .values_mut()
            .filter(|running| running.start.node == node && killed < Some(running.since))
        {
            let Start {
                ids,
                mps_limit,
                domain,
                pod,
                ..
            } = running.start;
            let needed = mps_limit
                .as_ref()
                .and(ids.first())
                .map(|id| gpu_of(id))
                .into_iter()
                .chain(domain.as_ref().map(|_| "imex"));
            // The kubelet is told of a deletion no sooner than the agent is.
            for daemon in needed.filter(|_| {
                self.pods
                    .get(&**pod)
                    .is_some_and(|pod| !pod.terminating && holds_room(pod))
            }) {
                let (now, before) = (daemons.pids.get(daemon), running.pids.get(daemon));
                self.found
                    .extend(before.filter(|before| now != Some(before)).map(|_| {
                        (
                            7,
                            format!("the daemon {daemon} on {node} ended under a container"),
                        )
                    }));
                running.pids.extend(now.map(|pid| (daemon, *pid)));
            }
        }
    }
}

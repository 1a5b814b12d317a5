//! Models of the controllers that make a gang's pods.

use std::collections::BTreeSet;

use super::objects::NewPod;
use super::world::{Object, World};
use crate::scheduler::cache::owner::{JobProgress, Owner, Revision};
use crate::scheduler::cache::pod::{PodEntry, PodPhase};

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    pub template: NewPod,
    /// How many pods it runs at once, and how many of those make a gang.
    pub size: usize,
    pub min: usize,
    pub controller: Controller,
    /// How many pods it has made.
    pub made: usize,
}

#[derive(Clone)]
pub enum Controller {
    /// `succeeded` has the indexes, or for a Job without them the pods' numbers.
    Job {
        completions: usize,
        indexed: bool,
        succeeded: BTreeSet<usize>,
    },
    /// Each revision's replicas, the newest last. It surges by one pod, and keeps all its replicas available.
    Deployment(Vec<usize>),
    /// Another operator, with a PodGroup of its own.
    Other,
}

impl Workload {
    pub fn owns(&self, pod: &PodEntry) -> bool {
        pod.labels.get("app") == Some(&self.name)
    }

    /// How many pods it wants now.
    pub fn wanted(&self) -> usize {
        match &self.controller {
            Controller::Job {
                completions,
                succeeded,
                ..
            } => self.size.min(completions - succeeded.len()),
            _ => self.size,
        }
    }

    pub fn is_rolling(&self) -> bool {
        matches!(&self.controller, Controller::Deployment(revisions) if revisions.iter().rev().skip(1).any(|replicas| *replicas > 0) || revisions.last() != Some(&self.size))
    }

    pub fn succeed(&mut self, world: &mut World, pod: &PodEntry) {
        if let Controller::Job { succeeded, .. } = &mut self.controller {
            let number = pod.key.name.rsplit('-').next().unwrap().parse().unwrap();
            succeeded.insert(pod.rank.map_or(number, |rank| rank as usize));
            world.set_phase(&pod.key.name, "Succeeded");
        }
    }

    /// Makes one change, as a controller's writes come one by one. False when none is needed.
    pub fn sync(&mut self, world: &mut World) -> bool {
        let version = world.version;
        let active: Vec<PodEntry> = world
            .pods()
            .filter(|pod| self.owns(pod) && pod.is_active())
            .cloned()
            .collect();
        let name = self.name.clone();
        match self.controller.clone() {
            Controller::Job {
                completions,
                indexed,
                succeeded,
            } => {
                let progress = JobProgress {
                    size: self.size,
                    completions,
                    finished: succeeded.len(),
                    indexed,
                    ..JobProgress::default()
                };
                let is_free = |index: &usize| {
                    !succeeded.contains(index)
                        && active
                            .iter()
                            .all(|pod| pod.rank.map(|rank| rank as usize) != Some(*index))
                };
                // Like the real one, it makes its next pods before it records the successes.
                if self.made > 0 && active.len() < self.wanted() {
                    self.create(
                        world,
                        Some(&name),
                        (0..completions).find(is_free).filter(|_| indexed),
                    );
                } else if !put_owner(world, &name, Owner::Job(progress)) && self.made == 0 {
                    self.create(world, Some(&name), indexed.then_some(0));
                }
            }
            Controller::Deployment(revisions) => self.roll(world, revisions, &active),
            Controller::Other if active.len() < self.size => self.create(world, None, None),
            Controller::Other => {}
        }
        world.version != version
    }

    fn roll(&mut self, world: &mut World, mut revisions: Vec<usize>, active: &[PodEntry]) {
        for (number, &replicas) in revisions.iter().enumerate() {
            let uid = format!("{}.{number}", self.name);
            let revision = Revision {
                deployment: self.name.clone(),
                number: number as u64,
                replicas,
                desired: self.size,
            };
            let own = active.iter().filter(|pod| pod.owner.as_ref() == Some(&uid));
            if put_owner(world, &uid, Owner::Revision(revision)) {
                return;
            }
            if own.clone().count() < replicas {
                return self.create(world, Some(&uid), None);
            }
            if own.clone().count() > replicas {
                return world.delete_pod(
                    &own.min_by_key(|pod| pod.phase == PodPhase::Running)
                        .unwrap()
                        .key
                        .name,
                );
            }
        }
        let newest = revisions.len() - 1;
        let is_new = |pod: &&PodEntry| pod.owner == Some(format!("{}.{newest}", self.name));
        let unavailable = active
            .iter()
            .filter(is_new)
            .filter(|pod| pod.phase != PodPhase::Running)
            .count();
        let total: usize = revisions.iter().sum();
        if total <= self.size && revisions[newest] < self.size {
            revisions[newest] += 1;
        } else if total - unavailable > self.size
            && let Some(old) = revisions[..newest]
                .iter_mut()
                .find(|replicas| **replicas > 0)
        {
            *old -= 1;
        } else {
            return;
        }
        self.controller = Controller::Deployment(revisions.clone());
        self.roll(world, revisions, active);
    }

    fn create(&mut self, world: &mut World, owner: Option<&str>, rank: Option<usize>) {
        let mut pod = self
            .template
            .clone()
            .named(&format!("{}-{}", self.name, self.made));
        if let Some(owner) = owner {
            pod = pod.owned_by(owner);
        }
        if let Some(rank) = rank {
            pod = pod.rank(rank);
        }
        self.made += 1;
        world.create_pod(pod);
    }
}

/// True when that is a change.
fn put_owner(world: &mut World, uid: &str, owner: Owner) -> bool {
    let is_known = matches!(world.get(super::world::Kind::Owner, uid), Some(Object::Owner(known)) if *known == owner);
    if !is_known {
        world.put(uid, Object::Owner(owner));
    }
    !is_known
}

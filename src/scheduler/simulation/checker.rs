//! Judges the core's writes by what the API server holds, and by nothing that the core has said.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use kube::ResourceExt;

use super::dra;
use super::objects::SHARE;
use super::quota_checker::{self, queue_of};
use super::workloads::Workload;
use super::world::{Kind, World};
use crate::api::names::resource::GPU;
use crate::api::recovery::OnDeviceFault;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::effect::{Binding, Eviction, EvictionCause, Write};
use crate::scheduler::order::GangId;

/// What each node has while it is healthy.
pub const ROOM: [(&str, u64); 3] = [("cpu", 8), (GPU, 4), (SHARE, 8)];

/// What a workload's pods demand of their nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    None,
    OneRack,
    NearEachOther,
    OneForEachHost,
    /// Their volume is in rack 0.
    Volume,
}

#[derive(Clone)]
pub struct Tenant {
    pub workload: Workload,
    pub rule: Rule,
    pub evicts_on_loss: bool,
    pub on_device_fault: OnDeviceFault,
}

#[derive(Clone, Default)]
pub struct Checker {
    pub tenants: Vec<Tenant>,
    /// The pods that have been on nodes as a whole gang.
    were_whole: BTreeSet<String>,
    /// The pods whose gang has lost a member since.
    bereaved: BTreeSet<String>,
    /// The pods of gangs that lost a member while they started, which a new leader may take to have been whole.
    excused: BTreeSet<String>,
    /// The pods whose node has been missing.
    orphans: BTreeSet<String>,
    /// The pods that have had a failed GPU or a missing node, and those that were beside one in its gang.
    stricken: BTreeSet<String>,
    beside_a_fault: BTreeSet<String>,
    /// Each gang's active pods, at the last look.
    members: BTreeMap<GangId, BTreeSet<String>>,
}

fn is_live(pod: &PodEntry) -> bool {
    pod.is_active() && pod.placed.is_some()
}

impl Checker {
    fn tenant(&self, pod: &PodEntry) -> &Tenant {
        self.tenants
            .iter()
            .find(|tenant| tenant.workload.owns(pod))
            .unwrap()
    }

    pub fn was_whole(&self, pod: &PodEntry) -> bool {
        self.were_whole.contains(&pod.uid) || self.excused.contains(&pod.uid)
    }

    /// Must see every state of the world.
    pub fn look(&mut self, world: &World) {
        let gangs = world
            .pods()
            .filter(|pod| pod.is_active())
            .into_group_map_by(|pod| pod.gang().unwrap());
        let is_orphan = |pod: &&PodEntry| {
            pod.occupies()
                .is_some_and(|node| world.node(node).is_none())
        };
        self.orphans
            .extend(world.pods().filter(is_orphan).map(|pod| pod.uid.clone()));
        let is_stricken = |pod: &&PodEntry| is_orphan(pod) || world.holds_a_failed_gpu(pod);
        for pod in world.pods().filter(is_stricken) {
            self.stricken.insert(pod.uid.clone());
            let gang = gangs.get(&pod.gang().unwrap()).into_iter().flatten();
            self.beside_a_fault.extend(gang.map(|own| own.uid.clone()));
        }
        let before = std::mem::take(&mut self.members);
        for (gang, pods) in gangs {
            let uids: BTreeSet<String> = pods.iter().map(|pod| pod.uid.clone()).collect();
            let live = pods
                .iter()
                .filter(|pod| is_live(pod))
                .map(|pod| pod.uid.clone())
                .collect_vec();
            if before
                .get(&gang)
                .is_some_and(|before| !before.is_subset(&uids))
            {
                self.bereaved.extend(uids.iter().cloned());
                if live.iter().all(|uid| !self.were_whole.contains(uid)) {
                    self.excused.extend(uids.iter().cloned());
                }
            }

            if live.iter().any(|uid| self.bereaved.contains(uid)) {
                self.bereaved.extend(live.iter().cloned());
            }
            let workload = &self.tenant(pods[0]).workload;
            let has_whole = live.iter().any(|uid| self.were_whole.contains(uid));
            // A surge pod is bound alone. Half a start that a rollout overtakes is still half a start.
            let is_surge = |pod: &&PodEntry| pod.attempt().is_some_and(|own| own.size <= 1);
            let is_surging = workload.is_rolling() && pods.iter().any(is_surge);
            if is_surging || has_whole || live.len() >= workload.min.min(workload.wanted()) {
                self.were_whole.extend(live);
            }
            self.members.insert(gang, uids);
        }
    }

    pub fn check_write(&mut self, world: &World, write: &Write) {
        self.look(world);
        quota_checker::check_limit(world, write, |pod| !self.orphans.contains(&pod.uid));
        match write {
            Write::Bind(binding) if !binding.dry_run && world.can_bind(&binding.pod.key.name) => {
                self.check_binding(world, binding);
            }
            Write::Evict(eviction) => self.check_eviction(world, eviction),
            _ => {}
        }
    }

    fn check_binding(&self, world: &World, binding: &Binding) {
        let Binding {
            pod, placed, gang, ..
        } = binding;
        let pod = world.pod(&pod.key.name).unwrap();
        if world.names(Kind::DeviceClass).next().is_some() {
            dra::checker::check_binding(world, pod, binding);
        }
        let here = world
            .pods()
            .filter(|other| other.occupies() == Some(&placed.node))
            .collect_vec();
        for (resource, amount) in ROOM {
            let used: u64 = here
                .iter()
                .chain([&pod])
                .map(|pod| pod.requests.total.get(resource))
                .sum();
            assert!(
                used <= amount * if resource == "cpu" { 1000 } else { 1 },
                "{} overfills the {resource} of {}",
                pod.key,
                placed.node
            );
        }
        if pod.requests.total.get(SHARE) > 0 {
            let sharers = here
                .iter()
                .filter(|other| other.info().assignment == &placed.gpus);
            let used: u64 = sharers
                .chain([&pod])
                .map(|pod| pod.requests.total.get(SHARE))
                .sum();
            assert!(used <= 4, "{} overfills a shared GPU", pod.key);
        }

        let rack = |node: &str| world.node(node).map(|node| node.labels()["rack"].clone());
        let (tenant, Some(own_rack)) = (self.tenant(pod), rack(&placed.node)) else {
            return;
        };
        let mut members = world
            .pods()
            .filter(|other| is_live(other) && other.gang().as_ref() == Some(gang));
        let is_kept = match tenant.rule {
            Rule::None => true,
            Rule::OneRack | Rule::NearEachOther => members
                .all(|other| rack(other.occupies().unwrap()).is_none_or(|rack| rack == own_rack)),
            Rule::OneForEachHost => !here.iter().any(|other| tenant.workload.owns(other)),
            Rule::Volume => own_rack == "0",
        };
        assert!(
            is_kept,
            "{} on {} breaks {:?}",
            pod.key, placed.node, tenant.rule
        );
    }

    fn check_eviction(
        &self,
        world: &World,
        Eviction {
            gang, why, pods, ..
        }: &Eviction,
    ) {
        for pod in pods.iter().filter_map(|pod| world.pod(&pod.key.name)) {
            match why {
                // With Queues, an equal priority can have passed the gang.
                EvictionCause::Preemption(..) if queue_of(pod).is_some() => {
                    let mut members = world
                        .pods()
                        .filter(|member| member.gang().as_ref() == Some(gang));
                    assert!(
                        members
                            .all(|own| queue_of(own) != queue_of(pod)
                                || own.priority >= pod.priority),
                        "{gang} may not preempt {}",
                        pod.key
                    );
                }
                EvictionCause::Preemption(..) => {
                    let mut members = world
                        .pods()
                        .filter(|member| member.gang().as_ref() == Some(gang));
                    assert!(
                        members.all(|member| member.priority > pod.priority),
                        "{gang} may not preempt {}",
                        pod.key
                    );
                }
                EvictionCause::Recovery(_) => {
                    let has_a_cause = match self.tenant(pod).on_device_fault {
                        OnDeviceFault::Report => false,
                        OnDeviceFault::ReplaceMember => self.stricken.contains(&pod.uid),
                        OnDeviceFault::RestartGang => pods
                            .iter()
                            .any(|own| self.beside_a_fault.contains(&own.uid)),
                    };
                    assert!(
                        has_a_cause,
                        "{} is evicted for no fault of its gang's",
                        pod.key
                    );
                }
                EvictionCause::NodeLost => {
                    assert!(
                        pod.terminating() && self.orphans.contains(&pod.uid),
                        "{} is marked as failed",
                        pod.key
                    );
                }
                EvictionCause::RollBack => {
                    let has_asked =
                        self.tenant(pod).evicts_on_loss && self.bereaved.contains(&pod.uid);
                    assert!(
                        has_asked
                            || !self.were_whole.contains(&pod.uid)
                            || self.excused.contains(&pod.uid),
                        "{} of a whole gang is evicted",
                        pod.key
                    );
                }
            }
        }
    }

    /// Once every deadline has passed.
    pub fn check_no_gang_is_half_started(&mut self, world: &World) {
        self.look(world);
        for pod in world.pods().filter(|pod| is_live(pod)) {
            assert!(self.was_whole(pod), "{} runs without its gang", pod.key);
        }
        dra::checker::check_no_waiting_pod_holds_a_device(world);
    }
}

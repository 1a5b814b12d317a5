//! Random workloads and faults, with watches and replies that lag. After each step that changes the API server, a new
//! leader takes over a copy of it.

mod takeover;
mod tenants;

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::jiff::Timestamp;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{from_value, json};

use super::checker::{Checker, ROOM, Tenant};
use super::objects::{node, shared_gpus};
use super::workloads::Controller;
use super::world::{Kind, Object, World};
use super::{Delivery, Event, Settings, Simulation, dra, seeds};
use crate::api::names::resource::GPU;
use crate::api::recovery::OnDeviceFault;
use crate::scheduler::cache::pod::{PodEntry, PodPhase};
use crate::scheduler::effect::Write;
use crate::scheduler::gang::status::GroupWrite;
use crate::scheduler::offline;
use crate::scheduler::order::GangId;

const NODES: usize = 6;
const WHOLE_NODES: usize = 4;
const STEPS: usize = 1500;
const SETTINGS: Settings = Settings {
    asks_for_room: false,
    max_schedule_timeout_seconds: 20,
    reserve_after_seconds: 30,
    reserve_for_seconds: 90,
    preemption: true,
    bind_concurrency: 3,
    consolidation: false,
    on_device_fault: OnDeviceFault::Report,
    fault_grace_seconds: 10,
    max_recovering_percent: 30,
    usage_half_life_seconds: 600,
};
/// Longer than a start's deadline, and than the back-offs that follow it.
const LULL: Duration = Duration::from_secs(45);
/// Each with its guarantee and its limit, which leaves room for any one tenant and its surge pod.
const QUEUES: [(&str, u64, Option<u64>); 3] =
    [("a", 8, None), ("b", 6, Some(9)), ("c", 0, Some(8))];

/// What a run has beside the usual faults.
#[derive(Clone, Copy, PartialEq)]
enum Extra {
    Nothing,
    Queues,
    /// Every other seed has Queues too.
    DeviceFaults,
    /// Whole GPUs come through DRA. Every other seed has Queues too.
    Claims,
}

struct Run {
    has_device_faults: bool,
    has_claims: bool,
    simulation: Simulation,
    checker: Checker,
    late_writes: Vec<(GangId, GroupWrite)>,
    places_compared: usize,
    random: SmallRng,
}

/// Nodes 0 to 3 have whole GPUs, and the others shared ones. Odd nodes are in rack 1.
fn add_node(world: &mut World, number: usize) {
    let (name, [cpus, gpus, shares]) = (format!("n{number}"), ROOM);
    if number < WHOLE_NODES && world.names(Kind::DeviceClass).next().is_some() {
        world.put_node(node(&name, &format!("rack={}", number % 2), &[cpus]));
        return world.put_pool(&name, &dra::objects::gpus(gpus.1));
    }
    world.put_node(node(
        &name,
        &format!("rack={}", number % 2),
        &[cpus, if number < WHOLE_NODES { gpus } else { shares }],
    ));
    if number >= WHOLE_NODES {
        world.put(&name, Object::Devices(shared_gpus(2, |_| {}).into()));
    }
}

impl Run {
    fn new(seed: u64, extra: Extra) -> Self {
        let has_device_faults = extra == Extra::DeviceFaults;
        let has_claims = extra == Extra::Claims;
        let has_queues = extra == Extra::Queues || (extra != Extra::Nothing && seed % 2 == 1);
        let mut world = World::default();
        if has_claims {
            world.install_a_driver();
        }
        world.now = Timestamp::from_second(1_000_000).unwrap();
        (0..NODES).for_each(|number| add_node(&mut world, number));
        for number in (0..WHOLE_NODES).filter(|_| has_device_faults) {
            world.start_agent(&format!("n{number}"), 4);
        }
        let reach = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["0"]}]}]}});
        let claim = json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}, "spec": {"volumeName": "data"}});
        world.put(
            "data",
            Object::Volume(from_value(json!({"spec": {"nodeAffinity": reach}})).unwrap()),
        );
        world.put("data", Object::Claim(from_value(claim).unwrap()));
        for (name, guaranteed, limit) in QUEUES.into_iter().filter(|_| has_queues) {
            let quota = json!([{"resource": GPU, "guaranteed": guaranteed, "limit": limit}]);
            world.put_queue(name, json!({"namespaceSelector": {}, "quota": quota}));
        }
        Self {
            has_device_faults,
            has_claims,
            simulation: Simulation::new(world, SETTINGS),
            checker: Checker::default(),
            late_writes: Vec::new(),
            places_compared: 0,
            random: SmallRng::seed_from_u64(seed),
        }
    }

    fn some_pod(&mut self, is_wanted: impl Fn(&PodEntry) -> bool) -> Option<PodEntry> {
        let pods = self
            .simulation
            .world
            .pods()
            .filter(|pod| is_wanted(pod))
            .collect_vec();
        pods.choose(&mut self.random).map(|pod| (*pod).clone())
    }

    /// The kubelet starts or stops one pod, or the garbage collector deletes one whose node has gone.
    fn tend_a_pod(&mut self) -> bool {
        if (0..WHOLE_NODES).any(|number| self.simulation.world.admit_pods(&format!("n{number}"))) {
            return true;
        }
        let nodes: BTreeSet<String> = (0..NODES)
            .map(|number| format!("n{number}"))
            .filter(|name| self.simulation.world.node(name).is_some())
            .collect();
        let must_go = |pod: &PodEntry| {
            pod.terminating()
                || pod
                    .placed
                    .as_ref()
                    .is_some_and(|placed| !nodes.contains(&placed.node))
        };
        let Some(pod) = self.some_pod(|pod| {
            must_go(pod) || (pod.placed.is_some() && pod.phase == PodPhase::Pending)
        }) else {
            return false;
        };
        if pod.terminating() && pod.phase == PodPhase::Running {
            // Told to stop, it may exit with 0.
            self.simulation.world.set_phase(
                &pod.key.name,
                if self.random.random() {
                    "Succeeded"
                } else {
                    "Failed"
                },
            );
        } else if must_go(&pod) {
            self.simulation.world.remove(Kind::Pod, &pod.key.name);
        } else {
            self.simulation.world.set_phase(&pod.key.name, "Running");
        }
        true
    }

    /// A member gets its work done only once its gang has started.
    fn succeed(&mut self, pod: &PodEntry) {
        if self.checker.was_whole(pod) {
            let tenant = self
                .checker
                .tenants
                .iter_mut()
                .find(|tenant| tenant.workload.owns(pod))
                .unwrap();
            tenant.workload.succeed(&mut self.simulation.world, pod);
        }
    }

    fn cause_a_fault(&mut self) {
        let (number, pod) = (self.random.random_range(0..NODES), self.some_pod(|_| true));
        let (name, world) = (format!("n{number}"), &mut self.simulation.world);
        match (self.random.random_range(0..14), pod) {
            (0, Some(pod)) => world.delete_pod(&pod.key.name),
            (1, Some(pod)) if pod.placed.is_some() && pod.is_active() => {
                world.set_phase(&pod.key.name, "Failed");
            }
            (2, Some(pod)) if pod.owner.is_some() => {
                world.delete_group(&pod.gang().unwrap().key().name);
            }
            (3, _) => world.remove(Kind::Node, &name),
            (4, _) => world.change_node(&name, |node| {
                node.spec.get_or_insert_default().unschedulable = Some(true);
            }),
            // A kubelet that starts deletes its node's slices.
            (5, _) if self.has_claims => world.remove(Kind::Slice, &name),
            (5, _) if number < WHOLE_NODES => world.change_node(&name, |node| {
                node.status
                    .get_or_insert_default()
                    .allocatable
                    .get_or_insert_default()
                    .insert(GPU.into(), Quantity("3".into()));
            }),
            (6, _) => _ = self.simulation.refused.insert(name),
            (7, _) => self.replace_the_leader(),
            (8, _) => world.relist(),
            // The leader is paused, for less than its Lease.
            (9, _) => world.now += Duration::from_secs(10),
            _ => {
                add_node(world, number);
                self.simulation.refused.remove(&name);
            }
        }
    }

    /// A GPU fails for good or perhaps only for a time, or is mended.
    fn change_a_gpu(&mut self) {
        let node = format!("n{}", self.random.random_range(0..WHOLE_NODES));
        let reason = *[Some("Xid79"), Some("Xid74"), None]
            .choose(&mut self.random)
            .unwrap();
        let gpu = self.random.random_range(0..2);
        self.simulation.world.set_fault(&node, gpu, reason);
    }

    /// The statuses that the old leader had on their way can still arrive, as when it was paused past its Lease.
    fn replace_the_leader(&mut self) {
        for write in self.simulation.writes.drain(..) {
            if let Write::Group { gang, write } = write {
                self.late_writes.push((gang, write));
            }
        }
        self.simulation.restart();
    }

    fn step(&mut self) {
        let (simulation, random) = (&mut self.simulation, &mut self.random);
        match random.random_range(0..200) {
            0..3 if self.has_device_faults => self.change_a_gpu(),
            0..16 if self.has_claims => {
                while simulation.world.tend_claims() && random.random_bool(0.7) {}
            }
            0..70 => simulation
                .world
                .lagging()
                .choose(random)
                .into_iter()
                .for_each(|kind| simulation.tell(*kind)),
            70..72 if let Some((gang, write)) = self.late_writes.pop() => {
                simulation.world.write_group(&gang.key().name, write);
            }
            70..110 if !simulation.writes.is_empty() => {
                let write = simulation
                    .writes
                    .remove(random.random_range(0..simulation.writes.len()))
                    .unwrap();
                self.checker.check_write(&simulation.world, &write);
                let delivery = match random.random_range(0..20) {
                    0 => Delivery::Outage,
                    1 | 2 => Delivery::ReplyLost,
                    _ => Delivery::Answered,
                };
                simulation.execute(write, delivery);
            }
            110..150 => simulation
                .outcomes
                .pop_front()
                .into_iter()
                .for_each(|outcome| simulation.handle(Event::Outcome(outcome))),
            150..172 => {
                let mut tenants = self.checker.tenants.iter_mut().collect_vec();
                let first = random.random_range(0..tenants.len().max(1));
                tenants.rotate_left(first);
                tenants
                    .iter_mut()
                    .any(|tenant| tenant.workload.sync(&mut simulation.world));
            }
            172..184 => _ = self.tend_a_pod(),
            184..189 => self
                .some_pod(|pod| pod.is_active() && pod.phase == PodPhase::Running)
                .iter()
                .for_each(|pod| self.succeed(pod)),
            189..192 => self.cause_a_fault(),
            192..194 if self.checker.tenants.len() < 12 => self.add_tenant(),
            194 => {
                let revisions = self
                    .checker
                    .tenants
                    .iter_mut()
                    .filter(|tenant| !tenant.workload.is_rolling())
                    .find_map(|tenant| match &mut tenant.workload.controller {
                        Controller::Deployment(revisions) if revisions.len() < 3 => Some(revisions),
                        _ => None,
                    });
                if let Some(revisions) = revisions {
                    revisions.push(0);
                }
            }
            195..199 => simulation.world.now += Duration::from_millis(random.random_range(0..1500)),
            199 if random.random_bool(0.5) => self.lull(),
            _ => {}
        }
        self.checker.look(&self.simulation.world);
        self.simulation.handle(Event::Tick);
    }

    /// Nothing happens for a while, but what the core does.
    fn lull(&mut self) {
        let end = self.simulation.world.now + LULL;
        self.simulation
            .run_until(end, |world, write| self.checker.check_write(world, write));
        self.checker
            .check_no_gang_is_half_started(&self.simulation.world);

        let (core, now) = (&self.simulation.core, self.simulation.world.now);
        for gang in core.cache().gangs().filter(|gang| {
            core.record(gang)
                .is_some_and(|record| record.failures == 0 && record.backoff_until <= now)
        }) {
            assert!(
                !offline::plan(core.cache(), gang, false).is_ok_and(|plan| !plan.places.is_empty()),
                "{gang} could start, and is left asleep"
            );
        }
    }

    /// With the faults mended, and the other workloads deleted once they have settled, every Job runs to its end.
    fn drain(&mut self) {
        self.simulation.refused.clear();
        (0..NODES).for_each(|number| add_node(&mut self.simulation.world, number));
        for (number, gpu) in (0..WHOLE_NODES)
            .cartesian_product(0..2)
            .filter(|_| self.has_device_faults)
        {
            self.simulation
                .world
                .set_fault(&format!("n{number}"), gpu, None);
        }
        for _ in 0..60 {
            while self
                .checker
                .tenants
                .iter_mut()
                .any(|tenant| tenant.workload.sync(&mut self.simulation.world))
                || self.tend_a_pod()
                || self.simulation.world.tend_claims()
            {
                self.checker.look(&self.simulation.world);
            }
            self.lull();
            for pod in self
                .simulation
                .world
                .pods()
                .filter(|pod| pod.is_active() && pod.phase == PodPhase::Running)
                .cloned()
                .collect_vec()
            {
                self.succeed(&pod);
            }
            let is_job =
                |tenant: &Tenant| matches!(tenant.workload.controller, Controller::Job { .. });
            if let Some(tenant) = self
                .checker
                .tenants
                .iter_mut()
                .find(|tenant| !is_job(tenant) && tenant.workload.size > 0)
            {
                (tenant.workload.size, tenant.workload.controller) = (0, Controller::Other);
                for pod in self
                    .simulation
                    .world
                    .pods()
                    .filter(|pod| tenant.workload.owns(pod))
                    .cloned()
                    .collect_vec()
                {
                    self.simulation.world.delete_pod(&pod.key.name);
                }
            }
            if self
                .checker
                .tenants
                .iter()
                .all(|tenant| tenant.workload.wanted() == 0)
            {
                return;
            }
        }
        panic!("a Job does not end");
    }
}

/// Shows what led to a failure.
impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.simulation.log.join("; "));
            for pod in self.simulation.world.pods() {
                let reason = pod
                    .unbound
                    .as_ref()
                    .and_then(|unbound| unbound.report.message.as_ref());
                eprintln!(
                    "{} {:?} {:?} {:?} {reason:?}",
                    pod.key, pod.phase, pod.deletion, pod.placed
                );
            }
        }
    }
}

#[test]
fn the_invariants_hold_under_faults_and_after_a_restart_at_any_point() {
    run_the_seeds(Extra::Nothing);
}

#[test]
fn the_invariants_hold_with_queues() {
    run_the_seeds(Extra::Queues);
}

#[test]
fn the_invariants_hold_while_gangs_recover_from_device_faults() {
    run_the_seeds(Extra::DeviceFaults);
}

#[test]
fn the_invariants_hold_with_resource_claims() {
    run_the_seeds(Extra::Claims);
}

fn run_the_seeds(extra: Extra) {
    let (mut log, mut places_compared) = (Vec::new(), 0);
    for seed in seeds() {
        eprintln!("seed {seed}");
        let (mut run, mut version, mut compared_at) = (Run::new(seed, extra), 0, 0);
        (0..3).for_each(|_| run.add_tenant());
        for _ in 0..STEPS {
            run.step();
            if std::mem::replace(&mut version, run.simulation.world.version) != version {
                run.check_a_takeover();
            }
            if compared_at != version && run.simulation.world.lagging().is_empty() {
                compared_at = version;
                run.check_the_order_after_a_takeover();
            }
        }
        run.drain();
        places_compared += run.places_compared;
        log.append(&mut run.simulation.log);
    }
    assert!(places_compared > 0, "no seed has a queue to compare");
    // A start is rolled back in the same way in all of them, and in few seeds.
    let special = match extra {
        Extra::Nothing => "roll back",
        Extra::Queues => "preempt",
        Extra::DeviceFaults => "recover",
        Extra::Claims => "release",
    };
    for verb in ["bind", "preempt", special] {
        assert!(
            log.iter().any(|line| line.starts_with(verb)),
            "no seed comes to {verb}"
        );
    }
}

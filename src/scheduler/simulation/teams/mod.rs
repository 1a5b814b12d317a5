//! A small cluster with Queues, whose Jobs get new pods for those that are evicted.

mod backfill_cases;
mod closed_node_cases;
mod consolidation_cases;
mod fault_cases;
mod quota_cases;
mod reclaim_cases;
mod report_cases;
mod share_cases;

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::objects::{NewPod, node, pod};
use super::scene::NOTHING;
use super::workloads::{Controller, Workload};
use super::world::{Kind, Object, World};
use super::{Settings, Simulation, quota_checker};
use crate::api::names::resource::GPU;
use crate::api::names::{annotation, label};
use crate::api::pod_group::PodGroupStatus;
use crate::scheduler::cache::pod::{PodEntry, PodPhase};

/// How long an evicted pod takes to stop.
const GRACE: Duration = Duration::from_secs(2);

/// A Job of so many pods with so many GPUs each. It is in the queue that its name's first letter names.
fn job(name: &str, pods: usize, gpus: u64) -> Workload {
    let template = pod(name).asks(GPU, gpus).label(label::QUEUE, &name[..1]);
    Workload {
        name: name.into(),
        template: template.annotate(annotation::MIN_MEMBER, "all"),
        size: pods,
        min: pods,
        controller: Controller::Job {
            completions: pods,
            indexed: false,
            succeeded: BTreeSet::new(),
        },
        made: 0,
    }
}

/// `a1`, `a2`, ... of one pod each.
fn jobs(queue: &str, numbers: std::ops::RangeInclusive<usize>, gpus: u64) -> Vec<Workload> {
    numbers
        .map(|number| job(&format!("{queue}{number}"), 1, gpus))
        .collect()
}

impl Workload {
    fn edit(self, change: impl FnOnce(NewPod) -> NewPod) -> Self {
        Self {
            template: change(self.template),
            ..self
        }
    }

    fn declares(self, seconds: u32) -> Self {
        self.edit(|pod| pod.annotate(annotation::MAX_RUN_SECONDS, &seconds.to_string()))
    }

    fn pinned(self) -> Self {
        self.edit(|pod| pod.annotate(annotation::PREEMPTIBLE, "false"))
    }

    fn priority(self, priority: i32) -> Self {
        self.edit(|pod| pod.priority(priority))
    }

    fn on(self, node: &str) -> Self {
        self.edit(|pod| pod.set("spec.nodeSelector.host", node))
    }
}

fn guarantee(gpus: u64) -> Value {
    json!({"quota": [{"resource": GPU, "guaranteed": gpus}]})
}

fn limit(gpus: u64) -> Value {
    json!({"quota": [{"resource": GPU, "limit": gpus}]})
}

fn with(mut spec: Value, field: &str, value: impl Into<Value>) -> Value {
    spec[field] = value.into();
    spec
}

struct Teams {
    simulation: Simulation,
    jobs: Vec<Workload>,
}

impl Teams {
    /// Nodes `n0`, `n1`, ... with so many GPUs.
    fn new(gpus: &[u64]) -> Self {
        Self::with_settings(gpus, Settings::default())
    }

    fn with_settings(gpus: &[u64], settings: Settings) -> Self {
        let mut world = World::default();
        for (number, gpus) in gpus.iter().enumerate() {
            world.put_node(node(
                &format!("n{number}"),
                "rack=r",
                &[("cpu", 64), (GPU, *gpus)],
            ));
        }
        Self {
            simulation: Simulation::new(world, settings),
            jobs: Vec::new(),
        }
    }

    fn world(&mut self) -> &mut World {
        &mut self.simulation.world
    }

    /// It is open to every namespace, unless the spec says otherwise.
    fn queue(&mut self, name: &str, mut spec: Value) -> &mut Self {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("namespaceSelector").or_insert(json!({}));
        self.world().put_queue(name, spec);
        self
    }

    /// Queues `a`, `b`, ... with these guarantees.
    fn guarantees(mut self, gpus: &[u64]) -> Self {
        for (name, gpus) in ('a'..).zip(gpus) {
            self.queue(&name.to_string(), guarantee(*gpus));
        }
        self
    }

    /// A budget that lets none of the Job's pods go, or so many.
    fn budget(&mut self, job: &str, allowed: u32) {
        let spec = json!({"selector": {"matchLabels": {"app": job}}});
        let budget = json!({"spec": spec, "status": {"disruptionsAllowed": allowed}});
        self.world()
            .put(job, Object::Budget(from_value(budget).unwrap()));
    }

    /// Submits the Jobs a second apart, and returns what happens until ten seconds after the last.
    fn submit(&mut self, jobs: impl IntoIterator<Item = Workload>) -> String {
        for job in jobs {
            self.jobs.push(job);
            self.second();
        }
        self.wait(9)
    }

    fn pods_of(&self, job: &str) -> Vec<PodEntry> {
        let pods = self.simulation.world.pods();
        pods.filter(|pod| pod.labels["app"] == job)
            .cloned()
            .collect()
    }

    /// Deletes the Jobs, and returns what happens in the next ten seconds.
    fn end(&mut self, jobs: &[&str]) -> String {
        self.jobs.retain(|own| !jobs.contains(&own.name.as_str()));
        for pod in jobs.iter().flat_map(|job| self.pods_of(job)).collect_vec() {
            self.world().remove(Kind::Pod, &pod.key.name);
        }
        self.wait(10)
    }

    /// The starts and evictions of the next seconds, such as `evict a1, start b1`.
    fn wait(&mut self, seconds: u32) -> String {
        let end = self.now() + Duration::from_secs(seconds.into());
        while self.now() < end {
            let version = self.world().version;
            self.second();
            // Until the core's next deadline, only a pod that is stopping would change anything.
            if self.world().version == version && !self.world().pods().any(PodEntry::terminating) {
                let next = self.simulation.core.next_tick().unwrap_or(end).min(end);
                let idle = next.duration_since(self.now()).as_secs().max(1) - 1;
                self.world().now += Duration::from_secs(idle.unsigned_abs());
            }
        }
        let job_of = |pod: &str| pod.split('-').next().unwrap_or_default().to_owned();
        let events = self
            .simulation
            .log
            .drain(..)
            .map(|line| match line.split_once(' ') {
                Some(("bind", pod)) => format!("start {}", job_of(pod)),
                Some(("preempt", pods)) => {
                    format!("evict {}", pods.split(' ').map(job_of).dedup().join(" "))
                }
                Some(("recover", pods)) => format!("recover {}", job_of(pods)),
                _ => line,
            });
        events.dedup().join(", ")
    }

    fn second(&mut self) {
        let world = &mut self.simulation.world;
        for pod in world.pods().cloned().collect_vec() {
            if pod.deletion.is_some_and(|time| time + GRACE <= world.now) {
                world.remove(Kind::Pod, &pod.key.name);
            } else if pod.placed.is_some() && pod.phase == PodPhase::Pending {
                world.set_phase(&pod.key.name, "Running");
            }
        }
        for node in self.simulation.core.cache().nodes_by_name() {
            world.admit_pods(node.name());
        }
        while self.jobs.iter_mut().any(|job| job.sync(world)) {}
        let (end, may_move) = (
            world.now + Duration::from_secs(1),
            self.simulation.settings.consolidation,
        );
        self.simulation.run_until(end, |world, write| {
            quota_checker::check_limit(world, write, |_| true);
            if !may_move {
                quota_checker::check_guarantees(world, write);
            }
        });
    }

    fn now(&self) -> Timestamp {
        self.simulation.world.now
    }

    /// How many GPUs the Jobs whose names begin so have on nodes.
    fn gpus_of(&self, prefix: &str) -> u64 {
        let pods = self.simulation.world.pods();
        let own = pods.filter(|pod| {
            pod.key.name.starts_with(prefix) && pod.is_active() && pod.placed.is_some()
        });
        own.map(|pod| pod.requests.total.get(GPU)).sum()
    }

    /// What the Job's waiting pods are told, as `Reason: message`.
    fn told(&self, job: &str) -> String {
        let pods = self.pods_of(job);
        let report = &pods
            .iter()
            .find_map(|pod| pod.unbound.as_ref())
            .unwrap()
            .report;
        [&report.reason, &report.message]
            .into_iter()
            .flatten()
            .join(": ")
    }

    fn assert_told(&self, job: &str, beginning: &str) {
        let told = self.told(job);
        assert!(told.starts_with(beginning), "{job} is told {told:?}");
    }

    fn status(&self, job: &str) -> PodGroupStatus {
        let gang = self.pods_of(job)[0].gang().unwrap();
        let group = self.simulation.world.group(&gang.key().name).unwrap();
        group.status.clone().unwrap()
    }

    fn queue_status(&self, queue: &str) -> Value {
        json!(self.simulation.world.queue(queue).unwrap().status)
    }

    /// A gang that found no room to reserve looks again from time to time.
    fn assert_idle_for(&mut self, seconds: u32) {
        let before = self.simulation.core.totals().cycles;
        assert_eq!(self.wait(seconds), NOTHING);
        let turns = self.simulation.core.totals().cycles - before;
        let retry = self.simulation.settings.reserve_after_seconds.max(10);
        let most = self.jobs.len() as u64 * u64::from(seconds / retry + 1);
        assert!(turns <= most, "the gangs have {turns} turns at rest");
    }

    /// Nothing starts, is evicted or is written for an hour, nor after a new leader has taken over.
    fn assert_at_rest(&mut self) {
        assert_eq!(self.wait(400), NOTHING);
        let version = self.world().version;
        self.assert_idle_for(3600);
        assert_eq!(
            self.world().version,
            version,
            "something is written at rest"
        );
        self.simulation.restart();
        assert_eq!(self.wait(60), NOTHING);
    }
}

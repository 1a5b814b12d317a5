//! The core against a model of the API server, on a clock that the test moves.

mod agents;
mod checker;
mod dra;
mod frameworks;
mod lifecycle_cases;
pub mod objects;
mod owner_cases;
mod preemption_cases;
mod queue_cases;
mod quota_checker;
mod scene;
mod seeded;
mod stage_cases;
mod stage_progress_cases;
mod teams;
mod wake_cases;
mod workloads;
mod world;

use std::collections::{BTreeSet, VecDeque};

use itertools::Itertools;
use k8s_openapi::api::core::v1::PodCondition;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use self::world::{Kind, World};
use super::core::{Core, Event};
use super::effect::{
    BindError, Binding, Effect, EvictError, Eviction, EvictionCause, Outcome, Write,
};
use super::{Settings, selectors};
use crate::api::condition::Reason;

/// No state of these small clusters takes so many steps to come to rest.
const MOST_STEPS: usize = 100_000;

/// `OARLOCK_SIMULATION_SEEDS=10..500` runs other seeds.
fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("OARLOCK_SIMULATION_SEEDS").unwrap_or_else(|_| "0..4".into());
    let (first, end) = seeds.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

/// What becomes of a write.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Answered,
    /// It has no effect.
    Outage,
    /// It takes effect, and seems to fail. For a Binding the executor finds out the truth, so the core sees a success.
    ReplyLost,
}

struct Simulation {
    world: World,
    core: Core,
    settings: Settings,
    /// Sent, and not yet at the API server.
    writes: VecDeque<Write>,
    /// The replies that are on their way back.
    outcomes: VecDeque<Outcome>,
    /// An admission policy refuses every Binding to these nodes, or of these pods, and every write to these claims.
    refused: BTreeSet<String>,
    /// The Bindings, evictions and writes to claims that have taken effect.
    log: Vec<String>,
}

impl Simulation {
    fn new(world: World, settings: Settings) -> Self {
        let mut simulation = Self {
            world,
            core: Core::new(settings, 0),
            settings,
            writes: VecDeque::new(),
            outcomes: VecDeque::new(),
            refused: BTreeSet::new(),
            log: Vec::new(),
        };
        simulation.restart();
        simulation
    }

    /// The leader dies with whatever it had on its way, and another takes over.
    fn restart(&mut self) {
        self.core = Core::new(self.settings, self.world.version << 32);
        self.writes.clear();
        self.outcomes.clear();
        for (key, update) in self.world.list() {
            self.handle(Event::Watch(key, update));
        }
        self.handle(Event::Synced);
    }

    fn handle(&mut self, event: Event) {
        for effect in self.core.handle(event, self.world.now) {
            if let Effect::Write(write) = effect {
                self.writes.push_back(write);
            }
        }
    }

    fn tell(&mut self, kind: Kind) {
        if let Some((key, update)) = self.world.tell(kind) {
            self.handle(Event::Watch(key, update));
        }
    }

    fn catch_up(&mut self) {
        for kind in self.world.lagging() {
            while let Some((key, update)) = self.world.tell(kind) {
                self.handle(Event::Watch(key, update));
            }
        }
    }

    /// Lets all that is on its way arrive, and moves the clock from deadline to deadline up to `end`. `inspect` sees
    /// each write before it takes effect.
    fn run_until(&mut self, end: Timestamp, mut inspect: impl FnMut(&World, &Write)) {
        for _ in 0..MOST_STEPS {
            self.catch_up();
            while let Some(outcome) = self.outcomes.pop_front() {
                self.handle(Event::Outcome(outcome));
            }
            self.handle(Event::Tick);
            if self.writes.is_empty() {
                match self.core.next_tick().filter(|time| *time <= end) {
                    Some(time) => self.world.now = self.world.now.max(time),
                    None => return self.world.now = end,
                }
            }
            while let Some(write) = self.writes.pop_front() {
                inspect(&self.world, &write);
                self.execute(write, Delivery::Answered);
            }
        }
        panic!("the core does not come to rest");
    }

    /// Lets only so many writes take effect, while the clock moves on a little for each.
    fn deliver_writes(&mut self, count: usize) {
        for _ in 0..count {
            self.catch_up();
            self.world.now += std::time::Duration::from_millis(10);
            self.handle(Event::Tick);
            if let Some(write) = self.writes.pop_front() {
                self.execute(write, Delivery::Answered);
            }
            if let Some(outcome) = self.outcomes.pop_front() {
                self.handle(Event::Outcome(outcome));
            }
        }
    }

    /// Answers the writes that are on their way, while the watches tell nothing.
    fn answer_all(&mut self) {
        while let Some(write) = self.writes.pop_front() {
            self.execute(write, Delivery::Answered);
        }
        while let Some(outcome) = self.outcomes.pop_front() {
            self.handle(Event::Outcome(outcome));
        }
    }

    fn execute(&mut self, write: Write, delivery: Delivery) {
        let outage = delivery == Delivery::Outage;
        let outcome = match write {
            Write::Bind(binding) => Outcome::Bound {
                result: self.bind(&binding, outage),
                gang: binding.gang,
                index: binding.index,
            },
            Write::Evict(eviction) => {
                let result = self.evict(&eviction, delivery);
                Outcome::Evicted {
                    gang: eviction.gang,
                    evicted: if result.is_ok() {
                        eviction.pods
                    } else {
                        Vec::new()
                    },
                    result,
                }
            }
            Write::BindClaims { gang, claims } => {
                for binding in claims {
                    self.log.push(format!("claim {}", binding.claim.name));
                    self.world.bind_claim(binding);
                }
                Outcome::ClaimsBound {
                    gang,
                    result: Ok(()),
                }
            }
            Write::Claim(gang, write) => self.write_claim(gang, &write, delivery),
            Write::ReleaseClaims { gang, claims } => self.release_claims(gang, &claims, delivery),
            Write::Evaluate(evaluation) => {
                let verdicts = selectors::evaluate(&evaluation);
                Outcome::Evaluated(evaluation, verdicts)
            }
            Write::Group { gang, write } => {
                if !outage {
                    self.world.write_group(&gang.key().name, write);
                }
                Outcome::GroupWritten {
                    gang,
                    crd_is_old: false,
                }
            }
            Write::Queue(queue) => {
                if !outage {
                    self.world.write_queue(&queue);
                }
                Outcome::QueueWritten {
                    name: queue.name_any(),
                    failed: delivery != Delivery::Answered,
                }
            }
            Write::Report { gang, pods, cause } => {
                let told = PodCondition {
                    type_: "PodScheduled".into(),
                    reason: Some(cause.reason.name()),
                    message: Some(cause.message),
                    ..PodCondition::default()
                };
                for (key, ..) in pods.iter().filter(|_| !outage) {
                    self.world.change_pod(&key.name, |pod| {
                        pod.status.get_or_insert_default().conditions = Some(vec![told.clone()]);
                    });
                }
                Outcome::Reported {
                    gang,
                    failed: delivery != Delivery::Answered,
                }
            }
        };
        self.outcomes.push_back(outcome);
    }

    fn bind(&mut self, binding: &Binding, outage: bool) -> Result<(), BindError> {
        let (name, node) = (&binding.pod.key.name, &binding.placed.node);
        let is_refused = self.refused.contains(name) || self.refused.contains(node);
        if outage || is_refused || !self.world.can_bind(name) {
            return Err(BindError {
                cause: Reason::BindFailed.because("refused"),
                refused_node: is_refused.then(|| node.clone()),
            });
        }
        if !binding.dry_run {
            self.world.bind(binding);
            self.log.push(format!("bind {name}@{node}"));
        }
        Ok(())
    }

    fn evict(
        &mut self,
        Eviction { why, pods, .. }: &Eviction,
        delivery: Delivery,
    ) -> Result<(), EvictError> {
        let outage = delivery == Delivery::Outage;
        let mut verb = match why {
            EvictionCause::Recovery(_) => "recover",
            EvictionCause::NodeLost => "fail",
            _ => "roll back",
        };
        if let EvictionCause::Preemption(bindings, _) = why {
            verb = "preempt";
            for binding in bindings {
                self.bind(binding, outage).map_err(EvictError::Binding)?;
            }
        }
        let failure = EvictError::Refused {
            pods: pods.clone(),
            cause: Reason::EvictionRefused.because("refused"),
        };
        if outage {
            return Err(failure);
        }
        for pod in pods {
            if matches!(why, EvictionCause::NodeLost) {
                self.world.set_phase(&pod.key.name, "Failed");
            } else {
                self.world.delete_pod(&pod.key.name);
            }
        }
        self.log.push(format!(
            "{verb} {}",
            pods.iter().map(|pod| &pod.key.name).sorted().join(" ")
        ));
        if delivery == Delivery::ReplyLost {
            Err(failure)
        } else {
            Ok(())
        }
    }
}

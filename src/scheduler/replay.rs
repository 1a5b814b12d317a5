//! The core on a clock that its caller moves, for replaying a trace. Every write succeeds at once.

use std::collections::VecDeque;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::Settings;
use super::cache::Update;
use super::cache::pod::{Placed, PodEntry};
use super::core::{Core, Event};
use super::effect::{Effect, Outcome, Write};
use super::gang::status::{GroupWrite, derived_group};
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
use crate::api::workload::DeviceAssignment;

/// What the core has done, up to the time at which it first changed where pods run.
#[derive(Default, Serialize)]
pub struct Progress {
    now: Timestamp,
    /// Each pod with its node and its GPUs.
    bound: Vec<(String, String, DeviceAssignment)>,
    evicted: Vec<String>,
    /// The first pod of each gang that has been told when it will start.
    expected: Vec<(String, Timestamp)>,
}

pub struct Replay {
    core: Core,
    writes: VecDeque<Write>,
    progress: Progress,
    version: u64,
}

impl Replay {
    pub fn new(settings: Settings) -> Self {
        let mut replay = Self {
            core: Core::new(settings, 0),
            writes: VecDeque::new(),
            progress: Progress::default(),
            version: 0,
        };
        replay.handle(Event::Synced);
        replay
    }

    pub fn skip_reports(&mut self) {
        self.core.skip_reports();
    }

    pub fn tell(&mut self, key: Key, update: Update) {
        self.handle(Event::Watch(key, update));
    }

    fn handle(&mut self, event: Event) {
        for effect in self.core.handle(event, self.progress.now) {
            if let Effect::Write(write) = effect {
                self.writes.push_back(write);
            }
        }
    }

    /// Stops early after an eviction, and before the clock moves on from a Binding.
    pub fn run_until(&mut self, end: Timestamp) -> Progress {
        while self.progress.evicted.is_empty() {
            self.handle(Event::Tick);
            if self.writes.is_empty() {
                let (now, next) = (
                    self.progress.now,
                    self.core.next_tick().unwrap_or(Timestamp::MAX),
                );
                if next > now && (now >= end || !self.progress.bound.is_empty()) {
                    break;
                }
                self.progress.now = next.min(end).max(now);
            }
            while let Some(write) = self.writes.pop_front() {
                let outcome = self.accept(write);
                self.handle(Event::Outcome(outcome));
            }
        }
        let next = Progress {
            now: self.progress.now,
            ..Progress::default()
        };
        std::mem::replace(&mut self.progress, next)
    }

    fn change_pod(&mut self, key: &Key, change: impl FnOnce(&mut PodEntry)) {
        if let Some(mut pod) = self.core.cache().pod(key).cloned() {
            change(&mut pod);
            self.tell(key.clone(), Update::Pod(Some(Box::new(pod))));
        }
    }

    fn accept(&mut self, write: Write) -> Outcome {
        match write {
            Write::Bind(binding) => {
                let (key, node) = (&binding.pod.key, binding.placed.node.clone());
                let bound_at = Timestamp::from_second(self.progress.now.as_second()).ok();
                self.progress
                    .bound
                    .push((key.name.clone(), node, binding.placed.gpus.clone()));
                self.change_pod(key, |pod| {
                    pod.movable = pod.constraints().cloned();
                    (pod.unbound, pod.bound_at) = (None, bound_at);
                    pod.placed = Some(Placed {
                        assumed: false,
                        ..binding.placed
                    });
                });
                Outcome::Bound {
                    gang: binding.gang,
                    index: binding.index,
                    result: Ok(()),
                }
            }
            Write::Evict(eviction) => {
                self.progress
                    .evicted
                    .extend(eviction.pods.iter().map(|pod| pod.key.name.clone()));
                Outcome::Evicted {
                    gang: eviction.gang,
                    evicted: eviction.pods,
                    result: Ok(()),
                }
            }
            Write::BindClaims { gang, .. } => Outcome::ClaimsBound {
                gang,
                result: Ok(()),
            },
            // A trace has no resource claims.
            Write::Claim(gang, _) => Outcome::ClaimWritten {
                gang,
                claim: None,
                result: Ok(()),
            },
            Write::ReleaseClaims { gang, .. } => Outcome::ClaimsReleased {
                gang,
                claims: Vec::new(),
                result: Ok(()),
            },
            Write::Evaluate(evaluation) => {
                let verdicts = super::selectors::evaluate(&evaluation);
                Outcome::Evaluated(evaluation, verdicts)
            }
            Write::Group { gang, write } => {
                let group = self.written(gang.key(), write);
                let status = group.as_ref().and_then(|group| group.status.as_ref());
                let first = self
                    .core
                    .cache()
                    .members(&gang)
                    .next()
                    .map(|pod| self.core.cache()[pod].key.name.clone());
                self.progress
                    .expected
                    .extend(first.zip(status.and_then(|own| Some(own.expected_start.as_ref()?.0))));
                self.tell(gang.key().clone(), Update::Group(group.map(Arc::new)));
                Outcome::GroupWritten {
                    gang,
                    crd_is_old: false,
                }
            }
            Write::Queue(queue) => {
                let key = Key::of(&queue.metadata);
                self.tell(key.clone(), Update::Queue(Some(queue.into())));
                Outcome::QueueWritten {
                    name: key.name,
                    failed: false,
                }
            }
            Write::Report { gang, pods, cause } => {
                for (key, ..) in pods {
                    self.change_pod(&key, |pod| {
                        if let Some(unbound) = &mut pod.unbound {
                            unbound.report.reason = Some(cause.reason.name());
                            unbound.report.message = Some(cause.message.clone());
                        }
                    });
                }
                Outcome::Reported {
                    gang,
                    failed: false,
                }
            }
        }
    }

    /// `None` for a PodGroup that has gone.
    fn written(&mut self, key: &Key, write: GroupWrite) -> Option<PodGroup> {
        let mut group = match write {
            GroupWrite::Create(spec) => derived_group(&key.name, *spec),
            GroupWrite::Spec(group) | GroupWrite::Status(group) => *group,
            GroupWrite::Finalizer(..) | GroupWrite::Delete(_) | GroupWrite::Source(_) => {
                return None;
            }
        };
        self.version += 1;
        group.metadata.resource_version = Some(self.version.to_string());
        Some(group)
    }
}

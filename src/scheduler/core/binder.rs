//! The Bindings that wait to be sent. At most `--bind-concurrency` are on their way, and each is checked again as it goes.
//! A gang's resource claims are all written before its first Binding, and share that limit.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use crate::api::condition::Cause;
use crate::model::dra::status::Readiness;
use crate::scheduler::cache::dra::{ClaimPlan, ClaimWrite};
use crate::scheduler::cache::pod::{Placed, PodRef};
use crate::scheduler::cache::{Cache, When};
use crate::scheduler::effect::{BindError, Binding, Write};
use crate::scheduler::order::{GangId, QueueOrder};
use crate::scheduler::place::{PlacementRequest, Txn};
use crate::scheduler::settings::after;
use crate::timers;

pub struct PlannedBinding {
    pub pod: PodRef,
    pub placed: Placed,
    /// The gang's topology labels, as the node had them.
    pub topology: Vec<(String, Option<String>)>,
}

/// One plan's Bindings, which the cache has assumed.
pub struct Start {
    pub bindings: Vec<PlannedBinding>,
    /// The first so many make the gang whole. The others go once those are bound.
    pub need: usize,
    pub planned_at: Timestamp,
    phase: Phase,
    /// A gang whose last try failed gets only a part of the connections, as its calls may be the slow kind.
    is_suspect: bool,
    rank: Rank,
    /// The cache has changed since the plan.
    is_dated: bool,
    sent: usize,
    unanswered: usize,
    /// Those that were sent before the last needed one were all still there then.
    was_intact: bool,
    pub ending: Option<Ending>,
}

enum Phase {
    /// Its last try failed, so nothing is written unless the API server would accept all its Bindings.
    DryRun,
    /// With the writes that are still to be sent, once they have been worked out.
    Claims(Option<Vec<ClaimWrite>>),
    Bindings,
}

/// Why a start sends no more.
pub enum Ending {
    Failed(BindError),
    /// A member no longer fits where it was planned.
    Outdated,
    /// Its claims are allocated, and some device is not ready yet.
    AwaitsDevices,
}

/// Less goes first: by urgency, and then in the order of planning.
type Rank = (Urgency, u64);
type Urgency = (Reverse<bool>, Reverse<i32>);

fn urgency(order: &QueueOrder) -> Urgency {
    (order.half_started, order.priority)
}

impl Start {
    fn can_send(&self, window: usize) -> bool {
        let awaits_answers = match &self.phase {
            Phase::DryRun => false,
            Phase::Claims(left) => left.as_ref().is_some_and(Vec::is_empty),
            Phase::Bindings => self.sent == self.need && self.unanswered > 0,
        };
        !self.has_sent_all()
            && !awaits_answers
            && (!self.is_suspect || self.unanswered < window.div_ceil(4))
    }

    fn has_sent_all(&self) -> bool {
        self.ending.is_some() || self.sent == self.bindings.len()
    }

    /// The next call. `None` when the start has only moved on to its next phase.
    fn next_write(&mut self, gang: &GangId, cache: &mut Cache) -> Result<Option<Write>, Ending> {
        if let Phase::Claims(Some(left)) = &mut self.phase {
            return Ok(left
                .pop()
                .map(|write| Write::Claim(gang.clone(), write.into())));
        }
        self.check_again(gang, cache)?;
        if let Phase::Claims(_) = self.phase {
            let pods = self
                .bindings
                .iter()
                .filter(|own| !own.placed.claims.is_empty());
            let writes =
                cache.claim_writes(pods.filter_map(|own| Some(&cache[cache.find(&own.pod)?])));
            self.is_dated = false;
            self.phase = if writes.is_empty() {
                Phase::Bindings
            } else {
                Phase::Claims(Some(writes))
            };
            return Ok(None);
        }
        let PlannedBinding { pod, placed, .. } = &self.bindings[self.sent];
        let domain = cache.find(pod).and_then(|pod| cache[pod].domain.clone());
        let binding = Binding {
            gang: gang.clone(),
            index: self.sent,
            pod: pod.clone(),
            placed: placed.clone(),
            domain: domain.filter(|link| link.derived).map(|link| link.key.name),
            dry_run: matches!(self.phase, Phase::DryRun),
        };
        self.sent += 1;
        if self.sent == self.need {
            let is_there = |binding: &PlannedBinding| {
                cache
                    .find(&binding.pod)
                    .is_some_and(|pod| !cache[pod].terminating())
            };
            self.was_intact = self.bindings[..self.need].iter().all(is_there);
        }
        Ok(Some(Write::Bind(binding)))
    }

    /// Checks the whole plan before each phase, and after that each Binding by itself.
    fn check_again(&mut self, gang: &GangId, cache: &mut Cache) -> Result<(), Ending> {
        let is_deleting = cache
            .group(gang)
            .is_some_and(|group| group.metadata.deletion_timestamp.is_some());
        let end = if self.sent == 0 {
            self.bindings.len()
        } else {
            self.sent + 1
        };
        let bindings = &mut self.bindings[self.sent..end];
        if self.is_dated
            && (is_deleting || !bindings.iter_mut().all(|binding| binding.still_fits(cache)))
        {
            return Err(Ending::Outdated);
        }
        match self.phase {
            Phase::Bindings => bindings
                .iter()
                .try_for_each(|binding| binding.has_its_devices(cache)),
            Phase::DryRun | Phase::Claims(_) => Ok(()),
        }
    }
}

impl PlannedBinding {
    fn has_its_devices(&self, cache: &Cache) -> Result<(), Ending> {
        for plan in &self.placed.claims {
            match cache
                .find(&self.pod)
                .and_then(|pod| cache.readiness(&cache[pod], plan))
            {
                Some(Readiness::Ready) => {}
                Some(Readiness::Waiting(_)) => return Err(Ending::AwaitsDevices),
                Some(Readiness::Failed(_)) | None => return Err(Ending::Outdated),
            }
        }
        Ok(())
    }

    fn still_fits(&mut self, cache: &mut Cache) -> bool {
        let Some((pod, node)) = cache.find(&self.pod).zip(cache.node_id(&self.placed.node)) else {
            return false;
        };
        let has_label = |(key, value): &(String, Option<String>)| {
            cache[node]
                .node()
                .is_some_and(|node| node.labels.get(key) == value.as_ref())
        };
        let is_waiting = cache[pod].is_active() && cache[pod].placed.as_ref() == Some(&self.placed);
        if !is_waiting
            || !self.topology.iter().all(has_label)
            || cache[pod]
                .claims
                .iter()
                .any(|claim| cache.storage().check(&cache[pod], claim).is_err())
            || cache.check_device_claims(&cache[pod]).is_err()
        {
            return false;
        }
        let request = PlacementRequest::alone(cache, pod);
        let txn = Txn::new(&request, When::Now);
        let Ok(mut assignment) = txn.check(0, node) else {
            return false;
        };
        txn.keep_planned(&mut assignment, &self.placed);
        if !assignment.volumes.is_empty() {
            return false;
        }
        // The node may still have the room, but on other devices.
        let is_planned = |new: &ClaimPlan| {
            let mut planned = self.placed.claims.iter();
            planned.any(|old| {
                old.claim == new.claim && old.allocation.has_the_devices_of(&new.allocation)
            })
        };
        let has_the_same_claims = assignment.claims.len() == self.placed.claims.len()
            && assignment.claims.iter().all(is_planned);
        if assignment.gpus != self.placed.gpus || !has_the_same_claims {
            self.placed.gpus = assignment.gpus;
            self.placed.claims = assignment.claims.into();
            cache.assume([(pod, Some(self.placed.clone()))]);
        }
        true
    }
}

/// What an answer means for its gang.
#[derive(Default)]
pub struct Answer {
    pub bound: Option<(PodRef, Placed)>,
    /// The attempt that is now whole.
    pub whole: Option<String>,
}

pub struct Binder {
    window: usize,
    unanswered: usize,
    starts: HashMap<GangId, Start>,
    /// The starts that have Bindings left to send.
    sending: BTreeSet<(Rank, GangId)>,
    planned: u64,
}

impl Binder {
    pub fn new(window: usize) -> Self {
        Self {
            window,
            unanswered: 0,
            starts: HashMap::new(),
            sending: BTreeSet::new(),
            planned: 0,
        }
    }

    pub fn contains(&self, gang: &GangId) -> bool {
        self.starts.contains_key(gang)
    }

    /// Most starts are over before their status could be written.
    pub fn has_just_begun(&self, gang: &GangId, now: Timestamp) -> bool {
        self.starts
            .get(gang)
            .is_some_and(|start| now < after(start.planned_at, timers::START_PROGRESS.get()))
    }

    pub fn is_full(&self) -> bool {
        self.unanswered >= self.window
    }

    pub fn is_busy(&self) -> bool {
        self.unanswered > 0
    }

    fn next_sender(&self) -> Option<&(Rank, GangId)> {
        self.sending.iter().find(|(_, gang)| {
            self.starts
                .get(gang)
                .is_some_and(|start| start.can_send(self.window))
        })
    }

    /// A gang is planned only when its Bindings would be the next to go, so no plan grows old in a backlog.
    pub fn has_room_for(&self, order: &QueueOrder) -> bool {
        !self.is_full()
            || self
                .next_sender()
                .is_some_and(|((waiting, _), _)| urgency(order) < *waiting)
    }

    pub fn add(
        &mut self,
        order: &QueueOrder,
        bindings: Vec<PlannedBinding>,
        need: usize,
        dry_run: bool,
        now: Timestamp,
    ) {
        self.planned += 1;
        let rank = (urgency(order), self.planned);
        self.sending.insert((rank, order.gang.clone()));
        let start = Start {
            bindings,
            need,
            planned_at: now,
            phase: if dry_run {
                Phase::DryRun
            } else {
                Phase::Claims(None)
            },
            is_suspect: dry_run,
            rank,
            is_dated: false,
            sent: 0,
            unanswered: 0,
            was_intact: false,
            ending: None,
        };
        self.starts.insert(order.gang.clone(), start);
    }

    /// The calls that may go now, and the gangs whose starts have been given up.
    pub fn dispatch(&mut self, cache: &mut Cache) -> (Vec<Write>, Vec<GangId>) {
        let (mut writes, mut given_up) = (Vec::new(), Vec::new());
        while !self.is_full()
            && let Some(entry) = self.next_sender().cloned()
            && let Some(start) = self.starts.get_mut(&entry.1)
        {
            let gang = &entry.1;
            match start.next_write(gang, cache) {
                Ok(None) => {}
                Ok(Some(write)) => {
                    writes.push(write);
                    start.unanswered += 1;
                    self.unanswered += 1;
                }
                Err(ending) => {
                    start.ending = Some(ending);
                    given_up.push(gang.clone());
                }
            }
            if start.has_sent_all() {
                self.sending.remove(&entry);
            }
        }
        for (_, gang) in &self.sending {
            if let Some(start) = self.starts.get_mut(gang) {
                start.is_dated = true;
            }
        }
        (writes, given_up)
    }

    pub fn answer(&mut self, gang: &GangId, index: usize, result: Result<(), BindError>) -> Answer {
        let (Some(start), mut answer) = (self.starts.get_mut(gang), Answer::default()) else {
            return Answer::default();
        };
        self.unanswered -= 1;
        start.unanswered -= 1;
        let is_dry_run = matches!(start.phase, Phase::DryRun);
        match result {
            Ok(()) if is_dry_run => {}
            Ok(()) => {
                let PlannedBinding { pod, placed, .. } = &start.bindings[index];
                answer.bound = Some((
                    pod.clone(),
                    Placed {
                        assumed: false,
                        ..placed.clone()
                    },
                ));
            }
            Err(error) => {
                start.ending = Some(Ending::Failed(error));
                self.sending.remove(&(start.rank, gang.clone()));
            }
        }
        if start.unanswered > 0 || start.ending.is_some() {
            return answer;
        }
        if is_dry_run && start.has_sent_all() {
            (start.phase, start.sent, start.is_dated) = (Phase::Claims(None), 0, true);
            self.sending.insert((start.rank, gang.clone()));
        } else if !is_dry_run && start.sent == start.need && start.was_intact {
            answer.whole = start.bindings[0]
                .placed
                .attempt
                .as_ref()
                .map(|attempt| attempt.id.clone());
        }
        answer
    }

    pub fn answer_claim(&mut self, gang: &GangId, result: Result<(), Cause>) {
        let Some(start) = self.starts.get_mut(gang) else {
            return;
        };
        self.unanswered -= 1;
        start.unanswered -= 1;
        if let Err(cause) = result {
            start.ending = Some(Ending::Failed(BindError {
                cause,
                refused_node: None,
            }));
            self.sending.remove(&(start.rank, gang.clone()));
        } else if start.unanswered == 0
            && matches!(&start.phase, Phase::Claims(Some(left)) if left.is_empty())
        {
            (start.phase, start.is_dated) = (Phase::Bindings, true);
        }
    }

    /// The gang's start, if it has nothing more to send or to hear.
    pub fn take_finished(&mut self, gang: &GangId) -> Option<Start> {
        self.starts
            .get(gang)
            .filter(|start| start.has_sent_all() && start.unanswered == 0)?;
        self.starts.remove(gang)
    }
}

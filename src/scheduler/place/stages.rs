//! A gang whose pods come in stages. Its first pods start only where the later ones will fit too.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use super::request::PlacementRequest;
use super::search::search;
use super::txn::{Assignment, Txn};
use crate::api::condition::Cause;
use crate::model::resources::Resources;
use crate::scheduler::cache::When;
use crate::scheduler::cache::expected::Kind;
use crate::scheduler::cache::index::{NodeId, NodeSet};
use crate::scheduler::cache::pod::{PodEntry, PodId};
use crate::scheduler::gang::{Admission, GangView, Member};

/// Of a gang's later phases, only the largest so many are planned beforehand.
const PHASES_PLANNED: usize = 4;
/// About what it takes to make one, and to forget it again.
const STEPS_OF_A_STAND_IN: usize = 20;

fn runs_in(gang: &GangView, pod: &PodEntry, phase: u32) -> bool {
    match (&pod.expected, &gang.composition.stages) {
        (Some(expected), _) => expected.phases.contains(&phase),
        (None, Some(stages)) => phase < stages.end_of(pod.role()),
        (None, None) => true,
    }
}

fn stand_ins<'a>(gang: &GangView<'a>) -> Vec<Member<'a>> {
    let cache = gang.cache;
    cache
        .expected(gang.id)
        .map(|id| Member::of(cache, id))
        .filter(|member| !member.stands_for(Kind::Replacement))
        .collect()
}

/// The phases in which some of these pods begin, the largest first.
fn phases(gang: &GangView, unplaced: &[&PodEntry]) -> Vec<u32> {
    let start = |pod: &&PodEntry| {
        pod.expected
            .as_ref()
            .map_or(0, |expected| expected.phases.start)
    };
    let starts: BTreeSet<u32> = unplaced.iter().map(start).collect();
    let size = |phase: &u32| {
        let mut sum = Resources::default();
        let all = unplaced.iter().copied().chain(pods(&gang.live));
        for pod in all.filter(|pod| runs_in(gang, pod, *phase)) {
            sum.add(&pod.requests.total);
        }
        Reverse((sum.accelerators(), sum.get("cpu"), sum.get("memory")))
    };
    starts
        .into_iter()
        .take(16 * PHASES_PLANNED)
        .sorted_by_cached_key(size)
        .collect()
}

fn pods<'a>(members: &[Member<'a>]) -> Vec<&'a PodEntry> {
    members.iter().map(|member| member.pod).collect()
}

/// Those of the gang's unplaced pods and stand-ins that run in its largest phase.
pub fn at_the_peak<'p>(gang: &GangView, mut unplaced: Vec<&'p PodEntry>) -> Vec<&'p PodEntry> {
    let phase = phases(gang, &unplaced).first().copied().unwrap_or(0);
    unplaced.retain(|pod| runs_in(gang, pod, phase));
    unplaced
}

/// Those of the pods that run in this phase, in the room of the members that will have ended by then.
fn request_in<'a>(
    gang: &GangView<'a>,
    admission: &Admission<'a>,
    unplaced: &[Member<'a>],
    phase: u32,
    spare: usize,
) -> Result<PlacementRequest<'a>, Cause> {
    let members = unplaced
        .iter()
        .copied()
        .filter(|member| runs_in(gang, member, phase))
        .collect_vec();
    let need = members.len().saturating_sub(spare);
    let mut request = PlacementRequest::of_members(gang, admission, members, need)?;
    let ended = gang
        .live
        .iter()
        .filter(|member| !runs_in(gang, member, phase));
    request.ignored.extend(ended.map(|member| member.id));
    Ok(request)
}

/// Of phases that do not fit, the one that is furthest from it. No room is cleared for one while another has no hope.
fn hardest(requests: Vec<PlacementRequest<'_>>, priority: i32) -> Option<PlacementRequest<'_>> {
    let fits_without = |request: &PlacementRequest, ceiling: i32| {
        let (cache, mut txn) = (request.cache, Txn::new(request, When::Eventually));
        let can_go = |pod: &PodEntry| {
            pod.placed.is_some()
                && !cache.is_permanent(pod)
                && (pod.priority < ceiling || pod.terminating())
        };
        txn.remove_pods(
            cache
                .pods()
                .filter(|(_, pod)| can_go(pod))
                .map(|(id, _)| id),
        );
        search(&mut txn).is_enough
    };
    if requests.len() == 1 {
        return requests.into_iter().next();
    }
    requests.into_iter().min_by_key(|request| {
        (
            fits_without(request, i32::MAX),
            fits_without(request, priority),
        )
    })
}

/// What the gang must place now: its waiting members, with the stand-ins that will run beside them. If a later phase
/// does not fit, it is that phase. While the gang has members on nodes, no later stage holds up the one that has come.
pub(super) fn request_for<'a>(
    gang: &GangView<'a>,
    admission: &Admission<'a>,
) -> Result<PlacementRequest<'a>, Cause> {
    let stand_ins = stand_ins(gang);
    if stand_ins.is_empty() || (!gang.live.is_empty() && gang.composition.stages.is_none()) {
        return PlacementRequest::new(gang, admission);
    }
    let mut planner = PhasePlanner {
        gang,
        admission,
        steps: STEPS_OF_A_STAND_IN * stand_ins.len(),
        unplaced: [&admission.members[..], &stand_ins].concat(),
    };
    let request = planner.request()?;
    Ok(PlacementRequest {
        earlier_steps: planner.steps,
        ..request
    })
}

struct PhasePlanner<'g, 'a> {
    gang: &'g GangView<'a>,
    admission: &'g Admission<'a>,
    unplaced: Vec<Member<'a>>,
    /// What its plans have taken.
    steps: usize,
}

impl<'a> PhasePlanner<'_, 'a> {
    fn plan(&mut self, request: &PlacementRequest) -> Option<HashMap<PodId, NodeId>> {
        let mut txn = Txn::new(request, When::Now);
        let is_enough = search(&mut txn).is_enough;
        self.steps += request.budget.spent();
        let place = |own: &Assignment| (request.members[own.member].member.id, own.node);
        is_enough.then(|| txn.assignments().iter().map(place).collect())
    }

    fn now(&self) -> Result<PlacementRequest<'a>, Cause> {
        let spare = self.admission.members.len() - self.admission.need.max(1);
        request_in(self.gang, self.admission, &self.unplaced, 0, spare)
    }

    fn request(&mut self) -> Result<PlacementRequest<'a>, Cause> {
        let (gang, admission, is_running) = (self.gang, self.admission, !self.gang.live.is_empty());
        let (mut peak, mut blocked) = (None, Vec::new());
        let later = phases(gang, &pods(&self.unplaced))
            .into_iter()
            .filter(|phase| *phase > 0);
        for phase in later.take(PHASES_PLANNED) {
            let request = request_in(gang, admission, &self.unplaced, phase, 0)?;
            match self.plan(&request) {
                Some(places) => _ = peak.get_or_insert(places),
                None if is_running => {}
                None => blocked.push(request),
            }
        }
        if !blocked.is_empty() {
            let now = self.now()?;
            blocked.extend(self.plan(&now).is_none().then_some(now));
        }
        if let Some(request) = hardest(blocked, admission.priority) {
            return Ok(request);
        }

        let peak = peak.unwrap_or_default();
        let later_nodes: NodeSet = peak.values().copied().collect();
        // Members that run on must be where the peak has them. Those that end first are best inside its room.
        for keeps_all_inside in [true, false].into_iter().filter(|_| !peak.is_empty()) {
            let mut request = PlacementRequest {
                later_nodes: later_nodes.clone(),
                ..self.now()?
            };
            for set in &mut request.sets {
                let own: Option<NodeSet> = set
                    .members
                    .iter()
                    .map(|&member| peak.get(&request.members[member].member.id).copied())
                    .collect();
                if let Some(nodes) = own.as_ref().or(keeps_all_inside.then_some(&later_nodes)) {
                    set.nodes = &set.nodes & nodes;
                }
            }
            if self.plan(&request).is_some() {
                return Ok(request);
            }
        }
        let request = PlacementRequest {
            later_nodes,
            ..self.now()?
        };
        if is_running && self.plan(&request).is_none() {
            return PlacementRequest::new(gang, admission);
        }
        Ok(request)
    }
}

/// The room to hold for a gang that has begun: that of its largest phase, or as much of it as is free. Each of the
/// `preferred` sets of nodes is tried before the whole cluster.
pub fn room_for_later_stages<'a>(
    gang: &GangView<'a>,
    admission: &Admission<'a>,
    preferred: &[NodeSet],
) -> Option<(PlacementRequest<'a>, Vec<Assignment>)> {
    let unplaced = [&admission.members[..], &stand_ins(gang)].concat();
    let phase = *phases(gang, &pods(&unplaced)).first()?;
    for nodes in preferred
        .iter()
        .filter(|nodes| !nodes.is_empty())
        .map(Some)
        .chain([None])
    {
        let mut request = request_in(gang, admission, &unplaced, phase, 0).ok()?;
        if let Some(nodes) = nodes {
            request.avoid(&(gang.cache.existing_nodes() - nodes));
        }
        // The claims of a stage that has just ended keep their devices for a moment.
        let when = if request.claims_devices {
            When::Eventually
        } else {
            When::Now
        };
        let mut txn = Txn::new(&request, when);
        if search(&mut txn).is_enough || nodes.is_none() {
            let assignments = txn.assignments().to_vec();
            return Some((request, assignments));
        }
    }
    None
}

impl PlacementRequest<'_> {
    /// Adds to a cause what it counts beside the pods that exist.
    pub fn with_later_stages(&self, cause: Cause) -> Cause {
        let stand_ins = self
            .members
            .iter()
            .filter_map(|own| own.member.expected.as_ref())
            .collect_vec();
        let (count, message) = (stand_ins.len(), &cause.message);
        match stand_ins.first() {
            Some(first) if first.kind == Kind::Piece => cause.reason.because(format!(
                "{message}; the rest of its minResources counts as {count} of the members"
            )),
            Some(_) => cause.reason.because(format!(
                "{message}; pods of a later stage count as {count} of the members"
            )),
            None => cause,
        }
    }
}

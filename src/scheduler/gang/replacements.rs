//! The pods that a gang's controllers are expected to make for its evicted members.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::jiff::Timestamp;

use super::members::{GangView, Member};
use super::recovery::leaving;
use crate::api::key::Key;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::expected::{Expected, Kind};
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::{PodEntry, PodPhase};
use crate::scheduler::settings::after;
use crate::timers;

/// A stored number of members is not trusted with the memory.
const MOST_GUESSED: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub(super) struct Replacements {
    /// The members that have gone or will go, as they were.
    models: Arc<Vec<PodEntry>>,
    /// Oarlock knew an owner that would make them again, and so can tell when there is none any more.
    had_a_maker: bool,
}

/// A JobSet makes new Jobs when it restarts, so the whole workload counts too.
fn has_a_maker(cache: &Cache, pod: &PodEntry) -> bool {
    let workload = pod.template().and_then(|own| own.workload.as_ref());
    let blueprint = workload.and_then(|own| cache.blueprint(&pod.key.namespace, own));
    cache.owner_of(pod).is_some_and(Owner::makes_pods)
        || blueprint.is_some_and(|own| !own.is_stopped)
}

/// What a replacement has in common with its model.
fn place_in_gang(pod: &PodEntry) -> (&str, u32, Option<u32>) {
    (pod.role(), pod.tier, pod.rank)
}

impl Replacements {
    /// Adds the `victims`, and after them the members that have gone by themselves.
    pub fn expect(&mut self, gang: &GangView, victims: &[Member]) {
        let has_gone = |member: &&Member| !member.is_active() && !gang.cache.has_succeeded(member);
        let gone = gang.all.iter().filter(has_gone);
        let newest_first = gone.sorted_by_key(|member| std::cmp::Reverse(member.created));
        let new = victims.iter().chain(newest_first).map(|member| member.pod);
        let all = new.chain(self.models.iter()).unique_by(|pod| &pod.uid);
        let models = all.filter(|pod| pod.movable.is_some()).cloned().collect();
        self.models = Arc::new(models);
        self.had_a_maker |= self.models.iter().any(|pod| has_a_maker(gang.cache, pod));
    }

    /// More members may go meanwhile. A new leader goes by the pods that are left, of the `members` that there were:
    /// where the evicted ones have gone, a sibling is their model.
    pub fn follow(&mut self, gang: &GangView, victims: &[Member], members: usize) {
        if self.models.is_empty() || !victims.is_empty() || leaving(gang).next().is_some() {
            self.expect(gang, victims);
        }
        let largest = gang
            .live
            .iter()
            .max_by_key(|own| own.requests.accelerators());
        if let Some(sibling) = largest.filter(|_| self.models.is_empty()) {
            self.had_a_maker = has_a_maker(gang.cache, sibling);
            let model = |number| PodEntry {
                uid: format!("{}/{number}", sibling.uid),
                rank: None,
                claims: Vec::new(),
                ..sibling.pod.clone()
            };
            let missing = members
                .saturating_sub(gang.live.len())
                .clamp(1, MOST_GUESSED);
            self.models = Arc::new((0..missing).map(model).collect());
        }
    }

    pub fn will_never_come(&self, gang: &GangView) -> bool {
        self.had_a_maker && !self.models.iter().any(|pod| has_a_maker(gang.cache, pod))
    }

    /// The replacement of a pod that is in no gang is a gang of its own, and is known only by its owner.
    pub fn has_moved_on(&self, gang: &GangView, since: Timestamp, now: Timestamp) -> bool {
        let owners = self.models.iter().filter_map(|pod| pod.owner.as_deref());
        let siblings = owners.flat_map(|owner| gang.cache.pods_of_owner(owner));
        let (mut has_come, mut waits) = (false, false);
        for pod in siblings.map(|pod| &gang.cache[pod]) {
            let is_new = pod.is_active() && after(pod.created, timers::CLOCK_SKEW.get()) >= since;
            has_come |= is_new;
            // Later ones are the owner's backlog.
            let is_prompt = pod.created < after(since, timers::REPLACEMENT_PATIENCE.get());
            waits |= is_new && is_prompt && pod.placed.is_none();
        }
        let is_late = now >= after(since, timers::RECOVERY_STALL.get());
        !waits && (has_come || is_late || self.will_never_come(gang))
    }

    /// So many of them, but none whose replacement exists.
    pub fn stand_ins(&self, gang: &GangView, victims: &[Member], most: usize) -> Vec<PodEntry> {
        let victims: HashSet<_> = victims.iter().map(|member| member.id).collect();
        let staying = gang.live.iter().filter(|own| !victims.contains(&own.id));
        // Without a rank, a member on a node cannot be told from one that was always there.
        let present = staying
            .filter(|own| own.rank.is_some())
            .chain(&gang.pending);
        let mut present = present.map(|own| place_in_gang(own.pod)).counts();
        let (mut stand_ins, mut ranks) = (Vec::new(), HashSet::new());
        for model in self.models.iter().filter(|_| gang.has_group()) {
            let place = place_in_gang(model);
            if model.rank.is_some() && !ranks.insert(place) {
                continue;
            }
            match present.get_mut(&place).filter(|left| **left > 0) {
                Some(left) => *left -= 1,
                None if stand_ins.len() < most => stand_ins.push(stand_in(gang, model)),
                None => break,
            }
        }
        stand_ins
    }
}

fn stand_in(gang: &GangView, model: &PodEntry) -> PodEntry {
    // No real object has a slash in its name or its UID.
    let name = format!("{}/replacement/{}", gang.id.key().name, model.uid);
    let mut pod = PodEntry {
        key: Key::new(&model.key.namespace, &name),
        uid: name,
        phase: PodPhase::Pending,
        ready: false,
        bound_at: None,
        deletion: None,
        placed: None,
        expected: Some(Arc::new(Expected {
            phases: 0..u32::MAX,
            replaces: Vec::new(),
            kind: Kind::Replacement,
            spec: PodSpec::default(),
        })),
        ..model.clone()
    };
    pod.claims.retain(|claim| !claim.ephemeral);
    pod
}

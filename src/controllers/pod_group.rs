use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::runtime::controller::Action;

use super::{Context, Outcome, write};
use crate::api::condition::{Cause, Conditions, DEGRADED, Reason, SCHEDULED};
use crate::api::key::Key;
use crate::api::names::finalizer;
use crate::api::pod_group::{Phase, PodGroup, PodGroupSpec, PodGroupStatus};
use crate::cluster::gang::{Census, GangId};
use crate::cluster::index::Index;
use crate::cluster::pod::PodPhase;
use crate::model::count;

enum Step {
    SetFinalizer(bool),
    Delete,
    Spec(PodGroupSpec),
    Status(PodGroupStatus),
}

pub async fn reconcile(group: Arc<PodGroup>, context: Arc<Context>) -> Outcome {
    let api = Api::namespaced(context.client.clone(), &Key::of(&group.metadata).namespace);
    match context.cluster.read(|index| decide(&group, index, Timestamp::now())) {
        Step::SetFinalizer(wanted) => write::set_finalizer(&api, &*group, finalizer::GANG, wanted).await?,
        Step::Delete => write::delete(&api, &*group).await?,
        Step::Spec(spec) => _ = write::replace(&api, &PodGroup { spec, ..PodGroup::clone(&group) }).await?,
        Step::Status(status) if group.status.as_ref() == Some(&status) => {}
        Step::Status(status) => {
            _ = write::replace_status(&api, &PodGroup { status: Some(status), ..PodGroup::clone(&group) }).await?
        }
    }
    Ok(Action::await_change())
}

fn decide(group: &PodGroup, index: &Index, now: Timestamp) -> Step {
    let id = GangId::Group(Key::of(&group.metadata));
    let census = index.census(&id);
    if group.metadata.deletion_timestamp.is_some() {
        // The scheduler evicts the half-finished start of a group that is being deleted.
        let binding = census.live.iter().any(|(_, pod)| pod.bound().is_none());
        if !binding && (census.half_started.is_none() || census.missing(&group.spec) == 0) {
            return Step::SetFinalizer(false);
        }
    } else if !write::has_finalizer(group, finalizer::GANG) {
        return Step::SetFinalizer(true);
    } else if write::is_derived(group) {
        if census.all.is_empty() {
            return Step::Delete;
        }
        if let Some(spec) = index.spec(&id, &census).ok().filter(|spec| *spec != group.spec) {
            return Step::Spec(spec);
        }
    }
    Step::Status(status(group, &census, index.gangs.get(&id).and_then(|gang| gang.verdict.clone()), now))
}

fn status(group: &PodGroup, census: &Census, verdict: Option<Cause>, now: Timestamp) -> PodGroupStatus {
    let previous = group.status.clone().unwrap_or_default();
    let in_phase = |phase| count(census.all.iter().filter(|(_, pod)| pod.phase == phase).count());
    let (running, succeeded, failed) =
        (in_phase(PodPhase::Running), in_phase(PodPhase::Succeeded), in_phase(PodPhase::Failed));
    let scheduled = count(census.all.iter().filter(|(_, pod)| pod.bound().is_some()).count());
    let (min, missing) = (group.spec.min_member, census.missing(&group.spec));
    let bound = census.live.iter().filter(|(_, pod)| pod.bound().is_some()).count();
    let started = census.started.is_some() || (missing == 0 && bound > 0 && bound == census.live.len());
    let over = !census.all.is_empty() && census.all.iter().all(|(_, pod)| pod.finished());

    let phase = match () {
        () if over && (failed == 0 || succeeded >= min) => Phase::Finished,
        () if over => Phase::Failed,
        () if started && (previous.phase == Phase::Running || running + count(census.done) >= min) => Phase::Running,
        () if bound > 0 => Phase::Scheduling,
        () => Phase::Pending,
    };
    let why = match verdict.clone() {
        _ if started || over => Reason::Bound.because("the gang was bound whole"),
        Some(verdict) => verdict,
        None if census.live.is_empty() && census.pending.is_empty() => {
            Reason::WaitingForMembers.because(format!("0 of {min} pods exist"))
        }
        None if census.live.is_empty() => Reason::Queued.because("waiting for the scheduler"),
        None => Reason::Binding.because("the members are being bound"),
    };
    let degraded = started && missing > 0;
    let health = if degraded {
        let cause = verdict.map_or_else(|| "no replacement exists yet".into(), |verdict| verdict.message);
        Reason::MembersMissing.because(format!("{missing} of {min} members are missing: {cause}"))
    } else {
        Reason::Whole.because("no member has been lost")
    };
    let conditions = Conditions { previous: &previous.conditions, generation: group.metadata.generation, now };
    PodGroupStatus {
        observed_generation: group.metadata.generation,
        phase,
        scheduled,
        running,
        succeeded,
        failed,
        queued_at: previous.queued_at.clone().or(Some(MicroTime(now))),
        started_attempt: census.started.map(|attempt| attempt.id.clone()).or_else(|| previous.started_attempt.clone()),
        conditions: vec![conditions.make(SCHEDULED, started || over, why), conditions.make(DEGRADED, degraded, health)],
    }
}

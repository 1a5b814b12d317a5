use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::core::FinalizerExt;
use kube::runtime::controller::Action;

use super::{Context, Outcome, write};
use crate::api::condition::{Conditions, DEGRADED, Reason, SCHEDULED};
use crate::api::coscheduling::{ForeignGroup, ForeignStatus};
use crate::api::key::Key;
use crate::api::names::finalizer;
use crate::api::pod_group::{Phase, PodGroup, PodGroupSpec, PodGroupStatus};
use crate::client::{Error, call};
use crate::cluster::gang::{Census, GangEntry, GangId};
use crate::cluster::index::Cache;
use crate::cluster::pod::PodPhase;
use crate::model::count;

enum Step {
    SetFinalizer(bool),
    Delete,
    Spec(PodGroupSpec),
    Status(PodGroupStatus),
}

pub async fn reconcile(group: Arc<PodGroup>, context: Arc<Context>) -> Outcome {
    context.cluster.yield_to_bindings().await;
    let api = Api::namespaced(context.client.clone(), &Key::of(&group.metadata).namespace);
    match context
        .cluster
        .read(|index| decide(&group, index, Timestamp::now()))
    {
        Step::SetFinalizer(wanted) => {
            write::set_finalizer(&api, &*group, finalizer::GANG, wanted).await?;
        }
        Step::Delete => write::delete(&api, &*group).await?,
        Step::Spec(spec) => {
            _ = write::replace(
                &api,
                &PodGroup {
                    spec,
                    ..PodGroup::clone(&group)
                },
            )
            .await?;
        }
        Step::Status(status) if group.status.as_ref() == Some(&status) => {
            tell_foreign_group(&group, &status, &context).await?;
        }
        Step::Status(status) => {
            _ = write::replace_status(
                &api,
                &PodGroup {
                    status: Some(status),
                    ..PodGroup::clone(&group)
                },
            )
            .await?;
        }
    }
    Ok(Action::await_change())
}

/// Gives the `scheduling.x-k8s.io` group that this one is derived from its phase and counts.
async fn tell_foreign_group(
    group: &PodGroup,
    own: &PodGroupStatus,
    context: &Context,
) -> Result<(), Error> {
    let Some(foreign) = context
        .cluster
        .read(|index| index.foreign_groups.get(&Key::of(&group.metadata)).cloned())
    else {
        return Ok(());
    };
    let (old, count) = (foreign.status.clone().unwrap_or_default(), |pods: u32| {
        pods.try_into().ok()
    });
    let status = ForeignStatus {
        phase: Some(format!("{:?}", own.phase)),
        running: count(own.running),
        succeeded: count(own.succeeded),
        failed: count(own.failed),
        schedule_start_time: old
            .schedule_start_time
            .clone()
            .or_else(|| own.queued_at.as_ref().map(|time| Time(time.0))),
        ..old.clone()
    };
    if status != old {
        let (key, patch) = (
            Key::of(&foreign.metadata),
            Patch::Merge(serde_json::json!({"status": status})),
        );
        call(
            Api::<ForeignGroup>::namespaced(context.client.clone(), &key.namespace).patch_status(
                &key.name,
                &PatchParams::default(),
                &patch,
            ),
        )
        .await?;
    }
    Ok(())
}

fn decide(group: &PodGroup, index: &Cache, now: Timestamp) -> Step {
    let id = GangId::Group(Key::of(&group.metadata));
    let census = index.census(&id);
    if group.metadata.deletion_timestamp.is_some() {
        // The scheduler evicts the half-finished start of a group that is being deleted.
        let binding = census.live.iter().any(|(_, pod)| pod.bound().is_none());
        if !binding && (census.half_started.is_none() || census.missing(&group.spec) == 0) {
            return Step::SetFinalizer(false);
        }
    } else if !group.has_finalizer(finalizer::GANG)
        && (census.started.is_none() || group.status.is_some())
    {
        // A gang that has started gives its finalizer nothing to undo, so its first status is the more urgent.
        return Step::SetFinalizer(true);
    } else if write::is_derived(group) {
        if census.all.is_empty() {
            return Step::Delete;
        }
        if let Some(spec) = index
            .spec(&id, &census)
            .ok()
            .filter(|spec| *spec != group.spec)
        {
            return Step::Spec(spec);
        }
    }
    Step::Status(status(group, &census, index.gangs.get(&id), now))
}

fn status(
    group: &PodGroup,
    census: &Census,
    gang: Option<&GangEntry>,
    now: Timestamp,
) -> PodGroupStatus {
    let verdict = gang.and_then(|gang| gang.verdict.clone());
    let previous = group.status.clone().unwrap_or_default();
    let in_phase = |phase| {
        count(
            census
                .all
                .iter()
                .filter(|(_, pod)| pod.phase == phase)
                .count(),
        )
    };
    let (running, succeeded, failed) = (
        in_phase(PodPhase::Running),
        in_phase(PodPhase::Succeeded),
        in_phase(PodPhase::Failed),
    );
    let scheduled = count(
        census
            .all
            .iter()
            .filter(|(_, pod)| pod.bound().is_some())
            .count(),
    );
    let (min, missing) = (group.spec.min_member, census.missing(&group.spec));
    let bound = census
        .live
        .iter()
        .filter(|(_, pod)| pod.bound().is_some())
        .count();
    let started =
        census.started.is_some() || (missing == 0 && bound > 0 && bound == census.live.len());
    let over = !census.all.is_empty() && census.all.iter().all(|(_, pod)| pod.finished());

    let phase = match () {
        () if over && (failed == 0 || succeeded >= min) => Phase::Finished,
        () if over => Phase::Failed,
        () if started
            && (previous.phase == Phase::Running || running + count(census.done) >= min) =>
        {
            Phase::Running
        }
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
        let cause = verdict.map_or_else(
            || "no replacement exists yet".into(),
            |verdict| verdict.message,
        );
        Reason::MembersMissing.because(format!("{missing} of {min} members are missing: {cause}"))
    } else {
        Reason::Whole.because("no member has been lost")
    };
    // Pods that came while no operator ran keep their place. Their times have only whole seconds.
    let first_pod = census
        .all
        .iter()
        .map(|(_, pod)| pod.created)
        .min()
        .filter(|created| now.as_second() - created.as_second() > 2);
    let conditions = Conditions {
        previous: &previous.conditions,
        generation: group.metadata.generation,
        now,
    };
    PodGroupStatus {
        observed_generation: group.metadata.generation,
        phase,
        scheduled,
        running,
        succeeded,
        failed,
        queued_at: previous
            .queued_at
            .clone()
            .or(Some(MicroTime(first_pod.unwrap_or(now)))),
        reservation: gang.and_then(|gang| gang.reservation.clone()),
        started_attempt: census
            .started
            .map(|attempt| attempt.id.clone())
            .or_else(|| previous.started_attempt.clone()),
        conditions: vec![
            conditions.make(SCHEDULED, started || over, why),
            conditions.make(DEGRADED, degraded, health),
        ],
    }
}

//! Kubernetes' own gang API: the Workload of 1.35, and the PodGroup of 1.36 and 1.37.

use std::fmt::Debug;
use std::marker::PhantomData;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::group::{self, Priority, Progress, Report, SourceGroup, Unsupported};
use super::{ApiName, Description, GangSource, NoStatus, Object, amount};
use crate::api::condition::{self, Conditions, Reason, SCHEDULED};
use crate::api::pod_group::GangState;
use crate::api::workload::SourceKind;

const GROUP: &str = "scheduling.k8s.io";
const DISRUPTION_TARGET: &str = "DisruptionTarget";
/// Once true, it stays so.
const INITIALLY_SCHEDULED: &str = "PodGroupInitiallyScheduled";

pub trait Version: Clone + Debug + Default + Send + Sync + 'static {
    const NAME: &str;
    const SCHEDULED: &str = INITIALLY_SCHEDULED;
}

#[derive(Clone, Debug, Default)]
pub struct V1Alpha2;
#[derive(Clone, Debug, Default)]
pub struct V1Alpha3;
#[derive(Clone, Debug, Default)]
pub struct V1Beta1;

impl Version for V1Alpha2 {
    const NAME: &str = "v1alpha2";
    const SCHEDULED: &str = "PodGroupScheduled";
}

impl Version for V1Alpha3 {
    const NAME: &str = "v1alpha3";
}

impl Version for V1Beta1 {
    const NAME: &str = "v1beta1";
}

/// With no `gang` it is `basic`.
#[derive(Clone, Debug, Default, Deserialize)]
struct Policy {
    gang: Option<GangPolicy>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct GangPolicy {
    min_count: Option<i32>,
}

impl Policy {
    fn group(&self) -> SourceGroup {
        SourceGroup {
            min_member: amount(self.gang.as_ref().and_then(|gang| gang.min_count), 1).max(1),
            is_basic: self.gang.is_none(),
            ..SourceGroup::default()
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Workload {
    pod_groups: Vec<Entry>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Entry {
    name: String,
    policy: Policy,
}

impl GangSource for Workload {
    const API: ApiName = ApiName {
        group: GROUP,
        version: "v1alpha1",
        kind: "Workload",
        plural: "workloads",
    };
    const KIND: SourceKind = SourceKind::KubernetesWorkload;
    type Status = NoStatus;

    fn describe(object: Object<Self>) -> Description {
        let entries = object.spec.pod_groups.into_iter();
        Description::Groups(
            entries
                .map(|entry| (entry.name, entry.policy.group()))
                .collect(),
        )
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound = "V: Version")]
pub struct PodGroup<V> {
    scheduling_policy: Policy,
    scheduling_constraints: Constraints,
    disruption_mode: Option<DisruptionMode>,
    priority: Option<i32>,
    preemption_policy: String,
    resource_claims: Vec<IgnoredAny>,
    parent_composite_pod_group_name: Option<String>,
    #[serde(skip)]
    version: PhantomData<V>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Constraints {
    topology: Vec<TopologyConstraint>,
}

#[derive(Clone, Debug, Deserialize)]
struct TopologyConstraint {
    key: String,
}

/// A word in 1.36, and an object in 1.37.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum DisruptionMode {
    Word(String),
    Object { all: Option<IgnoredAny> },
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    conditions: Vec<Condition>,
}

impl<V: Version> GangSource for PodGroup<V> {
    const API: ApiName = ApiName {
        group: GROUP,
        version: V::NAME,
        kind: "PodGroup",
        plural: "podgroups",
    };
    const KIND: SourceKind = SourceKind::KubernetesGroup;
    type Status = Status;

    fn describe(
        Object {
            metadata,
            spec,
            status,
        }: Object<Self>,
    ) -> Description {
        let topology = spec.scheduling_constraints.topology;
        let unsupported = [
            (!spec.resource_claims.is_empty(), "DRA resource claims"),
            (
                spec.parent_composite_pod_group_name.is_some(),
                "a parent CompositePodGroup",
            ),
            (topology.len() > 1, "several topology constraints"),
        ];
        let status = group::Status::Kubernetes {
            scheduled: V::SCHEDULED,
            conditions: status.conditions,
        };
        Description::Group(Box::new(SourceGroup {
            required_topology: topology.into_iter().next().map(|constraint| constraint.key),
            priority: spec.priority.map(|value| Priority::Value {
                value,
                never_preempts: spec.preemption_policy == "Never",
            }),
            is_indivisible: match spec.disruption_mode {
                Some(DisruptionMode::Word(word)) => word == "PodGroup",
                Some(DisruptionMode::Object { all }) => all.is_some(),
                None => false,
            },
            unsupported: unsupported
                .into_iter()
                .filter_map(|(is_used, field)| {
                    is_used.then_some(Unsupported {
                        field,
                        instead: None,
                    })
                })
                .collect(),
            report: Some(Report::new(Self::API, &metadata, status)),
            ..spec.scheduling_policy.group()
        }))
    }
}

/// A group with none of Oarlock's pods is left alone: it may be another scheduler's.
pub(super) fn next_conditions(
    old: &[Condition],
    scheduled: &str,
    generation: Option<i64>,
    progress: Progress,
) -> Option<Vec<Condition>> {
    let maker = Conditions {
        previous: old,
        generation,
        now: progress.now,
    };
    let mut new = old.to_vec();
    let mut set = |kind: &str, holds: bool, reason: &str, message: &str| {
        let condition = Condition {
            reason: reason.into(),
            ..maker.make(kind, holds, Reason::Bound.because(message))
        };
        match new.iter_mut().find(|own| own.type_ == kind) {
            Some(own) => *own = condition,
            None => new.push(condition),
        }
    };

    let own = progress
        .status
        .and_then(|status| condition::find(&status.conditions, SCHEDULED));
    let is_final = scheduled == INITIALLY_SCHEDULED && condition::is_true(old, scheduled);
    if own.is_some_and(|own| own.status == "True") {
        set(scheduled, true, "Scheduled", "the gang was bound whole");
    } else if let Some(cause) = progress.cause.filter(|_| !is_final) {
        let has_failed = own.is_some_and(|own| own.reason == Reason::BindFailed.name());
        set(
            scheduled,
            false,
            if has_failed {
                "SchedulerError"
            } else {
                "Unschedulable"
            },
            cause,
        );
    }

    let is_whole = progress
        .status
        .is_some_and(|status| status.state == Some(GangState::Running));
    if progress.was_preempted && !is_whole {
        set(
            DISRUPTION_TARGET,
            true,
            "PreemptionByScheduler",
            "it was evicted for a gang of higher priority",
        );
    } else if is_whole && condition::is_true(old, DISRUPTION_TARGET) {
        set(DISRUPTION_TARGET, false, "Scheduled", "it runs again");
    }
    (new != old).then_some(new)
}

//! Volcano's PodGroup.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::group::{self, Priority, Progress, Report, SourceGroup, Unsupported};
use super::{ApiName, Description, GangSource, Object, amount};
use crate::api::condition::{self, SCHEDULED};
use crate::api::names::annotation;
use crate::api::pod_group::{GangState, Phase};
use crate::api::quantity::Amount;
use crate::api::workload::SourceKind;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodGroup {
    min_member: Option<i32>,
    min_task_member: BTreeMap<String, i32>,
    min_resources: BTreeMap<String, Amount>,
    queue: String,
    priority_class_name: String,
    network_topology: Option<NetworkTopology>,
    sub_group_policy: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Deserialize)]
struct NetworkTopology {
    mode: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    phase: String,
    running: u32,
    succeeded: u32,
    failed: u32,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
    last_transition_time: Option<Time>,
}

impl GangSource for PodGroup {
    const API: ApiName = ApiName {
        group: "scheduling.volcano.sh",
        version: "v1beta1",
        kind: "PodGroup",
        plural: "podgroups",
    };
    const KIND: SourceKind = SourceKind::VolcanoGroup;
    type Status = Status;

    fn describe(
        Object {
            metadata,
            spec,
            status,
        }: Object<Self>,
    ) -> Description {
        let mut group = SourceGroup {
            min_member: amount(spec.min_member, 1).max(1),
            roles: spec
                .min_task_member
                .into_iter()
                .map(|(role, least)| (role, amount(Some(least), 0)))
                .collect(),
            min_resources: requests(spec.min_resources),
            holds_min_resources: true,
            queue: spec.queue,
            report: Some(Report::new(
                Self::API,
                &metadata,
                group::Status::Volcano(status),
            )),
            ..SourceGroup::default()
        };
        // Volcano's own Jobs rely on this, as they list every task at its full size beside a lower minAvailable.
        if group
            .roles
            .values()
            .map(|least| u64::from(*least))
            .sum::<u64>()
            > group.min_member.into()
        {
            group.roles.clear();
            group
                .ignored
                .push("minTaskMember, whose sum is above minMember, as in Volcano".into());
        }
        // A quota that keeps a tenant's pods from these classes does not cover its groups.
        if spec.priority_class_name.starts_with("system-") {
            group.ignored.push(format!(
                "the priority class {}, which only a pod can take",
                spec.priority_class_name
            ));
        } else if !spec.priority_class_name.is_empty() {
            group.priority = Some(Priority::Class(spec.priority_class_name));
        }
        match spec.network_topology {
            Some(topology) if topology.mode.as_deref() == Some("soft") => {
                group.ignored.push(format!(
                    "networkTopology, whose tiers are not node labels: use {}",
                    annotation::TOPOLOGY_PREFERRED
                ));
            }
            Some(_) => group.unsupported.push(Unsupported {
                field: "a hard networkTopology",
                instead: Some(annotation::TOPOLOGY_REQUIRED),
            }),
            None => {}
        }
        if !spec.sub_group_policy.is_empty() {
            group.unsupported.push(Unsupported {
                field: "a subGroupPolicy",
                instead: Some(annotation::TOPOLOGY_SEGMENT),
            });
        }
        Description::Group(Box::new(group))
    }
}

/// The list may also have a ResourceQuota's names, such as `requests.cpu`, `limits.cpu` and `count/pods`.
fn requests(list: BTreeMap<String, Amount>) -> BTreeMap<String, Amount> {
    let takes_room =
        |name: &str| name != "pods" && !name.starts_with("count/") && !name.starts_with("limits.");
    list.into_iter()
        .filter(|(name, _)| takes_room(name))
        .map(|(name, amount)| (name.trim_start_matches("requests.").into(), amount))
        .collect()
}

/// The phase is never `Pending`, since some creators make no pods, and no replacements, while it is.
pub(super) fn next_status(old: &Status, progress: Progress) -> Option<Status> {
    let own = progress.status;
    let is_scheduled = own.is_some_and(|own| condition::is_true(&own.conditions, SCHEDULED));
    let phase = match own {
        Some(own) if matches!(own.phase, Phase::Finished | Phase::Failed) => "Completed",
        Some(own) if own.state == Some(GangState::Degraded) => "Unknown",
        Some(_) if is_scheduled => "Running",
        None if old.phase == "Completed" => return None,
        _ => "Inqueue",
    };
    let lacks_pods = own.is_some_and(|own| own.state == Some(GangState::Collecting));
    let said = match progress.cause {
        _ if is_scheduled => Some(("Scheduled", "Bound", "the gang was bound whole")),
        Some(cause) if lacks_pods => Some(("Unschedulable", "NotEnoughTasks", cause)),
        Some(cause) => Some(("Unschedulable", "NotEnoughResources", cause)),
        None => None,
    };
    let condition = said.map(|(kind, reason, message)| {
        let before = old.conditions.iter().find(|before| before.kind == kind);
        let since = before.and_then(|before| before.last_transition_time.clone());
        Condition {
            kind: kind.into(),
            status: "True".into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: since.or(Some(Time(progress.now))),
        }
    });
    let status = Status {
        phase: phase.into(),
        running: own.map_or(0, |own| own.running),
        succeeded: own.map_or(0, |own| own.succeeded),
        failed: own.map_or(0, |own| own.failed),
        conditions: condition.into_iter().collect(),
    };
    (status != *old).then_some(status)
}

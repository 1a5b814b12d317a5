//! Reads what the scheduler keeps of a Pod.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodCondition, PodSpec};

use super::{Details, Origin, Placed, PodEntry, PodPhase, Report, Unbound, VolumeClaim};
use crate::api::condition::Reason;
use crate::api::key::Key;
use crate::api::names::{annotation, autoscaler, volcano};
use crate::api::workload::{self, Admitted, Link, Membership, QueueWish};
use crate::client::events::Subject;
use crate::model::Labels;
use crate::model::constraints::Constraints;
use crate::model::inter_pod_affinity::Term;
use crate::model::quota::Usage;
use crate::model::requests::PodRequests;
use crate::scheduler::cache::PriorityClass;
use crate::scheduler::cache::dra::PodClaim;

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind)
}

fn volume_claims(key: &Key, spec: &PodSpec) -> Vec<VolumeClaim> {
    let mut claims = Vec::new();
    for volume in spec.volumes.iter().flatten() {
        if volume.ephemeral.is_some() {
            claims.push(VolumeClaim {
                key: Key::new(&key.namespace, &format!("{}-{}", key.name, volume.name)),
                ephemeral: true,
            });
        } else if let Some(claim) = &volume.persistent_volume_claim {
            claims.push(VolumeClaim {
                key: Key::new(&key.namespace, &claim.claim_name),
                ephemeral: false,
            });
        }
    }
    claims.sort_by(|a, b| a.key.cmp(&b.key));
    claims.dedup();
    claims.shrink_to_fit();
    claims
}

fn membership(pod: &Pod, scheduler_names: &[String]) -> Membership {
    let group = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.scheduling_group.as_ref());
    let name = group.and_then(|group| group.pod_group_name.as_deref());
    workload::membership(&pod.metadata, name, serves_volcano(scheduler_names))
}

pub fn serves_volcano(scheduler_names: &[String]) -> bool {
    scheduler_names
        .iter()
        .any(|name| name == volcano::SCHEDULER)
}

/// A pod that Oarlock is yet to bind joins the domain of its whole gang. Its Binding records that.
fn domain(pod: &Pod, to_bind: Option<&Membership>) -> Link {
    let link = workload::domain(&pod.metadata);
    match to_bind {
        Some(Membership::Derived(gang, _)) if link.derived => Link {
            key: gang.clone(),
            derived: true,
        },
        _ => link,
    }
}

impl Unbound {
    fn of(pod: &Pod, spec: &PodSpec, key: &Key, labels: &Labels, requests: &PodRequests) -> Self {
        let name = &key.name;
        let constraints = match requests.mistake() {
            Some(mistake) => {
                Err(Reason::InvalidRequest.because(format!("in pod {name}, {mistake}")))
            }
            None => Constraints::of(spec, &key.namespace, labels)
                .map(Arc::new)
                .map_err(|what| {
                    Reason::Unsupported.because(format!(
                        "pod {name} has {what}, which Oarlock's scheduler cannot honour yet"
                    ))
                }),
        };
        let scheduled = condition(pod, "PodScheduled");
        Self {
            gates: spec
                .scheduling_gates
                .iter()
                .flatten()
                .map(|gate| gate.name.clone())
                .collect(),
            constraints,
            plain_domain: requests
                .wants_channel()
                .then(|| Box::new(workload::domain(&pod.metadata))),
            details: Arc::new(Details {
                controller: Subject::controller_of(&pod.metadata),
                usage: Usage::of(pod),
            }),
            report: Report {
                provisioned_by: workload::annotation(&pod.metadata, autoscaler::CONSUME)
                    .map(String::from),
                resource_version: pod.metadata.resource_version.clone(),
                reason: scheduled.and_then(|condition| condition.reason.clone()),
                message: scheduled.and_then(|condition| condition.message.clone()),
            },
        }
    }
}

impl PodEntry {
    pub fn of(pod: &Pod, scheduler_names: &[String]) -> Option<Self> {
        let (meta, spec, status) = (&pod.metadata, pod.spec.as_ref()?, pod.status.as_ref());
        let ours = spec
            .scheduler_name
            .as_ref()
            .is_some_and(|name| scheduler_names.contains(name));
        let (key, requests) = (Key::of(meta), PodRequests::of(pod));
        let labels = meta.labels.clone().unwrap_or_default();
        let placed = spec
            .node_name
            .clone()
            .filter(|node| !node.is_empty())
            .map(|node| Placed {
                node,
                gpus: requests.device_assignment(meta),
                claims: Box::default(),
                attempt: workload::annotation(meta, annotation::ATTEMPT)
                    .and_then(|text| text.parse().ok()),
                next_member: workload::annotation(meta, annotation::NEXT_MEMBER).map(String::from),
                admitted: Admitted::of(meta).filter(|_| ours).map(Arc::new),
                assumed: false,
            });
        let origin = if workload::annotation(meta, "kubernetes.io/config.mirror").is_some() {
            Origin::Static
        } else if meta
            .owner_references
            .iter()
            .flatten()
            .any(|owner| owner.kind == "DaemonSet")
        {
            Origin::DaemonSet
        } else {
            Origin::Workload
        };
        let nominated = status.and_then(|status| status.nominated_node_name.clone());
        let is_ours_to_bind = ours && placed.is_none();
        let own_class = PriorityClass {
            value: spec.priority.unwrap_or(0),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
        };
        let membership = ours.then(|| membership(pod, scheduler_names));
        let created = meta
            .creation_timestamp
            .as_ref()
            .map(|time| time.0)
            .unwrap_or_default();
        let scheduled = condition(pod, "PodScheduled").filter(|own| own.status == "True");
        let bound_at = scheduled.and_then(|own| own.last_transition_time.as_ref());
        let phase = match status.and_then(|status| status.phase.as_deref()) {
            Some("Running") => PodPhase::Running,
            Some("Succeeded") => PodPhase::Succeeded,
            Some("Failed") => PodPhase::Failed,
            _ => PodPhase::Pending,
        };
        Some(Self {
            uid: meta.uid.clone()?,
            owner: workload::controller_uid(meta)
                .filter(|_| ours || origin == Origin::DaemonSet)
                .map(String::from),
            created,
            bound_at: placed
                .as_ref()
                .map(|_| bound_at.map_or(created, |time| time.0)),
            queue_wish: QueueWish::of(meta, spec.active_deadline_seconds).map(Arc::new),
            on_device_fault: workload::on_device_fault(meta).unwrap_or_default(),
            movable: (ours && placed.is_some() && phase != PodPhase::Succeeded)
                .then(|| {
                    Constraints::of(spec, &key.namespace, &labels)
                        .ok()
                        .map(Arc::new)
                })
                .flatten(),
            priority: own_class.value,
            own_class,
            phase,
            ready: condition(pod, "Ready").is_some_and(|ready| ready.status == "True"),
            deletion: meta.deletion_timestamp.as_ref().map(|time| time.0),
            nominated: nominated.filter(|node| !ours && placed.is_none() && !node.is_empty()),
            reserved: None,
            required_anti_affinity: Term::required_anti_affinity(spec, &key.namespace),
            claims: volume_claims(&key, spec),
            device_claims: PodClaim::all_of(pod, &key.namespace),
            tier: workload::tier(meta),
            rank: workload::rank(meta),
            role: workload::role(meta).filter(|_| ours).map(Arc::from),
            expected: None,
            upgrade_pending: workload::annotation(meta, annotation::UPGRADE).is_some(),
            never_preempts: own_class.never_preempts,
            origin,
            domain: requests
                .wants_channel()
                .then(|| domain(pod, membership.as_ref().filter(|_| is_ours_to_bind))),
            membership: membership.map(Arc::new),
            unbound: is_ours_to_bind
                .then(|| Box::new(Unbound::of(pod, spec, &key, &labels, &requests))),
            labels: labels.into(),
            requests: requests.into(),
            placed,
            key,
        })
    }
}

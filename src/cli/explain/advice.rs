//! What to do about a reason to wait, as far as the reason alone tells.

use crate::api::condition::Reason;
use crate::api::names::{annotation, label};

pub const BEYOND_THE_BOUND: &str =
    "ask for less, or add larger or more nodes; no pod's end would make room";

pub fn of(reason: Reason) -> Option<String> {
    Some(match reason {
        Reason::WaitingForMembers => format!("create the other pods, or lower minMember or {}", annotation::MIN_MEMBER),
        Reason::PodGroupMissing => format!("create the PodGroup, or give the pods the annotation {}", annotation::MIN_MEMBER),
        Reason::ComputeDomainMissing => format!("create the ComputeDomain, or remove the label {}", label::COMPUTE_DOMAIN),
        Reason::WaitingForVolumes => "create or bind the claim".into(),
        Reason::WaitingForDevices => "see `kubectl describe resourceclaim` for the claim that the message names".into(),
        Reason::InvalidGang | Reason::InvalidRequest | Reason::Unsupported => "correct the pods as the message says".into(),
        Reason::QueueMissing => format!("create the Queue, or name another with the label {}", label::QUEUE),
        Reason::QueueClosed => "name a queue that selects the namespace, or have an admin change this one's namespaceSelector".into(),
        Reason::QueueNotReady => "an admin must correct the Queue; see `kubectl get queues -o wide`".into(),
        Reason::QueueLimitReached => "a higher limit, or less use of it; new nodes would not help".into(),
        Reason::OutsideGuarantee => format!("a higher guarantee, or letting it borrow by removing {}", annotation::PREEMPTIBLE),
        _ => return None,
    })
}

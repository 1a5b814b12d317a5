//! What to do about a reason to wait, as far as the reason and its message tell.

use crate::api::condition::Reason;
use crate::api::names::{annotation, label};
use crate::scheduler::place::{NEEDS_MORE, NEVER_FITS};

/// What keeps a gang out however long it waits.
pub struct Never {
    pub bound: String,
    pub remedy: String,
}

impl Never {
    pub fn on_these_nodes(bound: String) -> Self {
        let remedy =
            "ask for less, or add larger or more nodes; no pod's end would make room".into();
        Self { bound, remedy }
    }

    /// From the words in which the scheduler says why a gang waits.
    pub fn in_message(reason: &str, message: &str) -> Option<Self> {
        if let Some((_, bound)) = message.split_once(NEVER_FITS) {
            return Some(Self::on_these_nodes(bound.into()));
        }
        let more = match reason.parse().ok()? {
            Reason::QueueLimitReached => "a higher limit".into(),
            Reason::OutsideGuarantee => of(Reason::OutsideGuarantee)?,
            _ => return None,
        };
        message.contains(NEEDS_MORE).then(|| Self {
            bound: message.into(),
            remedy: format!("a smaller request, or {more}; no pod's end would make room"),
        })
    }
}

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
        Reason::BindFailed => "an admin must look at the admission rule or the error that the message names".into(),
        _ => return None,
    })
}

//! Standard conditions, and the reasons that Oarlock gives in them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;

use super::whole_seconds;

pub const READY: &str = "Ready";
pub const SCHEDULED: &str = "Scheduled";
pub const DEGRADED: &str = "Degraded";
pub const IDLE: &str = "Idle";
/// On a Node.
pub const DEVICE_FAULT: &str = "DeviceFault";
pub const HONOURED: &str = "Honoured";
pub const CONFIGURED: &str = "Configured";
pub const CONSISTENT: &str = "Consistent";
pub const CLAIMS: &str = "Claims";

/// Vendor programs and drivers supply parts of messages, at any length.
const MESSAGE_LIMIT: usize = 2048;

/// Each is written as its variant's name, and users match on those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Reason {
    // Gangs
    Bound,
    Binding,
    Queued,
    Unschedulable,
    WaitingForMembers,
    WaitingForVolumes,
    WaitingForDevices,
    ResourceQuotaExceeded,
    Preempting,
    PodGroupMissing,
    ComputeDomainMissing,
    InvalidGang,
    InvalidRequest,
    Unsupported,
    BindFailed,
    StartTimedOut,
    EvictionRefused,
    MembersMissing,
    Whole,
    NotHonoured,
    QueueMissing,
    QueueClosed,
    QueueNotReady,
    QueueLimitReached,
    OutsideGuarantee,
    DeviceFault,
    FabricBroken,
    Recovering,
    NoUtilisation,
    // Queues
    Active,
    ParentMissing,
    ParentCycle,
    InvalidQueue,
    Overcommitted,
    // Domains
    NodesReady,
    NoMembers,
    WaitingForNodes,
    WaitingForDaemons,
    NodeContested,
    CliqueFull,
    DaemonFailing,
    NodeLost,
    LinkBroken,
    Deleting,
    // Nodes
    Serving,
    Starting,
    NoDevices,
    NoInjection,
    CdiUnresolved,
    RivalPlugin,
    RivalDriver,
    NoCdi,
    SlicesRefused,
    NotRegistered,
    AgentStopping,
    Pausing,
    Paused,
    Resuming,
    Released,
    Left,
    Applied,
    Draining,
    InvalidRule,
    ApplyFailed,
    ResetRequired,
    Agreed,
    DeviceVanished,
    UnknownHolder,
    AllocatableDiffers,
    KubeletUnreachable,
    StateLost,
    DevicesHealthy,
    PassingFault,
    FatalFault,
}

/// A reason, with the words for the person who must act.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Cause {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
        Cause {
            reason: self,
            message,
        }
    }

    pub fn name(self) -> String {
        self.to_string()
    }
}

/// Builds a status's conditions, keeping the transition time of each one that has not flipped.
pub struct Conditions<'a> {
    pub previous: &'a [Condition],
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    pub fn make(&self, kind: &str, holds: bool, cause: Cause) -> Condition {
        let status = if holds { "True" } else { "False" };
        let unchanged = find(self.previous, kind).filter(|old| old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: cause.reason.name(),
            message: cause.message,
            observed_generation: self.generation,
            last_transition_time: unchanged.map_or(whole_seconds(self.now), |old| {
                old.last_transition_time.clone()
            }),
        }
    }
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// The condition, if it is true.
pub fn find_true<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    find(conditions, kind).filter(|condition| condition.status == "True")
}

/// The condition, if it is there and is false or unknown.
pub fn find_unmet<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    find(conditions, kind).filter(|condition| condition.status != "True")
}

pub fn is_true(conditions: &[Condition], kind: &str) -> bool {
    find_true(conditions, kind).is_some()
}

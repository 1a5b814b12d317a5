use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::quantity::Amount;
use super::recovery::{OnDeviceFault, Recovery};
use super::whole_seconds;

/// What a gang needs in order to start.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "oarlock.dev",
    version = "v1alpha1",
    kind = "PodGroup",
    namespaced,
    status = "PodGroupStatus"
)]
#[kube(shortname = "gang", shortname = "gangs", category = "oarlock")]
#[kube(doc = "A gang: pods that start all at once or not at all.")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(
    name = "State",
    type_ = "string",
    priority = 1,
    json_path = ".status.state"
))]
#[kube(printcolumn(
    name = "Queue",
    type_ = "string",
    priority = 1,
    json_path = ".status.queue"
))]
#[kube(printcolumn(
    name = "Position",
    type_ = "integer",
    priority = 1,
    json_path = ".status.position"
))]
#[kube(printcolumn(
    name = "Expected",
    type_ = "string",
    priority = 1,
    json_path = ".status.expectedStart"
))]
#[kube(printcolumn(name = "Min", type_ = "integer", json_path = ".spec.minMember"))]
#[kube(printcolumn(name = "Scheduled", type_ = "integer", json_path = ".status.scheduled"))]
#[kube(printcolumn(name = "Running", type_ = "integer", json_path = ".status.running"))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Scheduled\")].reason"
))]
#[kube(printcolumn(name = "Trouble", type_ = "string", json_path = ".status.trouble"))]
#[kube(printcolumn(
    name = "Restarts",
    type_ = "integer",
    priority = 1,
    json_path = ".status.recovery.restarts"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    priority = 1,
    json_path = ".status.conditions[?(@.type==\"Scheduled\")].message"
))]
#[serde(rename_all = "camelCase")]
pub struct PodGroupSpec {
    /// How many pods must be placed together. Pods beyond it are placed as room allows.
    #[schemars(range(min = 1))]
    pub min_member: u32,
    /// The gang does not start until this much is free on the nodes that it may use.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub min_resources: BTreeMap<String, Amount>,
    /// The limit on one attempt to bind the gang. 0 or absent means 120; the operator caps it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule_timeout_seconds: Option<u32>,
    /// Where the members must be, relative to each other. In a gang that uses accelerators, members that use none are exempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology: Option<Topology>,
    /// Pack fills as few nodes as it can; Spread uses as many.
    #[serde(default)]
    pub placement: Placement,
    /// Wait keeps the other members when one is lost; Evict frees them if it is not replaced within the timeout.
    #[serde(default)]
    pub on_member_loss: OnMemberLoss,
    /// What follows a lasting fault of a member's device, node or fabric. Report evicts nothing, ReplaceMember evicts that member, and RestartGang all. Absent means what its pods say, else the operator's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_device_fault: Option<OnDeviceFault>,
    /// Its Queue. Absent means the one that its pods name, else the one named as its namespace, else none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub queue: Option<String>,
    /// The longest that it will run, for backfill and for expected starts. Nothing ends it at that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_run_seconds: Option<u32>,
    /// With false it never loses its room to another queue, and so starts only within its queue's guarantee.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preemptible: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Topology {
    /// A node label whose value all members share.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub required: Option<String>,
    /// A node label whose value each run of consecutive ranks shares.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segment: Option<Segment>,
    /// Node labels, widest first. The gang uses as few values of each as it can.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(min = 1, max = 317)))]
    pub preferred: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Segment {
    /// The node label.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    /// How many consecutive ranks share its value.
    #[schemars(range(min = 1))]
    pub size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Placement {
    #[default]
    Pack,
    Spread,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnMemberLoss {
    #[default]
    Wait,
    Evict,
}

/// Where the gang stands. Only the operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodGroupStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Pending until members are bound, Scheduling until enough of them run, then Running, and Finished or Failed.
    #[serde(default)]
    pub phase: Phase,
    /// The scheduler's state for the gang: Collecting its pods, Queued, Starting, Running, Degraded, Evicting or Finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<GangState>,
    /// When it entered that state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_since: Option<MicroTime>,
    /// The gang's latest start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// The unfinished members, grouped by what they request. The first 16 groups are listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pod_sets: Vec<PodSetStatus>,
    /// Members bound to a node, finished ones included.
    #[serde(default)]
    pub scheduled: u32,
    /// Members that are running.
    #[serde(default)]
    pub running: u32,
    /// Members that succeeded.
    #[serde(default)]
    pub succeeded: u32,
    /// Members that failed.
    #[serde(default)]
    pub failed: u32,
    /// When the gang joined the queue. It keeps the queue's order across restarts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queued_at: Option<MicroTime>,
    /// The UID of the waiting pod that holds that place. Pods that come after it has gone queue anew.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queued_by: Option<String>,
    /// The Queue that it is charged to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// Its place among the gangs that wait in its queue, from 1. Only the first 10 have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<u32>,
    /// When it would start if the gangs in its way ran as long as they have declared. Absent when they have not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_start: Option<Time>,
    /// The last attempt that bound the whole gang. Its members are never rolled back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_attempt: Option<String>,
    /// Room that Oarlock keeps for the gang. Other schedulers cannot see it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<Reservation>,
    /// What a person should know at a glance: it was Preempted, is Degraded, or is Idle. Absent when none of those holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Trouble>,
    /// Its recoveries from faults. Absent until the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<Recovery>,
    /// Scheduled: the gang is bound, or why not. Degraded: a started gang is short of members, or has a fault.
    /// Idle, only when true: none of its devices has done any work for some time.
    /// Honoured, only when false: the group that it is derived from has fields with no effect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Trouble {
    Preempted,
    Degraded,
    Idle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GangState {
    #[default]
    Collecting,
    Queued,
    Starting,
    Running,
    Degraded,
    Evicting,
    Finished,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// The attempt that its members carry in the annotation oarlock.dev/attempt.
    pub id: String,
    /// How many members make it whole. Raising minMember changes this only once the new members are bound.
    pub size: u32,
    /// Members that have succeeded and so need no replacement, whether or not their pods still exist.
    #[serde(default)]
    pub succeeded: u32,
    /// How often the same work was started before, and lost all its members.
    #[serde(default)]
    pub restarts: u32,
    /// The UIDs of its members' owners, up to 64 of them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub owners: BTreeSet<String>,
    /// The completions that the members' Jobs had behind them when it began.
    #[serde(default)]
    pub completed_before: u32,
    /// It is half started, and its pods no longer show that, as a member was deleted before it was bound.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lost_unbound_member: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodSetStatus {
    /// How many such members there are.
    pub count: u32,
    /// What each of them requests.
    pub requests: BTreeMap<String, String>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
pub enum Phase {
    #[default]
    Pending,
    Scheduling,
    Running,
    Finished,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reservation {
    /// Waited: it has been blocked for long. Preemption: its victims are ending. Volumes: its claims are being bound.
    /// Starting: some members are bound, and the rest are being tried again or belong to a later stage.
    /// Recovery: members were evicted for a fault, and their replacements are to come.
    /// Devices: its resource claims are allocated, and a device is not ready yet.
    pub reason: ReservationReason,
    /// When the room is given up if the gang has not started. Absent where other gangs may use it meanwhile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
    /// In a cluster with Queues, smaller gangs that start after this time may be evicted once the gang is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// How many nodes the room is on.
    pub node_count: u32,
    /// The first 100 of them.
    pub nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReservationReason {
    Waited,
    Preemption,
    Volumes,
    Starting,
    Recovery,
    Devices,
}

impl Reservation {
    pub fn new<'a>(
        reason: ReservationReason,
        nodes: impl Iterator<Item = &'a String>,
        until: Timestamp,
    ) -> Self {
        let nodes: BTreeSet<_> = nodes.collect();
        Self {
            reason,
            until: (until != Timestamp::MAX).then_some(whole_seconds(until)),
            since: None,
            node_count: nodes.len().try_into().unwrap_or(u32::MAX),
            nodes: nodes.into_iter().take(100).cloned().collect(),
        }
    }

    pub fn ends(&self) -> Timestamp {
        self.until.as_ref().map_or(Timestamp::MAX, |time| time.0)
    }
}

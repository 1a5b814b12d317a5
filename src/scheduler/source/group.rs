//! What another API's group asks for, and what it is told.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde_json::Value;

use super::{ApiName, coscheduling, kubernetes, volcano};
use crate::api::coscheduling::ForeignStatus;
use crate::api::key::Key;
use crate::api::pod_group::PodGroupStatus;
use crate::api::quantity::Amount;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceGroup {
    /// At least 1.
    pub min_member: u32,
    /// Its pods are placed one by one.
    pub is_basic: bool,
    /// The least number of members with each role.
    pub roles: BTreeMap<String, u32>,
    pub min_resources: BTreeMap<String, Amount>,
    /// What its pods do not take of `min_resources` is kept for pods that come later.
    pub holds_min_resources: bool,
    pub timeout_seconds: Option<u32>,
    /// The node label whose value all members share.
    pub required_topology: Option<String>,
    /// It stands in for its pods' own.
    pub priority: Option<Priority>,
    /// Empty when it names none.
    pub queue: String,
    /// Preemption may not take only some of its members.
    pub is_indivisible: bool,
    pub unsupported: Vec<Unsupported>,
    /// The fields that have no effect, each with the reason.
    pub ignored: Vec<String>,
    pub(super) report: Option<Report>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Priority {
    Class(String),
    Value { value: i32, never_preempts: bool },
}

/// A hard constraint that Oarlock cannot keep. The gang waits, unless its pods have the annotation that does the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Unsupported {
    pub field: &'static str,
    pub instead: Option<&'static str>,
}

/// The object's status, and where it is written.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Report {
    api: ApiName,
    key: Key,
    version: Option<String>,
    generation: Option<i64>,
    status: Status,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Status {
    Coscheduling(ForeignStatus),
    Volcano(volcano::Status),
    Kubernetes {
        /// The type of the condition that says whether it is scheduled.
        scheduled: &'static str,
        conditions: Vec<Condition>,
    },
}

/// Where the derived gang stands.
#[derive(Clone, Copy)]
pub struct Progress<'a> {
    /// Absent while it has no pods, or no PodGroup can be derived.
    pub status: Option<&'a PodGroupStatus>,
    /// Why its pods wait.
    pub cause: Option<&'a str>,
    pub was_preempted: bool,
    pub now: Timestamp,
}

/// A merge patch.
#[derive(Debug)]
pub struct StatusPatch {
    pub api: ApiName,
    pub key: Key,
    pub has_subresource: bool,
    pub body: Value,
}

impl Report {
    pub fn new(api: ApiName, metadata: &ObjectMeta, status: Status) -> Self {
        Self {
            api,
            key: Key::of(metadata),
            version: metadata.resource_version.clone(),
            generation: metadata.generation,
            status,
        }
    }
}

impl SourceGroup {
    pub fn version(&self) -> Option<&String> {
        self.report.as_ref()?.version.as_ref()
    }

    /// Whether the two differ only in their status.
    pub fn has_the_terms_of(&self, other: &Self) -> bool {
        let terms = |group: &Self| Self {
            report: None,
            ..group.clone()
        };
        terms(self) == terms(other)
    }

    /// `None` when its status is up to date.
    pub fn next_write(&self, progress: Progress) -> Option<StatusPatch> {
        let report = self.report.as_ref()?;
        let status = match &report.status {
            Status::Coscheduling(old) => {
                serde_json::json!(coscheduling::next_status(old, progress)?)
            }
            Status::Volcano(old) => serde_json::json!(volcano::next_status(old, progress)?),
            Status::Kubernetes {
                scheduled,
                conditions,
            } => {
                let conditions = kubernetes::next_conditions(
                    conditions,
                    scheduled,
                    report.generation,
                    progress,
                )?;
                serde_json::json!({"conditions": conditions})
            }
        };
        Some(StatusPatch {
            api: report.api,
            key: report.key.clone(),
            has_subresource: !matches!(report.status, Status::Volcano(_)),
            body: serde_json::json!({"metadata": {"resourceVersion": report.version}, "status": status}),
        })
    }
}

//! The scheduler-plugins project's PodGroup.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::group::{Progress, Report, SourceGroup, Status};
use super::{ApiName, Description, GangSource, Object, amount};
use crate::api::coscheduling::{ForeignSpec, ForeignStatus};
use crate::api::workload::SourceKind;

impl GangSource for ForeignSpec {
    const API: ApiName = ApiName {
        group: "scheduling.x-k8s.io",
        version: "v1alpha1",
        kind: "PodGroup",
        plural: "podgroups",
    };
    const KIND: SourceKind = SourceKind::CoschedulingGroup;
    type Status = ForeignStatus;

    fn describe(
        Object {
            metadata,
            spec,
            status,
        }: Object<Self>,
    ) -> Description {
        Description::Group(Box::new(SourceGroup {
            min_member: amount(spec.min_member, 1).max(1),
            min_resources: spec.min_resources.unwrap_or_default(),
            timeout_seconds: Some(amount(spec.schedule_timeout_seconds, 0))
                .filter(|seconds| *seconds > 0),
            report: Some(Report::new(
                Self::API,
                &metadata,
                Status::Coscheduling(status),
            )),
            ..SourceGroup::default()
        }))
    }
}

pub(super) fn next_status(old: &ForeignStatus, progress: Progress) -> Option<ForeignStatus> {
    let own = progress.status?;
    let queued_at = own.queued_at.as_ref().map(|time| Time(time.0));
    let status = ForeignStatus {
        phase: Some(own.phase.to_string()),
        running: own.running.try_into().ok(),
        succeeded: own.succeeded.try_into().ok(),
        failed: own.failed.try_into().ok(),
        schedule_start_time: old.schedule_start_time.clone().or(queued_at),
        ..old.clone()
    };
    (status != *old).then_some(status)
}

//! Labels and annotations that look like a wish, and will have no effect.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::membership::volcano_group;
use super::{annotation, label};
use crate::api::names::{annotation, label, volcano};

const PREFIX: &str = "oarlock.dev/";

/// The annotations that users write. The first `GANG_WISHES` count only for Oarlock's own pods.
const WISHES: [&str; 10] = [
    annotation::MIN_MEMBER,
    annotation::GROUP_BY,
    annotation::TOPOLOGY_REQUIRED,
    annotation::TOPOLOGY_PREFERRED,
    annotation::TOPOLOGY_SEGMENT,
    annotation::PLACEMENT,
    annotation::ON_MEMBER_LOSS,
    annotation::ON_DEVICE_FAULT,
    annotation::MAX_RUN_SECONDS,
    annotation::PREEMPTIBLE,
];
const GANG_WISHES: usize = 8;
/// Those that Oarlock writes on pods.
const RECORDS: [&str; 7] = [
    annotation::ATTEMPT,
    annotation::NEXT_MEMBER,
    annotation::GPUS,
    annotation::DERIVED_DOMAIN,
    annotation::ADMITTED,
    annotation::REVISION,
    annotation::UPGRADE,
];
const LABELS: [&str; 4] = [
    label::POD_GROUP,
    label::COMPUTE_DOMAIN,
    label::QUEUE,
    label::DERIVED,
];

/// The admission policy `oarlock-workloads` has the same lists.
#[cfg(test)]
pub const KNOWN_KEYS: [&[&str]; 3] = [&WISHES, &RECORDS, &LABELS];

/// Each is an Event's reason and its note. `other_scheduler` is the pod's scheduler, unless that is Oarlock.
pub fn mistakes(
    meta: &ObjectMeta,
    other_scheduler: Option<&str>,
    wants_channel: bool,
    serves_volcano: bool,
) -> Vec<(&'static str, String)> {
    let mut found: Vec<_> = unknown_key(meta)
        .map(|note| ("UnknownKey", note))
        .into_iter()
        .collect();
    if let Some(scheduler) = other_scheduler {
        // These also group the channel pods of any scheduler into a domain.
        let groups_a_domain = |key: &str| {
            wants_channel
                && [
                    annotation::MIN_MEMBER,
                    annotation::GROUP_BY,
                    label::POD_GROUP,
                ]
                .contains(&key)
        };
        let annotations = WISHES
            .into_iter()
            .take(GANG_WISHES)
            .filter(|key| annotation(meta, key).is_some());
        let mut wishes = annotations.chain(label(meta, label::POD_GROUP).map(|_| label::POD_GROUP));
        if let Some(key) = wishes.find(|key| !groups_a_domain(key)) {
            let note = format!(
                "{key} has no effect, as the pods' scheduler is {scheduler}, so they can start in part: set schedulerName to oarlock"
            );
            found.push(("OtherScheduler", note));
        }
        return found;
    }
    // A gang waits with this as its reason, but a pod that is in none starts.
    found.extend(
        super::on_device_fault(meta)
            .err()
            .map(|note| ("InvalidWish", note)),
    );
    let has_own_gang = annotation(meta, annotation::MIN_MEMBER)
        .or(label(meta, label::POD_GROUP))
        .is_some();
    if let Some(group) = volcano_group(meta).filter(|_| !serves_volcano && !has_own_gang) {
        let note = format!(
            "Volcano's PodGroup {group} has no effect, so the pods can start in part: add volcano to OARLOCK_SCHEDULER_NAMES"
        );
        found.push(("NotHonoured", note));
    }
    if let Some(key) = volcano::NOT_HONOURED
        .into_iter()
        .find(|key| annotation(meta, key).is_some())
    {
        found.push((
            "NotHonoured",
            format!("Volcano's annotation {key} has no effect"),
        ));
    }
    found
}

fn unknown_key(meta: &ObjectMeta) -> Option<String> {
    let is_annotation = |key: &str| WISHES.contains(&key) || RECORDS.contains(&key);
    for key in meta
        .annotations
        .iter()
        .flatten()
        .map(|(key, _)| key.as_str())
    {
        if LABELS.contains(&key) {
            return Some(format!(
                "{key} has no effect as an annotation: make it a label"
            ));
        }
        if key.starts_with(PREFIX) && !is_annotation(key) {
            return Some(format!(
                "Oarlock does not know the annotation {key}; it knows {}",
                WISHES.join(", ")
            ));
        }
    }
    for key in meta.labels.iter().flatten().map(|(key, _)| key.as_str()) {
        if WISHES.contains(&key) {
            return Some(format!(
                "{key} has no effect as a label: make it an annotation"
            ));
        }
        if key.starts_with(PREFIX) && !LABELS.contains(&key) {
            return Some(format!(
                "Oarlock does not know the label {key}; it knows {}",
                LABELS[..3].join(", ")
            ));
        }
    }
    None
}

//! The part of a derived PodGroup's spec that a pod's annotations give.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{annotation, comma_list};
use crate::api::names::annotation;
use crate::api::pod_group::{OnMemberLoss, Placement, PodGroupSpec, Segment, Topology};
use crate::api::recovery::OnDeviceFault;

pub fn bad(key: &str, value: &str, expected: &str) -> String {
    format!("the annotation {key} is {value:?}; it must be {expected}")
}

pub fn count(text: &str) -> Option<u32> {
    text.trim()
        .parse::<i32>()
        .ok()
        .filter(|n| *n > 0)
        .map(i32::unsigned_abs)
}

pub fn on_device_fault(meta: &ObjectMeta) -> Result<Option<OnDeviceFault>, String> {
    let parse = |text: &str| {
        let expected = "Report, ReplaceMember or RestartGang";
        text.parse()
            .map_err(|_| bad(annotation::ON_DEVICE_FAULT, text, expected))
    };
    annotation(meta, annotation::ON_DEVICE_FAULT)
        .map(parse)
        .transpose()
}

pub fn spec(meta: &ObjectMeta, min_member: u32) -> Result<PodGroupSpec, String> {
    let label_key = |key: &str, value: &str| match value.len() {
        1..=317 => Ok(value.to_owned()),
        _ => Err(bad(key, value, "a node label's key")),
    };
    let segment = |text: &str| {
        let parts = text
            .split_once('=')
            .and_then(|(key, size)| Some((key.trim(), count(size)?)));
        let (key, size) =
            parts.ok_or_else(|| bad(annotation::TOPOLOGY_SEGMENT, text, "<label key>=<size>"))?;
        Ok::<_, String>(Segment {
            key: label_key(annotation::TOPOLOGY_SEGMENT, key)?,
            size,
        })
    };
    let required = annotation(meta, annotation::TOPOLOGY_REQUIRED);
    let preferred = annotation(meta, annotation::TOPOLOGY_PREFERRED)
        .map(comma_list)
        .unwrap_or_default();
    if preferred.len() > 16 {
        return Err(bad(
            annotation::TOPOLOGY_PREFERRED,
            &preferred.join(","),
            "at most 16 label keys",
        ));
    }
    let topology = Topology {
        required: required
            .map(|key| label_key(annotation::TOPOLOGY_REQUIRED, key))
            .transpose()?,
        segment: annotation(meta, annotation::TOPOLOGY_SEGMENT)
            .map(segment)
            .transpose()?,
        preferred: preferred
            .iter()
            .map(|key| label_key(annotation::TOPOLOGY_PREFERRED, key))
            .collect::<Result<_, _>>()?,
    };
    let placement = match annotation(meta, annotation::PLACEMENT) {
        None | Some("Pack") => Placement::Pack,
        Some("Spread") => Placement::Spread,
        Some(other) => return Err(bad(annotation::PLACEMENT, other, "Pack or Spread")),
    };
    let on_member_loss = match annotation(meta, annotation::ON_MEMBER_LOSS) {
        None | Some("Wait") => OnMemberLoss::Wait,
        Some("Evict") => OnMemberLoss::Evict,
        Some(other) => return Err(bad(annotation::ON_MEMBER_LOSS, other, "Wait or Evict")),
    };
    let topology = (topology != Topology::default()).then_some(topology);
    Ok(PodGroupSpec {
        min_member,
        topology,
        placement,
        on_member_loss,
        on_device_fault: on_device_fault(meta)?,
        ..Default::default()
    })
}

/// A workload's roles have a template each, and what one of them leaves unsaid, another may say.
pub fn fill_in(spec: &mut PodGroupSpec, other: &PodGroupSpec) {
    if let Some(theirs) = other.topology.clone() {
        let own = spec.topology.get_or_insert_default();
        own.required = own.required.take().or(theirs.required);
        own.segment = own.segment.take().or(theirs.segment);
        if own.preferred.is_empty() {
            own.preferred = theirs.preferred;
        }
    }
    if spec.placement == Placement::default() {
        spec.placement = other.placement;
    }
    spec.on_device_fault = spec.on_device_fault.or(other.on_device_fault);
    if spec.on_member_loss == OnMemberLoss::default() {
        spec.on_member_loss = other.on_member_loss;
    }
}

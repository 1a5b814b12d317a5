//! What a pod's labels and annotations say about its gang, its domain and its placement.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;

use super::key::{Key, digest};
use super::names::{annotation, label, resource};
use super::pod_group::{OnMemberLoss, Placement, PodGroupSpec, Segment, Topology};

/// An object that a pod belongs to: one that it names, or one that Oarlock derives for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub key: Key,
    pub derived: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Membership {
    Alone,
    Named(Key),
    Derived(Key, Box<Template>),
    /// The pod asks for a gang in a way that cannot be followed, for this reason.
    Invalid(String),
}

/// A derived PodGroup's spec, and where the part of it that the pod does not give comes from.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub spec: PodGroupSpec,
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Size {
    Given,
    /// That of the owner with this UID.
    OfOwner(String),
    /// That of the `scheduling.x-k8s.io` PodGroup of this name, with its other fields.
    OfForeignGroup(String),
}

pub fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations
        .as_ref()?
        .get(key)
        .map(|value| value.trim())
}

pub fn label<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.labels
        .as_ref()?
        .get(key)
        .map(String::as_str)
        .filter(|value| !value.is_empty())
}

pub fn controller_uid(meta: &ObjectMeta) -> Option<&str> {
    meta.owner_references
        .iter()
        .flatten()
        .find(|owner| owner.controller == Some(true))
        .map(|owner| &*owner.uid)
}

pub fn internal_address(node: &Node) -> Option<IpAddr> {
    node.status
        .as_ref()?
        .addresses
        .as_ref()?
        .iter()
        .find(|address| address.type_ == "InternalIP")?
        .address
        .parse()
        .ok()
}

pub fn comma_list(text: &str) -> Vec<String> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .map(String::from)
        .collect()
}

pub fn membership(meta: &ObjectMeta) -> Membership {
    let key = |name: &str| Key::new(meta.namespace.as_deref().unwrap_or_default(), name);
    let derive = |size: Result<(u32, Size), String>| match group_name(meta)
        .and_then(|name| Ok((name, template(meta, size?)?)))
    {
        Ok((name, template)) => Membership::Derived(key(&name), Box::new(template)),
        Err(why) => Membership::Invalid(why),
    };
    if let Some(text) = annotation(meta, annotation::MIN_MEMBER) {
        return derive(size(meta, text));
    }
    if let Some(name) = label(meta, label::POD_GROUP) {
        return Membership::Named(key(name));
    }
    if let Some(name) = label(meta, label::COSCHEDULING_GROUP) {
        return derive(Ok((0, Size::OfForeignGroup(name.into()))));
    }
    let constraints = [annotation::TOPOLOGY_REQUIRED, annotation::TOPOLOGY_SEGMENT];
    match constraints
        .into_iter()
        .find(|key| annotation(meta, key).is_some())
    {
        Some(key) => Membership::Invalid(format!(
            "the annotation {key} needs {} beside it",
            annotation::MIN_MEMBER
        )),
        None => Membership::Alone,
    }
}

/// The ComputeDomain of a pod that asks for a channel. It is always in the pod's own namespace.
pub fn domain(meta: &ObjectMeta) -> Link {
    let link = |name: &str, derived| Link {
        key: Key::new(meta.namespace.as_deref().unwrap_or_default(), name),
        derived,
    };
    if let Some(name) = label(meta, label::COMPUTE_DOMAIN) {
        return link(name, false);
    }
    let in_gang = annotation(meta, annotation::MIN_MEMBER).is_some() || group_label(meta).is_some();
    link(
        &group_name(meta)
            .ok()
            .filter(|_| in_gang)
            .unwrap_or_else(|| own_name(meta)),
        true,
    )
}

fn group_label(meta: &ObjectMeta) -> Option<(&'static str, &str)> {
    [label::POD_GROUP, label::COSCHEDULING_GROUP]
        .into_iter()
        .find_map(|key| Some((key, label(meta, key)?)))
}

fn by_label(key: &str, value: &str) -> String {
    derived_name(value, &format!("{key}={value}"))
}

/// The PodGroup that is derived from this `scheduling.x-k8s.io` one.
pub fn derived_from_foreign(foreign: &Key) -> Key {
    Key::new(
        &foreign.namespace,
        &by_label(label::COSCHEDULING_GROUP, &foreign.name),
    )
}

/// The pod's place among its gang's members, where its controller gives it one.
pub fn rank(meta: &ObjectMeta) -> Option<u32> {
    label::RANKS
        .into_iter()
        .find_map(|key| label(meta, key)?.parse().ok())
}

fn group_name(meta: &ObjectMeta) -> Result<String, String> {
    if let Some((key, value)) = group_label(meta) {
        return Ok(by_label(key, value));
    }
    if let Some(key) = annotation(meta, annotation::GROUP_BY) {
        let missing = || {
            format!(
                "{} names the label {key:?}, which the pod does not have",
                annotation::GROUP_BY
            )
        };
        return label(meta, key)
            .map(|value| by_label(key, value))
            .ok_or_else(missing);
    }
    if let Some(value) = label(meta, label::LEADER_WORKER_GROUP) {
        return Ok(by_label(label::LEADER_WORKER_GROUP, value));
    }
    let owner = meta
        .owner_references
        .iter()
        .flatten()
        .find(|owner| owner.controller == Some(true));
    owner
        .map(|owner| derived_name(&owner.name, &owner.uid))
        .ok_or_else(|| {
            format!(
                "the pod has {} but no owner to group it by: add the label {}",
                annotation::MIN_MEMBER,
                label::POD_GROUP
            )
        })
}

fn own_name(meta: &ObjectMeta) -> String {
    derived_name(
        meta.name.as_deref().unwrap_or_default(),
        meta.uid.as_deref().unwrap_or_default(),
    )
}

/// A valid object name that a person recognises, and that differs whenever `identity` does.
fn derived_name(hint: &str, identity: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '-'
        }
    };
    let hint: String = hint.chars().map(plain).take(52).collect();
    format!("{}-{}", hint.trim_matches('-'), digest(identity))
        .trim_start_matches('-')
        .into()
}

fn bad(key: &str, value: &str, expected: &str) -> String {
    format!("the annotation {key} is {value:?}; it must be {expected}")
}

fn count(text: &str) -> Option<u32> {
    text.trim()
        .parse::<i32>()
        .ok()
        .filter(|n| *n > 0)
        .map(i32::unsigned_abs)
}

fn size(meta: &ObjectMeta, text: &str) -> Result<(u32, Size), String> {
    let given = |key, text, expected| {
        count(text)
            .map(|size| (size, Size::Given))
            .ok_or_else(|| bad(key, text, expected))
    };
    match (
        text,
        annotation(meta, annotation::LEADER_WORKER_SIZE),
        controller_uid(meta),
    ) {
        ("all", Some(size), _) => given(annotation::LEADER_WORKER_SIZE, size, "a number"),
        ("all", None, Some(owner)) => Ok((0, Size::OfOwner(owner.into()))),
        ("all", None, None) => Err(bad(
            annotation::MIN_MEMBER,
            text,
            "a number on a pod with no owner",
        )),
        _ => given(annotation::MIN_MEMBER, text, "`all` or a number from 1"),
    }
}

fn template(meta: &ObjectMeta, (min_member, size): (u32, Size)) -> Result<Template, String> {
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
    Ok(Template {
        spec: PodGroupSpec {
            min_member,
            topology,
            placement,
            on_member_loss,
            ..Default::default()
        },
        size,
    })
}

/// One try at starting a gang. The start is whole once `size` pods carry its `id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub id: String,
    pub time: Timestamp,
    pub size: usize,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.id, self.time, self.size)
    }
}

impl FromStr for Attempt {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut parts = text.split(',');
        let mut next = || parts.next().ok_or(());
        Ok(Self {
            id: next()?.into(),
            time: next()?.parse().map_err(drop)?,
            size: next()?.parse().map_err(drop)?,
        })
    }
}

/// The GPU of each container that takes shares. On a node with on-demand GPUs, the key `nvidia.com/gpu` has all the
/// pod's whole ones, joined by `+`.
pub type DeviceAssignment = BTreeMap<String, String>;

pub fn whole_gpus(note: &DeviceAssignment) -> impl Iterator<Item = &str> {
    note.get(resource::GPU)
        .into_iter()
        .flat_map(|gpus| gpus.split('+'))
}

/// Every GPU that the note names.
pub fn noted_gpus(note: &DeviceAssignment) -> impl Iterator<Item = &str> {
    note.values().flat_map(|gpus| gpus.split('+'))
}

/// Reads `a=1,b=2`, passing over what is not a pair.
pub fn parse_pairs(text: &str) -> BTreeMap<String, String> {
    text.split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

pub fn format_pairs(pairs: &BTreeMap<String, String>) -> String {
    pairs
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>()
        .join(",")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn meta(owner: &str, labels: &Value, annotations: &Value) -> ObjectMeta {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "Train_1", "uid": owner, "controller": true});
        let meta = json!({"namespace": "ns", "name": "p", "uid": "u", "ownerReferences": [owner], "labels": labels, "annotations": annotations});
        serde_json::from_value(meta).unwrap()
    }

    fn derived(meta: &ObjectMeta) -> (Key, Template) {
        match membership(meta) {
            Membership::Derived(key, template) => (key, *template),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_job_made_again_under_its_name_is_a_new_gang() {
        let all = json!({annotation::MIN_MEMBER: "all"});
        let (first, template) = derived(&meta("1", &json!({}), &all));
        assert!(first.name.starts_with("train-1-"));
        assert_eq!(template.size, Size::OfOwner("1".into()));
        assert_ne!(first, derived(&meta("2", &json!({}), &all)).0);
        assert_eq!(
            domain(&meta("1", &json!({}), &all)),
            Link {
                key: first,
                derived: true
            }
        );
    }

    #[test]
    fn a_leader_and_its_workers_share_a_gang_despite_their_owners() {
        let labels = json!({label::LEADER_WORKER_GROUP: "abc"});
        let annotations =
            json!({annotation::MIN_MEMBER: "all", annotation::LEADER_WORKER_SIZE: "3"});
        let leader = derived(&meta("1", &labels, &annotations));
        assert_eq!(leader, derived(&meta("2", &labels, &annotations)));
        assert_eq!(leader.1.spec.min_member, 3);
    }

    #[test]
    fn a_pod_outside_any_gang_gets_a_domain_of_its_own() {
        assert!(
            domain(&meta("1", &json!({}), &json!({})))
                .key
                .name
                .starts_with("p-")
        );
    }

    #[test]
    fn a_malformed_annotation_is_named() {
        let cases = [
            (annotation::MIN_MEMBER, "0"),
            (annotation::MIN_MEMBER, "4000000000"),
            (annotation::PLACEMENT, "pack"),
            (annotation::TOPOLOGY_SEGMENT, "rack"),
            (annotation::TOPOLOGY_REQUIRED, ""),
            (annotation::GROUP_BY, "absent"),
        ];
        for (key, value) in cases {
            let mut annotations = json!({annotation::MIN_MEMBER: "2"});
            annotations[key] = json!(value);
            let found = membership(&meta("1", &json!({}), &annotations));
            assert!(
                matches!(&found, Membership::Invalid(why) if why.contains(key)),
                "{key}: {found:?}"
            );
        }
    }

    #[test]
    fn an_attempt_reads_back_and_garbage_does_not() {
        let text = "ab12,2026-01-02T03:04:05Z,4";
        assert_eq!(text.parse::<Attempt>().unwrap().to_string(), text);
        assert!("ab12,yesterday,4".parse::<Attempt>().is_err());
    }

    crate::fuzz::fuzz! {
        fn any_annotations_give_a_valid_name_in_the_pods_own_namespace_or_a_cause(
            size in ["all", "4"],
            segment in ["example.com/rack=16"],
            levels in ["spine, leaf"],
            group in ["other/train", "Train_1"]
        ) {
            let annotations = json!({annotation::MIN_MEMBER: size, annotation::TOPOLOGY_SEGMENT: segment, annotation::TOPOLOGY_PREFERRED: levels});
            let meta = meta("1", &json!({label::POD_GROUP: group}), &annotations);
            assert_eq!(domain(&meta).key.namespace, "ns");
            match membership(&meta) {
                Membership::Derived(key, template) => {
                    let plain = key.name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
                    assert!(key.namespace == "ns" && plain && key.name.len() <= 63 && !key.name.starts_with('-'), "{key}");
                    assert!(template.spec.topology.and_then(|topology| topology.segment).is_some_and(|segment| segment.size > 0));
                }
                other => assert!(matches!(&other, Membership::Invalid(why) if why.contains("oarlock.dev/")), "{other:?}"),
            }
        }

        fn what_is_read_from_a_binding_is_written_back_the_same(
            attempt in ["ab12,2026-01-02T03:04:05.678Z,4"],
            note in ["main=GPU-a,nvidia.com/gpu=GPU-b+GPU-c"]
        ) {
            if let Ok(attempt) = attempt.parse::<Attempt>() {
                assert_eq!(attempt.to_string().parse(), Ok(attempt));
            }
            assert_eq!(parse_pairs(&format_pairs(&parse_pairs(&note))), parse_pairs(&note));
        }
    }
}

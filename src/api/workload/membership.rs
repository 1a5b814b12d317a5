//! Which gang and which domain a pod belongs to.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::framework::{self, SourceKind, SourceRef};
use super::wishes::{self, bad, count};
use super::{annotation, controller, controller_uid, label};
use crate::api::key::{Key, digest};
use crate::api::names::{annotation, jobset, label, leader_worker, volcano};
use crate::api::pod_group::PodGroupSpec;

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
    /// The framework's object that the pod is part of.
    pub workload: Option<SourceRef>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Size {
    Given,
    /// That of the owner with this UID.
    OfOwner(String),
    /// The sum over the owners whose pods share the gang's label.
    OfOwners,
    /// That of the template's workload. A LeaderWorkerSet's pod also gives it in the spec.
    OfWorkload,
    /// That of this role of the template's workload.
    OfRole(String),
    /// That of another API's group, with its other fields.
    OfGroup(SourceRef),
}

impl Template {
    /// The other projects' objects that the gang depends on.
    pub fn sources(&self) -> impl Iterator<Item = &SourceRef> {
        self.group().into_iter().chain(&self.workload)
    }

    pub fn group(&self) -> Option<&SourceRef> {
        match &self.size {
            Size::OfGroup(group) => Some(group),
            _ => None,
        }
    }
}

impl Membership {
    pub fn template(&self) -> Option<&Template> {
        match self {
            Self::Derived(_, template) => Some(template),
            _ => None,
        }
    }
}

/// `scheduling_group` is the name in the pod's `spec.schedulingGroup`.
pub fn membership(
    meta: &ObjectMeta,
    scheduling_group: Option<&str>,
    serves_volcano: bool,
) -> Membership {
    let foreign = foreign_group(meta, scheduling_group, serves_volcano);
    let derived = if let Some(text) = annotation(meta, annotation::MIN_MEMBER) {
        by_annotation(meta, text, foreign.as_ref())
    } else if let Some(name) = label(meta, label::POD_GROUP) {
        return Membership::Named(key(meta, name));
    } else if let Some(group) = foreign {
        derive(meta, &name_for(&group), 0, Size::OfGroup(group))
    } else {
        let constraints = [annotation::TOPOLOGY_REQUIRED, annotation::TOPOLOGY_SEGMENT];
        match constraints
            .into_iter()
            .find(|key| annotation(meta, key).is_some())
        {
            Some(key) => Err(format!(
                "the annotation {key} needs {} beside it",
                annotation::MIN_MEMBER
            )),
            None => Ok(Membership::Alone),
        }
    };
    derived.unwrap_or_else(Membership::Invalid)
}

fn key(meta: &ObjectMeta, name: &str) -> Key {
    Key::new(meta.namespace.as_deref().unwrap_or_default(), name)
}

fn derive(
    meta: &ObjectMeta,
    name: &str,
    min_member: u32,
    size: Size,
) -> Result<Membership, String> {
    let template = Template {
        spec: wishes::spec(meta, min_member)?,
        workload: framework::workload(meta).filter(|_| size != Size::Given),
        size,
    };
    Ok(Membership::Derived(key(meta, name), Box::new(template)))
}

fn by_annotation(
    meta: &ObjectMeta,
    text: &str,
    foreign: Option<&SourceRef>,
) -> Result<Membership, String> {
    let (chosen, workload) = (chosen_name(meta)?, framework::workload(meta));
    // A framework's Jobs may each have a group of their own, so `all` goes by the framework first.
    let implied = workload
        .as_ref()
        .filter(|_| text == "all")
        .and_then(|workload| whole_name(meta, workload));
    let name = match chosen.clone().or(implied).or(foreign.map(name_for)) {
        Some(name) => name,
        None => default_name(meta)?,
    };
    if text != "all" {
        let size = count(text)
            .ok_or_else(|| bad(annotation::MIN_MEMBER, text, "`all` or a number from 1"))?;
        return derive(meta, &name, size, Size::Given);
    }
    if let Some(text) = annotation(meta, leader_worker::SIZE) {
        let size = count(text).ok_or_else(|| bad(leader_worker::SIZE, text, "a number"))?;
        return derive(meta, &name, size, Size::OfWorkload);
    }
    let by_role = annotation(meta, annotation::GROUP_BY).filter(|key| {
        workload.is_some() && group_label(meta).is_none() && framework::is_role_label(key)
    });
    if let Some((role, workload)) = by_role.and(framework::role(meta)).zip(workload.as_ref()) {
        // Every workload of the kind has this role.
        let whole = whole_name(meta, workload)
            .unwrap_or_else(|| format!("{}/{}", workload.kind, workload.name));
        let name = derived_name(
            &format!("{}-{role}", workload.name),
            &format!("{whole}/{role}"),
        );
        return derive(meta, &name, 0, Size::OfRole(role.into()));
    }
    let by_name = annotation(meta, annotation::GROUP_BY)
        .is_some_and(|key| [jobset::NAME, jobset::UID].contains(&key));
    let is_whole = chosen.is_none() || (by_name && group_label(meta).is_none());
    let size = match controller_uid(meta) {
        _ if workload.is_some() && is_whole => Size::OfWorkload,
        Some(_) if chosen.is_some() || foreign.is_some() => Size::OfOwners,
        Some(owner) => Size::OfOwner(owner.into()),
        None => {
            return Err(bad(
                annotation::MIN_MEMBER,
                text,
                "a number on a pod with no owner",
            ));
        }
    };
    derive(meta, &name, 0, size)
}

/// The name that a pod, or a template, gives for a coscheduling or a Volcano group.
pub fn foreign_group_name(meta: &ObjectMeta) -> Option<String> {
    foreign_group(meta, None, true).map(|group| group.name)
}

fn foreign_group(
    meta: &ObjectMeta,
    scheduling_group: Option<&str>,
    serves_volcano: bool,
) -> Option<SourceRef> {
    if let Some(name) = label(meta, label::COSCHEDULING_GROUP) {
        return Some(SourceRef::new(SourceKind::CoschedulingGroup, name));
    }
    if let Some(name) = scheduling_group {
        let kind = if name.contains('/') {
            SourceKind::KubernetesWorkload
        } else {
            SourceKind::KubernetesGroup
        };
        return Some(SourceRef::new(kind, name));
    }
    let name = volcano_group(meta).filter(|_| serves_volcano)?;
    Some(SourceRef::new(SourceKind::VolcanoGroup, name))
}

pub(super) fn volcano_group(meta: &ObjectMeta) -> Option<&str> {
    let named = |key| annotation(meta, key).filter(|name| !name.is_empty());
    volcano::GROUP_NAMES.into_iter().find_map(named)
}

/// The PodGroup that is derived from another API's group.
pub fn derived_from(namespace: &str, group: &SourceRef) -> Key {
    Key::new(namespace, &name_for(group))
}

fn name_for(group: &SourceRef) -> String {
    let api = match group.kind {
        SourceKind::CoschedulingGroup => label::COSCHEDULING_GROUP,
        SourceKind::VolcanoGroup => volcano::GROUP_NAMES[0],
        _ => "scheduling.k8s.io",
    };
    by_label(api, &group.name)
}

/// The ComputeDomain of a pod that asks for a channel. It is always in the pod's own namespace.
///
/// The operator and the agent must agree on it, and it must not change under a running pod. So a gang that only
/// Oarlock's scheduler can tell, such as a whole JobSet, is named in the pod's Binding.
pub fn domain(meta: &ObjectMeta) -> Link {
    let link = |name: &str, derived| Link {
        key: key(meta, name),
        derived,
    };
    if let Some(name) = label(meta, label::COMPUTE_DOMAIN) {
        return link(name, false);
    }
    if let Some(name) =
        annotation(meta, annotation::DERIVED_DOMAIN).filter(|name| is_derived_name(name))
    {
        return link(name, true);
    }
    let in_gang = annotation(meta, annotation::MIN_MEMBER).is_some() || group_label(meta).is_some();
    let gang = chosen_name(meta).and_then(|chosen| chosen.map_or_else(|| default_name(meta), Ok));
    link(
        &gang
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

/// The gang's name where the pod's author has said what groups it.
fn chosen_name(meta: &ObjectMeta) -> Result<Option<String>, String> {
    if let Some((key, value)) = group_label(meta) {
        return Ok(Some(by_label(key, value)));
    }
    let Some(key) = annotation(meta, annotation::GROUP_BY) else {
        return Ok(None);
    };
    match label(meta, key) {
        Some(value) => Ok(Some(by_label(key, value))),
        None => Err(format!(
            "{} names the label {key:?}, which the pod does not have",
            annotation::GROUP_BY
        )),
    }
}

/// For the frameworks whose pods have several owners.
fn whole_name(meta: &ObjectMeta, workload: &SourceRef) -> Option<String> {
    let identity = match workload.kind {
        // A restart makes new pods beside the old ones.
        SourceKind::JobSet => {
            let [uid, attempt] =
                [jobset::UID, jobset::ATTEMPT].map(|key| label(meta, key).unwrap_or_default());
            format!("{uid}/{attempt}")
        }
        SourceKind::MpiJob => String::new(),
        _ => return None,
    };
    Some(derived_name(
        &workload.name,
        &format!("{}/{}/{identity}", workload.kind, workload.name),
    ))
}

fn default_name(meta: &ObjectMeta) -> Result<String, String> {
    if let Some(value) = label(meta, leader_worker::GROUP) {
        return Ok(by_label(leader_worker::GROUP, value));
    }
    match controller(meta) {
        Some(owner) => Ok(derived_name(&owner.name, &owner.uid)),
        None => Err(format!(
            "the pod has {} but no owner to group it by: add the label {}",
            annotation::MIN_MEMBER,
            label::POD_GROUP
        )),
    }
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

/// A pod's author can write anything in an annotation.
fn is_derived_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&name.len()) && name.chars().all(is_plain) && name.trim_matches('-') == name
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
        match membership(meta, None, false) {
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
        let labels = json!({leader_worker::GROUP: "abc"});
        let annotations = json!({annotation::MIN_MEMBER: "all", leader_worker::SIZE: "3"});
        let leader = derived(&meta("1", &labels, &annotations));
        assert_eq!(leader, derived(&meta("2", &labels, &annotations)));
        assert_eq!(leader.1.spec.min_member, 3);
    }

    #[test]
    fn a_pod_outside_any_gang_gets_a_domain_of_its_own() {
        let mut pod = meta("1", &json!({}), &json!({}));
        let own = domain(&pod);
        assert!(own.derived && own.key.name.starts_with("p-"));
        pod.uid = Some("another".into());
        assert_ne!(domain(&pod).key, own.key);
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
            let found = membership(&meta("1", &json!({}), &annotations), None, false);
            assert!(
                matches!(&found, Membership::Invalid(why) if why.contains(key)),
                "{key}: {found:?}"
            );
        }
    }

    #[test]
    fn a_running_pod_keeps_the_domain_of_its_job_unless_its_binding_names_another() {
        let (labels, mut all) = (
            json!({jobset::NAME: "set"}),
            json!({annotation::MIN_MEMBER: "all"}),
        );
        let of_job = domain(&meta("1", &json!({}), &all));
        assert_eq!(domain(&meta("1", &labels, &all)), of_job);
        all[annotation::DERIVED_DOMAIN] = json!("../other");
        assert_eq!(domain(&meta("1", &labels, &all)), of_job);
        all[annotation::DERIVED_DOMAIN] = json!("set-1");
        assert_eq!(domain(&meta("1", &labels, &all)).key.name, "set-1");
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
            match membership(&meta, None, false) {
                Membership::Derived(key, template) => {
                    let plain = key.name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
                    assert!(key.namespace == "ns" && plain && key.name.len() <= 63 && !key.name.starts_with('-'), "{key}");
                    assert!(template.spec.topology.and_then(|topology| topology.segment).is_some_and(|segment| segment.size > 0));
                }
                other => assert!(matches!(&other, Membership::Invalid(why) if why.contains("oarlock.dev/")), "{other:?}"),
            }
        }

    }
}

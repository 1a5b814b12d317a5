//! What the API server holds, and what its watches have yet to tell.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    Node, PersistentVolume, PersistentVolumeClaim, Pod, PodCondition,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::core::FinalizerExt;

use super::objects::{NewPod, entry, key};
use crate::api::key::Key;
use crate::api::names::{annotation, finalizer, label};
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::queue::Queue;
use crate::api::workload::{SourceKind, format_pairs};
use crate::model::Labels;
use crate::model::dra::claim::{ClaimSpec, Class};
use crate::model::dra::device::Slice;
use crate::model::dra::status::Claim;
use crate::scheduler::cache::Update;
use crate::scheduler::cache::budget::DisruptionBudget;
use crate::scheduler::cache::dra::DraUpdate;
use crate::scheduler::cache::node::NodeObject;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::storage::{ClaimEntry, SELECTED_NODE, StorageUpdate, VolumeEntry};
use crate::scheduler::effect::{Binding, ClaimBinding, ClaimTarget};
use crate::scheduler::gang::status::GroupWrite;
use crate::scheduler::source::Description;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Node,
    Devices,
    Namespace,
    Queue,
    Owner,
    Source,
    Group,
    Budget,
    Volume,
    Claim,
    DeviceClass,
    Slice,
    Template,
    ResourceClaim,
    Pod,
}

#[derive(Clone)]
pub enum Object {
    Node(Arc<Node>),
    Devices(Arc<NodeDevices>),
    Namespace(Labels),
    Queue(Arc<Queue>),
    Owner(Owner),
    Source(SourceKind, Description),
    Group(Arc<PodGroup>),
    Budget(Arc<PodDisruptionBudget>),
    Volume(Arc<PersistentVolume>),
    Claim(Arc<PersistentVolumeClaim>),
    DeviceClass(Arc<DeviceClass>),
    Slice(Arc<Slice>),
    Template(Arc<ResourceClaimSpec>),
    ResourceClaim(Arc<ResourceClaim>),
    Pod(Arc<Pod>, Arc<PodEntry>),
}

impl Object {
    fn kind(&self) -> Kind {
        match self {
            Self::Node(_) => Kind::Node,
            Self::Devices(_) => Kind::Devices,
            Self::Namespace(_) => Kind::Namespace,
            Self::Queue(_) => Kind::Queue,
            Self::Owner(_) => Kind::Owner,
            Self::Source(..) => Kind::Source,
            Self::Group(_) => Kind::Group,
            Self::Budget(_) => Kind::Budget,
            Self::Volume(_) => Kind::Volume,
            Self::Claim(_) => Kind::Claim,
            Self::DeviceClass(_) => Kind::DeviceClass,
            Self::Slice(_) => Kind::Slice,
            Self::Template(_) => Kind::Template,
            Self::ResourceClaim(_) => Kind::ResourceClaim,
            Self::Pod(..) => Kind::Pod,
        }
    }

    fn update(&self, name: &str, exists: bool) -> (Key, Update) {
        let update = match self {
            Self::Node(node) => Update::Node(exists.then(|| NodeObject::of(node).into())),
            Self::Devices(devices) => Update::Devices(exists.then(|| Arc::clone(devices))),
            Self::Namespace(labels) => Update::Namespace(exists.then(|| labels.clone())),
            Self::Queue(queue) => Update::Queue(exists.then(|| Arc::clone(queue))),
            Self::Owner(owner) => Update::Owner {
                uid: name.into(),
                owner: exists.then(|| owner.clone()),
                adds_to: None,
            },
            Self::Source(kind, description) => {
                Update::Source(*kind, exists.then(|| description.clone()))
            }
            Self::Group(group) => Update::Group(exists.then(|| Arc::clone(group))),
            Self::Budget(budget) => {
                Update::Budget(DisruptionBudget::of((**budget).clone()).filter(|_| exists))
            }
            Self::Volume(volume) => Update::Storage(StorageUpdate::Volume(
                exists.then(|| VolumeEntry::of((**volume).clone()).into()),
            )),
            Self::Claim(claim) => Update::Storage(StorageUpdate::Claim(
                exists.then(|| ClaimEntry::of((**claim).clone()).into()),
            )),
            Self::DeviceClass(class) => Update::Dra(DraUpdate::Class(
                exists.then(|| Class::of((**class).clone())),
            )),
            Self::Slice(slice) => Update::Dra(DraUpdate::Slice(exists.then(|| Arc::clone(slice)))),
            Self::Template(spec) => Update::Dra(DraUpdate::Template(
                exists.then(|| ClaimSpec::of(Some((**spec).clone())).into()),
            )),
            Self::ResourceClaim(claim) => Update::Dra(DraUpdate::Claim(
                exists.then(|| Claim::of((**claim).clone()).into()),
            )),
            Self::Pod(_, pod) => Update::Pod(exists.then(|| (**pod).clone().into())),
        };
        (key(name), update)
    }
}

#[derive(Clone, Default)]
pub struct World {
    pub now: Timestamp,
    /// Counts the changes.
    pub version: u64,
    /// It is older than Kubernetes 1.34.
    pub lacks_dra: bool,
    objects: BTreeMap<(Kind, String), Object>,
    /// Each kind has its own watch, and none keeps step with another.
    watches: BTreeMap<Kind, VecDeque<(String, Object, bool)>>,
}

impl World {
    pub fn put(&mut self, name: &str, object: Object) {
        self.version += 1;
        self.watches.entry(object.kind()).or_default().push_back((
            name.into(),
            object.clone(),
            true,
        ));
        self.objects.insert((object.kind(), name.into()), object);
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        if let Some(object) = self.objects.remove(&(kind, name.into())) {
            self.version += 1;
            self.watches
                .entry(kind)
                .or_default()
                .push_back((name.into(), object, false));
        }
    }

    /// All that exists, as a new leader lists it.
    pub fn list(&mut self) -> Vec<(Key, Update)> {
        self.watches.clear();
        self.objects
            .iter()
            .map(|((_, name), object)| object.update(name, true))
            .chain((!self.lacks_dra).then(|| (key(""), Update::Dra(DraUpdate::ClaimsListed))))
            .collect()
    }

    /// The watches break off, and then tell only the last state of each object that has changed.
    pub fn relist(&mut self) {
        for watch in self.watches.values_mut() {
            let last: BTreeMap<_, _> = watch
                .drain(..)
                .map(|change| (change.0.clone(), change))
                .collect();
            watch.extend(last.into_values());
        }
    }

    /// The kinds whose watch has something to tell.
    pub fn lagging(&self) -> Vec<Kind> {
        self.watches
            .iter()
            .filter(|(_, watch)| !watch.is_empty())
            .map(|(kind, _)| *kind)
            .collect()
    }

    pub fn tell(&mut self, kind: Kind) -> Option<(Key, Update)> {
        let (name, object, exists) = self.watches.get_mut(&kind)?.pop_front()?;
        Some(object.update(&name, exists))
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<&Object> {
        self.objects.get(&(kind, name.into()))
    }

    pub fn names(&self, kind: Kind) -> impl Iterator<Item = &str> {
        let of_kind = self.objects.keys().filter(move |(own, _)| *own == kind);
        of_kind.map(|(_, name)| name.as_str())
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodEntry> {
        self.objects.values().filter_map(|object| match object {
            Object::Pod(_, pod) => Some(&**pod),
            _ => None,
        })
    }

    pub fn pod(&self, name: &str) -> Option<&PodEntry> {
        match self.get(Kind::Pod, name)? {
            Object::Pod(_, pod) => Some(pod),
            _ => None,
        }
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        match self.get(Kind::Node, name)? {
            Object::Node(node) => Some(node),
            _ => None,
        }
    }

    pub fn group(&self, name: &str) -> Option<&PodGroup> {
        match self.get(Kind::Group, name)? {
            Object::Group(group) => Some(group),
            _ => None,
        }
    }

    /// As the API server writes it.
    pub fn whole_second(&self) -> Time {
        Time(Timestamp::from_second(self.now.as_second()).unwrap())
    }

    pub fn create_pod(&mut self, pod: NewPod) {
        let mut pod = pod.build();
        pod.metadata.creation_timestamp = Some(self.whole_second());
        self.put_pod(pod);
    }

    fn put_pod(&mut self, pod: Pod) {
        let entry = entry(&pod);
        self.put(&pod.name_any(), Object::Pod(pod.into(), entry.into()));
    }

    pub fn change_pod(&mut self, name: &str, change: impl FnOnce(&mut Pod)) {
        if let Some(Object::Pod(pod, _)) = self.get(Kind::Pod, name) {
            let mut pod = Pod::clone(pod);
            change(&mut pod);
            self.put_pod(pod);
        }
    }

    pub fn set_phase(&mut self, name: &str, phase: &str) {
        self.change_pod(name, |pod| {
            pod.status.get_or_insert_default().phase = Some(phase.into());
        });
    }

    /// A pod on a node stays until its kubelet has stopped it.
    pub fn delete_pod(&mut self, name: &str) {
        if self.pod(name).is_some_and(|pod| pod.occupies().is_some()) {
            let now = self.whole_second();
            self.change_pod(name, |pod| {
                _ = pod.metadata.deletion_timestamp.get_or_insert(now);
            });
        } else {
            self.remove(Kind::Pod, name);
        }
    }

    pub fn put_node(&mut self, node: Node) {
        self.put(&node.name_any(), Object::Node(node.into()));
    }

    pub fn change_node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.node(name).cloned() {
            change(&mut node);
            self.put_node(node);
        }
    }

    pub fn put_group(&mut self, mut group: PodGroup) {
        let (name, meta) = (group.name_any(), &mut group.metadata);
        if meta.deletion_timestamp.is_some() && meta.finalizers.as_ref().is_none_or(Vec::is_empty) {
            return self.remove(Kind::Group, &name);
        }
        meta.namespace = Some("ns".into());
        meta.resource_version = Some(self.version.to_string());
        meta.uid.get_or_insert(self.version.to_string());
        meta.creation_timestamp.get_or_insert(self.whole_second());
        self.put(&name, Object::Group(group.into()));
    }

    pub fn change_group(&mut self, name: &str, change: impl FnOnce(&mut PodGroup)) {
        if let Some(mut group) = self.group(name).cloned() {
            change(&mut group);
            self.put_group(group);
        }
    }

    pub fn delete_group(&mut self, name: &str) {
        let now = self.whole_second();
        self.change_group(name, |group| {
            _ = group.metadata.deletion_timestamp.get_or_insert(now);
        });
    }

    pub fn queue(&self, name: &str) -> Option<&Queue> {
        match self.get(Kind::Queue, name)? {
            Object::Queue(queue) => Some(queue),
            _ => None,
        }
    }

    pub fn annotation(&self, pod: &str, key: &str) -> Option<&str> {
        match self.get(Kind::Pod, pod)? {
            Object::Pod(pod, _) => pod.annotations().get(key).map(String::as_str),
            _ => None,
        }
    }

    /// Creates the Queue, or changes its spec.
    pub fn put_queue(&mut self, name: &str, spec: serde_json::Value) {
        let mut queue = Queue::new(name, serde_json::from_value(spec).unwrap());
        queue.metadata.creation_timestamp = Some(self.whole_second());
        if let Some(old) = self.queue(name) {
            (queue.metadata, queue.status) = (old.metadata.clone(), old.status.clone());
        }
        *queue.metadata.generation.get_or_insert(0) += 1;
        self.put(name, Object::Queue(queue.into()));
    }

    pub fn write_queue(&mut self, new: &Queue) {
        if let Some(mut queue) = self.queue(&new.name_any()).cloned() {
            queue.status = serde_json::from_value(serde_json::json!(new.status)).unwrap();
            self.put(&new.name_any(), Object::Queue(queue.into()));
        }
    }

    pub fn can_bind(&self, name: &str) -> bool {
        self.pod(name)
            .is_some_and(|pod| pod.placed.is_none() && !pod.terminating())
    }

    pub fn bind(&mut self, Binding { pod, placed, .. }: &Binding) {
        let annotations = [
            (
                annotation::ATTEMPT,
                placed.attempt.as_ref().map(ToString::to_string),
            ),
            (annotation::NEXT_MEMBER, placed.next_member.clone()),
            (
                annotation::GPUS,
                (!placed.gpus.is_empty()).then(|| format_pairs(&placed.gpus)),
            ),
            (
                annotation::ADMITTED,
                placed.admitted.as_ref().map(ToString::to_string),
            ),
        ];
        let scheduled = PodCondition {
            type_: "PodScheduled".into(),
            status: "True".into(),
            last_transition_time: Some(self.whole_second()),
            ..PodCondition::default()
        };
        self.change_pod(&pod.key.name, |pod| {
            pod.status.get_or_insert_default().conditions = Some(vec![scheduled]);
            pod.spec.get_or_insert_default().node_name = Some(placed.node.clone());
            pod.annotations_mut().extend(
                annotations
                    .into_iter()
                    .filter_map(|(key, value)| Some((key.into(), value?))),
            );
        });
    }

    /// Only records the choice. No volume controller follows it up.
    pub fn bind_claim(&mut self, ClaimBinding { claim, uid, target }: ClaimBinding) {
        match target {
            ClaimTarget::Node { name, .. } => {
                if let Some(Object::Claim(mut own)) = self.get(Kind::Claim, &claim.name).cloned() {
                    Arc::make_mut(&mut own)
                        .annotations_mut()
                        .insert(SELECTED_NODE.into(), name);
                    self.put(&claim.name, Object::Claim(own));
                }
            }
            ClaimTarget::Volume { name, .. } => {
                if let Some(Object::Volume(mut own)) = self.get(Kind::Volume, &name).cloned() {
                    let to = serde_json::json!({"namespace": claim.namespace, "name": claim.name, "uid": uid});
                    Arc::make_mut(&mut own)
                        .spec
                        .get_or_insert_default()
                        .claim_ref = serde_json::from_value(to).unwrap();
                    self.put(&name, Object::Volume(own));
                }
            }
        }
    }

    /// A write that is based on an old version is lost.
    pub fn write_group(&mut self, name: &str, write: GroupWrite) {
        let stored = self
            .group(name)
            .map(|group| group.metadata.resource_version.clone());
        let is_current =
            |group: &PodGroup| stored.as_ref() == Some(&group.metadata.resource_version);
        match write {
            GroupWrite::Create(spec) if stored.is_none() => {
                let mut group = PodGroup::new(name, *spec);
                group
                    .labels_mut()
                    .insert(label::DERIVED.into(), "true".into());
                group.add_finalizer(finalizer::GANG);
                self.put_group(group);
            }
            GroupWrite::Finalizer(group, wanted) if is_current(&group) => {
                self.change_group(name, |group| {
                    group.metadata.finalizers = wanted.then(|| vec![finalizer::GANG.into()]);
                });
            }
            GroupWrite::Delete(group) if is_current(&group) => self.delete_group(name),
            GroupWrite::Spec(new) if is_current(&new) => {
                self.change_group(name, |group| group.spec = new.spec);
            }
            GroupWrite::Status(new) if is_current(&new) => {
                // Only what survives as text reaches the next leader.
                let status =
                    serde_json::from_value(serde_json::to_value(&new.status).unwrap()).unwrap();
                self.change_group(name, |group| group.status = status);
            }
            _ => {}
        }
    }
}

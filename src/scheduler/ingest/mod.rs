//! One watch for each kind. Objects are cut down to what the cache keeps here, and not on the core's thread.

mod any_pod;
pub mod dra;
mod optional;
mod pods;

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, PodTemplateSpec, ResourceQuota};
use k8s_openapi::api::scheduling::v1 as scheduling;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Api, Client};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

pub use self::any_pod::AnyPod;
use self::optional::OptionalKinds;
pub use self::pods::PodReader;
use super::cache::budget::DisruptionBudget;
use super::cache::node::NodeObject;
use super::cache::owner::Owner;
use super::cache::storage::{
    Attachment, CapacityEntry, ClaimEntry, ClassEntry, DriverEntry, NodeDrivers, StorageUpdate,
    VolumeEntry,
};
use super::cache::{Cache, PriorityClass, Update};
use super::source;
use crate::api::compute_domain::ComputeDomain;
use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::queue::Queue;
use crate::api::sharing_policy::SharingPolicy;
use crate::api::workload::{self, Membership, Size};
use crate::client::watch::{self, Change, Watchable};
use crate::model::quota::Quota;

/// Oarlock's own objects, whole, for their controllers.
pub struct Stores {
    pub domains: Store<ComputeDomain>,
    pub devices: Store<NodeDevices>,
    pub policies: Store<SharingPolicy>,
}

/// How much of the cluster is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// Nodes, pods and Oarlock's own objects.
    Fleet,
    /// And all else that the scheduler honours.
    Everything,
}

pub trait Message: From<(Key, Update)> + Send + 'static {}
impl<M: From<(Key, Update)> + Send + 'static> Message for M {}

/// Starts the watches in `tasks`, and returns once all that exists has been sent.
pub async fn watch<M: Message>(
    client: &Client,
    updates: &mpsc::Sender<M>,
    scheduler_names: Vec<String>,
    extent: Extent,
    tasks: &mut JoinSet<()>,
) -> Stores {
    let mut feed = Feed {
        client,
        updates: updates.clone(),
        tasks,
        once: false,
        synced: Vec::new(),
    };
    let stores = feed.all(PodReader::new(scheduler_names), extent).await;
    futures::future::join_all(feed.synced).await;
    stores
}

/// The cluster as it is now.
pub async fn snapshot(
    client: &Client,
    scheduler_names: Vec<String>,
    extent: Extent,
) -> anyhow::Result<(Cache, Stores)> {
    let ((updates, mut listed), mut tasks) = (mpsc::channel::<(Key, Update)>(512), JoinSet::new());
    let mut feed = Feed {
        client,
        updates,
        tasks: &mut tasks,
        once: true,
        synced: Vec::new(),
    };
    let stores = feed.all(PodReader::new(scheduler_names), extent).await;
    drop(feed.updates);
    let mut cache = Cache::default();
    let fill = async {
        while let Some((key, update)) = listed.recv().await {
            cache.apply(&key, update);
            cache.take_events();
        }
        Ok(())
    };
    let check = async {
        for result in feed.synced {
            result.await??;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(fill, check)?;
    let pods: Vec<_> = cache.pods().map(|(id, _)| id).collect();
    super::selectors::evaluate_for(&mut cache, &pods);
    cache.settle_queues();
    cache.take_events();
    Ok((cache, stores))
}

struct Feed<'a, M> {
    client: &'a Client,
    updates: mpsc::Sender<M>,
    tasks: &'a mut JoinSet<()>,
    /// Lists, and does not watch.
    once: bool,
    synced: Vec<oneshot::Receiver<anyhow::Result<()>>>,
}

impl<M: Message> Feed<'_, M> {
    async fn all(&mut self, mut reader: PodReader, extent: Extent) -> Stores {
        let stores = Stores {
            domains: self.store(Update::Domain),
            devices: self.store(Update::Devices),
            policies: self.store(Update::Policy),
        };
        self.kind(|_, group: Option<PodGroup>| Update::Group(group.map(Arc::new)));
        let mut optional = OptionalKinds::new(self.once || reader.serves_volcano());
        self.kind_with_several(
            move |_, pod: Option<AnyPod>| reader.read(pod.map(Pod::from).as_ref()),
            None,
        );
        self.kind(|_, node: Option<Node>| {
            Update::Node(node.map(|node| Box::new(NodeObject::of(&node))))
        });
        if extent == Extent::Fleet {
            return stores;
        }
        self.owners::<Job>(Owner::of_job, template_of_unfinished);
        self.owners::<StatefulSet>(Owner::of_stateful_set, |set| Some(&set.spec.template));
        // A Deployment's old ReplicaSets stay, at no replicas.
        self.owners::<ReplicaSet>(Owner::of_replica_set, |set| {
            set.spec
                .template
                .as_ref()
                .filter(|_| set.spec.replicas != Some(0))
        });
        self.kind(|_, namespace: Option<Namespace>| {
            Update::Namespace(namespace.and_then(|namespace| namespace.metadata.labels))
        });
        self.kind(|_, budget| Update::Budget(Option::and_then(budget, DisruptionBudget::of)));
        self.storage();
        // An earlier release's role does not cover these.
        optional.add::<DaemonSet>(|feed| {
            feed.owners::<DaemonSet>(|_| Some(Owner::DaemonSet), |_| None);
        });
        optional.add::<ResourceQuota>(|feed| {
            feed.kind(|_, quota| Update::Quota(Option::map(quota, Quota::of)));
        });
        optional.add::<scheduling::PriorityClass>(|feed| {
            feed.kind(|_, class| Update::PriorityClass(Option::map(class, priority_class)));
        });
        let follow_queues: fn(&mut Feed<M>) = |feed| {
            feed.kind(|_, queue| Update::Queue(Option::map(queue, Arc::new)));
        };
        if self.once {
            optional.add::<Queue>(follow_queues);
        } else {
            optional.add_vital::<Queue>(follow_queues);
        }
        source::visit_all(&mut optional);
        dra::add_kinds(&mut optional);
        optional.follow(self).await;
        stores
    }

    fn kind<K: Watchable>(
        &mut self,
        mut convert: impl FnMut(&Key, Option<K>) -> Update + Send + 'static,
    ) {
        self.kind_with_several(move |key, object| vec![convert(key, object)], None);
    }

    /// `last` follows the objects that exist at the start.
    fn kind_with_several<K: Watchable>(
        &mut self,
        mut convert: impl FnMut(&Key, Option<K>) -> Vec<Update> + Send + 'static,
        last: Option<Update>,
    ) {
        let mut last = last.map(|update| M::from((Key::new("", ""), update)));
        let (synced, receiver) = oneshot::channel();
        self.synced.push(receiver);
        let (updates, api, once) = (
            self.updates.clone(),
            Api::all(self.client.clone()),
            self.once,
        );
        let mut convert = move |key: Key, object: Option<K>| {
            let updates = convert(&key, object).into_iter();
            updates.map(move |update| M::from((key.clone(), update)))
        };
        self.tasks.spawn(async move {
            if once {
                let mut listed = Vec::new();
                let result = watch::list(api, ListParams::default(), |object: K| {
                    listed.extend(convert(Key::of(object.meta()), Some(object)));
                })
                .await;
                _ = synced.send(result);
                for message in listed.into_iter().chain(last) {
                    _ = updates.send(message).await;
                }
                return;
            }
            let (mut changes, mut synced) = (watch::changes::<K>(api, None).boxed(), Some(synced));
            while let Some(change) = changes.next().await {
                let messages = match change {
                    Change::Apply(object) => convert(Key::of(object.meta()), Some(object)),
                    Change::Delete(key) => convert(key, None),
                    Change::Synced => {
                        if let Some(message) = last.take() {
                            _ = updates.send(message).await;
                        }
                        _ = synced.take().map(|synced| synced.send(Ok(())));
                        continue;
                    }
                };
                for message in messages {
                    _ = updates.send(message).await;
                }
            }
        });
    }

    fn storage(&mut self) {
        self.storage_kind(
            |claim| Some(Box::new(ClaimEntry::of(claim))),
            StorageUpdate::Claim,
        );
        self.storage_kind(
            |volume| Some(Box::new(VolumeEntry::of(volume))),
            StorageUpdate::Volume,
        );
        self.storage_kind(|class| Some(ClassEntry::of(class)), StorageUpdate::Class);
        self.storage_kind(CapacityEntry::of, StorageUpdate::Capacity);
        self.storage_kind(
            |driver| Some(DriverEntry::of(driver)),
            StorageUpdate::Driver,
        );
        self.storage_kind(
            |node| Some(NodeDrivers::of(node)),
            StorageUpdate::NodeDrivers,
        );
        let attachment = |VolumeAttachment { spec, .. }| {
            Some(Attachment {
                node: spec.node_name,
                volume: spec.source.persistent_volume_name?,
            })
        };
        self.storage_kind(attachment, StorageUpdate::Attachment);
    }

    fn storage_kind<K: Watchable, T: 'static>(
        &mut self,
        keep: fn(K) -> Option<T>,
        update: fn(Option<T>) -> StorageUpdate,
    ) {
        self.kind(move |_, object| Update::Storage(update(Option::and_then(object, keep))));
    }

    fn owners<K: Watchable>(
        &mut self,
        read: fn(K) -> Option<Owner>,
        template: fn(&K) -> Option<&PodTemplateSpec>,
    ) {
        let mut uids: HashMap<Key, String> = HashMap::new();
        self.kind(move |key, object: Option<K>| {
            let uid = match object.as_ref().and_then(|object| object.meta().uid.clone()) {
                Some(uid) => uids.entry(key.clone()).insert_entry(uid).get().clone(),
                None => uids.remove(key).unwrap_or_default(),
            };
            Update::Owner {
                uid,
                adds_to: object
                    .as_ref()
                    .and_then(template)
                    .and_then(|template| summed_gang(key, template)),
                owner: object.and_then(read),
            }
        });
    }

    /// The store is updated first, so a controller that the cache wakes finds the object.
    fn store<K: Watchable>(&mut self, update: fn(Option<Arc<K>>) -> Update) -> Store<K> {
        let (store, mut writer) = reflector::store();
        writer.apply_watcher_event(&Event::InitDone);
        let reader = store.clone();
        self.kind(move |key, object: Option<K>| {
            let gone = || {
                reader
                    .get(&reference(key))
                    .map(|old| Event::Delete(K::clone(&old)))
            };
            if let Some(event) = object.map(Event::Apply).or_else(gone) {
                writer.apply_watcher_event(&event);
            }
            update(reader.get(&reference(key)))
        });
        store
    }
}

fn template_of_unfinished(job: &Job) -> Option<&PodTemplateSpec> {
    let mut conditions = job
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let has_ended =
        conditions.any(|own| own.status == "True" && ["Complete", "Failed"].contains(&&*own.type_));
    let is_going = has_ended || job.metadata.deletion_timestamp.is_some();
    Some(&job.spec.as_ref().filter(|_| !is_going)?.template)
}

/// The gang of which this owner's pods will be a part, if that is the sum of several owners.
fn summed_gang(owner: &Key, template: &PodTemplateSpec) -> Option<Key> {
    let mut meta = template.metadata.clone()?;
    meta.namespace = Some(owner.namespace.clone());
    meta.owner_references
        .insert(Vec::new())
        .push(OwnerReference {
            controller: Some(true),
            ..OwnerReference::default()
        });
    match workload::membership(&meta, None, true) {
        Membership::Derived(gang, template) if template.size == Size::OfOwners => Some(gang),
        _ => None,
    }
}

fn priority_class(class: scheduling::PriorityClass) -> PriorityClass {
    PriorityClass {
        value: class.value.unwrap_or(0),
        never_preempts: class
            .preemption_policy
            .is_some_and(|policy| policy == "Never"),
    }
}

pub fn reference<K: Watchable>(key: &Key) -> ObjectRef<K> {
    let reference = ObjectRef::new(&key.name);
    if key.namespace.is_empty() {
        reference
    } else {
        reference.within(&key.namespace)
    }
}

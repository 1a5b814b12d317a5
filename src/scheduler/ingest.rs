//! One watch for each kind. Objects are cut down to what the cache keeps here, and not on the core's thread.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{DaemonSet, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::ListParams;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Api, Client};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::cache::budget::DisruptionBudget;
use super::cache::node::NodeObject;
use super::cache::owner::Owner;
use super::cache::pod::{PodEntry, RecentParts};
use super::cache::storage::{
    Attachment, CapacityEntry, ClaimEntry, ClassEntry, DriverEntry, NodeDrivers, StorageUpdate,
    VolumeEntry,
};
use super::cache::{Cache, Update};
use crate::api::compute_domain::ComputeDomain;
use crate::api::coscheduling::ForeignGroup;
use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::sharing_policy::SharingPolicy;
use crate::client::request;
use crate::client::watch::{self, Change, Watchable};
use crate::timers;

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
    tasks: &mut JoinSet<()>,
) -> Stores {
    let mut feed = Feed {
        client,
        updates: updates.clone(),
        tasks,
        once: false,
        synced: Vec::new(),
    };
    let stores = feed.all(scheduler_names, Extent::Everything).await;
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
    let stores = feed.all(scheduler_names, extent).await;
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
    async fn all(&mut self, scheduler_names: Vec<String>, extent: Extent) -> Stores {
        let stores = Stores {
            domains: self.store(Update::Domain),
            devices: self.store(Update::Devices),
            policies: self.store(|policy: Option<Arc<SharingPolicy>>| {
                Update::Policy(policy.map(|policy| policy.spec.clone()))
            }),
        };
        self.kind(|_, group: Option<PodGroup>| Update::Group(group.map(Arc::new)));
        let mut recent = RecentParts::default();
        self.kind(move |_, pod: Option<Pod>| {
            let entry = pod.and_then(|pod| PodEntry::of(&pod, &scheduler_names));
            Update::Pod(entry.map(|entry| Box::new(recent.share(entry))))
        });
        self.kind(|_, node: Option<Node>| {
            Update::Node(node.map(|node| Box::new(NodeObject::of(&node))))
        });
        if extent == Extent::Fleet {
            return stores;
        }
        self.owners::<Job>(Owner::of_job);
        self.owners::<StatefulSet>(Owner::of_stateful_set);
        self.owners::<ReplicaSet>(Owner::of_replica_set);
        self.kind(|_, namespace: Option<Namespace>| {
            Update::Namespace(namespace.and_then(|namespace| namespace.metadata.labels))
        });
        self.kind(|_, budget| Update::Budget(Option::and_then(budget, DisruptionBudget::of)));
        self.storage();
        // The CRD may be installed at any time, and a role from release 0.1.0 does not cover DaemonSets.
        self.optional::<ForeignGroup>(|feed| {
            feed.kind(|_, group: Option<ForeignGroup>| Update::ForeignGroup(group.map(Box::new)));
        })
        .await;
        self.optional::<DaemonSet>(|feed| feed.owners::<DaemonSet>(|_| Some(Owner::DaemonSet)))
            .await;
        stores
    }

    fn kind<K: Watchable>(
        &mut self,
        mut convert: impl FnMut(&Key, Option<K>) -> Update + Send + 'static,
    ) {
        let (synced, receiver) = oneshot::channel();
        self.synced.push(receiver);
        let (updates, api, once) = (
            self.updates.clone(),
            Api::all(self.client.clone()),
            self.once,
        );
        let mut convert = move |key: Key, object: Option<K>| {
            let update = convert(&key, object);
            M::from((key, update))
        };
        self.tasks.spawn(async move {
            if once {
                let mut listed = Vec::new();
                let result = watch::list(api, ListParams::default(), |object: K| {
                    listed.push(convert(Key::of(object.meta()), Some(object)));
                })
                .await;
                _ = synced.send(result);
                for message in listed {
                    _ = updates.send(message).await;
                }
                return;
            }
            let (mut changes, mut synced) = (watch::changes::<K>(api, None).boxed(), Some(synced));
            while let Some(change) = changes.next().await {
                match change {
                    Change::Apply(object) => {
                        _ = updates
                            .send(convert(Key::of(object.meta()), Some(object)))
                            .await;
                    }
                    Change::Delete(key) => _ = updates.send(convert(key, None)).await,
                    Change::Synced => _ = synced.take().map(|synced| synced.send(Ok(()))),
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

    /// Follows a kind from when it can be listed.
    async fn optional<K: Watchable>(&mut self, follow: fn(&mut Feed<M>)) {
        let (client, updates) = (self.client.clone(), self.updates.clone());
        let api = Api::<K>::all(client.clone());
        if request::probe(&api).await.is_ok() {
            return follow(self);
        }
        if self.once {
            return;
        }
        self.tasks.spawn(async move {
            while request::probe(&api).await.is_err() {
                tokio::time::sleep(timers::OPTIONAL_KIND_POLL.get()).await;
            }
            let mut tasks = JoinSet::new();
            follow(&mut Feed {
                client: &client,
                updates,
                tasks: &mut tasks,
                once: false,
                synced: Vec::new(),
            });
            tasks.join_next().await;
        });
    }

    fn owners<K: Watchable>(&mut self, read: fn(K) -> Option<Owner>) {
        let mut uids: HashMap<Key, String> = HashMap::new();
        self.kind(move |key, object: Option<K>| {
            let uid = match object.as_ref().and_then(|object| object.meta().uid.clone()) {
                Some(uid) => uids.entry(key.clone()).insert_entry(uid).get().clone(),
                None => uids.remove(key).unwrap_or_default(),
            };
            Update::Owner {
                uid,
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

pub fn reference<K: Watchable>(key: &Key) -> ObjectRef<K> {
    let reference = ObjectRef::new(&key.name);
    if key.namespace.is_empty() {
        reference
    } else {
        reference.within(&key.namespace)
    }
}

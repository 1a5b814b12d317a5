//! One watch for each kind, into the index.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::{CSIDriver, CSINode, VolumeAttachment};
use kube::api::ListParams;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::{Api, Client};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Cluster;
use super::domain::DomainEntry;
use super::gang::GroupEntry;
use super::index::Cache;
use super::node::NodeObject;
use super::pod::{PodEntry, Recent};
use super::storage::{ClaimEntry, VolumeEntry};
use crate::api::compute_domain::ComputeDomain;
use crate::api::coscheduling::ForeignGroup;
use crate::api::key::Key;
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::sharing_policy::SharingPolicy;
use crate::client::call;
use crate::client::watch::{self, Change, Watchable};

const CRD_POLL: std::time::Duration = std::time::Duration::from_secs(5);

/// Oarlock's own objects, whole, for their controllers.
pub struct Stores {
    pub groups: Store<PodGroup>,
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

/// Starts the watches in `tasks`, and returns once the index holds all that exists.
pub async fn feed(
    client: &Client,
    cluster: &Arc<Cluster>,
    scheduler_names: Vec<String>,
    tasks: &mut JoinSet<()>,
) -> Stores {
    let mut feed = Feed {
        client,
        cluster,
        tasks,
        once: false,
        synced: Vec::new(),
    };
    let stores = follow(&mut feed, scheduler_names, Extent::Everything).await;
    futures::future::join_all(feed.synced).await;
    stores
}

/// The cluster as it is now.
pub async fn snapshot(
    client: &Client,
    scheduler_names: Vec<String>,
    extent: Extent,
) -> anyhow::Result<(Cache, Stores)> {
    let (cluster, mut tasks) = (Arc::new(Cluster::default()), JoinSet::new());
    let mut feed = Feed {
        client,
        cluster: &cluster,
        tasks: &mut tasks,
        once: true,
        synced: Vec::new(),
    };
    let stores = follow(&mut feed, scheduler_names, extent).await;
    for listed in feed.synced {
        listed.await??;
    }
    Ok((cluster.update(std::mem::take), stores))
}

async fn follow(feed: &mut Feed<'_>, scheduler_names: Vec<String>, extent: Extent) -> Stores {
    let stores = Stores {
        groups: feed
            .store(|index, key, group| index.set_group(key, group.as_deref().map(GroupEntry::of))),
        domains: feed.store(|index, key, domain| {
            index.set_domain(key, domain.as_deref().map(DomainEntry::of))
        }),
        devices: feed.store(|index, key, devices| index.set_devices(&key.name, devices)),
        policies: feed.store(|index, key, policy: Option<Arc<SharingPolicy>>| {
            index.set_policy(&key.name, policy.map(|p| p.spec.clone()));
        }),
    };
    let mut recent = Recent::default();
    feed.watch(move |index, key, pod: Option<Pod>| {
        index.observe_pod(
            key,
            pod.and_then(|pod| PodEntry::of(&pod, &scheduler_names))
                .map(|pod| recent.share(pod)),
        );
    });
    feed.watch(|index, key, node: Option<Node>| {
        index.set_node(&key.name, node.as_ref().map(NodeObject::of))
    });
    if extent == Extent::Fleet {
        return stores;
    }
    feed.owners(|job: Job| {
        job.spec.map(|spec| {
            spec.parallelism
                .unwrap_or(1)
                .min(spec.completions.unwrap_or(i32::MAX))
        })
    });
    feed.owners(|set: StatefulSet| set.spec.replicas);
    feed.owners(|set: ReplicaSet| set.spec.replicas);
    feed.table(
        |index| &mut index.namespaces,
        |namespace: Namespace| namespace.metadata.labels,
    );
    feed.table(
        |index| &mut index.budgets,
        |budget: PodDisruptionBudget| {
            Some((
                budget.spec?.selector?,
                budget
                    .status
                    .and_then(|status| status.disruptions_allowed?.try_into().ok())
                    .unwrap_or(0),
            ))
        },
    );
    feed.storage();
    feed.foreign_groups().await;
    stores
}

struct Feed<'a> {
    client: &'a Client,
    cluster: &'a Arc<Cluster>,
    tasks: &'a mut JoinSet<()>,
    /// Lists, and does not watch.
    once: bool,
    synced: Vec<oneshot::Receiver<anyhow::Result<()>>>,
}

impl Feed<'_> {
    fn watch<K: Watchable>(
        &mut self,
        mut apply: impl FnMut(&mut Cache, &Key, Option<K>) + Send + 'static,
    ) {
        let (synced, receiver) = oneshot::channel();
        self.synced.push(receiver);
        let (cluster, api) = (Arc::clone(self.cluster), Api::all(self.client.clone()));
        if self.once {
            let take = move |object: K| {
                cluster.update(|index| apply(index, &Key::of(object.meta()), Some(object)))
            };
            self.tasks.spawn(async move {
                _ = synced.send(watch::list(api, ListParams::default(), take).await)
            });
            return;
        }
        let mut synced = Some(synced);
        self.tasks
            .spawn(watch::changes::<K>(api, None).for_each(move |change| {
                match change {
                    Change::Apply(object) => {
                        cluster.update(|index| apply(index, &Key::of(object.meta()), Some(object)))
                    }
                    Change::Delete(key) => cluster.update(|index| apply(index, &key, None)),
                    Change::Synced => _ = synced.take().map(|synced| synced.send(Ok(()))),
                }
                std::future::ready(())
            }));
    }

    fn table<K: Watchable, T: PartialEq + 'static>(
        &mut self,
        table: fn(&mut Cache) -> &mut HashMap<Key, T>,
        keep: fn(K) -> Option<T>,
    ) {
        self.watch(move |index, key, object| index.put(table, key, object.and_then(keep)));
    }

    fn storage(&mut self) {
        self.table(
            |index| &mut index.storage.claims,
            |claim| Some(ClaimEntry::of(claim)),
        );
        self.table(
            |index| &mut index.storage.volumes,
            |volume| Some(VolumeEntry::of(volume)),
        );
        self.table(|index| &mut index.storage.classes, Some);
        self.table(|index| &mut index.storage.capacities, Some);
        self.table(
            |index| &mut index.storage.drivers,
            |driver: CSIDriver| driver.spec.storage_capacity,
        );
        self.table(
            |index| &mut index.storage.limits,
            |node: CSINode| {
                Some(
                    node.spec
                        .drivers
                        .into_iter()
                        .filter_map(|driver| {
                            Some((driver.name, driver.allocatable?.count?.try_into().ok()?))
                        })
                        .collect(),
                )
            },
        );
        self.table(
            |index| &mut index.storage.attachments,
            |attachment: VolumeAttachment| {
                Some((
                    attachment.spec.node_name,
                    Key::new("", &attachment.spec.source.persistent_volume_name?),
                ))
            },
        );
    }

    /// Their CRD is optional, and may be installed at any time.
    async fn foreign_groups(&mut self) {
        let (client, cluster) = (self.client.clone(), Arc::clone(self.cluster));
        let exists = async |client: &Client| {
            call(
                Api::<ForeignGroup>::all(client.clone())
                    .list_metadata(&ListParams::default().limit(1)),
            )
            .await
            .is_ok()
        };
        if exists(&client).await {
            return self.watch(Cache::set_foreign_group);
        }
        if self.once {
            return;
        }
        self.tasks.spawn(async move {
            while !exists(&client).await {
                tokio::time::sleep(CRD_POLL).await;
            }
            let mut tasks = JoinSet::new();
            Feed {
                client: &client,
                cluster: &cluster,
                tasks: &mut tasks,
                once: false,
                synced: Vec::new(),
            }
            .watch(Cache::set_foreign_group);
            tasks.join_next().await;
        });
    }

    fn owners<K: Watchable>(&mut self, size: fn(K) -> Option<i32>) {
        let mut uids: HashMap<Key, String> = HashMap::new();
        self.watch(move |index, key, owner: Option<K>| {
            uids.extend(
                owner
                    .as_ref()
                    .and_then(|owner| Some((key.clone(), owner.meta().uid.clone()?))),
            );
            let uid = if owner.is_some() {
                uids.get(key).cloned()
            } else {
                uids.remove(key)
            };
            index.set_owner_size(
                &uid.unwrap_or_default(),
                owner.and_then(size).map(i32::unsigned_abs),
            );
        });
    }

    /// The store is updated first, so a controller that the index wakes finds the object.
    fn store<K: Watchable>(&mut self, apply: fn(&mut Cache, &Key, Option<Arc<K>>)) -> Store<K> {
        let (store, mut writer) = reflector::store();
        writer.apply_watcher_event(&Event::InitDone);
        let reader = store.clone();
        self.watch(move |index, key, object: Option<K>| {
            let gone = || {
                reader
                    .get(&reference(key))
                    .map(|old| Event::Delete(K::clone(&old)))
            };
            if let Some(event) = object.map(Event::Apply).or_else(gone) {
                writer.apply_watcher_event(&event);
            }
            apply(index, key, reader.get(&reference(key)));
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

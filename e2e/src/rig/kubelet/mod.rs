//! A small stand-in for the kubelet. It speaks the real gRPC to device plugins and DRA drivers, and admits pods as the
//! real one does, but runs no container: a container's log is what it would have been given.

mod claims;
mod logs;
mod pods;
mod services;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::transport::Channel;

pub use self::pods::ADMIT_AFTER;
use self::proto::device_plugin_client::DevicePluginClient;
pub use self::services::{dial, pose_as_plugin};
use super::RUNTIME;
use super::kube::{Kind, Kube};

#[allow(clippy::pedantic, dead_code, reason = "generated")]
pub mod proto {
    tonic::include_proto!("v1beta1");
    tonic::include_proto!("v1");

    pub mod dra {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    }
    pub mod registry {
        tonic::include_proto!("pluginregistration");
    }
}

#[derive(Clone)]
pub struct Plugin {
    pub client: DevicePluginClient<Channel>,
    pub options: proto::DevicePluginOptions,
    pub units: Vec<proto::Device>,
}

impl Plugin {
    pub fn healthy(&self) -> Vec<String> {
        self.units
            .iter()
            .filter(|unit| unit.health == "Healthy")
            .map(|unit| unit.id.clone())
            .collect()
    }
}

#[derive(Clone)]
pub struct Allocation {
    pub container: String,
    pub init: bool,
    pub resource: String,
    pub ids: Vec<String>,
    pub reply: proto::ContainerAllocateResponse,
}

pub struct Kubelet {
    name: String,
    dir: PathBuf,
    client: Client,
    pub plugins: watch::Sender<BTreeMap<String, Plugin>>,
    /// The active pods, by namespace and name.
    pods: Mutex<BTreeMap<(String, String), Vec<Allocation>>>,
    /// Held IDs that it takes for free.
    forgotten: Mutex<Vec<String>>,
    logs: Mutex<BTreeMap<String, String>>,
    claims: claims::Claims,
    /// Registration and the plugins' streams, which a restart ends.
    session: Mutex<JoinSet<()>>,
    tasks: Mutex<JoinSet<()>>,
    observer: OnceLock<Box<Observer>>,
}

/// Hears of each pod as it starts, with what it holds, and as it ends, with nothing.
type Observer = dyn Fn(&ObjectMeta, Option<&[Allocation]>) + Send + Sync;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A Ready Node with room for anything but accelerators.
pub fn node_object(name: &str, labels: &Value) -> Value {
    let room = json!({"cpu": "64", "memory": "512Gi", "pods": "250"});
    let mut node = json!({
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"kubeletVersion": "simulated"}},
    });
    node["metadata"]["labels"]["kubernetes.io/hostname"] = json!(name);
    node
}

impl Kubelet {
    pub fn start(
        kube: &Kube,
        name: &str,
        labels: &Value,
        address: Ipv4Addr,
        dir: &Path,
    ) -> Result<Arc<Self>> {
        let mut node = node_object(name, labels);
        node["status"]["addresses"] = json!([{"type": "InternalIP", "address": address}]);
        node["status"]["daemonEndpoints"] = json!({"kubeletEndpoint": {"Port": logs::PORT}});
        kube.create(Kind::Node, &node)?;
        let kubelet = Arc::new(Self {
            name: name.into(),
            dir: dir.into(),
            client: kube.client.clone(),
            plugins: watch::Sender::default(),
            pods: Mutex::default(),
            forgotten: Mutex::default(),
            logs: Mutex::default(),
            claims: claims::Claims::default(),
            session: Mutex::default(),
            tasks: Mutex::default(),
            observer: OnceLock::new(),
        });
        kubelet.restart()?;
        let _runtime = RUNTIME.enter();
        let mut tasks = lock(&kubelet.tasks);
        tasks.spawn(Arc::clone(&kubelet).report_allocatable());
        tasks.spawn(pods::run(Arc::clone(&kubelet)));
        tasks.spawn(logs::serve(Arc::clone(&kubelet), address)?);
        drop(tasks);
        Ok(kubelet)
    }

    /// Hangs up on the plugins and wipes their sockets. Pods and their allocations stay.
    pub fn restart(self: &Arc<Self>) -> Result<()> {
        let mut old = std::mem::take(&mut *lock(&self.session));
        RUNTIME.block_on(old.shutdown());
        self.plugins
            .send_modify(|plugins| plugins.values_mut().for_each(|plugin| plugin.units.clear()));
        for folder in ["device-plugins", "pod-resources"] {
            _ = std::fs::remove_dir_all(self.dir.join(folder));
        }
        std::fs::create_dir_all(self.registry())?;
        let _runtime = RUNTIME.enter();
        lock(&self.session).spawn(Arc::clone(self).register_drivers());
        services::serve(self)
    }

    /// Where DRA drivers have their sockets.
    pub fn registry(&self) -> PathBuf {
        self.dir.join("plugins_registry")
    }

    pub fn observe(
        &self,
        observer: impl Fn(&ObjectMeta, Option<&[Allocation]>) + Send + Sync + 'static,
    ) {
        _ = self.observer.set(Box::new(observer));
    }

    /// Offers the IDs that are held now to the next pods too. A real kubelet does that with the IDs of an Allocate
    /// call during which it drops a finished pod.
    pub fn forget_what_is_held(&self) {
        let pods = lock(&self.pods);
        let held = pods.values().flatten().flat_map(|held| held.ids.clone());
        lock(&self.forgotten).extend(held);
    }

    pub fn stop(&self) {
        lock(&self.session).abort_all();
        lock(&self.tasks).abort_all();
    }

    pub fn plugin(&self, resource: &str) -> Result<Plugin> {
        self.plugins
            .borrow()
            .get(resource)
            .cloned()
            .with_context(|| format!("no plugin has registered {resource}"))
    }

    /// Makes the kubelet list a pod that the API server does not have, as it does a static pod.
    pub fn plant(&self, pod: &str, resource: &str, id: Option<&str>) {
        let held = |id: &str| Allocation {
            container: "main".into(),
            init: false,
            resource: resource.into(),
            ids: vec![id.into()],
            reply: proto::ContainerAllocateResponse::default(),
        };
        lock(&self.pods).insert(
            ("static".into(), pod.into()),
            id.map(held).into_iter().collect(),
        );
    }

    async fn report_allocatable(self: Arc<Self>) {
        let (nodes, mut plugins) = (
            Api::<Node>::all(self.client.clone()),
            self.plugins.subscribe(),
        );
        while plugins.changed().await.is_ok() {
            let count = |of: fn(&Plugin) -> usize| -> BTreeMap<String, String> {
                self.plugins
                    .borrow()
                    .iter()
                    .map(|(resource, plugin)| (resource.clone(), of(plugin).to_string()))
                    .collect()
            };
            let status = json!({"status": {"capacity": count(|plugin| plugin.units.len()), "allocatable": count(|plugin| plugin.healthy().len())}});
            if nodes
                .patch_status(&self.name, &PatchParams::default(), &Patch::Merge(status))
                .await
                .is_err()
            {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                plugins.mark_changed();
            }
        }
    }
}

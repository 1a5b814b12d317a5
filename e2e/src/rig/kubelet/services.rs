//! Registration and PodResources.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};

use super::proto::device_plugin_client::DevicePluginClient;
use super::proto::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};
use super::proto::registration_server::{Registration, RegistrationServer};
use super::proto::{
    AllocatableResourcesRequest, AllocatableResourcesResponse, ContainerDevices,
    ContainerResources, Device, Empty, ListPodResourcesRequest, ListPodResourcesResponse,
    PodResources, RegisterRequest,
};
use super::{Kubelet, Plugin, lock};
use crate::rig::RUNTIME;

struct Service(Arc<Kubelet>);

pub fn serve(kubelet: &Arc<Kubelet>) -> Result<()> {
    let listen = |folder: &str| {
        std::fs::create_dir_all(kubelet.dir.join(folder))?;
        UnixListener::bind(kubelet.dir.join(folder).join("kubelet.sock"))
            .map(UnixListenerStream::new)
    };
    let service = || Service(Arc::clone(kubelet));
    let lister = Server::builder().serve_with_incoming(
        PodResourcesListerServer::new(service()),
        listen("pod-resources")?,
    );
    let registration = Server::builder().serve_with_incoming(
        RegistrationServer::new(service()),
        listen("device-plugins")?,
    );
    lock(&kubelet.session).spawn(async { _ = tokio::join!(lister, registration) });
    Ok(())
}

pub fn dial(socket: PathBuf) -> Channel {
    dial_as(&Endpoint::from_static("http://localhost"), socket)
}

pub(super) fn dial_as(endpoint: &Endpoint, socket: PathBuf) -> Channel {
    endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    }))
}

/// Makes it look as if another plugin serves these IDs: a socket that answers, and the kubelet's list.
pub fn pose_as_plugin(
    kubelet: &Kubelet,
    socket: &str,
    resource: &str,
    ids: &[&str],
) -> Result<std::os::unix::net::UnixListener> {
    let _runtime = RUNTIME.enter();
    let listener = std::os::unix::net::UnixListener::bind(
        kubelet.dir.join("device-plugins").join(Path::new(socket)),
    )?;
    let units = ids
        .iter()
        .map(|&id| Device {
            id: id.into(),
            health: "Healthy".into(),
            topology: None,
        })
        .collect();
    let plugin = Plugin {
        client: DevicePluginClient::new(dial(PathBuf::new())),
        options: super::proto::DevicePluginOptions::default(),
        units,
    };
    kubelet
        .plugins
        .send_modify(|plugins| _ = plugins.insert(resource.into(), plugin));
    Ok(listener)
}

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest {
            version,
            endpoint,
            resource_name: resource,
            ..
        } = request.into_inner();
        if version != "v1beta1" {
            return Err(Status::invalid_argument("unsupported version"));
        }
        // As the real one does, it dials back before it answers.
        let mut client =
            DevicePluginClient::new(dial(self.0.dir.join("device-plugins").join(endpoint)));
        let options = client
            .get_device_plugin_options(Empty {})
            .await?
            .into_inner();
        let kubelet = Arc::clone(&self.0);
        lock(&self.0.session).spawn(async move {
            let Ok(mut lists) = client
                .list_and_watch(Empty {})
                .await
                .map(Response::into_inner)
            else {
                return;
            };
            let set = |units| {
                kubelet.plugins.send_modify(|all| {
                    _ = all.insert(
                        resource.clone(),
                        Plugin {
                            client: client.clone(),
                            options,
                            units,
                        },
                    );
                });
            };
            while let Ok(Some(list)) = lists.message().await {
                set(list.devices);
            }
            set(Vec::new());
        });
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        let container = |held: &super::Allocation| ContainerResources {
            name: held.container.clone(),
            devices: held
                .ids
                .iter()
                .map(|id| ContainerDevices {
                    resource_name: held.resource.clone(),
                    device_ids: vec![id.clone()],
                })
                .collect(),
            ..ContainerResources::default()
        };
        let pods = lock(&self.0.pods);
        let listed = pods.iter().map(|((namespace, name), held)| PodResources {
            namespace: namespace.clone(),
            name: name.clone(),
            containers: held
                .iter()
                .filter(|held| !held.init)
                .map(container)
                .chain(self.0.listed_claims(namespace, name))
                .collect(),
        });
        Ok(Response::new(ListPodResourcesResponse {
            pod_resources: listed.collect(),
        }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        let devices = self
            .0
            .plugins
            .borrow()
            .iter()
            .map(|(resource, plugin)| ContainerDevices {
                resource_name: resource.clone(),
                device_ids: plugin.healthy(),
            })
            .collect();
        Ok(Response::new(AllocatableResourcesResponse { devices }))
    }
}

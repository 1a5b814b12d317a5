//! Another vendor's device plugin, for hand-over tests: it serves whole GPUs and nothing more.

use std::path::Path;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use super::RUNTIME;
use super::kubelet::dial;
use super::kubelet::proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use super::kubelet::proto::registration_client::RegistrationClient;
use super::kubelet::proto::{
    AllocateRequest, AllocateResponse, ContainerAllocateRequest, ContainerAllocateResponse, Device,
    DevicePluginOptions, Empty, ListAndWatchResponse, PreStartContainerRequest,
    PreStartContainerResponse, PreferredAllocationRequest, PreferredAllocationResponse,
    RegisterRequest,
};

/// A name that says nothing of the vendor.
pub const SOCKET: &str = "acme.sock";

struct Rival(Vec<String>);

pub fn serve(gpus: Vec<String>) -> Result<()> {
    RUNTIME.block_on(async {
        let folder = Path::new("/var/lib/kubelet/device-plugins");
        _ = std::fs::remove_file(folder.join(SOCKET));
        let incoming = UnixListenerStream::new(UnixListener::bind(folder.join(SOCKET))?);
        let server = tokio::spawn(
            tonic::transport::Server::builder()
                .serve_with_incoming(DevicePluginServer::new(Rival(gpus)), incoming),
        );
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint: SOCKET.into(),
            resource_name: "nvidia.com/gpu".into(),
            options: None,
        };
        RegistrationClient::new(dial(folder.join("kubelet.sock")))
            .register(request)
            .await?;
        Ok(server.await??)
    })
}

#[tonic::async_trait]
impl DevicePlugin for Rival {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>, Status> {
        Ok(Response::new(DevicePluginOptions::default()))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let devices = self
            .0
            .iter()
            .map(|id| Device {
                id: id.clone(),
                health: "Healthy".into(),
                topology: None,
            })
            .collect();
        Ok(Response::new(
            stream::iter([Ok(ListAndWatchResponse { devices })])
                .chain(stream::pending())
                .boxed(),
        ))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>, Status> {
        let reply = |request: ContainerAllocateRequest| ContainerAllocateResponse {
            envs: [("FROM_RIVAL".into(), request.devices_ids.join(","))].into(),
            ..ContainerAllocateResponse::default()
        };
        Ok(Response::new(AllocateResponse {
            container_responses: request
                .into_inner()
                .container_requests
                .into_iter()
                .map(reply)
                .collect(),
        }))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>, Status> {
        Err(Status::unimplemented("not among its options"))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>, Status> {
        Err(Status::unimplemented("not among its options"))
    }
}

//! What the kubelet calls on a driver's socket.

use std::sync::Arc;

use anyhow::Context;
use futures::future::join_all;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use super::Serving;
use crate::agent::kubelet::proto::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use crate::agent::kubelet::proto::dra::{
    Claim, NodePrepareResourceResponse, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
};
use crate::agent::kubelet::proto::registration::registration_server::{
    Registration, RegistrationServer,
};
use crate::agent::kubelet::proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use crate::agent::ledger::ClaimId;
use crate::agent::plugin::registration::Link;
use crate::api::key::Key;

type Reply<T> = Result<Response<T>, Status>;

pub(super) async fn serve(
    serving: Arc<Serving>,
    listener: UnixListener,
) -> Result<(), tonic::transport::Error> {
    tonic::transport::Server::builder()
        .add_service(RegistrationServer::from_arc(Arc::clone(&serving)))
        .add_service(DraPluginServer::from_arc(serving))
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await
}

#[tonic::async_trait]
impl Registration for Serving {
    async fn get_info(&self, _: Request<InfoRequest>) -> Reply<PluginInfo> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: self.driver.name().into(),
            supported_versions: vec!["v1.DRAPlugin".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Reply<RegistrationStatusResponse> {
        let status = request.into_inner();
        let outcome = if status.plugin_registered {
            tracing::info!("{}: registered", self.driver.name());
            Link::Serving
        } else {
            Link::Down(format!(
                "the kubelet refused to register it: {}",
                status.error
            ))
        };
        self.edit(|link, _| *link = outcome);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

impl Serving {
    /// The UID goes into names of files and devices.
    fn id_of(&self, claim: &Claim) -> anyhow::Result<ClaimId> {
        Ok(ClaimId {
            driver: self.driver,
            key: Key::new(&claim.namespace, &claim.name),
            uid: claim.uid.parse().ok().context("its UID is no UUID")?,
        })
    }

    fn refuse(&self, claim: &Claim, error: &anyhow::Error) -> String {
        tracing::warn!(
            "{}: claim {}/{}: {error:#}",
            self.driver.name(),
            claim.namespace,
            claim.name
        );
        format!("{error:#}")
    }
}

#[tonic::async_trait]
impl DraPlugin for Serving {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Reply<NodePrepareResourcesResponse> {
        let each = request.into_inner().claims.into_iter().map(async |claim| {
            let answer = match async { self.prepare(&self.id_of(&claim)?).await }.await {
                Ok(devices) => NodePrepareResourceResponse {
                    devices,
                    error: String::new(),
                },
                Err(error) => NodePrepareResourceResponse {
                    devices: Vec::new(),
                    error: self.refuse(&claim, &error),
                },
            };
            (claim.uid, answer)
        });
        let claims = join_all(each).await.into_iter().collect();
        Ok(Response::new(NodePrepareResourcesResponse { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Reply<NodeUnprepareResourcesResponse> {
        let each = request.into_inner().claims.into_iter().map(async |claim| {
            // One that could not be read was never prepared.
            if let Ok(id) = self.id_of(&claim) {
                self.unprepare(&id).await;
            }
            (claim.uid, NodeUnprepareResourceResponse::default())
        });
        let claims = join_all(each).await.into_iter().collect();
        Ok(Response::new(NodeUnprepareResourcesResponse { claims }))
    }
}

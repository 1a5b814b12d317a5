//! The kubelet's gRPC API, its sockets, and what it knows of devices.

mod checkpoint;
pub mod pod_resources;
pub mod rival;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

#[allow(clippy::pedantic, reason = "generated")]
pub mod proto {
    pub mod plugin {
        tonic::include_proto!("v1beta1");
    }
    pub mod pods {
        tonic::include_proto!("v1");
    }
}

pub const SOCKET_PREFIX: &str = "oarlock-";

pub fn plugin_dir(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("device-plugins")
}

pub fn registration_socket(kubelet_dir: &Path) -> PathBuf {
    plugin_dir(kubelet_dir).join("kubelet.sock")
}

pub async fn connect(socket: PathBuf, deadline: Duration) -> anyhow::Result<Channel> {
    let failed = format!("cannot reach the kubelet at {}", socket.display());
    let dial = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let endpoint = Endpoint::from_static("http://localhost")
        .timeout(deadline)
        .connect_timeout(deadline);
    endpoint
        .connect_with_connector(dial)
        .await
        .map_err(|error| anyhow::anyhow!(anyhow::Error::from(error).root_cause().to_string()))
        .context(failed)
}

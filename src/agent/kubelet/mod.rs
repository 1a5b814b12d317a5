//! The kubelet's gRPC API, its sockets, and what it knows of devices.

pub mod checkpoint;
pub mod pod_resources;
pub mod rival;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use super::options::NodeOptions;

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
const REGISTRATION_SOCKET: &str = "kubelet.sock";
const CHECKPOINT: &str = "kubelet_internal_checkpoint";
/// A kubelet keeps this path whatever its `--root-dir` says.
const PLUGIN_DIR: &str = "/var/lib/kubelet/device-plugins";

/// It is under the kubelet's root only where that is the usual one, or is linked or mounted there.
pub fn plugin_dir(options: &NodeOptions) -> PathBuf {
    // A root that was moved by copying holds a dead kubelet's files, so the later ones count.
    let last_used = |dir: &Path| {
        let changed = |file| dir.join(file).metadata().ok()?.modified().ok();
        changed(REGISTRATION_SOCKET).max(changed(CHECKPOINT))
    };
    let under_root = options.kubelet_dir.join("device-plugins");
    let usual = options.host.root().resolve(PLUGIN_DIR);
    if last_used(&usual) > last_used(&under_root) {
        usual
    } else {
        under_root
    }
}

pub fn registration_socket(options: &NodeOptions) -> PathBuf {
    plugin_dir(options).join(REGISTRATION_SOCKET)
}

pub fn pod_resources_socket(options: &NodeOptions) -> PathBuf {
    options.kubelet_dir.join("pod-resources/kubelet.sock")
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

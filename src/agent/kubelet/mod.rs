//! The kubelet's gRPC API, its sockets, and what it knows of devices.

pub mod checkpoint;
pub mod pod_resources;
pub mod rival;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::{Channel, Endpoint};

use crate::timers;
use crate::vendors::options::NodeOptions;

#[allow(clippy::pedantic, reason = "generated")]
pub mod proto {
    pub mod plugin {
        tonic::include_proto!("v1beta1");
    }
    pub mod dra {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    }
    pub mod registration {
        tonic::include_proto!("pluginregistration");
    }
    pub mod pods {
        tonic::include_proto!("v1");
    }
}

pub const SOCKET_PREFIX: &str = "oarlock-";
const REGISTRATION_SOCKET: &str = "kubelet.sock";
const CHECKPOINT: &str = "kubelet_internal_checkpoint";
const POD_RESOURCES_SOCKET: &str = "kubelet.sock";
const USUAL_ROOT: &str = "/var/lib/kubelet";

/// A kubelet keeps it under the usual root whatever its `--root-dir` says, unless it is linked or mounted elsewhere.
pub fn plugin_dir(options: &NodeOptions) -> PathBuf {
    folder_in_use(
        options,
        "device-plugins",
        &[REGISTRATION_SOCKET, CHECKPOINT],
    )
}

/// Of the folder under the kubelet's given root and the one under its usual root, that whose files were written last.
/// A root that was moved by copying holds a dead kubelet's.
fn folder_in_use(options: &NodeOptions, name: &str, files: &[&str]) -> PathBuf {
    let last_used = |dir: &Path| {
        let changed = |file| dir.join(file).metadata().ok()?.modified().ok();
        files.iter().filter_map(changed).max()
    };
    let given = options.kubelet_dir.join(name);
    let usual = options
        .host
        .root()
        .resolve(Path::new(USUAL_ROOT).join(name));
    if last_used(&usual) > last_used(&given) {
        usual
    } else {
        given
    }
}

pub fn registration_socket(options: &NodeOptions) -> PathBuf {
    plugin_dir(options).join(REGISTRATION_SOCKET)
}

/// This one moves with the root, but the setting is the whole cluster's, and some nodes may have the usual root.
pub fn pod_resources_socket(options: &NodeOptions) -> PathBuf {
    folder_in_use(options, "pod-resources", &[POD_RESOURCES_SOCKET]).join(POD_RESOURCES_SOCKET)
}

/// Where DRA drivers listen. It is under the same root as that socket.
pub fn registry_dir(options: &NodeOptions) -> PathBuf {
    folder_in_use(options, "pod-resources", &[POD_RESOURCES_SOCKET])
        .with_file_name("plugins_registry")
}

/// Listens for the kubelet's calls, in place of any socket that is there.
pub fn listen(socket: &Path) -> anyhow::Result<UnixListener> {
    _ = std::fs::remove_file(socket);
    UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))
}

/// Returns once the socket has been removed.
pub async fn wiped(socket: &Path) {
    while socket.exists() {
        tokio::time::sleep(timers::SOCKET_POLL.get()).await;
    }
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

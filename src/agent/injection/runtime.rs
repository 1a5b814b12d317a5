//! Asks containerd how it is configured. Its files differ with each distribution and version, and its answer does not.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use self::proto::StatusRequest;
use self::proto::runtime_service_client::RuntimeServiceClient;
use crate::agent::kubelet;
use crate::timers;
use crate::vendors::injection::{ContainerRuntime, Handler};
use crate::vendors::options::NodeOptions;

#[allow(clippy::pedantic, reason = "generated")]
mod proto {
    tonic::include_proto!("runtime.v1");
}

/// The usual containerd comes last, since it may be there for Docker alone.
const SOCKETS: [&str; 7] = [
    "/run/cri-dockerd.sock",
    "/run/k3s/cri-dockerd/cri-dockerd.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/containerd/containerd.sock",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    containerd: Handlers,
    #[serde(rename = "enableCDI")]
    enable_cdi: Option<bool>,
    cdi_spec_dirs: Option<Vec<PathBuf>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Handlers {
    default_runtime_name: String,
    runtimes: BTreeMap<String, HandlerConfig>,
}

#[derive(Deserialize)]
struct HandlerConfig {
    options: Option<HandlerOptions>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HandlerOptions {
    binary_name: Option<PathBuf>,
}

/// `None` for a runtime that does not answer, or is not containerd.
pub async fn ask(options: &NodeOptions) -> Option<ContainerRuntime> {
    let sockets = match &options.runtime_socket {
        Some(socket) => vec![socket.clone()],
        None => SOCKETS.map(PathBuf::from).into(),
    };
    for socket in sockets {
        let socket = options.host.root().resolve(socket);
        if let Ok(channel) = kubelet::connect(socket, timers::RUNTIME_DEADLINE.get()).await {
            let mut client = RuntimeServiceClient::new(channel);
            let status = client.status(StatusRequest { verbose: true }).await.ok()?;
            return describe(status.get_ref().info.get("config")?, &options.cdi_dir);
        }
    }
    None
}

fn describe(config: &str, cdi_dir: &Path) -> Option<ContainerRuntime> {
    let config: Config = serde_json::from_str(config).ok()?;
    let handlers = config
        .containerd
        .runtimes
        .into_iter()
        .map(|(name, handler)| Handler {
            name,
            program: handler
                .options
                .and_then(|options| options.binary_name)
                .unwrap_or_default(),
        });
    let (mut default, others): (Vec<_>, _) =
        handlers.partition(|handler| handler.name == config.containerd.default_runtime_name);
    Some(ContainerRuntime {
        default: default.pop()?,
        others,
        // Versions before 1.7 have neither field, and later ones may come to drop the switch.
        has_cdi: config.enable_cdi != Some(false)
            && config
                .cdi_spec_dirs
                .iter()
                .flatten()
                .any(|dir| is_same_folder(dir, cdi_dir)),
    })
}

fn is_same_folder(a: &Path, b: &Path) -> bool {
    let in_run = |path: &Path| {
        ["/var/run", "/run"]
            .into_iter()
            .find_map(|run| Some(path.strip_prefix(run).ok()?.to_owned()))
    };
    a == b || in_run(a).is_some_and(|rest| Some(rest) == in_run(b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_containerd_is_read_and_another_runtime_is_not_guessed_at() {
        let has_cdi = |rest: &str| {
            let handlers = r#""containerd":{"defaultRuntimeName":"runc","runtimes":{"runc":{"options":null}}}"#;
            describe(&format!("{{{handlers}{rest}}}"), "/var/run/cdi".as_ref())
                .map(|runtime| runtime.has_cdi)
        };
        assert_eq!(has_cdi(""), Some(false));
        assert_eq!(
            has_cdi(r#","enableCDI":true,"cdiSpecDirs":["/etc/cdi"]"#),
            Some(false)
        );
        assert_eq!(
            has_cdi(r#","enableCDI":false,"cdiSpecDirs":["/etc/cdi","/run/cdi/"]"#),
            Some(false)
        );
        assert_eq!(
            has_cdi(r#","enableCDI":null,"cdiSpecDirs":["/etc/cdi","/run/cdi/"]"#),
            Some(true)
        );
        assert_eq!(
            describe(
                r#"{"sandboxImage":"pause","crio":{}}"#,
                "/var/run/cdi".as_ref()
            ),
            None
        );
    }
}

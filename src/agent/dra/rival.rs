//! Notices NVIDIA's own DRA driver. The kubelet would call either of two drivers that have one name.

use k8s_openapi::api::core::v1::PodSpec;
use tokio::net::UnixStream;

use crate::agent::ledger::Driver;
use crate::agent::pods::Stage;
use crate::agent::{Agent, kubelet};

/// The drivers that a pod runs. Only a privileged one with the kubelet's registry mounted counts, which no tenant's is.
pub fn drivers_in(pod: &PodSpec) -> Vec<Driver> {
    let mut folders = pod
        .volumes
        .iter()
        .flatten()
        .filter_map(|own| own.host_path.as_ref());
    if !folders.any(|folder| folder.path.contains("plugins_registry")) {
        return Vec::new();
    }
    let runs = |program: &str| {
        let lines = pod
            .containers
            .iter()
            .filter(|own| {
                own.security_context
                    .as_ref()
                    .is_some_and(|own| own.privileged == Some(true))
            })
            .flat_map(|own| [&own.command, &own.args]);
        lines.flatten().flatten().any(|word| word.contains(program))
    };
    let programs = [
        (Driver::Gpu, "gpu-kubelet-plugin"),
        (Driver::Channel, "compute-domain-kubelet-plugin"),
    ];
    let running = programs.into_iter().filter(|(_, program)| runs(program));
    running.map(|(driver, _)| driver).collect()
}

/// Its pod is there before its socket is, and while it restarts.
pub async fn find(agent: &Agent, driver: Driver) -> Option<String> {
    let pod = agent.state.read().pods.all.iter().find_map(|(key, pod)| {
        (pod.stage != Stage::Finished && pod.nvidias_drivers.contains(&driver))
            .then(|| format!("the pod {key}"))
    });
    if pod.is_some() {
        return pod;
    }
    for entry in std::fs::read_dir(kubelet::registry_dir(&agent.options.node))
        .ok()?
        .flatten()
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(driver.name())
            && name != super::socket_name(driver)
            && UnixStream::connect(entry.path()).await.is_ok()
        {
            return Some(format!("the socket {name}"));
        }
    }
    None
}

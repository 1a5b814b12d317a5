//! The features that a pod needs of its kubelet. A kubelet lists those that it has in its Node's
//! `status.declaredFeatures`, and rejects a pod that needs another.

use k8s_openapi::api::core::v1::{Container, PodSpec};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString,
)]
pub enum Feature {
    RestartAllContainersOnContainerExits,
    UserNamespacesHostNetworkSupport,
    VolumeBindMountOptions,
}

pub fn needed_by(spec: &PodSpec) -> Vec<Feature> {
    let containers = || {
        spec.init_containers
            .iter()
            .flatten()
            .chain(&spec.containers)
    };
    let needs = [
        (
            Feature::RestartAllContainersOnContainerExits,
            containers().any(restarts_all),
        ),
        (
            Feature::UserNamespacesHostNetworkSupport,
            spec.host_network == Some(true) && spec.host_users == Some(false),
        ),
        (
            Feature::VolumeBindMountOptions,
            containers().any(has_mount_options),
        ),
    ];
    let needed = needs.into_iter().filter(|(_, is_needed)| *is_needed);
    needed.map(|(feature, _)| feature).collect()
}

fn restarts_all(container: &Container) -> bool {
    let mut rules = container.restart_policy_rules.iter().flatten();
    rules.any(|rule| rule.action == "RestartAllContainers")
}

fn has_mount_options(container: &Container) -> bool {
    let mut mounts = container.volume_mounts.iter().flatten();
    mounts.any(|mount| {
        mount
            .bind_mount_options
            .as_ref()
            .is_some_and(|options| !options.is_empty())
    })
}

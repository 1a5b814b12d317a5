//! The two DaemonSets, as objects.

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, RollingUpdateDaemonSet,
};
use k8s_openapi::api::core::v1::{
    ConfigMapEnvSource, Container, ContainerPort, EnvFromSource, EnvVar, EnvVarSource,
    HTTPGetAction, HostPathVolumeSource, ObjectFieldSelector, PodSpec, PodTemplateSpec, Probe,
    ResourceRequirements, SecurityContext, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;
use serde_json::json;

use super::Options;
use crate::api::key::digest;
use crate::api::names::{annotation, object};
use crate::api::workload;

/// What both are made from.
pub struct Manifests<'a> {
    pub options: &'a Options,
    pub image: &'a str,
    /// The operator's own pod, which says how the image is pulled.
    pub operator: Option<&'a PodSpec>,
}

impl Manifests<'_> {
    pub fn agent(&self, environment: &[String]) -> DaemonSet {
        let Options {
            kubelet_dir,
            state_dir,
            agent_node_selector,
            ..
        } = self.options;
        let (volumes, mounts) = vec![
            host_root(),
            // A privileged container's own /dev is a copy, which would miss a driver that comes later.
            same_path("dev", Path::new("/dev"), "None"),
            same_path(
                "device-plugins",
                &kubelet_dir.join("device-plugins"),
                "None",
            ),
            same_path("pod-resources", &kubelet_dir.join("pod-resources"), "None"),
            same_path(
                "plugins-registry",
                &kubelet_dir.join("plugins_registry"),
                "None",
            ),
            same_path("cdi", Path::new("/var/run/cdi"), "None"),
            // The kubelet and the keeper must see the tmpfs of each MPS daemon.
            same_path("state", state_dir, "Bidirectional"),
        ]
        .into_iter()
        .unzip();
        let selector = workload::format_pairs(agent_node_selector);
        let container = Container {
            args: Some(vec![
                "agent".into(),
                "--host-root=/host".into(),
                "--metrics-addr=[::]:8080".into(),
                "--mount-shm=true".into(),
                format!("--kubelet-dir={}", kubelet_dir.display()),
                format!("--state-dir={}", state_dir.display()),
                format!("--leave-unless-labelled={selector}"),
            ]),
            env: Some(vec![node_name()]),
            ports: Some(vec![ContainerPort {
                name: Some("metrics".into()),
                container_port: 8080,
                ..ContainerPort::default()
            }]),
            liveness_probe: Some(probe("/healthz")),
            readiness_probe: Some(probe("/readyz")),
            termination_message_path: Some("/termination-log".into()),
            ..self.container("agent", mounts)
        };
        let pod = self.pod(object::AGENT, container, volumes);
        // No surge: an old plugin that exits after its successor registered takes the successor with it.
        let strategy = DaemonSetUpdateStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(RollingUpdateDaemonSet {
                max_surge: Some(IntOrString::Int(0)),
                max_unavailable: Some(IntOrString::String("10%".into())),
            }),
        };
        self.daemon_set(object::AGENT, pod, strategy, environment)
    }

    pub fn keeper(&self, environment: &[String]) -> DaemonSet {
        let state_dir = &self.options.state_dir;
        let state = same_path("state", state_dir, "HostToContainer");
        let (volumes, mounts) = [host_root(), state].into_iter().unzip();
        let container = Container {
            args: Some(vec![
                "keeper".into(),
                "--host-root=/host".into(),
                format!("--state-dir={}", state_dir.display()),
            ]),
            ..self.container("keeper", mounts)
        };
        let pod = PodSpec {
            automount_service_account_token: Some(false),
            host_network: Some(true),
            host_pid: Some(true),
            ..self.pod(object::KEEPER, container, volumes)
        };
        // Replacing a keeper stops its daemons, under the workloads that use them.
        let strategy = DaemonSetUpdateStrategy {
            type_: Some("OnDelete".into()),
            rolling_update: None,
        };
        self.daemon_set(object::KEEPER, pod, strategy, environment)
    }

    fn container(&self, name: &str, mounts: Vec<VolumeMount>) -> Container {
        let settings = ConfigMapEnvSource {
            name: object::SETTINGS.into(),
            optional: Some(true),
        };
        Container {
            name: name.into(),
            image: Some(self.image.into()),
            env_from: Some(vec![EnvFromSource {
                config_map_ref: Some(settings),
                ..EnvFromSource::default()
            }]),
            security_context: Some(SecurityContext {
                privileged: Some(true),
                run_as_user: Some(0),
                run_as_group: Some(0),
                ..SecurityContext::default()
            }),
            resources: Some(ResourceRequirements {
                requests: Some(BTreeMap::from([
                    ("cpu".into(), Quantity("10m".into())),
                    ("memory".into(), Quantity("32Mi".into())),
                ])),
                ..ResourceRequirements::default()
            }),
            volume_mounts: Some(mounts),
            ..Container::default()
        }
    }

    fn pod(&self, account: &str, container: Container, volumes: Vec<Volume>) -> PodSpec {
        let runtime_class = self.options.runtime_class.clone();
        PodSpec {
            service_account_name: Some(account.into()),
            runtime_class_name: runtime_class.filter(|name| !name.is_empty()),
            priority_class_name: Some("system-node-critical".into()),
            containers: vec![container],
            volumes: Some(volumes),
            ..PodSpec::default()
        }
    }

    /// It has no owner: replacing the Deployment must not stop the daemons under running pods.
    fn daemon_set(
        &self,
        name: &str,
        mut pod: PodSpec,
        strategy: DaemonSetUpdateStrategy,
        environment: &[String],
    ) -> DaemonSet {
        let revision = revision(&pod, environment);
        // What follows says only where the pods go and how they are pulled, which is no reason to replace a keeper.
        pod.node_selector = Some(self.options.agent_node_selector.clone());
        pod.tolerations = Some(self.options.agent_tolerations.clone());
        let secrets = self.operator.and_then(|own| own.image_pull_secrets.clone());
        pod.image_pull_secrets = Some(secrets.unwrap_or_default());
        let own_container = self.operator.and_then(|own| own.containers.first());
        for container in &mut pod.containers {
            container.image_pull_policy =
                own_container.and_then(|own| own.image_pull_policy.clone());
        }

        let component = name.trim_start_matches("oarlock-");
        let labels = Some(BTreeMap::from([
            ("app.kubernetes.io/name".into(), "oarlock".into()),
            ("app.kubernetes.io/component".into(), component.into()),
        ]));
        let template = PodTemplateSpec {
            metadata: Some(ObjectMeta {
                labels: labels.clone(),
                annotations: Some([(annotation::REVISION.into(), revision)].into()),
                ..ObjectMeta::default()
            }),
            spec: Some(pod),
        };
        DaemonSet {
            metadata: ObjectMeta {
                name: Some(name.into()),
                labels: labels.clone(),
                ..ObjectMeta::default()
            },
            spec: DaemonSetSpec {
                selector: LabelSelector {
                    match_labels: labels,
                    match_expressions: None,
                },
                template,
                update_strategy: Some(strategy),
                ..DaemonSetSpec::default()
            },
            status: None,
        }
    }
}

/// A new revision replaces every keeper, so the digested text keeps the form that 0.1.0 gave it: sorted keys, and a
/// null for no runtime class.
fn revision(pod: &PodSpec, environment: &[String]) -> String {
    let mut text = json!(pod);
    text["runtimeClassName"] = json!(pod.runtime_class_name);
    digest(&format!("{text}{environment:?}"))
}

fn host_root() -> (Volume, VolumeMount) {
    let (volume, mut mount) = same_path("host", Path::new("/"), "HostToContainer");
    mount.mount_path = "/host".into();
    (volume, mount)
}

/// A folder of the host, at the same path in the container.
fn same_path(name: &str, path: &Path, propagation: &str) -> (Volume, VolumeMount) {
    let path = path.display().to_string();
    let volume = Volume {
        name: name.into(),
        host_path: Some(HostPathVolumeSource {
            path: path.clone(),
            type_: Some("DirectoryOrCreate".into()),
        }),
        ..Volume::default()
    };
    let mount = VolumeMount {
        name: name.into(),
        mount_path: path,
        mount_propagation: Some(propagation.into()),
        ..VolumeMount::default()
    };
    (volume, mount)
}

fn node_name() -> EnvVar {
    let field = ObjectFieldSelector {
        field_path: "spec.nodeName".into(),
        api_version: None,
    };
    EnvVar {
        name: "OARLOCK_NODE_NAME".into(),
        value: None,
        value_from: Some(EnvVarSource {
            field_ref: Some(field),
            ..EnvVarSource::default()
        }),
    }
}

fn probe(path: &str) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String("metrics".into()),
            ..HTTPGetAction::default()
        }),
        period_seconds: Some(5),
        failure_threshold: Some(6),
        timeout_seconds: Some(5),
        ..Probe::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options() -> Options {
        Options {
            image: None,
            agent_node_selector: [("oarlock.dev/agent".into(), "true".into())].into(),
            agent_tolerations: Vec::new(),
            runtime_class: None,
            kubelet_dir: "/var/lib/kubelet".into(),
            state_dir: "/var/lib/oarlock".into(),
        }
    }

    fn revisions(options: &Options) -> [String; 2] {
        let manifests = Manifests {
            options,
            image: "oarlock:0.1.0",
            operator: None,
        };
        let environment = ["OARLOCK_LOG_LEVEL=debug".into()];
        [
            manifests.agent(&environment),
            manifests.keeper(&environment),
        ]
        .map(|set| {
            let annotations = set.spec.template.metadata.unwrap().annotations.unwrap();
            annotations[annotation::REVISION].clone()
        })
    }

    #[test]
    fn the_same_settings_give_the_keeper_its_revision_of_the_first_release() {
        let [_, keeper] = revisions(&options());
        assert_eq!(keeper, "e1567ef4b7");
    }

    #[test]
    fn a_keeper_is_replaced_for_what_it_runs_and_not_for_where() {
        let [_, keeper] = revisions(&options());
        let elsewhere = Options {
            agent_node_selector: BTreeMap::new(),
            ..options()
        };
        assert_eq!(revisions(&elsewhere)[1], keeper);
        let other_runtime = Options {
            runtime_class: Some("nvidia".into()),
            ..options()
        };
        assert_ne!(revisions(&other_runtime)[1], keeper);
    }
}

//! Short ways to write pods, gangs, policies and nodes.

use anyhow::{Context, Result, ensure};
use oarlock_hardware::Hardware;
use serde_json::{Value, json};

use super::Test;
use crate::rig::kube::{Kind, condition, items, text};
use crate::rig::kubelet::node_object;
use crate::rig::machine::Machine;
use crate::rig::real::images::WORKLOAD;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{dra, until};

pub const GPU: &str = "nvidia.com/gpu";
pub const SHARED: &str = "nvidia.com/gpu.shared";
pub const GIB: &str = "nvidia.com/gpu.gib";
pub const GAUDI: &str = "habana.ai/gaudi";
pub const CHANNEL: &str = "oarlock.dev/imex-channel";
pub const GPU_CLASS: &str = "gpu.nvidia.com";
pub const SHARE_CLASS: &str = "share.oarlock.dev";
pub const MPS_DAEMON: &str = "nvidia-cuda-mps-control -f";
pub const IMEX_DAEMON: &str = "nvidia-imex -c";

/// Prints what the container was given, as `NAME=value` lines.
pub const REPORT: &str = "env; echo CUDA=$(cuda-app --open 2>&1); echo DEVICES=$(find /dev -type c | grep -E 'nvidia|accel|uverbs' | sort)";
pub const STAY: &str = "trap exit TERM; sleep 3600 & wait";

pub fn container(name: &str, limits: &Value, script: &str) -> Value {
    json!({"name": name, "image": WORKLOAD, "command": ["sh", "-c", script], "resources": {"limits": limits}})
}

#[derive(Clone)]
pub struct Pod(pub Value);

/// A pod of Oarlock's scheduler whose container `main` reports and stays.
pub fn pod(name: &str, limits: &Value) -> Pod {
    let main = container("main", limits, &format!("{REPORT}; {STAY}"));
    let spec = json!({"schedulerName": "oarlock", "restartPolicy": "Never", "terminationGracePeriodSeconds": 2, "automountServiceAccountToken": false, "containers": [main]});
    Pod(json!({"metadata": {"name": name}, "spec": spec}))
}

/// A pod whose container takes a claim of its own, from this template.
pub fn claimant(name: &str, template: &str) -> Pod {
    pod(name, &json!({})).claim(&json!({"name": "devices", "resourceClaimTemplateName": template}))
}

impl Pod {
    /// Adds an entry to `resourceClaims`, which the container takes.
    pub fn claim(mut self, entry: &Value) -> Self {
        let add = |list: &mut Value, item: Value| {
            *list = items(list).iter().cloned().chain([item]).collect();
        };
        add(&mut self.0["spec"]["resourceClaims"], entry.clone());
        add(
            &mut self.0["spec"]["containers"][0]["resources"]["claims"],
            json!({"name": entry["name"]}),
        );
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = json!(value);
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = json!(value);
        self
    }

    pub fn spec(mut self, field: &str, value: Value) -> Self {
        self.0["spec"][field] = value;
        self
    }

    pub fn script(mut self, script: &str) -> Self {
        self.0["spec"]["containers"][0]["command"][2] = json!(script);
        self
    }

    pub fn gang(self, name: &str) -> Self {
        self.label("oarlock.dev/pod-group", name)
    }

    pub fn domain(self, name: &str) -> Self {
        self.label("oarlock.dev/compute-domain", name)
    }

    pub fn on(self, node: &str) -> Self {
        self.spec("nodeSelector", json!({"kubernetes.io/hostname": node}))
    }

    pub fn by_default_scheduler(self) -> Self {
        self.spec("schedulerName", json!("default-scheduler"))
    }

    pub fn in_rack(mut self, rack: &str) -> Self {
        self.0["spec"]["nodeSelector"]["rack"] = json!(rack);
        self
    }

    pub fn min_member(self, size: &str) -> Self {
        self.annotation("oarlock.dev/min-member", size)
    }

    fn into_template(mut self) -> (Value, Value) {
        (self.0["metadata"]["name"].take(), self.0)
    }

    /// A Job of such pods, with this pod's name.
    pub fn job(self, parallelism: usize, completions: usize) -> Value {
        let (name, template) = self.into_template();
        let spec =
            json!({"parallelism": parallelism, "completions": completions, "template": template});
        json!({"metadata": {"name": name}, "spec": spec})
    }

    /// A Deployment of such pods, with this pod's name and the default strategy.
    pub fn deployment(self, replicas: u32) -> Value {
        let (name, mut template) = self.spec("restartPolicy", json!("Always")).into_template();
        template["metadata"]["labels"]["app"] = name.clone();
        let selector = json!({"matchLabels": {"app": name}});
        let spec = json!({"replicas": replicas, "selector": selector, "template": template});
        json!({"metadata": {"name": name}, "spec": spec})
    }
}

/// The object as a file would have it.
pub fn typed(mut object: Value, version: &str, kind: &str) -> Value {
    (object["apiVersion"], object["kind"]) = (version.into(), kind.into());
    object
}

pub fn ours(kind: &str, name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "oarlock.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// The pattern for a NodeDevices with such a device.
pub fn device(index: usize, mut fields: Value) -> Value {
    fields["index"] = json!(index);
    if fields["vendor"].is_null() {
        fields["vendor"] = json!("nvidia");
    }
    json!({"status": {"devices": [fields]}})
}

/// What a container printed, or what a simulated one was given.
pub struct Report(pub String);

impl Report {
    /// The indices of the GPUs that a real container can use: it has their device nodes, and has opened the driver's library.
    pub fn gpus(&self, machine: &Machine) -> Result<Vec<usize>> {
        same((&machine.name, self.get("CUDA")), (&machine.name, "opened"))?;
        let nodes: Vec<_> = self.get("DEVICES").split(' ').collect();
        let all = machine.hardware.gpus.iter().enumerate();
        let given = all.filter(|(_, gpu)| nodes.contains(&&*format!("/dev/nvidia{}", gpu.minor)));
        Ok(given.map(|(index, _)| index).collect())
    }

    pub fn get(&self, name: &str) -> &str {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
            .unwrap_or_default()
    }
}

/// Fails unless the two are equal, and shows both.
#[track_caller]
#[allow(clippy::needless_pass_by_value, reason = "tests pass literals")]
pub fn same<A: PartialEq<B> + std::fmt::Debug, B: std::fmt::Debug>(
    actual: A,
    expected: B,
) -> Result<()> {
    ensure!(
        actual == expected,
        "{}: expected {expected:?}, found {actual:?}",
        std::panic::Location::caller()
    );
    Ok(())
}

/// Whether the API server refused a write for what the object says.
pub fn is_invalid(write: &Result<()>) -> bool {
    write
        .as_ref()
        .is_err_and(|error| error.to_string().contains(": 422 "))
}

impl<C> Test<'_, C> {
    pub fn add_gang(&self, name: &str, spec: &Value) -> Result<()> {
        self.kube.create(Kind::Gang, &ours("PodGroup", name, spec))
    }

    pub fn add_domain(&self, name: &str, nodes: u32) -> Result<()> {
        self.kube.create(
            Kind::Domain,
            &ours("ComputeDomain", name, &json!({"numNodes": nodes})),
        )
    }

    /// Creates or edits the test's policy, which has the namespace's name.
    pub fn share(&self, selector: &Value, rules: &Value) -> Result<()> {
        self.kube.apply(
            &ours(
                "SharingPolicy",
                &self.kube.namespace,
                &json!({"nodeSelector": {"matchLabels": selector}, "sharing": rules}),
            )
            .to_string(),
        )
    }

    pub fn share_on(&self, node: &str, rules: &Value) -> Result<()> {
        self.share(&json!({"kubernetes.io/hostname": node}), rules)
    }

    /// Waits until the test's policy, as last edited, is in force.
    pub fn expect_shared(&self) -> Result<()> {
        let generation =
            self.kube.get(Kind::Policy, &self.kube.namespace)?["metadata"]["generation"].clone();
        let mut pattern = condition("Ready", true, "Applied", "");
        pattern["status"]["observedGeneration"] = generation;
        self.kube
            .expect(Kind::Policy, &self.kube.namespace, &pattern)
            .map(drop)
    }

    pub fn add_claim_template(&self, name: &str, spec: &Value) -> Result<()> {
        self.kube
            .create(Kind::ClaimTemplate, &dra::template(name, spec))
    }

    /// The devices of the node's slices of one driver.
    pub fn published(&self, node: &str, driver: &str) -> Result<Vec<Value>> {
        let slices = self.kube.list(Kind::Slice)?.into_iter();
        let own =
            slices.filter(|own| own["spec"]["nodeName"] == node && own["spec"]["driver"] == driver);
        Ok(own
            .flat_map(|own| items(&own["spec"]["devices"]).to_vec())
            .collect())
    }

    /// Waits until those of the GPUs' driver have just these names.
    pub fn expect_published(&self, node: &str, names: &[&str]) -> Result<()> {
        until("the node's slices", || {
            let devices = self.published(node, GPU_CLASS)?;
            same(
                devices
                    .iter()
                    .map(|own| text(&own["name"]))
                    .collect::<Vec<_>>(),
                names,
            )
        })
    }

    pub fn unshare(&self) -> Result<()> {
        self.kube.delete(Kind::Policy, &self.kube.namespace)
    }

    pub fn expect_phase(&self, pod: &str, phase: &str) -> Result<Value> {
        self.kube
            .expect(Kind::Pod, pod, &json!({"status": {"phase": phase}}))
    }

    /// Waits until the container has printed its report.
    pub fn report(&self, pod: &str, container: &str) -> Result<Report> {
        until(&format!("the report of {pod}"), || {
            let log = self.kube.logs(pod, container)?;
            ensure!(
                log.contains("\nDEVICES=") || log.starts_with("(simulated"),
                "it has printed {log:?}"
            );
            Ok(Report(log))
        })
    }

    pub fn node_of(&self, pod: &str) -> Result<String> {
        until(&format!("{pod} to be bound"), || {
            self.kube.get(Kind::Pod, pod)?["spec"]["nodeName"]
                .as_str()
                .map(String::from)
                .context("it has no node")
        })
    }

    /// The names of the namespace's pods that have a node and are not being deleted.
    pub fn bound(&self) -> Result<Vec<String>> {
        let pods = self.kube.list(Kind::Pod)?;
        let bound = pods.iter().filter(|pod| {
            pod["spec"]["nodeName"].is_string() && pod["metadata"]["deletionTimestamp"].is_null()
        });
        Ok(bound
            .map(|pod| text(&pod["metadata"]["name"]).into())
            .collect())
    }

    pub fn expect_waiting(&self, pod: &str, reason: &str, message: &str) -> Result<()> {
        self.kube
            .expect(
                Kind::Pod,
                pod,
                &condition("PodScheduled", false, reason, message),
            )
            .map(drop)
    }

    pub fn remove(&self, pod: &str) -> Result<()> {
        self.kube.delete(Kind::Pod, pod)?;
        self.kube.expect_gone(Kind::Pod, pod)
    }
}

impl Test<'_, Simulated> {
    /// Creates the pod, kept to this test's nodes.
    pub fn add(&self, mut pod: Pod) -> Result<()> {
        pod.0["spec"]["nodeSelector"]["test"] = json!(self.kube.namespace);
        self.kube.create(Kind::Pod, &pod.0)
    }

    pub fn node_name(&self, short: &str) -> String {
        format!("{}-{short}", self.kube.namespace)
    }

    /// A Node object with no kubelet and no agent.
    pub fn add_plain_node(&self, short: &str, rack: &str, gpus: u32) -> Result<String> {
        let name = self.node_name(short);
        let mut node = node_object(&name, &json!({"test": self.kube.namespace, "rack": rack}));
        node["status"]["allocatable"][GPU] = json!(gpus.to_string());
        self.kube.create(Kind::Node, &node).map(|()| name)
    }

    /// A node on which Oarlock has not been started.
    pub fn bare_node(
        &self,
        short: &str,
        hardware: impl FnOnce(std::net::Ipv4Addr) -> Hardware,
    ) -> Result<SimulatedNode> {
        let mut node = self.cluster.bare_node(
            &self.node_name(short),
            &json!({"test": self.kube.namespace}),
            hardware(self.cluster.address()?),
        )?;
        node.env.extend([
            ("OARLOCK_RECOVERY_SECONDS", "2".into()),
            ("OARLOCK_DRIVER_TIMEOUT_SECONDS", "4".into()),
        ]);
        Ok(node)
    }

    /// A serving node with four GPUs.
    pub fn node(&self, short: &str, rack: Option<u8>) -> Result<SimulatedNode> {
        let mut node = self.bare_node(short, |address| Hardware::new(address, 4, rack, 0))?;
        node.boot()?;
        node.expect_ready()?;
        node.expect_allocatable(GPU, 4)?;
        Ok(node)
    }
}

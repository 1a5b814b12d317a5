//! Steps that the scheduler's scenarios share.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Test;
use super::fixtures::{GPU, Pod, pod, same};
use crate::rig::kube::{Kind, contains, text};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::until;

pub fn gpu_pod(name: &str, gpus: u32) -> Pod {
    pod(name, &json!({GPU: gpus}))
}

pub fn name_of(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn is_bound(pod: &Value) -> bool {
    pod["spec"]["nodeName"].is_string()
}

pub fn is_terminating(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

/// Whether the scheduler has bound the pod, or left it waiting for a reason that matches.
pub fn has_had_its_turn(pod: &Value, reason: &str) -> bool {
    let waiting = json!({"type": "PodScheduled", "status": "False", "reason": reason});
    is_bound(pod) || contains(pod, &json!({"status": {"conditions": [waiting]}}))
}

/// The pattern that every reason matches.
pub const ANY_REASON: &str = "~";

impl<C> Test<'_, C> {
    /// The pods that have not ended and are not being deleted.
    pub fn active(&self) -> Result<Vec<Value>> {
        let mut pods = self.kube.list(Kind::Pod)?;
        pods.retain(|pod| {
            !is_terminating(pod)
                && !["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
        });
        Ok(pods)
    }

    /// Waits until just this many pods are active, all with a node, and returns their names.
    pub fn expect_all_bound(&self, count: usize) -> Result<Vec<String>> {
        until(&format!("{count} active pods, all bound"), || {
            let pods = self.active()?;
            let bound = pods.iter().filter(|pod| is_bound(pod)).count();
            same((pods.len(), bound), (count, count))?;
            Ok(pods.iter().map(|pod| name_of(pod).into()).collect())
        })
    }

    /// Waits until there are `count` active pods beside the `known` ones, and fails if one is bound
    /// before they all wait for this reason.
    pub fn expect_held_back(&self, known: &[&str], count: usize, reason: &str) -> Result<()> {
        let pods = until(&format!("{count} new pods to wait as {reason}"), || {
            let mut pods = self.active()?;
            pods.retain(|pod| !known.contains(&name_of(pod)));
            if !pods.iter().any(is_bound) {
                let waiting = pods.iter().filter(|pod| has_had_its_turn(pod, reason));
                same(waiting.count(), count)?;
            }
            Ok(pods)
        })?;
        let bound: Vec<_> = pods
            .iter()
            .filter(|pod| is_bound(pod))
            .map(name_of)
            .collect();
        ensure!(bound.is_empty(), "{bound:?} should wait, and got a node");
        Ok(())
    }

    pub fn expect_turn(&self, pod: &str) -> Result<()> {
        until(&format!("the turn of {pod}"), || {
            let pod = self.kube.get(Kind::Pod, pod)?;
            same(has_had_its_turn(&pod, ANY_REASON), true)
        })
    }

    pub fn terminating(&self) -> Result<Vec<String>> {
        let pods = self.kube.list(Kind::Pod)?;
        let going = pods.iter().filter(|pod| is_terminating(pod));
        Ok(going.map(|pod| name_of(pod).into()).collect())
    }

    /// Waits until the Deployment's pods are all of its latest template, and available.
    pub fn expect_rolled_out(
        &self,
        name: &str,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let wanted = self.kube.get(Kind::Deployment, name)?;
        let replicas = &wanted["spec"]["replicas"];
        let done = json!({"status": {
            "observedGeneration": wanted["metadata"]["generation"],
            "replicas": replicas, "updatedReplicas": replicas, "availableReplicas": replicas,
        }});
        until("the rollout to end", || {
            meanwhile()?;
            self.kube.check(Kind::Deployment, name, &done).map(drop)
        })
    }

    pub fn change_template(&self, deployment: &str, change: &Value) -> Result<()> {
        let patch = json!({"spec": {"template": change}});
        self.kube.patch(Kind::Deployment, deployment, &patch)
    }
}

impl Test<'_, Simulated> {
    pub fn expect_labels(&self, node: &SimulatedNode, labels: &Value) -> Result<()> {
        let pattern = json!({"metadata": {"labels": labels}});
        self.kube
            .expect(Kind::Node, node.name(), &pattern)
            .map(drop)
    }

    /// Creates a Job or a Deployment whose pods keep to this test's nodes.
    pub fn add_workload(&self, kind: Kind, mut workload: Value) -> Result<()> {
        workload["spec"]["template"]["spec"]["nodeSelector"]["test"] = json!(self.kube.namespace);
        self.kube.create(kind, &workload)
    }

    /// Creates the pods, and reports each as running once it is bound.
    pub fn run_pods(&self, pods: &[Pod]) -> Result<()> {
        for pod in pods {
            self.add(pod.clone())?;
        }
        for pod in pods {
            self.node_of(name_of(&pod.0))?;
            self.set_phase(name_of(&pod.0), "Running")?;
        }
        Ok(())
    }

    pub fn set_phase(&self, pod: &str, phase: &str) -> Result<()> {
        self.kube.patch(
            Kind::Pod,
            &format!("{pod}/status"),
            &json!({"status": {"phase": phase}}),
        )
    }

    pub fn expect_bound(&self, pods: &[&str]) -> Result<()> {
        until(&format!("just {pods:?} to be bound"), || {
            same(self.bound()?, pods)
        })
    }

    pub fn set_ready(&self, pod: &str) -> Result<()> {
        let ready = json!({"type": "Ready", "status": "True"});
        let status = json!({"status": {"phase": "Running", "conditions": [ready]}});
        self.kube
            .patch(Kind::Pod, &format!("{pod}/status"), &status)
    }

    pub fn set_allocatable(&self, node: &str, resource: &str, amount: u32) -> Result<()> {
        let status = json!({"status": {"allocatable": {resource: amount.to_string()}}});
        self.kube
            .patch(Kind::Node, &format!("{node}/status"), &status)
    }

    /// Gives the pod a class of this priority, which the API server knows by the time it returns.
    pub fn with_priority(&self, pod: Pod, priority: i32) -> Result<Pod> {
        let class = format!("priority{priority}");
        let pod = pod.spec("priorityClassName", json!(class));
        let dry_run = format!("/api/v1/namespaces/{}/pods?dryRun=All", self.kube.namespace);
        let classes = "/apis/scheduling.k8s.io/v1/priorityclasses";
        let object = json!({"metadata": {"name": class}, "value": priority});
        // Another scenario may have made it.
        _ = self.kube.send("POST", classes, Some(&object));
        until("the priority class", || {
            self.kube.send("POST", &dry_run, Some(&pod.0))
        })?;
        Ok(pod)
    }
}

//! What an earlier release left in a cluster is taken over. The objects are written as that release stored them.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::fixtures::{ours, same};
use super::gangs::member;
use super::steps::{gpu_pod, name_of};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition, text};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated: what_the_first_release_left_is_taken_over_with_no_eviction_and_in_order }

const NO_ROOM: &str = "0 of 2 members fit; of 1 node, 1 has too little free nvidia.com/gpu";

/// Plays release 0.1.0, on one node. Every gang has a minimum of two.
struct FirstRelease<'a> {
    test: &'a Test<'a, Simulated>,
    node: String,
    began: Timestamp,
}

/// The name that 0.1.0 gave the group of an owner's pods: FNV-1a of its UID, folded to 40 bits.
fn derived_name(owner: &Value) -> String {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for byte in text(&owner["metadata"]["uid"]).bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    let digest = (hash ^ (hash >> 40)) & 0xff_ffff_ffff;
    format!("{}-{digest:010x}", name_of(owner))
}

impl FirstRelease<'_> {
    fn in_seconds(&self, seconds: i64) -> String {
        format!("{:.0}", self.began + SignedDuration::from_secs(seconds))
    }

    fn condition(&self, kind: &str, holds: bool, reason: &str, message: &str) -> Value {
        let status = if holds { "True" } else { "False" };
        json!({"type": kind, "status": status, "reason": reason, "message": message, "observedGeneration": 1, "lastTransitionTime": self.in_seconds(0)})
    }

    fn reservation(&self, reason: &str, seconds: i64) -> Value {
        json!({"reason": reason, "nodeCount": 1, "nodes": [self.node], "until": self.in_seconds(seconds)})
    }

    /// The status of a gang that joins the queue now and has no member bound.
    fn waiting(&self, reason: &str, message: &str) -> Value {
        let conditions = [
            self.condition("Scheduled", false, reason, message),
            self.condition("Degraded", false, "Whole", "no member has been lost"),
        ];
        json!({
            "phase": "Pending", "observedGeneration": 1, "queuedAt": format!("{:.6}", Timestamp::now()),
            "scheduled": 0, "running": 0, "succeeded": 0, "failed": 0, "conditions": conditions,
        })
    }

    fn started(&self, attempt: &str, running: usize) -> Value {
        let mut status = self.waiting("", "");
        status["conditions"][0] =
            self.condition("Scheduled", true, "Bound", "the gang was bound whole");
        status["phase"] = json!("Running");
        status["startedAttempt"] = json!(attempt);
        status["scheduled"] = json!(running);
        status["running"] = json!(running);
        status
    }

    fn store(&self, name: &str, labels: &Value, on_loss: &str, status: &Value) -> Result<()> {
        let spec = json!({"minMember": 2, "onMemberLoss": on_loss, "placement": "Pack"});
        let mut group = ours("PodGroup", name, &spec);
        group["metadata"]["labels"] = labels.clone();
        group["metadata"]["finalizers"] = json!(["oarlock.dev/release-gang"]);
        let kube = &self.test.kube;
        kube.create(Kind::Gang, &group)?;
        kube.patch(
            Kind::Gang,
            &format!("{name}/status"),
            &json!({"status": status}),
        )
    }

    fn bind(&self, pod: &str, attempt: &str) -> Result<()> {
        let annotations = json!({"oarlock.dev/attempt": format!("{attempt},{},2", self.began)});
        let binding = json!({"metadata": {"name": pod, "annotations": annotations}, "target": {"kind": "Node", "name": self.node}});
        let kube = &self.test.kube;
        let url = format!("/api/v1/namespaces/{}/pods/{pod}/binding", kube.namespace);
        kube.send("POST", &url, Some(&binding)).map(drop)
    }

    /// Returns the name of its group, and those of its pods.
    fn leave_running_job(&self) -> Result<(String, Vec<String>)> {
        let (test, attempt) = (self.test, "44ec490acb6b21c4");
        let pod = gpu_pod("job", 1).annotation("oarlock.dev/on-member-loss", "Evict");
        test.add_workload(Kind::Job, pod.min_member("all").job(2, 2))?;
        until("the Job's pods", || same(test.active()?.len(), 2))?;
        for pod in test.active()? {
            self.bind(name_of(&pod), attempt)?;
            test.set_phase(name_of(&pod), "Running")?;
        }
        let name = derived_name(&test.kube.get(Kind::Job, "job")?);
        let labels = json!({"oarlock.dev/derived": "true"});
        self.store(&name, &labels, "Evict", &self.started(attempt, 2))?;
        Ok((name, test.bound()?))
    }

    /// Its pods look like half a start, and only its status says otherwise.
    fn leave_gang_that_lost_a_member(&self) -> Result<()> {
        let attempt = "7198918c66ff7698";
        let mut status = self.started(attempt, 1);
        let message = "1 of 2 members are missing: no replacement exists yet";
        status["conditions"][1] = self.condition("Degraded", true, "MembersMissing", message);
        self.store("short", &json!({}), "Wait", &status)?;
        self.test.add(member("short0", "short"))?;
        self.bind("short0", attempt)?;
        self.test.set_phase("short0", "Running")
    }

    fn leave_half_a_start(&self) -> Result<()> {
        let mut status = self.waiting("BindFailed", "cannot bind pod half1: not today");
        status["phase"] = json!("Scheduling");
        status["scheduled"] = json!(1);
        status["reservation"] = self.reservation("Starting", 20);
        self.store("half", &json!({}), "Wait", &status)?;
        self.test.add(member("half0", "half"))?;
        self.test.add(member("half1", "half"))?;
        self.bind("half0", "8fa7cb213e46fe1f")
    }

    /// Their order is neither that of their names nor that of their pods' creation.
    fn leave_queue(&self) -> Result<()> {
        let mut first = self.waiting("Unschedulable", NO_ROOM);
        first["reservation"] = self.reservation("Waited", 1800);
        self.store("reserved", &json!({}), "Wait", &first)?;
        for name in ["next", "last"] {
            self.store(
                name,
                &json!({}),
                "Wait",
                &self.waiting("Unschedulable", NO_ROOM),
            )?;
        }
        for (gang, gpus) in [("last", 1), ("next", 1), ("reserved", 2)] {
            for rank in 0..2 {
                self.test
                    .add(gpu_pod(&format!("{gang}{rank}"), gpus).gang(gang))?;
            }
        }
        Ok(())
    }
}

fn what_the_first_release_left_is_taken_over_with_no_eviction_and_in_order(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let earlier = FirstRelease {
            test,
            node: test.add_plain_node("n", "r", 8)?,
            began: Timestamp::now(),
        };
        let (job_group, job_pods) = earlier.leave_running_job()?;
        earlier.leave_gang_that_lost_a_member()?;
        earlier.leave_half_a_start()?;
        earlier.leave_queue()?;

        let _operator = test.cluster.operator_with(&["--reserve-after-seconds=0"])?;
        // Three GPUs are left, which would hold either of the gangs behind the reservation.
        let running = ["half0", "half1", &job_pods[0], &job_pods[1], "short0"];
        test.expect_bound(&running)?;
        for name in ["short", &job_group] {
            let timeout = json!({"spec": {"scheduleTimeoutSeconds": 1}});
            test.kube.patch(Kind::Gang, name, &timeout)?;
        }
        throughout(Duration::from_secs(3), "all to stay as it is", || {
            same(test.bound()?, running)
        })?;
        same(test.kube.list(Kind::Gang)?.len(), 6)?;
        for (gang, pattern) in [
            (
                &*job_group,
                json!({"status": {"phase": "Running", "running": 2}}),
            ),
            (
                "short",
                condition("Degraded", true, "MembersMissing", "1 of 2"),
            ),
            ("half", condition("Scheduled", true, "Bound", "")),
            (
                "reserved",
                json!({"status": {"reservation": {"reason": "Waited"}}}),
            ),
        ] {
            test.kube.expect(Kind::Gang, gang, &pattern)?;
        }

        // Each time, room comes free for just one more gang.
        for (ended, next) in [
            ([&*job_pods[0], &job_pods[1]], "reserved"),
            (["half0", "half1"], "next"),
            (["next0", "next1"], "last"),
        ] {
            let waiting = json!({"spec": {"nodeName": null}});
            test.kube.check(Kind::Pod, &format!("{next}0"), &waiting)?;
            for pod in ended {
                test.set_phase(pod, "Succeeded")?;
            }
            test.kube
                .expect(Kind::Gang, next, &json!({"status": {"scheduled": 2}}))?;
        }
        same(test.terminating()?, [""; 0])
    })
}

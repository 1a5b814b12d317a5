//! A gang's ProvisioningRequest. The test plays the autoscaler.

use anyhow::Result;
use serde_json::json;

use super::fixtures::{GPU, pod, same};
use super::framework_steps::workload;
use super::steps::{gpu_pod, is_bound, name_of};
use super::volcano::{group, member};
use super::{Test, scenarios};
use crate::rig::frameworks::Controller;
use crate::rig::frameworks::crds::{self, LEADER_WORKER_SET, PROVISIONING, VOLCANO_GROUP};
use crate::rig::kube::{Kind, contains, items, text};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    an_operator_with_a_provisioning_class_asks_for_whole_gangs_and_leaves_volcano_alone,
}

const CLASS: &str = "best-effort-atomic-scale-up.autoscaling.x-k8s.io";
const CONSUME: &str = "autoscaling.x-k8s.io/consume-provisioning-request";
const TEMPLATES: Kind = Kind::Other("api/v1", "podtemplates");

fn an_operator_with_a_provisioning_class_asks_for_whole_gangs_and_leaves_volcano_alone(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        crds::install(&test.kube, VOLCANO_GROUP, "PodGroup")?;
        test.kube
            .create(VOLCANO_GROUP, &group("theirs", &json!({"minMember": 2})))?;
        let class = format!("--provisioning-class={CLASS}");
        let _operator = test
            .cluster
            .operator_with(&[&class, "--lease-seconds=60"])?;
        test.add_plain_node("first", "r", 1)?;
        crds::install(&test.kube, PROVISIONING, "ProvisioningRequest")?;
        a_gang_asks_and_withdraws(test)?;
        leave_a_gang_to_kueue(test)?;
        a_later_stage_is_asked_for_too(test)?;

        test.add(member("stray", "theirs", 0).spec("schedulerName", json!("oarlock")))?;
        test.kube.expect_event(
            "stray",
            "NotHonoured",
            "add volcano to OARLOCK_SCHEDULER_NAMES",
        )?;
        same(
            test.kube.get(VOLCANO_GROUP, "theirs")?["status"]["phase"].is_null(),
            true,
        )
    })
}

/// Waits for the only request to ask for so many pods of each size, and returns its name and UID.
fn expect_request(test: &Test<Simulated>, sets: &[(u32, u32)]) -> Result<(String, String)> {
    let name = test.kube.only(PROVISIONING)?;
    until("the request", || {
        let request = test.kube.check(
            PROVISIONING,
            &name,
            &json!({"spec": {"provisioningClassName": CLASS}}),
        )?;
        let mut found = Vec::new();
        for set in items(&request["spec"]["podSets"]) {
            let spec = test
                .kube
                .get(TEMPLATES, text(&set["podTemplateRef"]["name"]))?["template"]["spec"]
                .take();
            same(
                contains(&spec["nodeSelector"], &json!({"test": test.kube.namespace})),
                true,
            )?;
            found.push((
                serde_json::from_value(set["count"].clone())?,
                text(&spec["containers"][0]["resources"]["limits"][GPU]).parse()?,
            ));
        }
        same(&found[..], sets)?;
        Ok((name.clone(), text(&request["metadata"]["uid"]).into()))
    })
}

fn expect_withdrawn(test: &Test<Simulated>) -> Result<()> {
    until("the request to go", || {
        same(
            (
                test.kube.list(PROVISIONING)?.len(),
                test.kube.list(TEMPLATES)?.len(),
            ),
            (0, 0),
        )
    })
}

fn a_gang_asks_and_withdraws(test: &Test<Simulated>) -> Result<()> {
    test.add_gang("g", &json!({"minMember": 3}))?;
    for (name, gpus) in [
        ("launcher", 0),
        ("small", 2),
        ("w0", 4),
        ("w1", 4),
        ("w2", 4),
    ] {
        test.add(
            if gpus == 0 {
                pod(name, &json!({"cpu": 1}))
            } else {
                gpu_pod(name, gpus)
            }
            .gang("g"),
        )?;
    }
    // Only the minimum, and of that only the pods with accelerators.
    expect_request(test, &[(1, 2), (1, 4)])?;
    let annotations = json!({CONSUME: "g", "autoscaling.x-k8s.io/provisioning-class-name": CLASS});
    test.kube.expect(
        Kind::Pod,
        "w2",
        &json!({"metadata": {"annotations": annotations}}),
    )?;
    same(
        test.kube.get(Kind::Pod, "launcher")?["metadata"]["annotations"][CONSUME].is_null(),
        true,
    )?;

    test.kube
        .patch(Kind::Gang, "g", &json!({"spec": {"minMember": 4}}))?;
    let (name, uid) = expect_request(test, &[(1, 2), (2, 4)])?;
    let none = json!({"type": "Provisioned", "status": "False", "reason": "CapacityIsNotFound", "message": "none yet", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    test.kube.patch(
        PROVISIONING,
        &format!("{name}/status"),
        &json!({"status": {"conditions": [none]}}),
    )?;
    test.kube
        .expect_event("g", "ProvisioningFailed", "Provisioned=False: none yet")?;
    same(&expect_request(test, &[(1, 2), (2, 4)])?.1, &uid)?;
    let failed = json!({"type": "Failed", "status": "True", "reason": "OutOfStock", "message": "no such machines", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    test.kube.patch(
        PROVISIONING,
        &format!("{name}/status"),
        &json!({"status": {"conditions": [failed]}}),
    )?;
    test.kube
        .expect_event("g", "ProvisioningFailed", "no such machines")?;
    until("another try", || {
        same(expect_request(test, &[(1, 2), (2, 4)])?.1 == uid, false)
    })?;

    test.add_plain_node("bought", "r", 10)?;
    until("the minimum to be bound", || same(test.bound()?.len(), 4))?;
    expect_withdrawn(test)?;
    // The spare pod is the autoscaler's to buy for by itself.
    let mut pods = test.active()?;
    pods.retain(|pod| !is_bound(pod));
    until("the annotation to go", || {
        same(
            test.kube.get(Kind::Pod, name_of(&pods[0]))?["metadata"]["annotations"][CONSUME]
                .is_null(),
            true,
        )
    })?;
    test.kube.force_delete(name_of(&pods[0]))
}

/// Kueue's request names only the pods with accelerators. The next step finds that the gang has no other.
fn leave_a_gang_to_kueue(test: &Test<Simulated>) -> Result<()> {
    test.add_gang("k", &json!({"minMember": 2}))?;
    test.add(pod("k-launcher", &json!({"cpu": 1})).gang("k"))?;
    test.add(
        gpu_pod("k-worker", 8)
            .gang("k")
            .annotation(CONSUME, "kueues"),
    )?;
    test.expect_waiting("k-launcher", "Unschedulable", "")
}

fn a_later_stage_is_asked_for_too(test: &Test<Simulated>) -> Result<()> {
    crds::install(&test.kube, LEADER_WORKER_SET, "LeaderWorkerSet")?;
    let mut set = workload("leader-worker-set")?;
    let templates = &mut set["spec"]["leaderWorkerTemplate"];
    templates["leaderTemplate"] = templates["workerTemplate"].clone();
    templates["workerTemplate"]["spec"]["containers"][0]["resources"]["limits"][GPU] = json!("8");
    test.kube.create(LEADER_WORKER_SET, &test.confined(set))?;
    Controller::new(&test.kube, LEADER_WORKER_SET, "serve").sync()?;
    expect_request(test, &[(1, 1), (3, 8)])?;
    test.kube.force_delete("serve-0")?;
    expect_withdrawn(test)
}

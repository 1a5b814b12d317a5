//! A gang's ProvisioningRequest. The test plays the autoscaler.

use anyhow::Result;
use serde_json::json;

use super::fixtures::{GPU, same};
use super::framework_steps::workload;
use super::steps::gpu_pod;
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
    for (name, gpus) in [("launcher", 1), ("w0", 4), ("w1", 4)] {
        test.add(gpu_pod(name, gpus).gang("g"))?;
    }
    expect_request(test, &[(1, 1), (2, 4)])?;
    let annotations = json!({"autoscaling.x-k8s.io/consume-provisioning-request": "g", "autoscaling.x-k8s.io/provisioning-class-name": CLASS});
    test.kube.expect(
        Kind::Pod,
        "w1",
        &json!({"metadata": {"annotations": annotations}}),
    )?;

    test.add(gpu_pod("w2", 4).gang("g"))?;
    let (name, uid) = expect_request(test, &[(1, 1), (3, 4)])?;
    let failed = json!({"type": "Failed", "status": "True", "reason": "OutOfStock", "message": "no such machines", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    test.kube.patch(
        PROVISIONING,
        &format!("{name}/status"),
        &json!({"status": {"conditions": [failed]}}),
    )?;
    test.kube
        .expect_event("g", "ProvisioningFailed", "no such machines")?;
    until("another try", || {
        same(expect_request(test, &[(1, 1), (3, 4)])?.1 == uid, false)
    })?;

    test.add_plain_node("bought", "r", 12)?;
    test.expect_all_bound(4)?;
    expect_withdrawn(test)
}

fn a_later_stage_is_asked_for_too(test: &Test<Simulated>) -> Result<()> {
    crds::install(&test.kube, LEADER_WORKER_SET, "LeaderWorkerSet")?;
    test.kube.create(
        LEADER_WORKER_SET,
        &test.confined(workload("leader-worker-set")?),
    )?;
    Controller::new(&test.kube, LEADER_WORKER_SET, "serve").sync()?;
    until("a request for four pods", || {
        let request = test
            .kube
            .get(PROVISIONING, &test.kube.only(PROVISIONING)?)?;
        same(
            items(&request["spec"]["podSets"])
                .iter()
                .filter_map(|set| set["count"].as_u64())
                .sum::<u64>(),
            4,
        )
    })?;
    test.kube.force_delete("serve-0")?;
    expect_withdrawn(test)
}

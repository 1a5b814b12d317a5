//! Who gets the agent's GPUs when claims want more than there is: preemption, reservations and queues.

use anyhow::Result;
use oarlock_hardware::Hardware;
use serde_json::json;

use super::fixtures::{GPU, GPU_CLASS, SHARE_CLASS, claimant, ours, pod, same};
use super::gpu_claims::ALL_FOUR;
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::control_plane::Dra;
use crate::rig::dra;
use crate::rig::kube::Kind;
use crate::rig::simulated::Simulated;

scenarios! { Simulated:
    a_pod_of_the_device_plugin_preempts_a_claims,
    a_claim_preempts_for_the_gpu_that_it_selects_whoever_has_it,
    a_large_claim_is_not_starved_by_pods_of_the_device_plugin,
    a_queue_charges_claimed_gpus_and_a_plain_request_is_served_by_a_claim,
    claimed_shares_keep_to_a_queues_guarantee_and_limit,
    a_plain_request_on_both_paths_waits_for_the_device_plugin,
    a_new_share_joins_the_one_that_its_pod_has,
}

fn a_pod_of_the_device_plugin_preempts_a_claims(test: &Test<Simulated>) -> Result<()> {
    let node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
    test.add(test.with_priority(claimant("stays", "two"), 5)?)?;
    test.add(claimant("victim", "two"))?;
    let gpus = test.gpus_of("victim")?;
    node.expect_allocatable(GPU, 0)?;
    test.add(test.with_priority(gpu_pod("urgent", 2), 10)?)?;
    same(test.gpus_of("urgent")?, gpus)?;
    test.kube.expect_gone(Kind::Pod, "victim")?;
    test.kube
        .check(
            Kind::Pod,
            "stays",
            &json!({"metadata": {"deletionTimestamp": null}}),
        )
        .map(drop)
}

fn a_claim_preempts_for_the_gpu_that_it_selects_whoever_has_it(
    test: &Test<Simulated>,
) -> Result<()> {
    let on_demand = json!({"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2, "onDemand": true, "offerAs": "DRA"});
    let node = test.claimable_node(&json!([on_demand, {"offerAs": "Both"}]))?;
    test.add_claim_template("share", &dra::spec(SHARE_CLASS, 1, None))?;
    test.add(claimant("sharer", "share"))?;
    let names = ["sharer", "a", "b", "c"];
    for name in &names[1..] {
        test.add(gpu_pod(name, 1))?;
    }
    test.expect_published(node.name(), &["gpu-3-share-0", "gpu-3-share-1"])?;
    for victim in ["b", "sharer"] {
        let (gpus, name) = (test.gpus_of(victim)?, format!("for-{victim}"));
        let selector = format!(
            "device.attributes['gpu.nvidia.com'].uuid in {:?}",
            Vec::from_iter(&gpus)
        );
        test.add_claim_template(&name, &dra::spec(GPU_CLASS, 1, Some(&selector)))?;
        test.add(test.with_priority(claimant(&name, &name), 10)?)?;
        same(test.gpus_of(&name)?, gpus)?;
        test.kube.expect_gone(Kind::Pod, victim)?;
    }
    same(test.bound()?, ["a", "c", "for-b", "for-sharer"])
}

fn a_large_claim_is_not_starved_by_pods_of_the_device_plugin(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let first = test.cluster.operator()?;
        let node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
        test.add(gpu_pod("a", 2))?;
        test.add(gpu_pod("b", 2))?;
        test.expect_published(node.name(), &[])?;
        // This one has never seen the GPUs in a slice.
        first.process.terminate()?;
        let _operator = test.cluster.operator_with(&["--reserve-after-seconds=1"])?;
        test.add_claim_template("four", &dra::spec(GPU_CLASS, 4, None))?;
        test.add(claimant("large", "four"))?;
        test.expect_waiting("large", "Unschedulable", "is reserved")?;
        test.add(gpu_pod("small", 2))?;
        test.remove("a")?;
        test.expect_published(node.name(), &["gpu-3", "gpu-2"])?;
        test.expect_turn("small")?;
        test.remove("b")?;
        same(test.gpus_of("large")?.len(), 4)?;
        same(test.bound()?, ["large"])
    })
}

fn a_queue_charges_claimed_gpus_and_a_plain_request_is_served_by_a_claim(
    test: &Test<Simulated>,
) -> Result<()> {
    test.on_a_cluster(Dra::WithGates, |test| {
        let _operator = test.cluster.operator()?;
        let shared = json!({"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 2, "offerAs": "DRA"});
        let mut node = test.bare_node("n", |address| Hardware::new(address, 4, None, 0))?;
        test.offer_to_claims(&node, &json!([shared, {"offerAs": "DRA"}]))?;
        node.boot()?;
        node.expect_ready()?;
        let queue = ours("Queue", "own", &json!({"quota": [{"resource": GPU, "limit": "2.5"}]}));
        test.kube.create(Kind::Queue, &queue)?;
        test.add_claim_template("half", &dra::spec(SHARE_CLASS, 2, None))?;
        for pod in [gpu_pod("ours", 1), gpu_pod("theirs", 1).by_default_scheduler(), claimant("half", "half")] {
            let name = super::steps::name_of(&pod.0).to_owned();
            test.add(pod)?;
            same(test.gpus_of(&name)?.len(), 1)?;
        }
        test.kube.expect(Kind::Queue, "own", &json!({"status": {"quota": [{"used": "2500m"}]}}))?;
        test.add(claimant("more", "half"))?;
        test.expect_waiting("more", "QueueLimitReached", "has a limit of 2.5")?;
        test.kube.oarlock("audit", "")?.expect(0, &[])?;
        test.kube.oarlock("idlest", "")?.expect(0, &["3/4"])?;
        test.remove("theirs")?;
        test.expect_phase("more", "Running").map(drop)
    })
}

fn claimed_shares_keep_to_a_queues_guarantee_and_limit(test: &Test<Simulated>) -> Result<()> {
    const PART: &str = "example.com/part";
    test.alone(|test| {
        let (kube, _operator) = (&test.kube, test.cluster.operator()?);
        let rule = |index, shares| json!({"devices": {"indices": [index]}, "strategy": "MPS", "shares": shares, "resourceName": PART, "offerAs": "DRA"});
        let node = test.claimable_node(&json!([rule(0, 10), rule(1, 2)]))?;
        test.add_queue("other", json!({"guaranteed": 1}))?;
        let quota = json!([{"resource": GPU}, {"resource": PART, "limit": 1}]);
        kube.create(Kind::Queue, &ours("Queue", &kube.namespace, &json!({"quota": quota})))?;
        let expect_used = |gpus| kube.expect(Kind::Queue, &kube.namespace, &json!({"status": {"quota": [{"used": gpus}, {"used": 1}]}}));
        let second = "device.attributes['gpu.nvidia.com'].index == 1";
        test.add_claim_template("half", &dra::spec(SHARE_CLASS, 1, Some(second)))?;
        test.add(claimant("pinned", "half").annotation("oarlock.dev/preemptible", "false"))?;
        test.expect_waiting("pinned", "OutsideGuarantee", "")?;
        test.add(claimant("first", "half"))?;
        test.expect_phase("first", "Running")?;
        expect_used("500m")?;
        test.add(claimant("second", "half"))?;
        test.expect_waiting("second", "QueueLimitReached", PART)?;
        // A GPU that is off offer is taken to be divided like its neighbour.
        kube.annotate_node(node.name(), "oarlock.dev/cordoned-devices", Some(node.machine.gpu(1)))?;
        expect_used("100m").map(drop)
    })
}

fn a_plain_request_on_both_paths_waits_for_the_device_plugin(test: &Test<Simulated>) -> Result<()> {
    test.on_a_cluster(Dra::WithGates, |test| {
        let _operator = test.cluster.operator()?;
        let mut node = test.claimable_node(&json!([{"offerAs": "Both"}]))?;
        test.expect_published(node.name(), &ALL_FOUR)?;
        // The Node shows none while the slice has them, as it also does for a moment when claims end.
        node.agent = None;
        node.expect_allocatable(GPU, 0)?;
        test.add(gpu_pod("p", 4))?;
        test.expect_waiting("p", "Unschedulable", GPU)?;
        node.start_agent()?;
        same(
            (
                test.gpus_of("p")?.len(),
                test.kube.list(Kind::ResourceClaim)?.len(),
            ),
            (4, 0),
        )
    })
}

fn a_new_share_joins_the_one_that_its_pod_has(test: &Test<Simulated>) -> Result<()> {
    let _node = test.claimable_node(
        &json!([{"strategy": "MPS", "shares": 4, "maxPerContainer": 4, "offerAs": "DRA"}]),
    )?;
    let on = |index: u32, count| {
        dra::spec(
            SHARE_CLASS,
            count,
            Some(&format!(
                "device.attributes['gpu.nvidia.com'].index == {index}"
            )),
        )
    };
    // The one share that this leaves is the tightest fit.
    test.add_claim_template("most", &on(0, 3))?;
    test.add(claimant("neighbour", "most"))?;
    test.kube.create(
        Kind::ResourceClaim,
        &json!({"metadata": {"name": "common"}, "spec": on(1, 1)}),
    )?;
    let common = json!({"name": "common", "resourceClaimName": "common"});
    test.add(pod("first", &json!({})).claim(&common))?;
    let gpus = test.gpus_of("first")?;
    test.node_of("neighbour")?;
    test.add_claim_template("any", &dra::spec(SHARE_CLASS, 1, None))?;
    test.add(claimant("second", "any").claim(&common))?;
    same(test.gpus_of("second")?, gpus)
}

//! MIG instances through resource claims.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::domains::held_back;
use super::fixtures::{GPU, GPU_CLASS, claimant, ours, pod, same};
use super::mig_steps::{G1, G3};
use super::{Test, scenarios};
use crate::rig::control_plane::Dra;
use crate::rig::kube::{Kind, contains};
use crate::rig::simulated::Simulated;
use crate::rig::{dra, until};

scenarios! { Simulated:
    a_layout_is_published_with_nvidias_names_and_attributes,
    claims_have_instances_cut_for_them_and_merged_again,
    a_gpu_on_both_paths_is_cut_for_one_of_them_at_a_time,
    an_instance_that_is_asked_for_by_its_class_is_charged_as_its_part_of_the_gpu,
}

pub const MIG_CLASS: &str = "mig.nvidia.com";

/// A claim's spec for one instance of each of these profiles, on one GPU.
pub fn instances(profiles: &[&str]) -> Value {
    let request = |(at, profile): (usize, &&str)| {
        let selectors = dra::selectors(&format!(
            "device.attributes['{GPU_CLASS}'].profile == '{profile}'"
        ));
        json!({"name": format!("r{at}"), "exactly": {"deviceClassName": MIG_CLASS, "selectors": selectors}})
    };
    let requests: Vec<_> = profiles.iter().enumerate().map(request).collect();
    dra::on_one_gpu(json!({"devices": {"requests": requests}}))
}

fn with_config(mut spec: Value, strategy: &str) -> Value {
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "MigDeviceConfig", "sharing": {"strategy": strategy}});
    spec["devices"]["config"] =
        json!([{"requests": ["r0"], "opaque": {"driver": GPU_CLASS, "parameters": parameters}}]);
    spec
}

fn a_layout_is_published_with_nvidias_names_and_attributes(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(1, &json!([{"strategy": "MIG", "mig": {"profiles": {"3g.40gb": 1, "4g.40gb": 1}}, "offerAs": "DRA"}]))?;
    test.expect_published(
        node.name(),
        &["gpu-0-mig-3g40gb-9-4", "gpu-0-mig-4g40gb-5-0"],
    )?;
    let (published, instance) = (
        test.published(node.name(), GPU_CLASS)?,
        node.machine.instances(0)?.remove(1),
    );
    let attributes = json!({
        "type": {"string": "mig"}, "profile": {"string": "3g.40gb"}, "uuid": {"string": instance.uuid()},
        "parentUUID": {"string": node.machine.gpu(0)}, "productName": {"string": "NVIDIA H100 80GB HBM3"},
    });
    let capacity = json!({"memory": {"value": "40448Mi"}, "multiprocessors": {"value": "48"}, "copyEngines": {"value": "3"}});
    ensure!(
        contains(
            &published[0],
            &json!({"attributes": attributes, "capacity": capacity})
        ),
        "it is {}",
        published[0]
    );

    test.add_claim_template(
        "sliced",
        &with_config(instances(&["3g.40gb"]), "TimeSlicing"),
    )?;
    test.add(claimant("p", "sliced").by_default_scheduler())?;
    same(test.instance_of(&node, "p", "main")?.1, instance)?;
    test.add_claim_template("mps", &with_config(instances(&["4g.40gb"]), "MPS"))?;
    test.add(claimant("q", "mps"))?;
    let refused = held_back("does not run inside a MIG instance");
    test.kube.expect(Kind::Pod, "q", &refused).map(drop)
}

fn claims_have_instances_cut_for_them_and_merged_again(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(
        8,
        &json!([{"strategy": "MIG", "mig": {"onDemand": true}, "offerAs": "DRA"}]),
    )?;
    until("every place", || {
        same(test.published(node.name(), GPU_CLASS)?.len(), 8 * 25)
    })?;
    test.add_claim_template(
        "four",
        &instances(&["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"]),
    )?;
    test.add_claim_template("whole", &instances(&["7g.80gb"]))?;
    test.add_workload(
        Kind::Job,
        claimant("job", "four").min_member("all").job(8, 8),
    )?;
    let mut gpus = BTreeSet::new();
    for name in test.expect_all_bound(8)? {
        let (gpu, _) = test.instance_of(&node, &name, "main")?;
        same(node.machine.slots(gpu)?.len(), 4)?;
        gpus.insert(gpu);
    }
    same(gpus.len(), 8)?;
    until("only what is held", || {
        same(test.published(node.name(), GPU_CLASS)?.len(), 8 * 4)
    })?;

    // No slice has this device now, and the pod preempts for it all the same.
    test.add(test.with_priority(claimant("urgent", "whole"), 100)?)?;
    test.expect_phase("urgent", "Running")?;
    let (gpu, _) = test.instance_of(&node, "urgent", "main")?;
    same(node.machine.slots(gpu)?, [(0, 0)])
}

fn a_gpu_on_both_paths_is_cut_for_one_of_them_at_a_time(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(
        2,
        &json!([{"strategy": "MIG", "mig": {"onDemand": true}, "offerAs": "Both"}]),
    )?;
    node.expect_allocatable(G3, 4)?;
    test.add_claim_template("half", &instances(&["3g.40gb"]))?;
    let queue = &test.kube.namespace;
    test.add_queue(queue, json!({"limit": 2}))?;
    for name in ["a", "b", "c"] {
        test.add(claimant(name, "half"))?;
        if name == "a" {
            test.add(pod("plugin", &json!({G1: 1})))?;
        }
    }
    let gpu = |name| anyhow::Ok(test.instance_of(&node, name, "main")?.0);
    same([gpu("a")?, gpu("b")?], [1 - gpu("plugin")?; 2])?;
    test.kube.expect(
        Kind::Queue,
        queue,
        &json!({"status": {"quota": [{"used": 1}]}}),
    )?;
    test.expect_waiting("c", "Unschedulable", "")?;
    test.remove("plugin")?;
    test.expect_phase("c", "Running")?;
    node.expect_allocatable(G1, 0)
}

fn an_instance_that_is_asked_for_by_its_class_is_charged_as_its_part_of_the_gpu(
    test: &Test<Simulated>,
) -> Result<()> {
    test.on_a_cluster(Dra::WithGates, |test| {
        let _operator = test.cluster.operator()?;
        let _node = test.mig_node(
            1,
            &json!([{"strategy": "MIG", "mig": {"profiles": {"3g.40gb": 2}}, "offerAs": "DRA"}]),
        )?;
        test.kube.create(
            Kind::Queue,
            &ours(
                "Queue",
                "own",
                &json!({"quota": [{"resource": GPU, "limit": "0.5"}]}),
            ),
        )?;
        let by_class = json!({format!("deviceclass.resource.kubernetes.io/{MIG_CLASS}"): 1});
        test.add(pod("first", &by_class))?;
        test.expect_phase("first", "Running")?;
        test.kube.expect(
            Kind::Queue,
            "own",
            &json!({"status": {"quota": [{"used": "429m"}]}}),
        )?;
        test.add(pod("second", &by_class))?;
        test.expect_waiting("second", "QueueLimitReached", "")
            .map(drop)
    })
}

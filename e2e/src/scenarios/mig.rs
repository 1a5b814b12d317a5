//! MIG instances that someone else has cut, and fixed layouts.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{Event, Fault, Hardware, NODE};
use serde_json::json;

use super::fixtures::{GPU, MPS_DAEMON, SHARED, device, ours, pod, same};
use super::mig_steps::{G1, G2, G3, G4, G7, layout, on_demand};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::kubelet::proto::PreStartContainerRequest;
use crate::rig::simulated::Simulated;
use crate::rig::{RUNTIME, throughout, until};

scenarios! { Simulated:
    instances_that_exist_are_offered_under_nvidias_names_and_labels,
    instances_of_one_profile_can_be_offered_as_whole_gpus,
    a_layout_drains_its_gpu_and_is_undone_with_its_rule,
    a_layout_that_is_illegal_or_fails_leaves_the_gpu_as_it_was,
    a_layout_is_cut_again_after_a_reboot_under_the_same_ids,
    a_mode_that_needs_a_reset_says_so_and_waits,
    a_pod_that_has_a_uuid_is_told_when_its_instance_was_cut_again,
    a_fault_in_one_instance_takes_only_that_one,
    the_api_server_refuses_a_mig_rule_that_contradicts_itself,
}

fn instances_that_exist_are_offered_under_nvidias_names_and_labels(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.cut_node(&[&[(19, 0), (20, 1), (9, 4)], &[(9, 0)], &[]])?;
    // One instance has been left with no compute instance, and one has two small ones.
    let gpu = &node.machine.hardware.gpus[1];
    node.machine.sim.with_mig(gpu, |mig| {
        mig.create(19, 6)?;
        let halved = mig.create(14, 4)?;
        mig.create_compute(gpu, halved, 1)
            .and(mig.create_compute(gpu, halved, 1))
    })??;
    node.env.push(("OARLOCK_INJECTION", "cdi".into()));
    node.boot()?;
    for (resource, units) in [(G1, 1), ("nvidia.com/mig-1g.10gb.me", 1), (G3, 2), (GPU, 1)] {
        node.expect_allocatable(resource, units)?;
    }
    test.expect_labels(&node, &json!({
        "nvidia.com/mig.strategy": "mixed", "nvidia.com/mig.capable": "true", "nvidia.com/gpu.count": "3",
        "nvidia.com/mig-3g.40gb.count": "2", "nvidia.com/mig-3g.40gb.memory": "40448", "nvidia.com/mig-3g.40gb.slices.gi": "3",
        "nvidia.com/mig-3g.40gb.product": "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", "nvidia.com/mig-1g.10gb.me.engines.ofa": "1",
        "nvidia.com/mig-2g.20gb.count": null,
    }))?;
    same(
        test.run_on_instance(&node, "small", G1)?,
        (0, node.machine.instances(0)?[0].clone()),
    )?;

    // With no CDI, a container gets the UUID, as from NVIDIA's plugin.
    node.env.push(("OARLOCK_INJECTION", "env".into()));
    node.start_agent()?;
    node.expect(&device(0, json!({"injection": "env", "reason": null})))?;
    test.add(pod("both", &json!({G3: 2})))?;
    let uuids = [
        &node.machine.instances(0)?[2],
        &node.machine.instances(1)?[0],
    ]
    .map(|own| own.uuid().to_owned());
    same(
        test.report("both", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        uuids.join(","),
    )?;
    node.expect(&device(
        1,
        json!({"allocations": [{"instances": [{"profile": 9, "start": 0}]}]}),
    ))?;
    let status = test.kube.oarlock("status", "")?;
    status.expect(0, &["2 of 2 3g.40gb in use", "0 of 1 1g.10gb+me in use"])?;
    same(node.machine.slots(1)?, [(9, 0), (14, 4), (19, 6)])
}

fn instances_of_one_profile_can_be_offered_as_whole_gpus(test: &Test<Simulated>) -> Result<()> {
    let single =
        json!([{"strategy": "MIG", "mig": {"profiles": {"2g.20gb": 3}}, "resourceName": GPU}]);
    let node = test.mig_node(2, &single)?;
    node.expect_allocatable(GPU, 6)?;
    test.expect_labels(&node, &json!({
        "nvidia.com/mig.strategy": "single", "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-2g.20gb",
        "nvidia.com/gpu.count": "6", "nvidia.com/gpu.memory": "20096", "nvidia.com/gpu.slices.ci": "2",
    }))?;
    same(test.run_on_instance(&node, "p", GPU)?.1.profile, 14)?;

    // The pod stays through a change that cuts nothing. Then someone adds an instance of another size.
    test.share_on(
        node.name(),
        &json!([{"strategy": "MIG", "mig": {}, "resourceName": GPU}]),
    )?;
    test.expect_shared()?;
    node.machine.cut(1, (19, 6))?;
    node.expect(&device(1, json!({"reason": "MigNotUniform"})))?;
    test.expect_labels(
        &node,
        &json!({"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-INVALID"}),
    )?;
    node.expect_allocatable(GPU, 1)
}

fn a_layout_drains_its_gpu_and_is_undone_with_its_rule(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(1, &json!([{"strategy": "MPS", "shares": 2}]))?;
    test.add(pod("sharer", &json!({SHARED: 1})))?;
    test.expect_phase("sharer", "Running")?;
    // Left to the driver, these would not fit in this order.
    test.share_on(
        node.name(),
        &layout(&json!({"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1})),
    )?;
    node.expect(&device(0, json!({"reason": "Draining"})))?;
    same(node.machine.is_in_mig_mode(0)?, false)?;
    test.remove("sharer")?;
    test.expect_shared()?;
    same(
        (node.machine.slots(0)?.len(), node.daemons(MPS_DAEMON).len()),
        (4, 0),
    )?;
    node.expect_allocatable(SHARED, 0)?;
    let (_, held) = test.run_on_instance(&node, "p", G3)?;

    test.share_on(node.name(), &layout(&json!({"7g.80gb": 1})))?;
    node.expect(&device(0, json!({"reason": "Draining"})))?;
    node.expect_allocatable(G1, 0)?;
    ensure!(
        node.machine.instances(0)?.contains(&held),
        "a running instance was destroyed"
    );
    test.remove("p")?;
    node.expect_allocatable(G7, 1)?;

    test.unshare()?;
    node.expect_allocatable(GPU, 1)?;
    test.expect_labels(
        &node,
        &json!({"nvidia.com/mig.strategy": null, "nvidia.com/mig-7g.80gb.count": null}),
    )?;
    same(node.machine.is_in_mig_mode(0)?, false)?;
    test.add(pod("whole", &json!({GPU: 1})))?;
    same(
        test.report("whole", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        node.machine.gpu(0),
    )
}

fn a_layout_that_is_illegal_or_fails_leaves_the_gpu_as_it_was(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.cut_node(&[&[(14, 2), (19, 5)], &[]])?;
    node.boot()?;
    let (machine, sim) = (&node.machine, &node.machine.sim);
    let at_first = machine.instances(0)?;
    let expect_as_it_was = || {
        until("the GPUs to be as they were", || {
            same(
                (machine.instances(0)?, machine.is_in_mig_mode(1)?),
                (at_first.clone(), false),
            )
        })?;
        node.expect_allocatable(G2, 1)
            .and(node.expect_allocatable(GPU, 1))
    };
    for (profiles, why) in [
        (
            json!({"3g.40gb": 2, "1g.10gb": 1}),
            "do not fit on it together",
        ),
        (
            json!({"1g.5gb": 1}),
            "it has no profile \"1g.5gb\"; it has 1g.10gb",
        ),
    ] {
        test.share_on(node.name(), &layout(&profiles))?;
        test.expect_refusal("InvalidRule", why)?;
        expect_as_it_was()?;
    }

    (0..2).try_for_each(|gpu| sim.inject(machine.gpu(gpu), Fault::CutFails(1)))?;
    test.share_on(
        node.name(),
        &layout(&json!({"3g.40gb": 1, "1g.10gb+me": 1})),
    )?;
    test.expect_refusal("ApplyFailed", "cannot cut 1g.10gb+me")?;
    sim.clear(machine.gpu(0), Fault::CutFails(1))?;
    node.expect_allocatable(G3, 1)?;
    test.expect_refusal("ApplyFailed", "GPU 1: cannot cut")?;
    until("GPU 1 to be whole", || {
        same(machine.is_in_mig_mode(1)?, false)
    })?;

    // A process that is in no pod keeps its instance, and the others.
    let before = machine.instances(0)?;
    sim.inject(before[1].uuid(), Fault::Busy)?;
    test.share_on(node.name(), &layout(&json!({"7g.80gb": 1})))?;
    test.expect_refusal("ApplyFailed", "GPU 0: a process runs on the instance")?;
    same(machine.instances(0)?, before.clone())?;
    sim.clear(before[1].uuid(), Fault::Busy)?;
    test.expect_shared()?;

    // A failure halfway brings the last layout back.
    (0..2).try_for_each(|gpu| sim.inject(machine.gpu(gpu), Fault::CutFails(2)))?;
    test.share_on(node.name(), &layout(&json!({"3g.40gb": 1, "2g.20gb": 1})))?;
    test.expect_refusal("ApplyFailed", "cannot cut 2g.20gb")?;
    until("both GPUs to have it again", || {
        same([machine.slots(0)?, machine.slots(1)?], [[(0, 0)]; 2])
    })?;
    node.expect_allocatable(G7, 2)
}

fn a_layout_is_cut_again_after_a_reboot_under_the_same_ids(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| Hardware::new(address, 2, None, 0))?;
    node.machine.sim.inject(NODE, Fault::OldDriver)?;
    node.env.push(("OARLOCK_INJECTION", "cdi".into()));
    node.boot()?;
    test.share_on(node.name(), &layout(&json!({"3g.40gb": 1, "1g.10gb": 3})))?;
    node.expect_allocatable(G1, 6)?;
    let (gpu, before) = test.run_on_instance(&node, "p", G3)?;
    let ids = node.kubelet.plugin(G1)?.healthy();

    std::fs::remove_dir_all(node.machine.dir.join("cdi"))?;
    node.reboot_with(|hardware| (hardware.gpus[0].minor, hardware.gpus[1].minor) = (0, 1))?;
    let (same_gpu, after) = until("the pod's name to lead to an instance", || {
        test.instance_of(&node, "p", "main")
    })?;
    same(
        (same_gpu, after.profile, after.start),
        (gpu, before.profile, before.start),
    )?;
    ensure!(
        after.uuid() != before.uuid(),
        "the instance outlasted the reboot"
    );
    until("the same IDs", || {
        same(&node.kubelet.plugin(G1)?.healthy(), &ids)
    })?;

    // An instance that someone destroys comes back too.
    let slots = node.machine.slots(0)?;
    node.machine
        .sim
        .with_mig(&node.machine.hardware.gpus[0], |mig| {
            mig.instances.retain(|own| own.profile != 19);
        })?;
    until("the layout", || same(&node.machine.slots(0)?, &slots))
}

fn a_mode_that_needs_a_reset_says_so_and_waits(test: &Test<Simulated>) -> Result<()> {
    let mut node = test.bare_node("n", |address| {
        let mut hardware = Hardware::new(address, 2, None, 0);
        hardware.gpus[0].product = "NVIDIA A100-SXM4-40GB".into();
        hardware
    })?;
    node.boot()?;
    let rule = json!([{"devices": {"indices": [0]}, "strategy": "MIG", "mig": {"profiles": {"3g.20gb": 2}}}]);
    let wait_for_a_reset = || {
        node.expect(&condition(
            "Configured",
            false,
            "ResetRequired",
            "nvidia-smi --gpu-reset",
        ))?;
        node.expect(&device(0, json!({"reason": "ResetRequired"})))?;
        node.expect_allocatable(GPU, 1)
    };
    let reset = || {
        let run = |verb: &str| {
            test.kube
                .oarlock(&format!("{verb} {}", node.name()), "")?
                .expect(0, &[])
                .map(drop)
        };
        run("pause")?;
        node.machine.sim.reset_gpu(node.machine.gpu(0))?;
        run("resume")
    };
    test.share_on(node.name(), &rule)?;
    wait_for_a_reset()?;
    test.expect_refusal("ResetRequired", "GPU 0")?;

    // Without the rule, the next reset must not change the mode either.
    test.unshare()?;
    node.expect_allocatable(GPU, 2)?;
    same(
        node.machine
            .sim
            .mig(&node.machine.hardware.gpus[0])?
            .pending,
        false,
    )?;

    test.share_on(node.name(), &rule)?;
    wait_for_a_reset()?;
    reset()?;
    node.expect_allocatable("nvidia.com/mig-3g.20gb", 2)?;
    test.expect_shared()?;

    test.unshare()?;
    wait_for_a_reset()?;
    reset()?;
    node.expect_allocatable(GPU, 2)
}

fn a_pod_that_has_a_uuid_is_told_when_its_instance_was_cut_again(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.mig_node(1, &layout(&json!({"7g.80gb": 1})))?;
    let (_, given) = test.run_on_instance(&node, "p", G7)?;
    same(
        test.report("p", "main")?.get("NVIDIA_VISIBLE_DEVICES"),
        given.uuid(),
    )?;
    node.reboot_with(|_| {})?;
    until("the new instance to be published", || {
        let uuid = node
            .machine
            .instances(0)?
            .pop()
            .context("there is none")?
            .uuid()
            .to_owned();
        test.kube.check(
            Kind::Devices,
            node.name(),
            &device(0, json!({"mig": {"instances": [{"uuid": uuid}]}})),
        )
    })?;
    until("the refusal", || {
        let mut plugin = node.kubelet.plugin(G7)?;
        let request = PreStartContainerRequest {
            devices_ids: plugin.healthy(),
        };
        let reply = RUNTIME.block_on(plugin.client.pre_start_container(request));
        ensure!(
            reply
                .as_ref()
                .is_err_and(|own| own.message().contains("has been cut again")),
            "{reply:?}"
        );
        Ok(())
    })
}

fn a_fault_in_one_instance_takes_only_that_one(test: &Test<Simulated>) -> Result<()> {
    let node = test.mig_node(1, &on_demand())?;
    let (_, stricken) = test.run_on_instance(&node, "stricken", G2)?;
    test.run_on_instance(&node, "neighbour", G1)?;
    let (sim, gpu) = (&node.machine.sim, node.machine.gpu(0));
    sim.emit(
        gpu,
        Event::InstanceXid {
            instance: stricken.id,
            xid: 48,
        },
    )?;
    node.expect(&device(
        0,
        json!({"health": "Healthy", "mig": {"faults": [{"reason": "Xid48", "fatal": true}]}}),
    ))?;
    test.kube.expect_event(
        "stricken",
        "DeviceFault",
        "the MIG instance 2g.20gb at slice 4",
    )?;
    test.kube.expect(
        Kind::Node,
        node.name(),
        &condition("DeviceFault", true, "FatalFault", "2g.20gb at slice 4"),
    )?;
    test.remove("stricken")?;
    same(test.run_on_instance(&node, "next", G4)?.1.start, 0)?;
    test.add(pod("waiter", &json!({G1: 1})))?;
    test.expect_waiting("waiter", "Unschedulable", G1)?;
    throughout(
        Duration::from_secs(3),
        "the neighbour to hear of no fault",
        || {
            let events = test.kube.kubectl(&[
                "get",
                "events",
                "--field-selector=reason=DeviceFault,involvedObject.name=neighbour",
                "-o",
                "name",
            ])?;
            same(events.trim(), "")
        },
    )?;

    test.kube
        .oarlock(&format!("clear-fault {} 0", node.name()), "")?
        .expect(0, &[])?;
    test.expect_phase("waiter", "Running")?;
    // An event that names no instance is the whole GPU's.
    sim.emit(gpu, Event::Xid(48))?;
    node.expect(&device(0, json!({"health": "Unhealthy"})))?;
    node.expect_allocatable(G1, 0)
}

fn the_api_server_refuses_a_mig_rule_that_contradicts_itself(test: &Test<Simulated>) -> Result<()> {
    for (rule, why) in [
        (
            json!({"strategy": "MPS", "shares": 2, "mig": {}}),
            "mig needs the strategy MIG",
        ),
        (
            json!({"strategy": "MIG", "onDemand": true}),
            "has its own onDemand",
        ),
        (
            json!({"strategy": "MIG", "shares": 2}),
            "a MIG rule takes only",
        ),
        (
            json!({"strategy": "MIG", "resourceName": "example.com/slice"}),
            "can only be nvidia.com/gpu",
        ),
        (
            json!({"strategy": "MIG", "mig": {"profiles": {"1g.10gb": 1}, "onDemand": true}}),
            "either profiles or onDemand",
        ),
        (
            json!({"strategy": "MIG", "mig": {"profiles": {"1g.10gb": -1}}}),
            "greater than or equal to 0",
        ),
    ] {
        let spec = json!({"nodeSelector": {"matchLabels": {"test": test.kube.namespace}}, "sharing": [rule]});
        let reply = test.kube.create(
            Kind::Policy,
            &ours("SharingPolicy", &test.kube.namespace, &spec),
        );
        ensure!(
            reply
                .as_ref()
                .is_err_and(|error| format!("{error:#}").contains(why)),
            "expected {why:?}, got {reply:?}"
        );
    }
    Ok(())
}

//! MIG where the agent's files, or the driver's, cannot be read.

use std::fs;

use anyhow::Result;
use serde_json::json;

use super::fixtures::{GPU, device, same};
use super::mig_steps::{G3, G7, layout};
use super::{Test, scenarios};
use crate::rig::process::outcome;
use crate::rig::simulated::Simulated;

scenarios! { Simulated:
    release_leaves_mig_on_unless_it_knows_that_no_pod_holds_an_instance,
    a_gpu_whose_instances_cannot_be_read_at_the_start_holds_up_no_other,
}

fn release_leaves_mig_on_unless_it_knows_that_no_pod_holds_an_instance(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.mig_node(2, &layout(&json!({"7g.80gb": 1})))?;
    let (held, instance) = test.run_on_instance(&node, "p", G7)?;
    (node.agent, node.keeper) = (None, None);
    let modes = || anyhow::Ok([held, 1 - held].map(|gpu| node.machine.is_in_mig_mode(gpu).ok()));

    for name in ["ledger.json", "spec.json"] {
        let file = node.machine.dir.join("state/agent").join(name);
        let sound = fs::read(&file)?;
        fs::write(&file, "{")?;
        outcome(&mut node.oarlock("release")?, "")?.expect(1, &["still in MIG mode", name])?;
        same(modes()?, [Some(true), Some(true)])?;
        fs::write(&file, sound)?;
    }

    outcome(&mut node.oarlock("release")?, "")?.expect(0, &["pods held its instances"])?;
    same(modes()?, [Some(true), Some(false)])?;
    same(node.machine.instances(held)?, [instance])
}

fn a_gpu_whose_instances_cannot_be_read_at_the_start_holds_up_no_other(
    test: &Test<Simulated>,
) -> Result<()> {
    let mut node = test.cut_node(&[&[(9, 0)], &[]])?;
    node.install()?;
    let minors = node
        .machine
        .sim
        .procfs()
        .join("driver/nvidia-caps/mig-minors");
    let away = minors.with_extension("away");
    fs::rename(&minors, &away)?;
    node.start_keeper()?;
    node.start_agent()?;
    node.expect(&device(
        0,
        json!({"reason": "MigUnreadable", "message": "~mig-minors"}),
    ))?;
    node.expect_allocatable(GPU, 1)?;

    fs::rename(away, minors)?;
    node.expect_allocatable(G3, 1)
}

//! Jobs and Deployments from start to end, on real kubelets.

use anyhow::Result;
use serde_json::json;

use super::fixtures::same;
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::Kind;
use crate::rig::real::Real;

scenarios! { Real:
    each_wave_of_a_job_starts_whole,
    a_deployments_rollout_ends,
}

fn each_wave_of_a_job_starts_whole(test: &Test<Real>) -> Result<()> {
    let worker = gpu_pod("waves", 4).min_member("all").script("sleep 3");
    test.kube.create(Kind::Job, &worker.job(2, 4))?;
    let first = test.expect_all_bound(2)?;
    // It is in the queue before the second wave, so it takes one of the two nodes.
    test.add(&gpu_pod("blocker", 4))?;
    test.expect_phase("blocker", "Running")?;
    test.expect_held_back(&["blocker", &first[0], &first[1]], 2, "Unschedulable")?;
    test.kube
        .expect(Kind::Job, "waves", &json!({"status": {"succeeded": 2}}))?;
    test.remove("blocker")?;
    let done = json!({"status": {"succeeded": 4, "failed": null}});
    test.kube.expect(Kind::Job, "waves", &done).map(drop)
}

fn a_deployments_rollout_ends(test: &Test<Real>) -> Result<()> {
    let deployment = gpu_pod("serve", 2).min_member("2").deployment(2);
    test.kube.create(Kind::Deployment, &deployment)?;
    let rolled = roll_out(test);
    // Whatever happened, or it would put its pods back on the nodes that the next scenario needs.
    test.kube.delete(Kind::Deployment, "serve")?;
    rolled
}

fn roll_out(test: &Test<Real>) -> Result<()> {
    test.expect_rolled_out("serve", || Ok(()))?;
    test.change_template("serve", &json!({"metadata": {"labels": {"version": "2"}}}))?;
    test.expect_rolled_out("serve", || Ok(()))?;
    for pod in test.expect_all_bound(2)? {
        let report = test.report(&pod, "main")?;
        let node = test.cluster.node_of(&test.kube.get(Kind::Pod, &pod)?)?;
        same(report.gpus(&node.machine)?.len(), 2)?;
    }
    Ok(())
}

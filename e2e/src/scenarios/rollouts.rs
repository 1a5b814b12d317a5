//! Deployments whose pods are a gang. A rollout makes the pods of the new revision one at a time.

use anyhow::Result;
use serde_json::json;

use super::fixtures::{GPU, Pod, container, same};
use super::steps::{ANY_REASON, gpu_pod, is_bound, is_terminating, name_of};
use super::{Test, scenarios};
use crate::rig::kube::Kind;
use crate::rig::simulated::Simulated;

scenarios! { Simulated:
    the_rollout_of_a_deployment_with_a_fixed_minimum_ends,
    a_rollout_counts_the_pods_that_it_replaces_and_keeps_to_one_rack,
    a_surge_pod_waits_while_its_whole_revision_would_not_fit,
}

/// Plays the kubelet until the rollout ends.
fn finish_rollout(test: &Test<Simulated>) -> Result<()> {
    test.expect_rolled_out("d", || {
        for pod in test.kube.list(Kind::Pod)? {
            if is_terminating(&pod) {
                test.kube.force_delete(name_of(&pod))?;
            } else if is_bound(&pod) && pod["status"]["phase"] == "Pending" {
                test.set_ready(name_of(&pod))?;
            }
        }
        Ok(())
    })
}

fn deploy(test: &Test<Simulated>, pod: Pod) -> Result<()> {
    test.add_workload(Kind::Deployment, pod.deployment(2))?;
    finish_rollout(test)
}

fn the_rollout_of_a_deployment_with_a_fixed_minimum_ends(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    deploy(test, gpu_pod("d", 1).min_member("2"))?;
    test.change_template("d", &json!({"metadata": {"labels": {"version": "2"}}}))?;
    finish_rollout(test)
}

fn a_rollout_counts_the_pods_that_it_replaces_and_keeps_to_one_rack(
    test: &Test<Simulated>,
) -> Result<()> {
    // Beside the old revision, each rack has room for the surge pod alone, and the small one is tighter.
    let large = test.add_plain_node("b", "large", 3)?;
    let small = test.add_plain_node("a", "small", 1)?;
    let pod = gpu_pod("d", 1).annotation("oarlock.dev/topology-required", "rack");
    deploy(test, pod.min_member("all"))?;
    let prefer_small = json!({"weight": 100, "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [small]}]}});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [prefer_small]}});
    test.change_template("d", &json!({"spec": {"affinity": affinity}}))?;
    finish_rollout(test)?;
    for pod in test.expect_all_bound(2)? {
        same(&test.node_of(&pod)?, &large)?;
    }
    Ok(())
}

fn a_surge_pod_waits_while_its_whole_revision_would_not_fit(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("n", "r", 5)?;
    deploy(test, gpu_pod("d", 1).min_member("all"))?;
    let old = test.expect_all_bound(2)?;
    let larger = container("main", &json!({GPU: 3}), "");
    test.change_template("d", &json!({"spec": {"containers": [larger]}}))?;
    test.expect_held_back(&[&old[0], &old[1]], 1, ANY_REASON)?;
    // Room for both new pods beside the last old one, which goes only when they are ready.
    test.set_allocatable(&node, GPU, 7)?;
    finish_rollout(test)
}

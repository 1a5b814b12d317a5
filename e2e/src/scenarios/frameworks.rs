//! Workloads in the shapes that other projects' operators create.

use anyhow::Result;
use serde_json::{Value, json};

use super::fixtures::{GPU, Pod, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, condition};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    training_jobs_run_when_the_coscheduling_crd_was_there_first,
    training_jobs_run_when_oarlocks_compatible_crd_comes_later,
    each_replica_of_a_leader_worker_set_is_its_own_gang,
    an_indexed_jobs_ranks_follow_its_segments_and_its_gang_goes_with_it,
}

/// The path of the scheduler-plugins project's PodGroup CRD.
const REAL_CRD: &str = "OARLOCK_E2E_COSCHEDULING_CRD";
const NAMES: &str = "--scheduler-names=oarlock,scheduler-plugins-scheduler";

fn training_jobs_run_when_the_coscheduling_crd_was_there_first(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        if let Ok(path) = std::env::var(REAL_CRD) {
            test.kube.kubectl(&["apply", "--server-side", "-f", &path])?;
        } else {
            println!("SKIPPED the check against the real coscheduling CRD, as {REAL_CRD} is not set; using the compatible one.");
            test.kube.apply_folder("config/coscheduling")?;
        }
        until("the CRD", || test.kube.list(Kind::ForeignGroup))?;
        let _operator = test.cluster.operator_with(&[NAMES])?;
        run_training_jobs(test)
    })
}

fn training_jobs_run_when_oarlocks_compatible_crd_comes_later(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let _operator = test.cluster.operator_with(&[NAMES])?;
        test.add(role("early", "missing", 0))?;
        test.expect_waiting(
            "early",
            "PodGroupMissing",
            "scheduling.x-k8s.io PodGroup missing does not exist",
        )?;
        test.kube.apply_folder("config/coscheduling")?;
        until("the CRD", || test.kube.list(Kind::ForeignGroup))?;
        run_training_jobs(test)
    })
}

fn role(name: &str, group: &str, gpus: u32) -> Pod {
    let limits = if gpus == 0 {
        json!({"cpu": 1})
    } else {
        json!({"cpu": 1, GPU: gpus})
    };
    pod(name, &limits).label("scheduling.x-k8s.io/pod-group", group)
}

fn run_training_jobs(test: &Test<Simulated>) -> Result<()> {
    let group = |name: &str, spec: Value| {
        test.kube.create(Kind::ForeignGroup, &json!({"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup", "metadata": {"name": name}, "spec": spec}))
    };
    let finish = |name: &str, pods: &[&str]| {
        pods.iter().try_for_each(|pod| {
            test.node_of(pod)
                .and_then(|_| test.set_phase(pod, "Running"))
        })?;
        test.kube.expect(
            Kind::ForeignGroup,
            name,
            &json!({"status": {"phase": "Running", "running": pods.len(), "scheduleStartTime": "~"}}),
        )?;
        pods.iter()
            .try_for_each(|pod| test.set_phase(pod, "Succeeded"))?;
        test.kube.expect(
            Kind::ForeignGroup,
            name,
            &json!({"status": {"phase": "Finished", "succeeded": pods.len()}}),
        )
    };
    test.add_plain_node("a", "r", 8)?;

    // A PyTorchJob: a master and a worker, both replica 0, for which one node is too few.
    group(
        "torch",
        json!({"minMember": 2, "minResources": {"cpu": "2", GPU: 16}}),
    )?;
    for name in ["torch-master-0", "torch-worker-0"] {
        test.add(role(name, "torch", 8).label("training.kubeflow.org/replica-index", "0"))?;
    }
    test.expect_waiting("torch-master-0", "Unschedulable", "minResources")?;
    test.kube.expect(
        Kind::ForeignGroup,
        "torch",
        &json!({"status": {"phase": "Pending"}}),
    )?;
    same(test.bound()?.len(), 0)?;
    test.add_plain_node("b", "r", 8)?;
    finish("torch", &["torch-master-0", "torch-worker-0"])?;

    // An MPIJob: a timeout of 0, and a launcher with no GPU that is created last.
    group("mpi", json!({"minMember": 3, "scheduleTimeoutSeconds": 0}))?;
    ["mpi-worker-0", "mpi-worker-1"]
        .iter()
        .try_for_each(|name| test.add(role(name, "mpi", 8)))?;
    test.expect_waiting(
        "mpi-worker-0",
        "WaitingForMembers",
        "2 of 3 pods exist; if the rest are created only once these run, set oarlock.dev/min-member",
    )?;
    test.add(role("mpi-launcher", "mpi", 0))?;
    finish("mpi", &["mpi-launcher", "mpi-worker-0", "mpi-worker-1"])?;

    // A RayCluster: KubeRay's own scheduler name, and the pods before their group.
    for (name, gpus) in [("ray-head", 0), ("ray-worker-a", 4), ("ray-worker-b", 4)] {
        test.add(
            role(name, "ray", gpus).spec("schedulerName", json!("scheduler-plugins-scheduler")),
        )?;
    }
    group("ray", json!({"minMember": 3}))?;
    finish("ray", &["ray-head", "ray-worker-a", "ray-worker-b"]).map(drop)
}

fn each_replica_of_a_leader_worker_set_is_its_own_gang(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 5)?;
    for replica in ["first", "second"] {
        for index in ["0", "1", "2"] {
            let member = pod(&format!("{replica}-{index}"), &json!({GPU: 1}))
                .annotation("oarlock.dev/min-member", "all");
            let member = member
                .annotation("leaderworkerset.sigs.k8s.io/size", "3")
                .label("leaderworkerset.sigs.k8s.io/group-key", replica);
            test.add(member.label("leaderworkerset.sigs.k8s.io/worker-index", index))?;
        }
        test.expect_bound(&["first-0", "first-1", "first-2"])?;
    }
    test.expect_waiting("second-0", "Unschedulable", "2 of 3 members fit")?;
    until("a gang for each", || {
        same(test.kube.list(Kind::Gang)?.len(), 2)
    })?;
    same(test.bound()?.len(), 3)
}

fn an_indexed_jobs_ranks_follow_its_segments_and_its_gang_goes_with_it(
    test: &Test<Simulated>,
) -> Result<()> {
    for (name, rack) in [
        ("a1", "a"),
        ("b1", "b"),
        ("a2", "a"),
        ("b2", "b"),
        ("a3", "a"),
        ("c1", "c"),
    ] {
        test.add_plain_node(name, rack, 8)?;
    }
    let worker = pod("", &json!({GPU: 8}))
        .annotation("oarlock.dev/min-member", "all")
        .annotation("oarlock.dev/topology-segment", "rack=2");
    let mut template = worker
        .spec("nodeSelector", json!({"test": test.kube.namespace}))
        .0;
    template["metadata"]["name"] = Value::Null;
    test.kube.create(Kind::Job, &json!({"metadata": {"name": "j"}, "spec": {"parallelism": 4, "completions": 4, "completionMode": "Indexed", "template": template}}))?;
    let gang = test.kube.only(Kind::Gang)?;
    test.kube.expect(
        Kind::Gang,
        &gang,
        &condition("Scheduled", true, "Bound", ""),
    )?;
    // The pods' names put them in order of rank.
    let pods = test.bound()?;
    let rack = |pod: &String| test.rack_of(&test.kube.get(Kind::Pod, pod)?);
    let racks = pods.iter().map(rack).collect::<Result<Vec<_>>>()?;
    same(
        (racks.len(), &racks[0], &racks[2]),
        (4, &racks[1], &racks[3]),
    )?;
    test.kube.delete(Kind::Job, "j")?;
    for pod in &pods {
        test.kube.expect(
            Kind::Pod,
            pod,
            &json!({"metadata": {"deletionTimestamp": "~"}}),
        )?;
        test.kube.force_delete(pod)?;
    }
    test.kube.expect_gone(Kind::Gang, &gang)
}

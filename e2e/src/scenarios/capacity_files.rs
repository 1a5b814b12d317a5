//! What `oarlock capacity` makes of files with several objects, quotas and claims.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{Pod, ours, pod, same, typed};
use super::framework_steps::{list, sample, workload};
use super::owners::two_jobs;
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, contains};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    every_workload_is_counted_and_the_rest_is_named,
    a_gang_of_several_workloads_is_counted_as_one,
    exclusive_placement_takes_a_rack_for_each_copy,
    a_quota_limits_the_copies,
    a_stateful_set_gets_its_defaults_and_its_claims,
}

fn job(pod: Pod, size: usize) -> Value {
    typed(pod.job(size, size), "batch/v1", "Job")
}

fn expect(test: &Test<Simulated>, objects: &[Value], pattern: &Value) -> Result<Value> {
    let report = test.capacity(objects)?;
    ensure!(contains(&report, pattern), "expected {pattern} in {report}");
    Ok(report)
}

fn every_workload_is_counted_and_the_rest_is_named(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    let mut lost = workload("train-job")?;
    lost["spec"]["runtimeRef"]["name"] = json!("absent");
    let volcano_job = json!({"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": "tasks"}, "spec": {"tasks": []}});
    let mut quoted = workload("spark-application")?;
    quoted["metadata"]["name"] = json!("quoted");
    quoted["spec"]["executor"]["instances"] = json!("4");
    let mut objects = vec![
        job(gpu_pod("plain", 1), 1),
        workload("pytorch-job")?,
        workload("spark-application")?,
        lost,
        quoted,
        volcano_job,
    ];
    let skipped = json!([{"kind": "TrainJob", "reason": "~absent"}, {"name": "quoted", "reason": "~spec.executor.instances: invalid type"}, {"kind": "Job", "name": "tasks"}]);
    let counted = json!([{"kind": "Job", "copies": 8}, {"kind": "SparkApplication", "copies": 2}, {"kind": "PyTorchJob", "copies": 2, "podsPerCopy": 4}]);
    expect(
        test,
        &objects,
        &json!({"workloads": counted, "skipped": skipped}),
    )?;

    objects.extend((0..1096).map(|number| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{number}")}})));
    let file: Vec<String> = objects
        .into_iter()
        .map(|object| test.confined(object).to_string())
        .collect();
    let printed = test.kube.oarlock(
        &format!("capacity -f - -n {}", test.kube.namespace),
        &file.join("\n---\n"),
    )?;
    printed
        .expect(
            0,
            &[
                "PyTorchJob train: 2 more copies fit",
                "Skipped Job tasks",
                "Skipped ConfigMap c0, c1, c2, c3, c4 and 1091 more",
            ],
        )
        .map(drop)
}

fn a_gang_of_several_workloads_is_counted_as_one(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 7)?;
    let jobs = |mark: &dyn Fn(Pod) -> Pod| {
        vec![
            job(mark(pod("launcher", &json!({"cpu": "100m"}))), 1),
            job(mark(gpu_pod("worker", 1)), 2),
        ]
    };
    let mut named = jobs(&|pod| pod.gang("g"));
    named.push(ours("PodGroup", "g", &json!({"minMember": 3})));
    let summed = jobs(&|pod| {
        pod.min_member("all")
            .label("run", "7")
            .annotation("oarlock.dev/group-by", "run")
    });
    let mut for_volcano = jobs(&|pod| pod.annotation("scheduling.k8s.io/group-name", "g"));
    for_volcano.push(super::volcano::group("g", &json!({"minMember": 3})));
    for objects in [named, summed, for_volcano] {
        let gang = json!({"copies": 3, "podsPerCopy": 3, "pods": 9, "notes": ["Job launcher and Job worker are one gang"]});
        let report = expect(test, &objects, &json!({"workloads": [gang]}))?;
        same(
            (&report["workloads"][1], &report["skipped"]),
            (&Value::Null, &json!([])),
        )?;
    }
    Ok(())
}

fn exclusive_placement_takes_a_rack_for_each_copy(test: &Test<Simulated>) -> Result<()> {
    for (rack, gpus) in [("a", 1), ("b", 16), ("c", 16), ("d", 3), ("e", 2)] {
        test.add_plain_node(rack, rack, gpus)?;
    }
    let (mut set, mut groups) = (two_jobs()?, workload("leader-worker-set")?);
    set["metadata"]["annotations"] = json!({"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"});
    groups["metadata"]["annotations"] =
        json!({"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"});
    let counted =
        json!([{"kind": "JobSet", "copies": 2}, {"kind": "LeaderWorkerSet", "copies": 2}]);
    expect(test, &[set, groups.clone()], &json!({"workloads": counted}))?;
    let running = pod("running", &json!({"cpu": "1m"}))
        .label("leaderworkerset.sigs.k8s.io/group-key", "other");
    test.run_pods(&[running.in_rack("b")])?;
    expect(test, &[groups], &json!({"workloads": [{"copies": 1}]}))?;

    let mut by_name = two_jobs()?;
    let wishes = json!({"oarlock.dev/min-member": "4", "oarlock.dev/group-by": "jobset.sigs.k8s.io/jobset-name"});
    by_name["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["metadata"]["annotations"] =
        wishes;
    expect(test, &[by_name], &json!({"workloads": [{"copies": 9}]}))?;

    test.with_frameworks()?;
    let mut objects = sample("train-job")?;
    (
        objects[0]["metadata"]["name"],
        objects[1]["spec"]["runtimeRef"]["name"],
    ) = (json!(test.kube.namespace), json!(test.kube.namespace));
    test.kube
        .apply(&list(&[test.confined(objects.remove(0))]))?;
    expect(
        test,
        &objects,
        &json!({"workloads": [{"kind": "TrainJob", "copies": 9}]}),
    )
    .map(drop)
}

fn a_quota_limits_the_copies(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 32)?;
    test.add_quota(&json!({"requests.nvidia.com/gpu": "12"}))?;
    test.run_pods(&[gpu_pod("holder", 8)])?;
    let by_quota = json!([{"name": test.node_name("n"), "limitedBy": "the ResourceQuota team"}]);
    let objects = [
        job(gpu_pod("large", 4).min_member("all"), 3),
        job(gpu_pod("small", 1).min_member("all"), 2),
        job(gpu_pod("loose", 1), 3),
        job(gpu_pod("refused", 8), 1),
    ];
    let counted = json!([
        {"name": "large", "copies": 0, "pods": 0, "notes": ["~ResourceQuota team: 4 of 12 requests.nvidia.com/gpu are left, and a copy needs 12"], "nodes": by_quota},
        {"name": "small", "copies": 2, "pods": 4, "nodes": by_quota},
        {"name": "loose", "copies": 1, "pods": 4, "nodes": by_quota},
        {"name": "refused", "copies": 0, "notes": ["~ResourceQuota team"]},
    ]);
    expect(test, &objects, &json!({"workloads": counted}))?;

    // A quota in the file counts as applied, whether it is raised or new.
    let quota = |name, gpus| json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": {"requests.nvidia.com/gpu": gpus}}});
    expect(
        test,
        &[objects[3].clone(), quota("team", "24")],
        &json!({"workloads": [{"copies": 2}]}),
    )?;
    expect(
        test,
        &[objects[1].clone(), quota("new", "10")],
        &json!({"workloads": [{"copies": 1}]}),
    )
    .map(drop)
}

fn a_stateful_set_gets_its_defaults_and_its_claims(test: &Test<Simulated>) -> Result<()> {
    let (node, class) = (test.add_plain_node("n", "r", 0)?, &test.kube.namespace);
    test.set_allocatable(&node, "cpu", 8)?;
    let defaults = json!({"limits": [{"type": "Container", "default": {"cpu": "2"}}]});
    test.kube.create(
        Kind::Other("api/v1", "limitranges"),
        &json!({"metadata": {"name": "defaults"}, "spec": defaults}),
    )?;
    let store = pod("store", &json!({})).deployment(1);
    let mut set = typed(store, "apps/v1", "StatefulSet");
    set["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    let claim = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    let copies = |copies: u32| {
        expect(
            test,
            std::slice::from_ref(&set),
            &json!({"workloads": [{"copies": copies}]}),
        )
        .map(drop)
    };
    until("the defaults", || copies(4))?;

    let local = json!({"metadata": {"name": class}, "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
    test.kube.create(Kind::Class, &local)?;
    for number in 0..3 {
        let name = format!("{class}-{number}");
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}});
        test.kube.create(
            Kind::Volume,
            &json!({"metadata": {"name": name}, "spec": spec}),
        )?;
        test.kube.expect(
            Kind::Volume,
            &name,
            &json!({"status": {"phase": "Available"}}),
        )?;
    }
    copies(3)?;
    test.add_quota(&json!({"requests.storage": "2Gi"}))?;
    copies(2)
}

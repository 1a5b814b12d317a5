//! What a user is told of a mistake, and the policy that names the scheduler for them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, Pod, pod, same, typed};
use super::framework_steps::{each_template, sample};
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, text};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    kubectl_warns_of_a_mistake_in_any_kinds_template,
    kubectl_is_quiet_where_another_scheduler_is_meant,
    an_owner_hears_of_its_pods_mistakes,
    a_labelled_namespace_gives_oarlock_its_accelerator_pods,
}

fn job(pod: Pod) -> Value {
    typed(pod.job(2, 2), "batch/v1", "Job")
}

fn expect_warning(test: &Test<Simulated>, object: &Value, part: &str) -> Result<()> {
    let warnings = test.kube.warnings(&object.to_string())?;
    ensure!(
        warnings.contains(part) && warnings.lines().count() == 1,
        "for a {}, expected {part:?} and got {warnings:?}",
        object["kind"]
    );
    Ok(())
}

fn kubectl_warns_of_a_mistake_in_any_kinds_template(test: &Test<Simulated>) -> Result<()> {
    test.with_frameworks()?;
    let own = || gpu_pod("w", 1).min_member("all");
    let cron = json!({"metadata": {"name": "w"}, "spec": {"schedule": "@daily", "jobTemplate": {"spec": job(own())["spec"]}}});
    let mut objects = vec![
        typed(own().0, "v1", "Pod"),
        job(own()),
        typed(cron, "batch/v1", "CronJob"),
        typed(own().deployment(2), "apps/v1", "Deployment"),
        typed(own().deployment(2), "apps/v1", "StatefulSet"),
    ];
    for name in [
        "job-set",
        "leader-worker-set",
        "pytorch-job",
        "train-job",
        "mpi-job",
        "ray-cluster",
        "ray-job",
    ] {
        objects.push(sample(name)?.remove(0));
    }
    for mut object in objects {
        object["metadata"]["name"] = json!(test.kube.namespace);
        let changed = |change: &dyn Fn(&mut Value)| {
            let mut object = object.clone();
            each_template(&mut object, &change);
            object
        };
        let misspelt = changed(&|template| {
            template["metadata"]["annotations"]["oarlock.dev/min-members"] = json!("2");
        });
        // The API server takes a moment to know a new kind in its policies.
        until("the warning", || {
            expect_warning(
                test,
                &misspelt,
                "does not know the annotation oarlock.dev/min-members",
            )
        })?;
        let forgotten = changed(&|template| {
            _ = template["spec"]
                .as_object_mut()
                .map(|spec| spec.remove("schedulerName"));
        });
        expect_warning(
            test,
            &forgotten,
            "oarlock.dev/min-member has no effect under another scheduler",
        )?;
    }

    let mut train_job = sample("train-job")?.remove(1);
    let template = json!({"metadata": {"annotations": {"oarlock.dev/topology": "rack"}}});
    let jobs = json!([{"name": "node", "template": {"spec": {"template": template}}}]);
    train_job["spec"]["runtimePatches"] = json!([{"manager": "example.com/user", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}]);
    expect_warning(
        test,
        &train_job,
        "does not know the annotation oarlock.dev/topology;",
    )?;
    expect_warning(
        test,
        &job(gpu_pod("w", 1).label("oarlock.dev/min-member", "2")),
        "make it an annotation",
    )?;
    expect_warning(
        test,
        &job(gpu_pod("w", 1).annotation("oarlock.dev/pod-group", "g")),
        "make it a label",
    )?;
    expect_warning(
        test,
        &job(gpu_pod("w", 1)
            .gang("g")
            .spec("schedulerName", json!("kai-scheduler"))),
        "oarlock.dev/pod-group has no effect",
    )?;
    let mut misplaced = job(gpu_pod("w", 1));
    misplaced["metadata"]["annotations"] = json!({"oarlock.dev/min-member": "all"});
    expect_warning(
        test,
        &misplaced,
        "oarlock.dev/min-member has no effect there",
    )?;
    misplaced["metadata"] = json!({"name": "w", "labels": {"oarlock.dev/pod-group": "g"}});
    expect_warning(
        test,
        &misplaced,
        "oarlock.dev/pod-group has no effect there",
    )
}

fn kubectl_is_quiet_where_another_scheduler_is_meant(test: &Test<Simulated>) -> Result<()> {
    let channel = || pod("w", &json!({GPU: 1, CHANNEL: 1})).by_default_scheduler();
    let quiet = [
        channel().min_member("all"),
        channel().domain("d"),
        channel().gang("g"),
        gpu_pod("w", 1).by_default_scheduler(),
        gpu_pod("w", 1)
            .min_member("2")
            .spec("schedulerName", json!("volcano")),
    ];
    for pod in quiet {
        same(test.kube.warnings(&job(pod).to_string())?, "")?;
    }
    expect_warning(
        test,
        &job(channel()
            .min_member("all")
            .annotation("oarlock.dev/topology-required", "rack")),
        "topology-required has no effect",
    )
}

fn an_owner_hears_of_its_pods_mistakes(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r", 8)?;
    let cases = [
        (
            pod("channel", &json!({CHANNEL: 1}))
                .min_member("all")
                .by_default_scheduler(),
            "",
            "",
        ),
        (
            gpu_pod("forgotten", 1)
                .min_member("all")
                .by_default_scheduler(),
            "OtherScheduler",
            "the pods' scheduler is default-scheduler",
        ),
        (
            gpu_pod("misspelt", 1).annotation("oarlock.dev/min-members", "2"),
            "UnknownKey",
            "oarlock.dev/min-members",
        ),
        (
            gpu_pod("nowhere", 1)
                .min_member("all")
                .annotation("oarlock.dev/topology-preferred", "rack,rak"),
            "UnknownTopologyKey",
            "no node has the label rak",
        ),
    ];
    for (pod, reason, note) in cases {
        let job = job(pod);
        test.add_workload(Kind::Job, job.clone())?;
        if !reason.is_empty() {
            test.kube
                .expect_event(text(&job["metadata"]["name"]), reason, note)?;
        }
    }
    let mut events = test.kube.list(Kind::Event)?;
    events.retain(|event| {
        event["involvedObject"]["kind"] == "Job"
            && event["reportingComponent"] == "oarlock.dev/operator"
    });
    same(events.len(), 3)
}

fn a_labelled_namespace_gives_oarlock_its_accelerator_pods(test: &Test<Simulated>) -> Result<()> {
    test.cluster
        .control
        .kube
        .apply_folder("config/schedule-accelerators/v1beta1")?;
    let scheduler = |pod: Pod| {
        let url = format!("/api/v1/namespaces/{}/pods?dryRun=All", test.kube.namespace);
        let stored: Value = serde_json::from_str(&test.kube.send("POST", &url, Some(&pod.0))?)?;
        anyhow::Ok(text(&stored["spec"]["schedulerName"]).to_owned())
    };
    let asking = |limits: Value| pod("p", &limits).spec("schedulerName", Value::Null);
    let label = |value: Value| {
        test.kube.patch(
            Kind::Namespace,
            &test.kube.namespace,
            &json!({"metadata": {"labels": {"oarlock.dev/schedule-accelerators": value}}}),
        )
    };
    label("true".into())?;
    until("the policy", || {
        same(scheduler(asking(json!({GPU: 1})))?, "oarlock")
    })?;
    for resource in [
        "nvidia.com/gpu.shared",
        "nvidia.com/mig-1g.10gb",
        "habana.ai/gaudi",
    ] {
        same(scheduler(asking(json!({resource: 1})))?, "oarlock")?;
    }
    for pod in [
        asking(json!({"cpu": 1})),
        asking(json!({GPU: 0})),
        asking(json!({GPU: 1})).spec("nodeName", json!("n")),
    ] {
        same(scheduler(pod)?, "default-scheduler")?;
    }
    same(
        scheduler(asking(json!({GPU: 1})).spec("schedulerName", json!("other")))?,
        "other",
    )?;

    test.add_plain_node("n", "r", 1)?;
    let unnamed = job(asking(json!({GPU: 1})).min_member("all"));
    same(test.kube.warnings(&unnamed.to_string())?, "")?;
    test.add_workload(Kind::Job, unnamed)?;
    test.expect_held_back(&[], 2, "Unschedulable")?;
    label(Value::Null)?;
    until("the label to go", || {
        same(scheduler(asking(json!({GPU: 1})))?, "default-scheduler")
    })
}

//! `oarlock capacity`, against what the scheduler really does.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, Pod, SHARED, pod, same};
use super::steps::is_bound;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, contains, items};
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    capacity_counts_what_the_scheduler_then_binds,
}

fn capacity_counts_what_the_scheduler_then_binds(test: &Test<Simulated>) -> Result<()> {
    let node = test.node("shared", Some(1))?;
    test.share_on(
        node.name(),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 5, "maxPerContainer": 3}]),
    )?;
    node.expect_allocatable(SHARED, 10)?;
    test.expect_shared()?;
    let plain = [("a", "x", 8), ("b", "x", 2), ("c", "y", 6)]
        .map(|(name, rack, gpus)| test.add_plain_node(name, rack, gpus));
    let plain = plain.into_iter().collect::<Result<Vec<_>>>()?;
    test.add(pod("tenant", &json!({GPU: 1, "cpu": 20})).on(&plain[0]))?;
    test.node_of("tenant")?;

    let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "shy"}}}]}});
    let gang = pod("", &json!({GPU: 2}))
        .annotation("oarlock.dev/min-member", "all")
        .annotation("oarlock.dev/topology-required", "rack");
    let cases: [(&str, &str, u64, Pod, u64); 5] = [
        ("Pod", "plain", 1, pod("", &json!({GPU: 1, "cpu": 15})), 10),
        ("Pod", "pieces", 1, pod("", &json!({SHARED: 3})), 2),
        ("Pod", "channel", 1, pod("", &json!({CHANNEL: 1})), 1),
        (
            "Deployment",
            "shy",
            2,
            pod("", &json!({GPU: 1}))
                .label("app", "shy")
                .spec("affinity", apart)
                .spec("restartPolicy", json!("Always")),
            4,
        ),
        ("Job", "gang", 3, gang, 6),
    ];
    for (kind, name, size, mut template, pods) in cases {
        template.0["spec"]["nodeSelector"] = json!({"test": test.kube.namespace});
        node.expect_idle()?;
        let copy = |name: &str| {
            let mut object = match kind {
                "Pod" => {
                    json!({"apiVersion": "v1", "metadata": template.0["metadata"], "spec": template.0["spec"]})
                }
                "Job" => {
                    json!({"apiVersion": "batch/v1", "spec": {"parallelism": size, "template": template.0}})
                }
                _ => {
                    json!({"apiVersion": "apps/v1", "spec": {"replicas": size, "selector": {"matchLabels": {"app": "shy"}}, "template": template.0}})
                }
            };
            (object["kind"], object["metadata"]["name"]) = (json!(kind), json!(name));
            object.to_string()
        };
        let report = test
            .kube
            .oarlock(
                &format!("capacity -f - -o json -n {}", test.kube.namespace),
                &copy(name),
            )?
            .expect(0, &[])?;
        let count = serde_json::from_str::<Value>(&report.stdout)?["workloads"][0].take();
        same(
            (name, count["pods"].as_u64(), count["copies"].as_u64()),
            (name, Some(pods), Some(pods / size)),
        )?;
        if name == "plain" {
            let nodes = json!([{"name": plain[0], "pods": 2, "limitedBy": "cpu"}, {"name": plain[1], "pods": 2, "limitedBy": GPU}]);
            ensure!(contains(&count["nodes"], &nodes), "{count}");
        }

        (0..=pods / size)
            .try_for_each(|number| test.kube.apply(&copy(&format!("{name}-{number}"))))?;
        expect_bound_as_counted(test, &count, size)?;
        test.kube
            .oarlock(
                &format!("capacity -f - --exit-code -n {}", test.kube.namespace),
                &copy(name),
            )?
            .expect(1, &["0 more copies fit"])?;
        delete_copies(test)?;
    }
    Ok(())
}

/// Each node has the pods that the report gave it, and one copy of `size` pods waits.
fn expect_bound_as_counted(test: &Test<Simulated>, count: &Value, size: u64) -> Result<()> {
    until("every copy but one to be bound", || {
        let all = test.kube.list(Kind::Pod)?;
        let copies = || all.iter().filter(|pod| pod["metadata"]["name"] != "tenant");
        same(
            copies()
                .filter(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable")
                .count() as u64,
            size,
        )?;
        let bound = copies().filter(|pod| is_bound(pod)).count() as u64;
        same(Some(bound), count["pods"].as_u64())?;
        let on = |node: &Value| {
            Some(
                copies()
                    .filter(|pod| pod["spec"]["nodeName"] == node["name"])
                    .count() as u64,
            )
        };
        items(&count["nodes"]).iter().try_for_each(|node| {
            same(
                (&node["name"], on(node)),
                (&node["name"], node["pods"].as_u64()),
            )
        })
    })
}

fn delete_copies(test: &Test<Simulated>) -> Result<()> {
    // In the background, a ReplicaSet would replace its pods until the garbage collector came to it.
    test.kube.kubectl(&[
        "delete",
        "jobs,deployments",
        "--all",
        "--cascade=foreground",
        "--wait=false",
    ])?;
    until("the copies to go", || {
        test.kube.kubectl(&[
            "delete",
            "pods",
            "--field-selector=metadata.name!=tenant",
            "--force",
        ])?;
        let left =
            test.kube
                .kubectl(&["get", "jobs,deployments,replicasets,pods", "-o", "name"])?;
        same(left.trim(), "pod/tenant")
    })
}

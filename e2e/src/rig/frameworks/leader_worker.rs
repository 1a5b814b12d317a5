//! LeaderWorkerSet's controller. `e2e/assets/worker-index.yaml` does the part of its webhook that differs by pod.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Round, exclusive_affinity, is_ready, mark, number};
use crate::rig::kube::Kind;

const PREFIX: &str = "leaderworkerset.sigs.k8s.io/";

pub fn sync(round: &Round) -> Result<()> {
    let (set, spec) = (&round.object, &round.object["spec"]);
    let (templates, exclusive) = (
        &spec["leaderWorkerTemplate"],
        set["metadata"]["annotations"][format!("{PREFIX}exclusive-topology")].as_str(),
    );
    let size = number(&templates["size"], 1);
    for group in 0..number(&spec["replicas"], 1) {
        let name = format!("{}-{group}", round.name());
        let member = |template: &Value| {
            let mut pod = round.member(template, &name, None);
            mark(
                &mut pod,
                "labels",
                PREFIX,
                &[
                    ("name", round.name()),
                    ("group-index", &group.to_string()),
                    ("group-key", &name),
                ],
            );
            mark(
                &mut pod,
                "annotations",
                PREFIX,
                &[("size", &size.to_string())],
            );
            if let Some(key) = exclusive {
                mark(
                    &mut pod,
                    "annotations",
                    PREFIX,
                    &[("exclusive-topology", key)],
                );
            }
            pod
        };
        let mut leader = member(
            templates
                .get("leaderTemplate")
                .unwrap_or(&templates["workerTemplate"]),
        );
        mark(&mut leader, "labels", PREFIX, &[("worker-index", "0")]);
        if let Some(key) = exclusive {
            leader["spec"]["affinity"] =
                exclusive_affinity(key, &format!("{PREFIX}group-key"), &name);
        }
        round.ensure(Kind::Pod, &name, set, leader)?;

        let Some(leader) = round.pod(&name) else {
            continue;
        };
        let waits = spec["startupPolicy"] == "LeaderReady";
        if round.with_volcano {
            // Its sum is of requests, so a GPU that is only a limit is not in it.
            round.ensure_volcano_group(
                &name,
                leader,
                &json!({"minMember": if waits { 1 } else { size }, "minResources": {}}),
            )?;
        }
        let mut worker = member(&templates["workerTemplate"]);
        mark(
            &mut worker,
            "annotations",
            PREFIX,
            &[("leader-name", &name)],
        );
        if let Some(key) = exclusive {
            let Some(domain) = round.domain_of(leader, key)? else {
                continue;
            };
            worker["spec"]["nodeSelector"][key] = domain;
        }
        if !waits || is_ready(leader) {
            let selector = json!({"matchLabels": {format!("{PREFIX}group-key"): name}});
            let spec = json!({"replicas": size - 1, "ordinals": {"start": 1}, "podManagementPolicy": "Parallel", "selector": selector, "template": worker});
            round.ensure(Kind::StatefulSet, &name, leader, json!({"spec": spec}))?;
        }
    }
    Ok(())
}

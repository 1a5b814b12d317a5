//! KubeRay's controllers.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Controller, Round, crds, mark, number};
use crate::rig::kube::{Kind, items, text};

pub fn sync_cluster(round: &Round) -> Result<()> {
    let (spec, name) = (&round.object["spec"], round.name());
    let size = |group: &Value| {
        number(&group["replicas"], 0).max(number(&group["minReplicas"], 0))
            * number(&group["numOfHosts"], 1)
    };
    let mut groups = vec![("head", "headgroup", &spec["headGroupSpec"], 1)];
    groups.extend(
        items(&spec["workerGroupSpecs"])
            .iter()
            .map(|group| ("worker", text(&group["groupName"]), group, size(group))),
    );
    let volcano_group = format!("ray-{name}-pg");
    if round.with_volcano {
        let size: u64 = groups.iter().map(|(.., size)| size).sum();
        round.ensure_volcano_group(&volcano_group, &round.object, &json!({"minMember": size}))?;
    }
    for (kind, group, spec, size) in groups {
        for index in 0..size {
            let mut pod = round.member(&spec["template"], &volcano_group, Some(group));
            mark(
                &mut pod,
                "labels",
                "ray.io/",
                &[
                    ("cluster", name),
                    ("node-type", kind),
                    ("group", group),
                    ("is-ray-node", "yes"),
                ],
            );
            round.ensure(
                Kind::Pod,
                &format!("{name}-{group}-{kind}-{index}"),
                &round.object,
                pod,
            )?;
        }
    }
    Ok(())
}

/// The submitter, which is not Oarlock's, is left out.
pub fn sync_job(round: &Round) -> Result<()> {
    let name = format!("{}-x7k2p", round.name());
    let cluster = json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "spec": round.object["spec"]["rayClusterSpec"]});
    round.ensure(crds::RAY_CLUSTER, &name, &round.object, cluster)?;
    Controller {
        with_volcano: round.with_volcano,
        ..Controller::new(round.kube, crds::RAY_CLUSTER, &name)
    }
    .sync()
}

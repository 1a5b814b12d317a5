//! From the name that a user knows to the gangs that it stands for.

use std::collections::BTreeSet;

use anyhow::bail;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;

use crate::api::key::Key;
use crate::api::names::{jobset, leader_worker};
use crate::api::workload;
use crate::cli::connection::Connection;
use crate::cli::view;
use crate::model::list_of;
use crate::scheduler::cache::Cache;
use crate::scheduler::ingest::AnyPod;
use crate::scheduler::order::GangId;

const SHORT_NAMES: [(&str, &str); 9] = [
    ("po", "pod"),
    ("gang", "podgroup"),
    ("deploy", "deployment"),
    ("rs", "replicaset"),
    ("sts", "statefulset"),
    ("cj", "cronjob"),
    ("lws", "leaderworkerset"),
    ("vcjob", "job"),
    ("sparkapp", "sparkapplication"),
];

/// The labels by which pods name a workload that is not their own controller. A TrainJob's JobSet has its name.
const LABELS: [(&str, &str); 4] = [
    ("jobset", jobset::NAME),
    ("trainjob", jobset::NAME),
    ("leaderworkerset", leader_worker::NAME),
    ("sparkapplication", "sparkoperator.k8s.io/app-name"),
];

/// As kubectl takes it: in any case, in the plural, by its short name, or with its API group.
fn kind_of(text: &str) -> String {
    let text = text.split('.').next().unwrap_or_default().to_lowercase();
    let forms = [text.as_str(), text.strip_suffix('s').unwrap_or(&text)];
    let known = SHORT_NAMES.iter().find(|(short, _)| forms.contains(short));
    known.map_or(forms[1], |(_, kind)| kind).into()
}

/// The kinds and names of the workloads that an object is part of. Those above its own controller are told by labels and
/// by the names that controllers give, so that this takes no right to read them.
fn workloads(meta: &ObjectMeta) -> Vec<(String, &str)> {
    let labelled = LABELS
        .iter()
        .filter_map(|(kind, key)| Some(((*kind).into(), workload::label(meta, key)?)));
    let mut found = labelled.collect_vec();
    for owner in meta.owner_references.iter().flatten() {
        found.push((owner.kind.to_lowercase(), &owner.name));
        let Some((stem, suffix)) = owner.name.rsplit_once('-') else {
            continue;
        };
        found.extend(match owner.kind.as_str() {
            "ReplicaSet" if workload::label(meta, "pod-template-hash") == Some(suffix) => {
                Some(("deployment".into(), stem))
            }
            // The minutes since 1970.
            "Job" if suffix.len() == 8 && suffix.parse::<u32>().is_ok() => {
                Some(("cronjob".into(), stem))
            }
            "RayCluster" if suffix.len() == 5 => {
                Some(("rayjob".into(), stem.trim_end_matches("-raycluster")))
            }
            _ => None,
        });
    }
    found
}

fn gang_of(cache: &Cache, pod: &Key) -> Option<GangId> {
    Some(
        cache
            .pod(pod)?
            .gang()
            .unwrap_or_else(|| GangId::Pod(pod.clone())),
    )
}

/// One or more, all in one namespace. A bare name is a gang's, or else a pod's, or else any workload's.
pub async fn find(
    cache: &Cache,
    target: &str,
    connection: &Connection,
) -> anyhow::Result<Vec<GangId>> {
    let (kind, name) = target.split_once('/').unwrap_or(("", target));
    let (kind, namespace) = (
        kind_of(kind),
        (!connection.all_namespaces).then(|| connection.workload_namespace()),
    );
    let is_here = |key: &Key| namespace.is_none_or(|own| key.namespace == own);
    let may_be = |other: &str| kind.is_empty() || kind == other;

    let named = cache
        .gangs()
        .filter(|id| matches!(id, GangId::Group(_)))
        .map(GangId::key);
    let groups = cache.groups().map(|(key, _)| key).chain(named);
    let groups = groups.filter(|key| may_be("podgroup") && key.name == name && is_here(key));
    let mut found: BTreeSet<GangId> = groups.cloned().map(GangId::Group).collect();
    if found.is_empty() && may_be("pod") {
        let pods = cache
            .pods()
            .filter(|(_, pod)| pod.key.name == name && is_here(&pod.key));
        found.extend(pods.filter_map(|(_, pod)| gang_of(cache, &pod.key)));
    }
    if found.is_empty() && !["pod", "podgroup"].contains(&&*kind) {
        let is_part = |meta: &ObjectMeta| {
            workloads(meta)
                .iter()
                .any(|(kind, own)| may_be(kind) && *own == name)
        };
        // The cache keeps neither the names of a pod's owners nor all of its labels.
        let pods = view::list::<AnyPod>(connection)
            .await?
            .into_iter()
            .map(Pod::from);
        found.extend(
            pods.filter(|pod| is_part(&pod.metadata))
                .filter_map(|pod| gang_of(cache, &Key::of(&pod.metadata))),
        );
        let groups = cache
            .groups()
            .filter(|(key, group)| is_here(key) && is_part(&group.metadata));
        found.extend(groups.map(|(key, _)| GangId::Group(key.clone())));
    }

    let namespaces: BTreeSet<_> = found.iter().map(|id| &id.key().namespace).collect();
    let place = namespace.map_or("any namespace".into(), |name| format!("namespace {name}"));
    match (namespaces.len(), &*kind) {
        (1, _) => Ok(found.into_iter().collect()),
        (2.., _) => bail!(
            "{target} is in the namespaces {}: give one with -n",
            list_of(namespaces)
        ),
        (_, "") => bail!(
            "there is no gang or pod {target} in {place}, and no pod of a workload with that name"
        ),
        (_, "pod" | "podgroup") => bail!("there is no gang or pod {target} in {place}"),
        _ => bail!(
            "{target} has no pods in {place}: if it exists, `kubectl describe {target}` tells whether it is suspended, or cannot create them"
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kind_may_be_written_as_kubectl_takes_it() {
        let kinds = [
            "Job",
            "jobs.batch",
            "sts",
            "gangs",
            "podgroups.oarlock.dev",
            "LWS",
            "",
        ]
        .map(kind_of);
        assert_eq!(
            kinds,
            [
                "job",
                "job",
                "statefulset",
                "podgroup",
                "podgroup",
                "leaderworkerset",
                ""
            ]
        );
    }

    #[test]
    fn a_pod_is_part_of_the_workload_above_its_controller() {
        for (owner, name, labels, top) in [
            (
                "ReplicaSet",
                "web-5d8f",
                json!({"pod-template-hash": "5d8f"}),
                "deployment",
            ),
            ("Job", "web-29975940", json!({}), "cronjob"),
            (
                "Job",
                "web-workers-0",
                json!({jobset::NAME: "web"}),
                "jobset",
            ),
            ("RayCluster", "web-raycluster-x7k2p", json!({}), "rayjob"),
            ("ReplicaSet", "web-old", json!({}), ""),
        ] {
            let owners = [json!({"apiVersion": "v1", "kind": owner, "name": name, "uid": "u"})];
            let meta = serde_json::from_value(json!({"labels": labels, "ownerReferences": owners}))
                .unwrap();
            let found = workloads(&meta);
            assert!(found.contains(&(owner.to_lowercase(), name)));
            assert_eq!(
                found
                    .iter()
                    .find(|(_, own)| *own == "web")
                    .map_or("", |(kind, _)| kind),
                top
            );
        }
    }
}

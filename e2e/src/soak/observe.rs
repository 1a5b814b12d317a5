//! Turns what the API server, the kubelets and the keepers show into facts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::history::{Domain, Fact, Group, History, Pod};
use super::site::Site;
use crate::rig::RUNTIME;
use crate::rig::kube::{Kube, contains, items, text};
use crate::rig::simulated::SimulatedNode;

/// The workload's own notes on its pods.
pub const GANG: &str = "soak.example.com/gang";
pub const MIN: &str = "soak.example.com/min";
pub const COMPLETIONS: &str = "soak.example.com/completions";
pub const ON_LOSS: &str = "soak.example.com/on-loss";
pub const ON_FAULT: &str = "soak.example.com/on-fault";
pub const ONE_RACK: &str = "soak.example.com/one-rack";

/// It goes on until the set is dropped.
pub fn start(kube: &Kube, nodes: &[SimulatedNode], history: &History) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    let kinds = [
        ("", "Pod", "pods", pod as fn(&Value) -> Fact),
        ("oarlock.dev", "ComputeDomain", "computedomains", domain),
        ("oarlock.dev", "PodGroup", "podgroups", |group| {
            Fact::Group(Group {
                uid: field(group, "uid"),
                name: field(group, "name"),
                is_recovering: !["", "Ended"]
                    .contains(&text(&group["status"]["recovery"]["stage"])),
            })
        }),
        ("oarlock.dev", "NodeDevices", "nodedevices", ledger),
    ];
    for (group, kind, plural, read) in kinds {
        let kind = GroupVersionKind::gvk(
            group,
            if group.is_empty() { "v1" } else { "v1alpha1" },
            kind,
        );
        let api = Api::all_with(
            kube.client.clone(),
            &ApiResource::from_gvk_with_plural(&kind, plural),
        );
        tasks.spawn_on(follow(api, read, history.clone()), RUNTIME.handle());
    }
    for node in nodes {
        let site = Arc::new(Site::of(node, history));
        let own = Arc::clone(&site);
        node.kubelet.observe(move |pod, held| match held {
            Some(held) => own.sample(Some(own.start(pod, held))),
            None => own
                .history
                .add(Fact::Stopped(pod.uid.clone().unwrap_or_default())),
        });
        let sample = async move {
            loop {
                let site = Arc::clone(&site);
                _ = tokio::task::spawn_blocking(move || site.sample(None)).await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tasks.spawn_on(sample, RUNTIME.handle());
    }
    tasks
}

async fn follow(api: Api<DynamicObject>, read: fn(&Value) -> Fact, history: History) {
    let (mut events, mut known, mut listed) = (
        watcher::watcher(api, watcher::Config::default()).boxed(),
        HashMap::new(),
        Vec::new(),
    );
    while let Some(event) = events.next().await {
        let gone = match event {
            Ok(Event::Apply(object) | Event::InitApply(object)) => {
                let (uid, fact) = (
                    object.metadata.uid.clone().unwrap_or_default(),
                    read(&json!(object)),
                );
                listed.push(uid.clone());
                if known.insert(uid, fact.clone()).as_ref() != Some(&fact) {
                    history.add(fact);
                }
                continue;
            }
            Ok(Event::Init) => {
                history.add(Fact::Relist);
                listed.clear();
                continue;
            }
            Ok(Event::InitDone) => known
                .keys()
                .filter(|uid| !listed.contains(uid))
                .cloned()
                .collect(),
            Ok(Event::Delete(object)) => Vec::from_iter(object.metadata.uid),
            Err(_) => {
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        for uid in gone {
            known.remove(&uid);
            history.add(Fact::Gone(uid));
        }
    }
}

fn field(object: &Value, name: &str) -> String {
    text(&object["metadata"][name]).into()
}

fn pod(object: &Value) -> Fact {
    let (spec, notes) = (&object["spec"], &object["metadata"]["annotations"]);
    let requests = spec["containers"][0]["resources"]["requests"]
        .as_object()
        .into_iter()
        .flatten();
    Fact::Pod(Pod {
        uid: field(object, "uid"),
        namespace: field(object, "namespace"),
        name: field(object, "name"),
        ours: spec["schedulerName"] == "oarlock",
        gang: text(&notes[GANG]).into(),
        min: text(&notes[MIN]).parse().unwrap_or(1),
        completions: text(&notes[COMPLETIONS]).parse().unwrap_or(0),
        evicts_on_loss: notes[ON_LOSS] == "Evict",
        on_fault: text(&notes[ON_FAULT]).into(),
        one_rack: notes[ONE_RACK] == "true",
        urgent: spec["priority"].as_i64() > Some(0),
        requests: requests
            .filter_map(|(name, amount)| Some((name.clone(), text(amount).parse().ok()?)))
            .collect(),
        node: spec["nodeName"].as_str().map(String::from),
        phase: text(&object["status"]["phase"]).into(),
        terminating: object["metadata"]["deletionTimestamp"].is_string(),
        evicted: contains(
            &object["status"],
            &json!({"conditions": [{"reason": "EvictionByEvictionAPI"}]}),
        ),
    })
}

fn domain(object: &Value) -> Fact {
    let member = |row: &Value| {
        (
            text(&row["name"]).into(),
            text(&row["cliqueID"]).into(),
            row["index"].as_u64().unwrap_or(0),
        )
    };
    Fact::Domain(Domain {
        uid: field(object, "uid"),
        namespace: field(object, "namespace"),
        members: items(&object["status"]["nodes"])
            .iter()
            .map(member)
            .collect(),
    })
}

fn ledger(object: &Value) -> Fact {
    let held = items(&object["status"]["devices"])
        .iter()
        .flat_map(|device| items(&device["allocations"]));
    Fact::Ledger {
        node: field(object, "name"),
        pods: held.map(|held| text(&held["podUID"]).into()).collect(),
    }
}

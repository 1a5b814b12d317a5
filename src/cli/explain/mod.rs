//! `oarlock explain`.

mod devices;
mod place;

use std::collections::BTreeSet;

use anyhow::bail;
use serde::Serialize;

use self::place::Place;
use super::connection::{Connection, Schedulers};
use super::output::{Output, Page};
use crate::api::condition::{self, Cause, READY, Reason};
use crate::api::key::Key;
use crate::api::names::{annotation, label};
use crate::model::list_of;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::{PodEntry, PodPhase};
use crate::scheduler::ingest::{self, Extent, Stores, reference};
use crate::scheduler::order::GangId;

use crate::scheduler::offline::{self, Findings, Refused};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A gang's or a pod's name. Write gang/NAME or pod/NAME where both have it.
    #[arg(value_name = "GANG|POD")]
    target: String,
    /// Exit with 1 when it waits.
    #[arg(long, env = "OARLOCK_EXIT_CODE")]
    exit_code: bool,
    #[command(flatten)]
    schedulers: Schedulers,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    kind: &'static str,
    namespace: String,
    name: String,
    waiting: bool,
    reason: String,
    message: String,
    gates: BTreeSet<String>,
    refusals: Vec<Refused>,
    /// The pods whose end would make room for it.
    in_the_way: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<Place>,
    /// The message of its Degraded condition, while that is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    degraded: Option<String>,
    /// What would let it start.
    remedies: Vec<String>,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let (mut cache, stores) = ingest::snapshot(
        &connection.client,
        options.schedulers.names,
        Extent::Everything,
    )
    .await?;
    let namespace = (!connection.all_namespaces).then(|| connection.workload_namespace());
    let id = find(&cache, &options.target, namespace)?;
    offline::expect_later_stages(&mut cache, &id);
    let explanation = explain(&cache, &stores, &id);
    options.output.print(&explanation, describe)?;
    Ok(!(options.exit_code && explanation.waiting))
}

/// For a pod, its gang.
fn find(cache: &Cache, target: &str, namespace: Option<&str>) -> anyhow::Result<GangId> {
    let (kind, name) = target.split_once('/').unwrap_or(("", target));
    let (gangs, pods) = match kind
        .to_lowercase()
        .trim_end_matches(".oarlock.dev")
        .trim_end_matches('s')
    {
        "" => (true, true),
        "gang" | "podgroup" => (true, false),
        "pod" | "po" => (false, true),
        _ => bail!("{target:?} is not NAME, gang/NAME or pod/NAME; give a namespace with -n"),
    };
    let is_meant = |key: &Key| {
        key.name == name && namespace.is_none_or(|namespace| key.namespace == namespace)
    };
    let named = cache.gangs().filter_map(|id| {
        if let GangId::Group(key) = id {
            Some(key)
        } else {
            None
        }
    });
    let mut found: BTreeSet<_> = cache
        .groups()
        .map(|(key, _)| key)
        .chain(named)
        .filter(|key| gangs && is_meant(key))
        .cloned()
        .map(GangId::Group)
        .collect();
    if found.is_empty() {
        let pods = cache.pods().filter(|(_, pod)| pods && is_meant(&pod.key));
        found.extend(
            pods.map(|(_, pod)| pod.gang().unwrap_or_else(|| GangId::Pod(pod.key.clone()))),
        );
    }
    match Vec::from_iter(found).as_slice() {
        [id] => Ok(id.clone()),
        [] => bail!(
            "there is no gang or pod {target} in {}",
            namespace.map_or("any namespace".into(), |name| format!("namespace {name}"))
        ),
        several => bail!(
            "{target} could be {}: give its namespace with -n",
            list_of(several)
        ),
    }
}

fn explain(cache: &Cache, stores: &Stores, id: &GangId) -> Explanation {
    let (kind, key, pods) = match id {
        GangId::Group(key) => (
            "PodGroup",
            key,
            cache.members(id).map(|pod| &cache[pod]).collect(),
        ),
        GangId::Pod(key) => ("Pod", key, Vec::from_iter(cache.pod(key))),
    };
    let mut found = Explanation {
        kind,
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        waiting: true,
        degraded: cache.degradation(id).map(|own| own.message.clone()),
        ..Explanation::default()
    };
    let unbound = || {
        pods.iter()
            .filter(|pod| pod.placed.is_none() && !pod.finished() && !pod.terminating())
    };
    let cause = if unbound().any(|pod| pod.membership.is_none()) {
        found.remedies.push(
            "see `kubectl describe pod`, or pass --scheduler-names if Oarlock answers to that name"
                .into(),
        );
        (
            "OtherScheduler".into(),
            "its schedulerName is not Oarlock's".into(),
        )
    } else if unbound().next().is_some() || pods.is_empty() {
        found.gates = unbound()
            .filter_map(|pod| pod.unbound.as_ref())
            .flat_map(|pod| pod.gates.clone())
            .collect();
        let told = unbound()
            .filter_map(|pod| pod.unbound.as_ref())
            .find_map(|pod| pod.report.reason.clone().zip(pod.report.message.clone()));
        found.queue = Place::of(cache, id);
        found.unbound(
            cache,
            offline::diagnose(cache, id),
            devices::off_offer(cache, id),
            told,
        )
    } else if let Some(cause) = pods
        .iter()
        .find_map(|pod| found.unstarted(cache, stores, pod))
    {
        cause
    } else {
        found.waiting = false;
        let nodes: BTreeSet<_> = pods
            .iter()
            .filter_map(|pod| Some(&pod.placed.as_ref()?.node))
            .collect();
        (
            Reason::Bound.name(),
            format!(
                "it is bound to {}",
                if nodes.is_empty() {
                    "no node, and has ended".into()
                } else {
                    list_of(nodes)
                }
            ),
        )
    };
    (found.reason, found.message) = cause;
    found
}

impl Explanation {
    /// `told` is the operator's last word, which knows of reservations and failed writes too.
    fn unbound(
        &mut self,
        cache: &Cache,
        diagnosis: Findings,
        off_offer: Vec<String>,
        told: Option<(String, String)>,
    ) -> (String, String) {
        if !self.gates.is_empty() {
            self.remedies.push(format!(
                "whoever set the scheduling gate {}, such as Kueue, must remove it",
                list_of(&self.gates)
            ));
        }
        let Some(Cause { reason, message }) = diagnosis.cause else {
            let holders = cache.groups().filter(|(_, group)| {
                group
                    .status
                    .as_ref()
                    .is_some_and(|status| status.reservation.is_some())
            });
            let holders = list_of(holders.map(|(key, _)| key).collect::<BTreeSet<_>>());
            self.remedies.extend((!holders.is_empty()).then(|| {
                let whose = if cache.has_queues() {
                    " in the same queue"
                } else {
                    ""
                };
                format!("room is reserved for {holders}; a higher priority{whose} overrules that")
            }));
            self.remedies.extend(
                (told.is_none() && self.gates.is_empty())
                    .then(|| "check that the operator is running".into()),
            );
            return told.unwrap_or_else(|| {
                (
                    Reason::Queued.name(),
                    "it fits, and the scheduler has not bound it yet".into(),
                )
            });
        };
        self.in_the_way = diagnosis
            .in_the_way
            .iter()
            .flatten()
            .map(Key::to_string)
            .collect();
        self.remedies.extend(match reason {
            Reason::Unschedulable if diagnosis.in_the_way.is_none() && off_offer.is_empty() => {
                Some("no pod's end would make room: the nodes or the request must change".into())
            }
            Reason::WaitingForMembers if self.gates.is_empty() => Some(format!(
                "create the other pods, or lower minMember or {}",
                annotation::MIN_MEMBER
            )),
            Reason::PodGroupMissing => Some(format!(
                "create the PodGroup, or give the pods the annotation {}",
                annotation::MIN_MEMBER
            )),
            Reason::ComputeDomainMissing => Some(format!(
                "create the ComputeDomain, or remove the label {}",
                label::COMPUTE_DOMAIN
            )),
            Reason::WaitingForVolumes => Some("create or bind the claim".into()),
            Reason::WaitingForDevices => Some(
                "see `kubectl describe resourceclaim` for the claim that the message names".into(),
            ),
            Reason::InvalidGang | Reason::InvalidRequest | Reason::Unsupported => {
                Some("correct the pods as the message says".into())
            }
            other => place::remedy(other),
        });
        if reason == Reason::Unschedulable {
            self.remedies.extend(off_offer);
        }
        self.remedies.extend(
            diagnosis
                .refusals
                .iter()
                .map(|refused| format!("{}: {}", refused.cause, refused.remedy)),
        );
        self.refusals = diagnosis.refusals;

        told.filter(|(reason, _)| {
            [Reason::Preempting, Reason::Recovering]
                .map(Reason::name)
                .contains(reason)
        })
        .unwrap_or((reason.name(), message))
    }

    /// Why a pod that is on its node is held back by its domain.
    fn unstarted(
        &mut self,
        cache: &Cache,
        stores: &Stores,
        pod: &PodEntry,
    ) -> Option<(String, String)> {
        let (own, node) = (
            &pod.domain
                .as_ref()
                .filter(|_| pod.phase == PodPhase::Pending)?
                .key,
            &pod.placed.as_ref()?.node,
        );
        let Some(domain) = stores.domains.get(&reference(own)) else {
            self.remedies.push("create the ComputeDomain".into());
            return Some((
                Reason::ComputeDomainMissing.name(),
                format!("ComputeDomain {own} does not exist"),
            ));
        };
        if let Some((rival, _)) = cache.domain_of(node).filter(|(holder, _)| *holder != own) {
            let rivals = cache
                .pods_of(rival)
                .filter(|pod| pod.occupies() == Some(node));
            self.in_the_way = rivals.map(|pod| pod.key.to_string()).collect();
            self.remedies
                .push("use schedulerName: oarlock, which avoids the nodes of other domains".into());
            return Some((
                Reason::NodeContested.name(),
                format!("its node {node} belongs to ComputeDomain {rival}"),
            ));
        }
        let ready = condition::find(&domain.status.as_ref()?.conditions, READY)
            .filter(|ready| ready.status != "True")?;
        self.remedies
            .push(format!("ComputeDomain {own} must become ready"));
        Some((ready.reason.clone(), ready.message.clone()))
    }
}

fn describe(found: &Explanation, page: &mut Page) {
    let (kind, state) = (
        if found.kind == "Pod" { "Pod" } else { "Gang" },
        if found.waiting {
            "waits"
        } else {
            "does not wait"
        },
    );
    page.say(format!(
        "{kind} {}/{} {state} ({}): {}",
        found.namespace, found.name, found.reason, found.message
    ));
    if let Some(message) = &found.degraded {
        page.say(format!("It is degraded: {message}"));
    }
    if let Some(place) = &found.queue {
        place.describe(page);
    }
    if !found.refusals.is_empty() {
        let rows: Vec<_> = found
            .refusals
            .iter()
            .map(|refused| [refused.cause.clone(), page.list(&refused.nodes)])
            .collect();
        page.gap();
        page.table(["NODES THAT REFUSE THE NEXT MEMBER", ""], rows);
    }
    let room = (!found.in_the_way.is_empty())
        .then(|| format!("the end of {}", page.list(&found.in_the_way)));
    let remedies: Vec<_> = room.iter().chain(&found.remedies).collect();
    if !remedies.is_empty() {
        page.gap();
        page.say("What would let it start:");
    }
    for remedy in remedies {
        page.say(format!("- {remedy}"));
    }
}

//! `oarlock explain`.

mod advice;
mod devices;
mod place;
mod target;

use std::collections::BTreeSet;

use anyhow::Context;
use serde::Serialize;

use self::advice::Never;
use self::place::Place;
use super::connection::{Connection, Schedulers};
use super::leader;
use super::output::{Output, Page};
use super::view::{View, describe_unseen};
use crate::api::condition::{self, Cause, READY, Reason, SCHEDULED};
use crate::api::key::Key;
use crate::model::list_of;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::{PodEntry, PodPhase};
use crate::scheduler::ingest::Extent;
use crate::scheduler::offline::{self, Findings, Refused};
use crate::scheduler::order::GangId;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The name of a workload, a gang or a pod, with its kind where that is in doubt: train, job/train, gang/NAME or pod/NAME.
    #[arg(value_name = "[KIND/]NAME")]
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
    /// Only other pods are in its way.
    #[serde(skip)]
    is_queued: bool,
    /// The size of the nodes, or the quota, that keeps it out however long it waits.
    #[serde(skip_serializing_if = "Option::is_none")]
    never_fits: Option<String>,
    /// How many more gangs the workload has, and those of them that wait.
    other_gangs: usize,
    other_waiting: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    has_leader: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unseen: Vec<String>,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let mut view = View::read(&connection, options.schedulers.names, Extent::Everything).await?;
    let gangs = target::find(&view.cache, &options.target, &connection).await?;
    let has_unbound = |id: &&GangId| pods_of(&view.cache, id).iter().any(|pod| is_unbound(pod));
    let has_unstarted = |id: &&GangId| {
        pods_of(&view.cache, id)
            .iter()
            .any(|pod| pod.is_active() && pod.phase == PodPhase::Pending)
    };
    let is_active = |id: &&GangId| pods_of(&view.cache, id).iter().any(|pod| pod.is_active());
    let in_order: [&dyn Fn(&&GangId) -> bool; 4] =
        [&has_unbound, &has_unstarted, &is_active, &|_| true];
    let id = in_order
        .into_iter()
        .find_map(|such| gangs.iter().find(such))
        .context("there is no gang")?;
    let others = gangs.iter().filter(|other| *other != id);
    let other_waiting = others
        .clone()
        .filter(has_unbound)
        .map(|own| own.key().name.clone())
        .collect();
    if !view.is_narrow {
        offline::expect_later_stages(&mut view.cache, id);
    }
    let has_leader = leader::is_there(&connection.client).await?;
    view.unseen
        .extend(has_leader.is_none().then(|| leader::UNSEEN.into()));
    let explanation = Explanation {
        other_gangs: others.count(),
        other_waiting,
        has_leader,
        unseen: view.unseen.clone(),
        ..explain(&view, id)
    };
    options.output.print(&explanation, describe)?;
    Ok(!(options.exit_code && explanation.waiting))
}

fn pods_of<'a>(cache: &'a Cache, id: &GangId) -> Vec<&'a PodEntry> {
    match id {
        GangId::Group(_) => cache.members(id).map(|pod| &cache[pod]).collect(),
        GangId::Pod(key) => Vec::from_iter(cache.pod(key)),
    }
}

fn is_unbound(pod: &PodEntry) -> bool {
    pod.placed.is_none() && !pod.finished() && !pod.terminating()
}

fn explain(view: &View, id: &GangId) -> Explanation {
    let (cache, key) = (&view.cache, id.key());
    let (kind, pods) = (
        if matches!(id, GangId::Pod(_)) {
            "Pod"
        } else {
            "PodGroup"
        },
        pods_of(cache, id),
    );
    let mut found = Explanation {
        kind,
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        waiting: true,
        degraded: cache.degradation(id).map(|own| own.message.clone()),
        ..Explanation::default()
    };
    let unbound = || pods.iter().filter(|pod| is_unbound(pod));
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
        if !found.gates.is_empty() {
            let gates = list_of(&found.gates);
            found.remedies.push(format!(
                "whoever set the scheduling gate {gates}, such as Kueue, must remove it"
            ));
        }
        if view.is_narrow {
            found.queue = Place::published(cache, id);
            found.as_published(cache, id, told)
        } else {
            found.queue = Place::of(cache, id);
            found.unbound(
                cache,
                offline::diagnose(cache, id),
                devices::off_offer(cache, id),
                told,
            )
        }
    } else if let Some(cause) = pods.iter().find_map(|pod| found.unstarted(view, pod)) {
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
    fn advise(&mut self, reason: Reason) {
        // Gated pods exist already, and do not count.
        if reason != Reason::WaitingForMembers || self.gates.is_empty() {
            self.remedies.extend(advice::of(reason));
        }
    }

    fn give_up(&mut self, never: Never) {
        self.never_fits = Some(never.bound);
        self.remedies.push(never.remedy);
    }

    /// For a user who cannot see the nodes. `told` is what the pods' own conditions say.
    fn as_published(
        &mut self,
        cache: &Cache,
        id: &GangId,
        told: Option<(String, String)>,
    ) -> (String, String) {
        let status = cache.group(id).and_then(|group| group.status.as_ref());
        let scheduled = status.and_then(|own| condition::find_unmet(&own.conditions, SCHEDULED));
        let of_group = scheduled.map(|own| (own.reason.clone(), own.message.clone()));
        let (reason, message) = of_group.or(told).unwrap_or_else(|| {
            (
                "NoWord".into(),
                "the operator has published nothing about it yet".into(),
            )
        });
        if let Some(never) = Never::in_message(&reason, &message) {
            self.give_up(never);
        } else if let Ok(reason) = reason.parse() {
            self.advise(reason);
        }
        (reason, message)
    }

    /// `told` is the operator's last word, which knows of reservations and failed writes too.
    fn unbound(
        &mut self,
        cache: &Cache,
        diagnosis: Findings,
        off_offer: Vec<String>,
        told: Option<(String, String)>,
    ) -> (String, String) {
        let Some(Cause { reason, message }) = diagnosis.cause else {
            return self.fitting(cache, told);
        };
        self.in_the_way = diagnosis
            .in_the_way
            .iter()
            .flatten()
            .map(Key::to_string)
            .collect();
        let never = diagnosis.bound.map(Never::on_these_nodes);
        if let Some(never) = never.or_else(|| Never::in_message(&reason.name(), &message)) {
            self.give_up(never);
        } else if reason != Reason::Unschedulable {
            self.advise(reason);
        } else if diagnosis.in_the_way.is_none() && off_offer.is_empty() && !diagnosis.may_pass {
            self.remedies
                .push("no pod's end would make room: the nodes or the request must change".into());
        } else {
            self.remedies.extend(off_offer);
        }
        let useful = diagnosis.refusals.iter().filter(|own| !own.is_futile);
        self.remedies
            .extend(useful.map(|refused| format!("{}: {}", refused.cause, refused.remedy)));
        self.is_queued = reason == Reason::Unschedulable && diagnosis.in_the_way.is_some();
        self.refusals = diagnosis.refusals;

        told.filter(|(reason, _)| {
            [Reason::Preempting, Reason::Recovering]
                .map(Reason::name)
                .contains(reason)
        })
        .unwrap_or((reason.name(), message))
    }

    /// For a gang that has room now. An operator that is down or behind may still say that it never will.
    fn fitting(&mut self, cache: &Cache, told: Option<(String, String)>) -> (String, String) {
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
        let told = told.filter(|(reason, message)| Never::in_message(reason, message).is_none());
        let (reason, message) = told.unwrap_or_else(|| {
            (
                Reason::Queued.name(),
                "it fits, and the scheduler has not bound it yet".into(),
            )
        });
        match reason.parse() {
            Ok(Reason::Queued | Reason::Unschedulable | Reason::Preempting | Reason::Binding) => {
                self.is_queued = self.gates.is_empty();
            }
            Ok(Reason::BindFailed) => self.advise(Reason::BindFailed),
            _ => {}
        }
        (reason, message)
    }

    /// Why a pod that is on its node is held back by its domain.
    fn unstarted(&mut self, view: &View, pod: &PodEntry) -> Option<(String, String)> {
        let cache = &view.cache;
        let (own, node) = (
            &pod.domain
                .as_ref()
                .filter(|_| pod.phase == PodPhase::Pending)?
                .key,
            &pod.placed.as_ref()?.node,
        );
        let Some(domain) = view
            .domains
            .as_ref()?
            .iter()
            .find(|domain| Key::of(&domain.metadata) == *own)
        else {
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
        let ready = condition::find_unmet(&domain.status.as_ref()?.conditions, READY)?;
        self.remedies
            .push(format!("ComputeDomain {own} must become ready"));
        Some((ready.reason.clone(), ready.message.clone()))
    }
}

fn describe(found: &Explanation, page: &mut Page) {
    let (kind, state) = (
        if found.kind == "Pod" { "Pod" } else { "Gang" },
        match found {
            Explanation { waiting: false, .. } => "does not wait",
            Explanation {
                never_fits: Some(_),
                ..
            } => "can never fit",
            Explanation {
                is_queued: true, ..
            } => "is queued",
            _ => "waits",
        },
    );
    page.say(format!(
        "{kind} {}/{} {state} ({}): {}",
        found.namespace,
        found.name,
        found.reason,
        found.never_fits.as_ref().unwrap_or(&found.message)
    ));
    if found.waiting && found.has_leader == Some(false) {
        page.say(leader::NO_LEADER);
    }
    match (found.other_gangs, &found.other_waiting[..]) {
        (0, _) => {}
        (others, []) => page.say(format!(
            "The workload has {others} more, and all of those are bound or have ended."
        )),
        (others, names) => page.say(format!(
            "The workload has {others} more, of which these wait too: {}.",
            page.list(names)
        )),
    }
    if let Some(message) = &found.degraded {
        page.say(format!("It is degraded: {message}"));
    }
    match &found.queue {
        // Its turn would not help it, and more nodes would not lift a limit.
        Some(place) if found.never_fits.is_some() => place.describe_limits(page),
        Some(place) => place.describe(page),
        None => {}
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
    describe_unseen(&found.unseen, page);
}

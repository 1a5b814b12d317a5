use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::runtime::controller::Action;

use super::{Context, Outcome, write};
use crate::api::compute_domain::{ComputeDomain, ComputeDomainStatus, Member, Readiness};
use crate::api::condition::{self, Cause, Conditions, DEGRADED, READY, Reason};
use crate::api::key::Key;
use crate::api::names::finalizer;
use crate::cluster::index::{DomainEntry, Index};
use crate::model::domain::{self, Applicant};
use crate::model::{count, list_of};

/// How long a deleted domain waits for daemons after its last pod, should an agent not answer.
const STOP_PATIENCE: Duration = Duration::from_mins(1);
const STOP_POLL: Duration = Duration::from_millis(500);

enum Step {
    SetFinalizer(bool),
    Delete,
    Status(ComputeDomainStatus),
    AwaitDaemons,
}

pub async fn reconcile(domain: Arc<ComputeDomain>, context: Arc<Context>) -> Outcome {
    let key = Key::of(&domain.metadata);
    let api = Api::namespaced(context.client.clone(), &key.namespace);
    match context.cluster.read(|index| decide(&domain, index, context.clique_slots, Timestamp::now())) {
        Step::SetFinalizer(wanted) => write::set_finalizer(&api, &*domain, finalizer::DOMAIN, wanted).await?,
        Step::Delete => write::delete(&api, &*domain).await?,
        Step::AwaitDaemons => return Ok(Action::requeue(STOP_POLL)),
        Step::Status(status) => {
            if domain.status.as_ref() != Some(&status) {
                let written = write::replace_status(
                    &api,
                    &ComputeDomain { status: Some(status), ..ComputeDomain::clone(&domain) },
                )
                .await?;
                // The next domain must see these nodes as taken, even if the watch is slow.
                context.cluster.update(|index| {
                    if index.domains.get(&key).is_some_and(|known| Some(&known.uid) == written.metadata.uid.as_ref()) {
                        index.set_domain(&key, Some(DomainEntry::of(&written)));
                    }
                });
            }
        }
    }
    Ok(Action::await_change())
}

fn decide(domain: &ComputeDomain, index: &Index, slots: u32, now: Timestamp) -> Step {
    if domain.metadata.deletion_timestamp.is_none() {
        if !write::has_finalizer(domain, finalizer::DOMAIN) {
            return Step::SetFinalizer(true);
        }
        if write::is_derived(domain) && !index.domain_pods.contains_key(&Key::of(&domain.metadata)) {
            return Step::Delete;
        }
    }
    let status = status(domain, index, slots, now);
    if domain.metadata.deletion_timestamp.is_none() || !status.nodes.is_empty() {
        return Step::Status(status);
    }
    let uid = &domain.metadata.uid;
    let mut nodes = index.nodes.values().filter(|node| node.object.is_some());
    let running = nodes.any(|node| node.fabric().is_some_and(|fabric| fabric.domain_uid == *uid));
    if domain.status.as_ref() != Some(&status)
        && (running || domain.status.as_ref().is_some_and(|old| !old.nodes.is_empty()))
    {
        return Step::Status(status);
    }
    // Ready turned False when the last node left, if not before.
    let unready_since = condition::find(&status.conditions, READY).map(|ready| ready.last_transition_time.0);
    let since = unready_since.max(domain.metadata.deletion_timestamp.as_ref().map(|time| time.0)).unwrap_or(now);
    if running && now.duration_since(since).unsigned_abs() < STOP_PATIENCE {
        Step::AwaitDaemons
    } else {
        Step::SetFinalizer(false)
    }
}

/// The nodes that the domain's pods are on, sorted by what keeps them out.
#[derive(Default)]
struct Applications<'a> {
    accepted: Vec<Applicant<'a>>,
    contested: Vec<String>,
    silent: Vec<&'a str>,
    failing: Vec<String>,
}

fn applications<'a>(domain: &ComputeDomain, previous: &'a [Member], index: &'a Index) -> Applications<'a> {
    let key = Key::of(&domain.metadata);
    let pods = index.domain_pods.get(&key).into_iter().flatten().filter_map(|pod| index.pods.get(pod));
    let names: BTreeSet<&str> =
        pods.filter(|pod| !pod.finished()).filter_map(|pod| Some(&*pod.bound()?.node)).collect();
    let mut found = Applications::default();
    for name in names {
        let Some(node) = index.nodes.get(name).filter(|node| node.object.is_some()) else { continue };
        let member = previous.binary_search_by_key(&name, |member| &member.name).ok().map(|at| &previous[at]);
        if domain.metadata.deletion_timestamp.is_some() && member.is_none() {
            continue;
        }
        if let Some((other, _)) = index.domain_of(name).filter(|(other, _)| **other != key) {
            found.contested.push(format!("{name} belongs to {other}"));
        } else if let Some(fabric) = node.fabric() {
            let joined = fabric.domain_uid == domain.metadata.uid;
            found.failing.extend(fabric.message.iter().filter(|_| joined).map(|message| format!("{name}: {message}")));
            found.accepted.push(Applicant {
                name,
                clique: &fabric.clique_id,
                address: fabric.ip_address,
                ready: joined && fabric.ready,
            });
        } else if let Some(member) = member {
            // Its NodeDevices is gone for the moment. Its daemon still runs, with this index.
            found.accepted.push(Applicant {
                name,
                clique: &member.clique_id,
                address: member.ip_address,
                ready: false,
            });
        } else {
            found.silent.push(name);
        }
    }
    found
}

fn status(domain: &ComputeDomain, index: &Index, slots: u32, now: Timestamp) -> ComputeDomainStatus {
    let previous = domain.status.clone().unwrap_or_default();
    let applications = applications(domain, &previous.nodes, index);
    let roster = domain::roster(&previous.nodes, &applications.accepted, slots);
    let unready = roster.members.iter().filter(|member| member.status != Readiness::Ready).map(|member| &*member.name);
    let unready: Vec<&str> = unready.chain(applications.silent).collect();
    let ready_nodes = count(roster.members.iter().filter(|member| member.status == Readiness::Ready).count());
    let wanted = domain.spec.num_nodes;

    let fault: Option<Cause> = [
        (Reason::NodeContested, "a node can be in one domain only", applications.contested),
        (Reason::CliqueFull, &format!("a clique holds {slots} nodes, which leaves out"), roster.turned_away),
        (Reason::DaemonFailing, "IMEX is failing", applications.failing),
    ]
    .into_iter()
    .find_map(|(reason, lead, items)| {
        (!items.is_empty()).then(|| reason.because(format!("{lead}: {}", list_of(items))))
    });
    let obstacle = fault.clone().or_else(|| match () {
        () if !unready.is_empty() => {
            Some(Reason::WaitingForDaemons.because(format!("waiting for {}", list_of(&unready))))
        }
        () if roster.members.is_empty() => {
            Some(Reason::NoMembers.because("no unfinished pod of this domain is on a node"))
        }
        () if ready_nodes < wanted => {
            Some(Reason::WaitingForNodes.because(format!("{ready_nodes} of {wanted} nodes are ready")))
        }
        () => None,
    });
    let ready = obstacle.is_none();
    let why = match domain.metadata.deletion_timestamp {
        Some(_) if roster.members.is_empty() => Reason::Deleting.because("waiting for the daemons to stop"),
        Some(_) => Reason::Deleting.because("waiting for the pods that hold its channels to end"),
        None => obstacle.unwrap_or_else(|| Reason::NodesReady.because("every node is ready")),
    };
    let conditions = Conditions { previous: &previous.conditions, generation: domain.metadata.generation, now };
    let degraded = conditions.make(
        DEGRADED,
        fault.is_some(),
        fault.unwrap_or_else(|| Reason::Whole.because("no node has a fault")),
    );
    ComputeDomainStatus {
        observed_generation: domain.metadata.generation,
        status: ready.into(),
        ready_nodes,
        started: !roster.members.is_empty() && (previous.started || ready_nodes >= wanted.max(1)),
        conditions: vec![conditions.make(READY, ready, why), degraded],
        nodes: roster.members,
    }
}

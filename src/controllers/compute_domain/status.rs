//! The status that a domain's observed members come to.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use super::members::ObservedMembers;
use crate::api::compute_domain::{ComputeDomain, ComputeDomainStatus, Member, PeerMode, Readiness};
use crate::api::condition::{Cause, Conditions, DEGRADED, READY, Reason};

use crate::api::names::resource::CHANNEL;
use crate::model::{count, list_of};

pub fn status(
    domain: &ComputeDomain,
    mut observed: ObservedMembers,
    channelless: &BTreeSet<&str>,
    slots: u32,
    now: Timestamp,
) -> ComputeDomainStatus {
    let previous = domain.status.clone().unwrap_or_default();
    let Links { broken, silent } = links(&observed);
    for member in observed
        .members
        .iter_mut()
        .filter(|member| silent.contains(&member.name))
    {
        member.status = Readiness::NotReady;
    }
    let active: Vec<&Member> = observed
        .members
        .iter()
        .filter(|member| member.is_active())
        .collect();
    let unready: Vec<&str> = active
        .iter()
        .filter(|m| m.status != Readiness::Ready)
        .map(|m| &*m.name)
        .collect();
    let (ready_nodes, wanted) = (count(active.len() - unready.len()), domain.spec.num_nodes);

    let contested = observed
        .contested
        .iter()
        .map(|(node, other)| format!("{node} belongs to {other}"));
    let lost = unready
        .iter()
        .filter(|name| observed.lost.contains(*name) || silent.contains(**name));
    let failing = unready.iter().filter_map(|name| {
        Some(format!(
            "{name}: {}",
            observed.reports.get(name)?.message.as_ref()?
        ))
    });
    let fault = about(
        Reason::NodeContested,
        "a node can be in one domain only",
        contested,
    )
    .or_else(|| {
        about(
            Reason::CliqueFull,
            &format!("a clique holds {slots} nodes, which leaves out"),
            &observed.turned_away,
        )
    })
    .or_else(|| {
        about(
            Reason::NodeLost,
            "not Ready, or cut off from all their peers",
            lost,
        )
    })
    .or_else(|| about(Reason::DaemonFailing, "IMEX is failing", failing));

    let joined = count(active.len());
    let waiting = [&unready[..], &observed.pending].concat();
    let obstacle = fault.clone().or_else(|| match () {
        () if active.is_empty() && waiting.is_empty() => Some(no_members(channelless)),
        () if domain.spec.peer_mode == PeerMode::Addresses && joined < wanted => {
            Some(Reason::WaitingForNodes.because(format!(
                "{joined} of {wanted} nodes have joined; the daemons need them all"
            )))
        }
        () if !waiting.is_empty() => {
            Some(Reason::WaitingForDaemons.because(format!("waiting for {}", list_of(&waiting))))
        }
        () if ready_nodes < wanted => Some(
            Reason::WaitingForNodes.because(format!("{ready_nodes} of {wanted} nodes are ready")),
        ),
        () => None,
    });
    let ready = obstacle.is_none();
    let why = match domain.metadata.deletion_timestamp {
        Some(_) if active.is_empty() => Reason::Deleting.because("waiting for the daemons to stop"),
        Some(_) => Reason::Deleting.because("waiting for the pods that hold its channels to end"),
        None => obstacle.unwrap_or_else(|| Reason::NodesReady.because("every node is ready")),
    };
    let fault = fault.or_else(|| about(Reason::LinkBroken, "no IMEX connection", broken));
    let conditions = Conditions {
        previous: &previous.conditions,
        generation: domain.metadata.generation,
        now,
    };
    let degraded = conditions.make(
        DEGRADED,
        fault.is_some(),
        fault.unwrap_or_else(|| Reason::Whole.because("no node has a fault")),
    );
    ComputeDomainStatus {
        observed_generation: domain.metadata.generation,
        status: ready.into(),
        ready_nodes,
        started: !active.is_empty() && (previous.started || ready_nodes >= wanted.max(1)),
        conditions: vec![conditions.make(READY, ready, why), degraded],
        nodes: observed.members,
    }
}

fn about(
    reason: Reason,
    lead: &str,
    items: impl IntoIterator<Item = impl ToString>,
) -> Option<Cause> {
    Some(list_of(items))
        .filter(|items| !items.is_empty())
        .map(|items| reason.because(format!("{lead}: {items}")))
}

fn no_members(channelless: &BTreeSet<&str>) -> Cause {
    let lead = "no unfinished pod of this domain is on a node";
    let pods = channelless.iter();
    about(
        Reason::NoMembers,
        &format!("{lead}; these have its label and do not ask for {CHANNEL}"),
        pods,
    )
    .unwrap_or_else(|| Reason::NoMembers.because(lead))
}

struct Links {
    broken: Vec<String>,
    /// Members that none of their peers can reach, and that do not say so themselves.
    silent: BTreeSet<String>,
}

/// Only links between ready members count: any other is explained by its end that is not.
fn links(observed: &ObservedMembers) -> Links {
    let ready = || {
        observed
            .members
            .iter()
            .filter(|member| member.is_active() && member.status == Readiness::Ready)
    };
    let at: HashMap<_, _> = ready()
        .map(|member| ((&member.clique_id, member.index), member))
        .collect();
    let complaints = |member: &Member| {
        observed
            .reports
            .get(&*member.name)
            .map_or(&[][..], |report| &report.unreachable)
    };
    let mut accusers: BTreeMap<&str, (&Member, usize)> = BTreeMap::new();
    let mut pairs = BTreeSet::new();
    for member in ready() {
        for peer in complaints(member)
            .iter()
            .filter_map(|index| at.get(&(&member.clique_id, *index)))
        {
            accusers.entry(&peer.name).or_insert((peer, 0)).1 += 1;
            pairs.insert((
                (&member.name).min(&peer.name),
                (&member.name).max(&peer.name),
            ));
        }
    }
    // One peer's word is no better than the member's own.
    let is_silent = |&(member, accusers): &(&Member, usize)| {
        accusers > 1
            && complaints(member).is_empty()
            && accusers + 1
                == ready()
                    .filter(|peer| peer.clique_id == member.clique_id)
                    .count()
    };
    Links {
        broken: pairs
            .into_iter()
            .map(|(one, other)| format!("between {one} and {other}"))
            .collect(),
        silent: accusers
            .into_values()
            .filter(is_silent)
            .map(|(member, _)| member.name.clone())
            .collect(),
    }
}

//! Finds devices for all of a pod's claims on one node, depth first.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;

use super::Nanos;
use super::allocation::{Allocation, Grant};
use super::claim::{ClaimSpec, Count, MOST_DEVICES, Request, covers};
use super::device::Reach;
use super::pool::{Pool, PoolDevice, PoolUse};
use super::selection::Verdicts;
use crate::model::node::Node;

/// The devices that the search on one node may try.
const MOST_TRIES: usize = 10_000;
/// Each request and each device is a stack frame.
const MOST_DEPTH: usize = 512;

/// Why a node has no devices for a pod. Where several apply, the last one says most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DeviceConflict {
    NoMatch,
    UnusablePool,
    Unsupported(&'static str),
    Tainted,
    InUse,
    Constraint,
    TooMany,
    TooHard,
    /// A claim is allocated already, for other nodes.
    OutOfReach,
    TooManyConsumers,
    /// A claim, or its template, does not exist.
    UnknownClaim,
}

/// What a node can reach.
pub struct Supply<'a> {
    pub node: &'a Node,
    pub pools: Vec<(&'a Pool, Rc<PoolUse>)>,
    pub verdicts: &'a dyn Fn(&Request) -> Option<&'a Verdicts>,
}

/// A device that would do for a request, if no other request took it.
struct Candidate<'a> {
    /// Indices into the supply's pools, and into that pool's devices.
    at: (usize, usize),
    device: &'a PoolDevice,
    consumed: Option<BTreeMap<String, Nanos>>,
}

/// One alternative of a request, with its candidates.
struct Choice<'a> {
    claim: usize,
    request: &'a Request,
    count: usize,
    candidates: Vec<Candidate<'a>>,
}

type Pick<'s, 'a> = (&'s Choice<'a>, &'s Candidate<'a>);

struct Search<'s, 'a> {
    supply: &'s Supply<'a>,
    claims: &'s [&'a ClaimSpec],
    requests: &'s [Vec<Choice<'a>>],
    picks: Vec<Pick<'s, 'a>>,
    tries: usize,
    conflict: DeviceConflict,
}

/// An allocation for each claim, and how many devices were looked at.
pub fn allocate<'a>(
    claims: &[&'a ClaimSpec],
    supply: &Supply<'a>,
) -> (Result<Vec<Allocation>, DeviceConflict>, usize) {
    let devices: usize = supply
        .pools
        .iter()
        .map(|(pool, _)| pool.devices.len())
        .sum();
    let (mut requests, mut looks, mut depth) = (Vec::new(), 0, 0);
    for (claim, spec) in claims.iter().enumerate() {
        for alternatives in &spec.requests {
            looks += alternatives.len() * (1 + devices);
            let (choices, conflicts): (Vec<_>, Vec<_>) = alternatives
                .iter()
                .map(|request| supply.choice(claim, request))
                .partition_result();
            let Some(most) = choices.iter().map(|choice: &Choice| choice.count).max() else {
                return (
                    Err(conflicts
                        .into_iter()
                        .max()
                        .unwrap_or(DeviceConflict::NoMatch)),
                    looks,
                );
            };
            depth += 1 + most;
            if depth > MOST_DEPTH {
                return (Err(DeviceConflict::TooHard), looks);
            }
            requests.push(choices);
        }
    }
    if are_too_few(&requests) {
        return (Err(DeviceConflict::InUse), looks);
    }
    let mut search = Search {
        supply,
        claims,
        requests: &requests,
        picks: Vec::new(),
        tries: 0,
        conflict: DeviceConflict::InUse,
    };
    let found = if search.serve(0) {
        Ok((0..claims.len())
            .map(|claim| search.allocation(claim))
            .collect())
    } else {
        Err(search.conflict)
    };
    (found, looks + search.tries * (1 + depth / 8))
}

/// Whether the requests that need devices to themselves want more than they have between them. The search would try
/// every combination before it found that out.
fn are_too_few(requests: &[Vec<Choice>]) -> bool {
    let is_exclusive = |choice: &Choice| {
        !choice.request.is_admin && choice.candidates.iter().all(|own| own.consumed.is_none())
    };
    let exclusive = requests
        .iter()
        .filter(|choices| choices.iter().all(is_exclusive));
    let least = exclusive
        .clone()
        .filter_map(|choices| choices.iter().map(|own| own.count).min());
    let candidates = exclusive.flatten().flat_map(|choice| &choice.candidates);
    requests.len() > 1 && least.sum::<usize>() > candidates.map(|own| own.at).unique().count()
}

impl<'a> Supply<'a> {
    fn choice(&self, claim: usize, request: &'a Request) -> Result<Choice<'a>, DeviceConflict> {
        let verdicts = (self.verdicts)(request).ok_or(DeviceConflict::NoMatch)?;
        let (mut candidates, mut obstacle, mut is_unknown) = (Vec::new(), None, false);
        for (at, (pool, _)) in self.pools.iter().enumerate() {
            is_unknown |= !pool.is_usable;
            for (index, device) in pool.devices.iter().enumerate() {
                if !device.device.reach.includes(self.node) {
                    continue;
                }
                is_unknown |= device.serial >= verdicts.end;
                if verdicts.matches.contains(device.serial) {
                    match self.candidate(request, (at, index)) {
                        Ok(candidate) => candidates.push(candidate),
                        Err(DeviceConflict::NoMatch) => {}
                        Err(conflict) => obstacle = obstacle.max(Some(conflict)),
                    }
                }
            }
        }
        let count = match (request.count, obstacle) {
            (Count::Exactly(count), _) => count,
            (Count::All, _) if is_unknown => return Err(DeviceConflict::UnusablePool),
            (Count::All, Some(conflict)) => return Err(conflict),
            (Count::All, None) => candidates.len().max(1),
        };
        if count > MOST_DEVICES {
            return Err(DeviceConflict::TooMany);
        }
        if candidates.len() < count {
            return Err(obstacle.unwrap_or(DeviceConflict::NoMatch));
        }
        // Devices that are ready at once come first.
        candidates.sort_by_key(|own| own.device.device.conditions.is_some());
        Ok(Choice {
            claim,
            request,
            count,
            candidates,
        })
    }

    /// For a device that passes the request's selectors.
    fn candidate(
        &self,
        request: &Request,
        at: (usize, usize),
    ) -> Result<Candidate<'a>, DeviceConflict> {
        let pool = self.pools[at.0].0;
        let device = &pool.devices[at.1];
        let traits = &device.device.traits;
        if !traits.offers(&request.capacity) {
            return Err(DeviceConflict::NoMatch);
        }
        let mut consumed = None;
        if traits.is_shareable {
            consumed = Some(
                traits
                    .consumed_by(&request.capacity)
                    .ok_or(DeviceConflict::NoMatch)?,
            );
        }
        if !pool.is_usable {
            return Err(DeviceConflict::UnusablePool);
        }
        if let Some(feature) = device.device.unsupported {
            return Err(DeviceConflict::Unsupported(feature));
        }
        if !device
            .taints
            .iter()
            .all(|taint| taint.is_tolerated(&request.tolerations))
        {
            return Err(DeviceConflict::Tainted);
        }
        let candidate = Candidate {
            at,
            device,
            consumed,
        };
        if self.has_room(request, &candidate, &[]) {
            Ok(candidate)
        } else {
            Err(DeviceConflict::InUse)
        }
    }

    /// Whether the device and the pool's counters have room for it, beside what is in use and what has been picked.
    /// As in kube-scheduler, administrative access may take a whole device that is in use, but overdraw nothing.
    fn has_room(&self, request: &Request, candidate: &Candidate, picks: &[Pick]) -> bool {
        let (pool, used) = &self.pools[candidate.at.0];
        let in_pool = picks
            .iter()
            .map(|(_, own)| *own)
            .filter(|own| own.at.0 == candidate.at.0);
        let mut own = used.of(candidate.at.1).cloned().unwrap_or_default();
        for earlier in in_pool.clone().filter(|earlier| earlier.at == candidate.at) {
            own.add(earlier.consumed.as_ref());
        }
        let is_share = candidate.consumed.is_some();
        let has_drawn = is_share && !own.is_idle();
        own.add(candidate.consumed.as_ref());
        if own.is_overdrawn(&candidate.device.device) && (is_share || !request.is_admin) {
            return false;
        }
        if has_drawn || candidate.device.draws.is_empty() {
            return true;
        }
        let new = in_pool
            .filter(|own| own.consumed.is_none() || used.of(own.at.1).is_none())
            .unique_by(|own| own.at);
        let draws = new
            .chain([candidate])
            .flat_map(|own| &own.device.draws)
            .collect_vec();
        candidate.device.draws.iter().all(|(counter, _)| {
            let of_counter = draws.iter().filter(|(own, _)| own == counter);
            of_counter.fold(0, |sum: Nanos, (_, own)| sum.saturating_add(*own))
                <= used.left(pool, *counter)
        })
    }
}

impl<'s, 'a> Search<'s, 'a> {
    /// Serves this request and all the later ones.
    fn serve(&mut self, request: usize) -> bool {
        let Some(choices) = self.requests.get(request) else {
            return true;
        };
        for choice in choices {
            if self.picks_of(choice.claim).count() + choice.count > MOST_DEVICES {
                self.conflict = self.conflict.max(DeviceConflict::TooMany);
            } else if self.pick(request, choice, 0..choice.candidates.len(), choice.count) {
                return true;
            }
        }
        false
    }

    /// Takes the devices in their order, so that no combination is tried twice.
    fn pick(
        &mut self,
        request: usize,
        choice: &'s Choice<'a>,
        among: Range<usize>,
        left: usize,
    ) -> bool {
        if left == 0 {
            return self.serve(request + 1);
        }
        for index in among.start..(among.end + 1).saturating_sub(left) {
            if self.tries == MOST_TRIES {
                self.conflict = DeviceConflict::TooHard;
                return false;
            }
            self.tries += 1;
            let pick = (choice, &choice.candidates[index]);
            if !self.is_free(pick) {
                continue;
            }
            if !self.keeps_the_constraints(pick) {
                self.conflict = self.conflict.max(DeviceConflict::Constraint);
                continue;
            }
            self.picks.push(pick);
            if self.pick(request, choice, index + 1..among.end, left - 1) {
                return true;
            }
            self.picks.pop();
        }
        false
    }

    fn picks_of(&self, claim: usize) -> impl Iterator<Item = &Pick<'s, 'a>> {
        self.picks.iter().filter(move |(own, _)| own.claim == claim)
    }

    fn is_free(&self, (choice, candidate): Pick) -> bool {
        // Not even administrative access gives one claim a whole device twice.
        let is_repeated = candidate.consumed.is_none()
            && self
                .picks_of(choice.claim)
                .any(|(_, own)| own.at == candidate.at);
        !is_repeated && self.supply.has_room(choice.request, candidate, &self.picks)
    }

    fn keeps_the_constraints(&self, (choice, candidate): Pick<'s, 'a>) -> bool {
        let constraints = self.claims[choice.claim].constraints.iter();
        let mut binding = constraints.filter(|own| covers(&own.requests, &choice.request.name));
        binding.all(|constraint| {
            let value = |own: &Candidate<'a>| {
                let driver = &self.supply.pools[own.at.0].0.key.driver;
                own.device
                    .device
                    .traits
                    .attribute(driver, &constraint.attribute)
            };
            let own = value(candidate);
            let mut peers = self
                .picks_of(choice.claim)
                .filter(|(peer, _)| covers(&constraint.requests, &peer.request.name));
            own.is_some() && peers.all(|(_, peer)| (value(peer) != own) == constraint.is_distinct)
        })
    }

    fn allocation(&self, claim: usize) -> Allocation {
        let (mut grants, mut reach) = (Vec::new(), Reach::All);
        for (choice, candidate) in self.picks_of(claim) {
            let device = &candidate.device.device;
            reach = if device.binds_to_node {
                Reach::Node(self.supply.node.name.as_str().into())
            } else {
                reach.and(&device.reach)
            };
            grants.push(Grant {
                request: choice.request.name.clone(),
                pool: self.supply.pools[candidate.at.0].0.key.clone(),
                device: Arc::clone(&device.name),
                is_admin: choice.request.is_admin,
                consumed: candidate.consumed.clone(),
                conditions: device.conditions.clone(),
            });
        }
        Allocation {
            grants,
            reach,
            time: None,
        }
    }
}

//! Finds devices for all of a pod's claims on one node, depth first.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;

use super::allocation::{Allocation, Grant};
use super::claim::{ClaimSpec, MOST_DEVICES, covers};
use super::device::Reach;
use super::supply::{Candidate, Choice, Pick, Supply};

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
    /// The most shares that a GPU gives to one claim.
    TooManyShares(u32),
    TooHard,
    /// A claim is allocated already, for other nodes.
    OutOfReach,
    /// A claim is allocated already, with a GPU that has failed or is cordoned.
    OutOfService,
    TooManyConsumers,
    /// A claim, or its template, does not exist.
    UnknownClaim,
}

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
    supply.prefer(&mut requests);
    let parents = supply.parents(&requests);
    if parents.is_empty() {
        let (found, tries) = search(claims, supply, &requests);
        return (found, looks + tries * (1 + depth / 8));
    }
    // A container reaches one MPS daemon, so a pod's shares are all on one GPU. It may also do with none.
    let mut conflict = DeviceConflict::InUse;
    for parent in parents.into_iter().map(Some).chain([None]) {
        let narrow = |choice: &Choice<'a>| match parent {
            Some(minor) => choice.with_shares_of(minor),
            None => choice.without_shares(),
        };
        let narrowed = requests
            .iter()
            .map(|choices| choices.iter().map(narrow).collect())
            .collect_vec();
        let (found, tries) = search(claims, supply, &narrowed);
        looks += devices + tries * (1 + depth / 8);
        match found {
            Ok(_) => return (found, looks),
            Err(own) => conflict = conflict.max(own),
        }
    }
    (Err(conflict), looks)
}

/// With how many devices it tried.
fn search<'a>(
    claims: &[&'a ClaimSpec],
    supply: &Supply<'a>,
    requests: &[Vec<Choice<'a>>],
) -> (Result<Vec<Allocation>, DeviceConflict>, usize) {
    if are_too_few(requests) {
        return (Err(DeviceConflict::InUse), 0);
    }
    let mut search = Search {
        supply,
        claims,
        requests,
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
    (found, search.tries)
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

impl<'s, 'a> Search<'s, 'a> {
    /// Serves this request and all the later ones.
    fn serve(&mut self, request: usize) -> bool {
        let Some(choices) = self.requests.get(request) else {
            return true;
        };
        for choice in choices {
            if let Some(excess) = self.excess(choice) {
                self.conflict = self.conflict.max(excess);
            } else if self.pick(request, choice, 0..choice.candidates.len(), choice.count) {
                return true;
            }
        }
        false
    }

    /// Why the claim could not have this choice's devices beside those that it has.
    fn excess(&self, choice: &Choice) -> Option<DeviceConflict> {
        let earlier = || self.picks_of(choice.claim);
        if earlier().count() + choice.count > MOST_DEVICES {
            return Some(DeviceConflict::TooMany);
        }
        let most = choice.candidates.first()?.parent()?.most_shares;
        let shares = earlier().filter(|(_, own)| own.parent().is_some()).count();
        (shares + choice.count > most as usize).then_some(DeviceConflict::TooManyShares(most))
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
        !is_repeated
            && candidate.fits_beside(&self.picks)
            && self.supply.has_room(choice.request, candidate, &self.picks)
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

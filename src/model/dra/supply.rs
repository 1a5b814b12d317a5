//! Which of a node's devices could serve a request, and in what order they are tried.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use itertools::Itertools;

use super::Nanos;
use super::allocate::DeviceConflict;
use super::claim::{Count, MOST_DEVICES, Request};
use super::own_gpus::{DeviceName, OwnGpu, Part, Usage};
use super::pool::{Pool, PoolDevice, PoolUse};
use super::selection::Verdicts;
use crate::api::mig::Slot;
use crate::model::mig::Room;
use crate::model::node::Node;

/// What a node can reach.
pub struct Supply<'a> {
    pub node: &'a Node,
    pub pools: Vec<(&'a Pool, Rc<PoolUse>)>,
    pub verdicts: &'a dyn Fn(&Request) -> Option<&'a Verdicts>,
    /// Empty unless the node's own agent offers GPUs to claims.
    pub own_gpus: &'a [OwnGpu],
    /// A sharing rule tells the agent to offer some, whether or not its status has them yet.
    pub expects_own_gpus: bool,
    pub preference: Preference<'a>,
    /// For a plan for later, when the slices have caught up with the pods that go.
    pub counts_withheld: bool,
}

/// Which of the agent's devices are tried first. Any others will do, if those do not.
#[derive(Clone, Copy)]
pub enum Preference<'a> {
    None,
    These(&'a [DeviceName]),
    /// Picks so many of these whole GPUs. Each is given by its `at`.
    Closest(&'a dyn Fn(&[usize], usize) -> Vec<usize>),
}

/// A device that would do for a request, if no other request took it.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    /// Indices into the supply's pools, and into that pool's devices.
    pub at: (usize, usize),
    pub device: &'a PoolDevice,
    pub consumed: Option<BTreeMap<String, Nanos>>,
    /// Set for one of the agent's own devices, unless the access is administrative.
    pub own: Option<(&'a OwnGpu, DeviceName)>,
}

impl<'a> Candidate<'a> {
    /// The GPU that it is a share of.
    pub fn parent(&self) -> Option<&'a OwnGpu> {
        let (gpu, name) = self.own?;
        name.is_share().then_some(gpu)
    }

    fn whole_gpu(&self) -> Option<&'a OwnGpu> {
        let (gpu, name) = self.own?;
        (name.part == Part::Whole).then_some(gpu)
    }

    /// For a MIG instance: its GPU's minor number and room, and its place.
    fn instance(&self) -> Option<(u32, &'a Room, Slot)> {
        let (gpu, name) = self.own?;
        Some((gpu.minor, gpu.room.as_ref()?, name.instance()?))
    }

    /// False for a MIG instance that its GPU cannot have together with those that are picked.
    pub fn fits_beside(&self, picks: &[Pick]) -> bool {
        let Some((minor, room, slot)) = self.instance() else {
            return true;
        };
        let mut room = room.clone();
        let picked = picks.iter().filter_map(|(_, own)| own.instance());
        for (.., earlier) in picked.filter(|(own, ..)| *own == minor) {
            room.take(earlier);
        }
        room.is_free(slot)
    }
}

/// Puts first the GPU on which an instance costs least, and there the cheapest place. A claim that wants its instances
/// on one GPU is then done with one before it tries the next.
fn order_instances(candidates: &mut [Candidate]) {
    let instances = candidates.iter().filter_map(Candidate::instance);
    let costs = instances.map(|(minor, room, slot)| (minor, (room.cost(slot), room.worth())));
    let least = costs.into_grouping_map().min();
    if !least.is_empty() {
        candidates.sort_by_cached_key(|own| {
            let (minor, room, slot) = own.instance()?;
            Some((least.get(&minor), minor, room.cost(slot), Reverse(slot)))
        });
    }
}

/// One alternative of a request, with its candidates.
#[derive(Clone)]
pub(super) struct Choice<'a> {
    pub claim: usize,
    pub request: &'a Request,
    pub count: usize,
    pub candidates: Vec<Candidate<'a>>,
}

impl<'a> Choice<'a> {
    fn whole_gpus(&self) -> impl Iterator<Item = &'a OwnGpu> {
        self.candidates.iter().filter_map(Candidate::whole_gpu)
    }

    /// Without the shares of other GPUs, and without that GPU as a whole.
    pub fn with_shares_of(&self, minor: u32) -> Self {
        let mut choice = self.clone();
        choice.candidates.retain(|candidate| {
            candidate
                .own
                .is_none_or(|(_, name)| name.is_share() == (name.minor == minor))
        });
        choice
    }

    pub fn without_shares(&self) -> Self {
        let mut choice = self.clone();
        choice.candidates.retain(|own| own.parent().is_none());
        choice
    }
}

pub(super) type Pick<'s, 'a> = (&'s Choice<'a>, &'s Candidate<'a>);

impl<'a> Supply<'a> {
    pub(super) fn choice(
        &self,
        claim: usize,
        request: &'a Request,
    ) -> Result<Choice<'a>, DeviceConflict> {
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
        order_instances(&mut candidates);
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
        if device.is_withheld && request.is_admin {
            return Err(DeviceConflict::NoMatch);
        }
        if device.is_withheld && !self.counts_withheld {
            return Err(DeviceConflict::InUse);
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
            own: self.own_device(request, pool, device)?,
        };
        if self.has_room(request, &candidate, &[]) {
            Ok(candidate)
        } else {
            Err(DeviceConflict::InUse)
        }
    }

    fn own_device(
        &self,
        request: &Request,
        pool: &Pool,
        device: &PoolDevice,
    ) -> Result<Option<(&'a OwnGpu, DeviceName)>, DeviceConflict> {
        let is_early = self.expects_own_gpus && device.is_from_agent;
        if (self.own_gpus.is_empty() && !is_early) || request.is_admin {
            return Ok(None);
        }
        let Some(name) = DeviceName::on(&self.node.name, &pool.key, &device.device.name) else {
            return Ok(None);
        };
        // The slice can trail the agent's status, or come before it. Only the status has the links and the limits.
        let mut gpus = self.own_gpus.iter();
        let gpu = gpus.find(|gpu| gpu.minor == name.minor && gpu.admits(name.part));
        let gpu = gpu.ok_or(DeviceConflict::InUse)?;
        if name.is_share() && request.count.least() > gpu.most_shares as usize {
            return Err(DeviceConflict::TooManyShares(gpu.most_shares));
        }
        Ok(Some((gpu, name)))
    }

    /// Moves the preferred devices to the front of each request's candidates.
    pub(super) fn prefer(&self, requests: &mut [Vec<Choice<'a>>]) {
        let preferred = match self.preference {
            Preference::None => return,
            Preference::These(names) => names.to_vec(),
            Preference::Closest(choose) => {
                let firsts = requests.iter().filter_map(|choices| choices.first());
                let firsts = firsts.filter(|choice| choice.whole_gpus().next().is_some());
                let gpus = firsts
                    .clone()
                    .flat_map(Choice::whole_gpus)
                    .unique_by(|gpu| gpu.at)
                    .collect_vec();
                let chosen = choose(
                    &gpus.iter().map(|gpu| gpu.at).collect_vec(),
                    firsts.map(|choice| choice.count).sum(),
                );
                let chosen = gpus.iter().filter(|gpu| chosen.contains(&gpu.at));
                chosen
                    .map(|gpu| DeviceName {
                        minor: gpu.minor,
                        part: Part::Whole,
                    })
                    .collect()
            }
        };
        for choice in requests.iter_mut().flatten() {
            choice.candidates.sort_by_key(|candidate| {
                candidate
                    .own
                    .is_none_or(|(_, name)| !preferred.contains(&name))
            });
        }
    }

    /// The GPUs whose shares are among the candidates. The tightest fit leaves the emptiest for the largest claims.
    pub(super) fn parents(&self, requests: &[Vec<Choice<'a>>]) -> Vec<u32> {
        let candidates = requests.iter().flatten().flat_map(|own| &own.candidates);
        let shares = candidates.filter(|own| own.parent().is_some());
        let free = shares
            .unique_by(|own| own.at)
            .filter_map(Candidate::parent)
            .counts_by(|gpu| gpu.minor);
        let is_planned = |gpu: &OwnGpu| matches!(self.preference, Preference::These(names) if names.iter().any(|own| own.minor == gpu.minor));
        let parents = self
            .own_gpus
            .iter()
            .filter(|gpu| free.contains_key(&gpu.minor));
        parents
            .sorted_by_key(|gpu| (!is_planned(gpu), gpu.usage == Usage::Idle, free[&gpu.minor]))
            .map(|gpu| gpu.minor)
            .collect()
    }

    /// Whether the device and the pool's counters have room for it, beside what is in use and what has been picked.
    /// As in kube-scheduler, administrative access may take a whole device that is in use, but overdraw nothing.
    pub(super) fn has_room(
        &self,
        request: &Request,
        candidate: &Candidate,
        picks: &[Pick],
    ) -> bool {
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

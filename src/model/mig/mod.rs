//! Where MIG instances go on a node's GPUs. The scheduler and the agent both ask here.

pub mod layout;
pub mod node;
#[cfg(test)]
pub mod tests;

use std::cmp::Reverse;
use std::sync::Arc;

use itertools::Itertools;

use crate::api::mig::{Profile, Slot, profile_of};

/// The places that a search may try in vain on one GPU, which is enough to find any layout that there is.
const SPARE_TRIES_ON_A_GPU: usize = 2000;
/// The same on several. The scheduler repeats that search on node after node.
const SPARE_TRIES: usize = 48;
/// More instances than any node has. It bounds what a request can cost.
const MOST_INSTANCES: u64 = 256;

/// What is left of one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Room {
    /// With only the starts that may be used.
    profiles: Arc<[Profile]>,
    /// A bit for each memory slice.
    occupied: u64,
    /// In order.
    taken: Vec<Slot>,
}

/// A bit for each memory slice that such an instance covers.
fn span(profile: &Profile, start: u32) -> u64 {
    let ones = !u64::MAX.unbounded_shl(profile.memory_slices);
    ones.unbounded_shl(start)
}

pub fn overlap(profiles: &[Profile], a: Slot, b: Slot) -> bool {
    let [a, b] =
        [a, b].map(|slot| profile_of(profiles, slot).map_or(0, |own| span(own, slot.start)));
    a & b != 0
}

impl Room {
    pub fn new(profiles: &[Profile], is_open: impl Fn(Slot) -> bool) -> Self {
        let narrowed = |profile: &Profile| {
            let open = profile.slots().filter(|slot| is_open(*slot));
            Profile {
                starts: open.map(|slot| slot.start).collect(),
                ..profile.clone()
            }
        };
        Self {
            profiles: profiles.iter().map(narrowed).collect(),
            occupied: 0,
            taken: Vec::new(),
        }
    }

    pub fn profiles(&self) -> &[Profile] {
        &self.profiles
    }

    pub fn named(&self, resource: &str) -> Option<&Profile> {
        self.profiles.iter().find(|own| own.resource == resource)
    }

    /// How many more instances of the profile its own limit allows.
    fn allowance(&self, profile: &Profile) -> usize {
        let alike = self.taken.iter().filter(|own| own.profile == profile.id);
        (profile.most as usize).saturating_sub(alike.count())
    }

    fn free_slots<'a>(&self, profile: &'a Profile) -> impl Iterator<Item = Slot> + use<'a> {
        let (occupied, is_allowed) = (self.occupied, self.allowance(profile) > 0);
        let slots = profile.slots();
        slots.filter(move |slot| is_allowed && span(profile, slot.start) & occupied == 0)
    }

    pub fn is_free(&self, slot: Slot) -> bool {
        profile_of(&self.profiles, slot).is_some_and(|own| self.free_slots(own).contains(&slot))
    }

    /// How many more instances of the profile fit.
    pub fn count(&self, profile: &Profile) -> u64 {
        self.free_slots(profile)
            .take(self.allowance(profile))
            .count() as u64
    }

    /// Taking a slot again changes nothing.
    pub fn take(&mut self, slot: Slot) {
        let profile = profile_of(&self.profiles, slot);
        if let (Some(profile), Err(at)) = (profile, self.taken.binary_search(&slot)) {
            self.occupied |= span(profile, slot.start);
            self.taken.insert(at, slot);
        }
    }

    /// False, and nothing is taken, unless the slot is free.
    pub fn try_take(&mut self, slot: Slot) -> bool {
        let is_free = self.is_free(slot);
        if is_free {
            self.take(slot);
        }
        is_free
    }

    pub fn close(&mut self) {
        self.occupied = u64::MAX;
    }

    /// The compute slices that each size of instance could still use, added up over the sizes. A place where only small
    /// ones can go counts once, and one that a large profile needs counts for all of that profile's slices again.
    /// Of the profiles of one size only the roomiest counts, or the variants of the smallest would outweigh the rest.
    pub fn worth(&self) -> u64 {
        let mut by_size = [0; 16];
        for own in self.profiles.iter() {
            if let Some(most) = by_size.get_mut(own.compute_slices as usize) {
                *most = (self.count(own) * u64::from(own.compute_slices)).max(*most);
            }
        }
        by_size.iter().sum()
    }

    /// How much of its worth the GPU would lose to this instance.
    pub fn cost(&self, slot: Slot) -> u64 {
        let mut after = self.clone();
        after.take(slot);
        self.worth() - after.worth()
    }
}

/// A GPU in MIG mode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MigGpu {
    pub id: String,
    pub room: Room,
}

/// How many more instances of this resource the GPUs have room for.
pub fn count(gpus: &[MigGpu], resource: &str) -> u64 {
    let of_gpu = |gpu: &MigGpu| Some(gpu.room.count(gpu.room.named(resource)?));
    gpus.iter().filter_map(of_gpu).sum()
}

/// An instance with its resource and the index of its GPU.
pub type Pick<'a> = (&'a str, usize, Slot);

/// Finds a place for so many instances of each resource, and takes the room. The largest go first, each where it
/// costs least. Nothing is taken unless all fit.
pub fn place<'a>(wanted: &[(&'a str, u64)], gpus: &mut [MigGpu]) -> Option<Vec<Pick<'a>>> {
    if wanted.iter().any(|(_, number)| *number > MOST_INSTANCES) {
        return None;
    }
    let size = |resource: &str| {
        let profile = gpus.iter().find_map(|gpu| gpu.room.named(resource))?;
        Some((profile.memory_slices, profile.compute_slices))
    };
    let in_order = wanted.iter().sorted_by_key(|(name, _)| Reverse(size(name)));
    let each = in_order.flat_map(|&(resource, number)| (0..number).map(move |_| resource));
    let (each, mut picks) = (each.collect_vec(), Vec::new());
    let mut tries = each.len()
        + if gpus.len() == 1 {
            SPARE_TRIES_ON_A_GPU
        } else {
            SPARE_TRIES
        };
    search(&each, gpus, &mut picks, &mut tries).then_some(picks)
}

fn search<'a>(
    wanted: &[&'a str],
    gpus: &mut [MigGpu],
    picks: &mut Vec<Pick<'a>>,
    tries: &mut usize,
) -> bool {
    let Some((&resource, rest)) = wanted.split_first() else {
        return true;
    };
    let mut amounts = wanted.iter().dedup_with_count();
    if amounts.any(|(number, name)| count(gpus, name) < number as u64) || lacks_slices(wanted, gpus)
    {
        return false;
    }
    for (at, slot) in candidates(gpus, resource) {
        let Some(left) = tries.checked_sub(1) else {
            return false;
        };
        *tries = left;
        let before = gpus[at].room.clone();
        gpus[at].room.take(slot);
        picks.push((resource, at, slot));
        if search(rest, gpus, picks, tries) {
            return true;
        }
        picks.pop();
        gpus[at].room = before;
    }
    false
}

/// Whether the instances need more memory slices than all their free places cover. The same goes for the slices that have
/// cores, of which a `3g` covers three in one of its places, and four in the other.
fn lacks_slices(wanted: &[&str], gpus: &[MigGpu]) -> bool {
    let profiles = gpus.iter().flat_map(|gpu| gpu.room.profiles());
    let with_cores =
        !u64::MAX.unbounded_shl(profiles.map(|own| own.compute_slices).max().unwrap_or(0));
    [u64::MAX, with_cores].into_iter().any(|counted| {
        let (mut needed, mut covered) = (0, vec![0_u64; gpus.len()]);
        for (number, resource) in wanted.iter().dedup_with_count() {
            let mut least = u64::BITS;
            for (MigGpu { room, .. }, covered) in gpus.iter().zip(&mut covered) {
                let Some(profile) = room.named(resource) else {
                    continue;
                };
                for slot in room.free_slots(profile) {
                    let slices = span(profile, slot.start) & counted;
                    (least, *covered) = (least.min(slices.count_ones()), *covered | slices);
                }
            }
            needed += number as u64 * u64::from(least);
        }
        needed > covered.iter().map(|own| u64::from(own.count_ones())).sum()
    })
}

/// The best first: by cost, and then the fullest GPU. Of GPUs that are alike, only the first is worth a try.
fn candidates(gpus: &[MigGpu], resource: &str) -> Vec<(usize, Slot)> {
    let mut found = Vec::new();
    for (at, MigGpu { room, .. }) in gpus.iter().enumerate() {
        let is_new = gpus[..at].iter().all(|earlier| earlier.room != *room);
        if let Some(profile) = room.named(resource).filter(|_| is_new) {
            let slots = room.free_slots(profile);
            found.extend(slots.map(|slot| (room.cost(slot), room.worth(), at, Reverse(slot))));
        }
    }
    found.sort_unstable();
    found
        .into_iter()
        .map(|(.., at, slot)| (at, slot.0))
        .collect()
}

//! What Oarlock is compared with. Each pod takes the first free place of its profile, on the first GPU that has one.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Scheduler, Task, profiles};

/// A profile's index, and a start.
pub type Place = (usize, u32);

fn span((profile, start): Place) -> u32 {
    profiles()[profile].span(start)
}

fn all_places() -> Vec<Place> {
    let each = profiles().iter().enumerate();
    each.flat_map(|(at, own)| own.starts.iter().map(move |start| (at, *start)))
        .collect()
}

/// Every legal layout to which no instance can be added.
pub fn layouts() -> Vec<Vec<Place>> {
    let is_free =
        |layout: &[Place], place: Place| layout.iter().all(|own| span(*own) & span(place) == 0);
    let mut layouts = vec![Vec::new()];
    for place in all_places() {
        let with_room = layouts.iter().filter(|layout| is_free(layout, place));
        let longer: Vec<_> = with_room
            .map(|layout| [&layout[..], &[place]].concat())
            .collect();
        layouts.extend(longer);
    }
    layouts.retain(|layout| {
        all_places()
            .into_iter()
            .all(|place| !is_free(layout, place))
    });
    layouts
}

pub struct Model {
    /// Those that each GPU offers.
    places: Vec<Place>,
    /// For each GPU, a bit for each memory slice.
    occupied: Vec<u32>,
    /// Each pod with its profile.
    waiting: BTreeMap<usize, usize>,
    running: BTreeMap<usize, (usize, Place)>,
}

impl Model {
    pub fn fixed(gpus: usize, layout: &[Place]) -> Self {
        Self {
            places: layout.into(),
            occupied: vec![0; gpus],
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
        }
    }

    pub fn first_fit(gpus: usize) -> Self {
        Self::fixed(gpus, &all_places())
    }

    fn free_place(&self, profile: usize) -> Option<(usize, Place)> {
        self.occupied
            .iter()
            .enumerate()
            .find_map(|(gpu, occupied)| {
                let mut places = self.places.iter().copied();
                Some((
                    gpu,
                    places.find(|own| own.0 == profile && span(*own) & occupied == 0)?,
                ))
            })
    }
}

impl Scheduler for Model {
    fn submit(&mut self, pod: usize, task: Task) -> Result<()> {
        self.waiting.insert(pod, task.profile);
        Ok(())
    }

    fn remove(&mut self, pod: usize) -> Result<()> {
        self.waiting.remove(&pod);
        if let Some((gpu, place)) = self.running.remove(&pod) {
            self.occupied[gpu] &= !span(place);
        }
        Ok(())
    }

    fn start(&mut self, _now: i64) -> Result<Vec<usize>> {
        let mut started = Vec::new();
        for (pod, profile) in self.waiting.clone() {
            if let Some((gpu, place)) = self.free_place(profile) {
                self.occupied[gpu] |= span(place);
                self.running.insert(pod, (gpu, place));
                self.waiting.remove(&pod);
                started.push(pod);
            }
        }
        Ok(started)
    }
}

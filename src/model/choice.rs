//! Which whole devices a container gets.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::topology::{self, Closeness, Position};

/// Up to this many sets are all scored, which covers every request on a node of 18 devices.
const EXACT_LIMIT: u64 = 50_000;

/// Greater is better, field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    links: usize,
    numa_nodes: Reverse<usize>,
    paths: usize,
    empty_numa_nodes_opened: Reverse<usize>,
    /// Links to the devices that stay free: the fewer are cut, the better the next choice can be.
    links_cut: Reverse<usize>,
    free_left_beside: Reverse<usize>,
    first: Reverse<Vec<usize>>,
}

struct Scorer<'a> {
    devices: &'a [&'a Position],
    closeness: Vec<Vec<Closeness>>,
    free: &'a [usize],
}

/// Picks `size` of `devices` from `free`, with all of `must`, as sorted indices. `None` when there is no such set.
pub fn choose(
    devices: &[&Position],
    free: &[usize],
    must: &[usize],
    size: usize,
) -> Option<Vec<usize>> {
    let must: BTreeSet<usize> = must.iter().copied().collect();
    let free: Vec<usize> = free
        .iter()
        .copied()
        .collect::<BTreeSet<_>>()
        .difference(&must)
        .copied()
        .collect();
    let more = size
        .checked_sub(must.len())
        .filter(|more| *more <= free.len())?;
    if must
        .iter()
        .chain(&free)
        .any(|&device| device >= devices.len())
    {
        return None;
    }
    let scorer = Scorer {
        devices,
        closeness: topology::matrix(devices),
        free: &free,
    };
    let must: Vec<usize> = must.into_iter().collect();
    let best = if combinations(free.len(), more) <= EXACT_LIMIT {
        scorer.best_completion(&mut must.clone(), &free, more)
    } else {
        // The partitions of one GPU are alike, so one of them will do.
        free.iter()
            .unique_by(|&&seed| devices[seed].hive.map(|_| &devices[seed].pci).ok_or(seed))
            .map(|&seed| scorer.grow([&must[..], &[seed]].concat(), size))
            .max()
    };
    best.map(|score| score.first.0)
}

pub fn combinations(of: usize, take: usize) -> u64 {
    let (of, take) = (of as u64, take.min(of - take) as u64);
    (0..take)
        .try_fold(1_u64, |ways, step| {
            Some(ways.checked_mul(of - step)? / (step + 1))
        })
        .unwrap_or(u64::MAX)
}

impl Scorer<'_> {
    fn best_completion(&self, set: &mut Vec<usize>, from: &[usize], more: usize) -> Option<Score> {
        if more == 0 {
            return Some(self.score(set));
        }
        let with = |at: usize| {
            set.push(from[at]);
            let best = self.best_completion(set, &from[at + 1..], more - 1);
            set.pop();
            best
        };
        (0..=from.len().checked_sub(more)?).filter_map(with).max()
    }

    fn grow(&self, mut set: Vec<usize>, size: usize) -> Score {
        while set.len() < size {
            let options = self.free.iter().filter(|device| !set.contains(device));
            // Of GPUs that are linked alike, the next is the one whose partitions cover the most that is still needed.
            let rank = |&device: &usize| {
                let (score, own) = (
                    self.score(&[&set[..], &[device]].concat()),
                    self.devices[device],
                );
                let siblings = self
                    .free
                    .iter()
                    .filter(|other| own.hive.is_some() && self.devices[**other].pci == own.pci);
                (score.links, siblings.count().min(size - set.len()), score)
            };
            let Some((.., best)) = options.map(rank).max() else {
                break;
            };
            set = best.first.0;
        }
        self.score(&set)
    }

    fn score(&self, set: &[usize]) -> Score {
        let mut set = set.to_vec();
        set.sort_unstable();
        let pairs = || {
            set.iter()
                .enumerate()
                .flat_map(|(at, &a)| set[at + 1..].iter().map(move |&b| self.closeness[a][b]))
        };
        let left = || {
            self.free
                .iter()
                .copied()
                .filter(|device| !set.contains(device))
        };
        let numa = |device: usize| self.devices[device].numa;
        let spanned: BTreeSet<_> = set.iter().map(|&device| numa(device)).collect();
        let is_empty = |node: &&Option<u32>| {
            (0..self.devices.len()).all(|d| numa(d) != **node || self.free.contains(&d))
        };
        Score {
            links: pairs().map(|pair| pair.links).sum(),
            numa_nodes: Reverse(spanned.len()),
            paths: pairs().map(|pair| pair.path as usize).sum(),
            empty_numa_nodes_opened: Reverse(spanned.iter().filter(is_empty).count()),
            links_cut: Reverse(
                left()
                    .flat_map(|out| set.iter().map(move |&a| self.closeness[a][out].links))
                    .sum(),
            ),
            free_left_beside: Reverse(
                left()
                    .filter(|&device| spanned.contains(&numa(device)))
                    .count(),
            ),
            first: Reverse(set.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn node(size: u32, describe: impl Fn(u32) -> Position) -> Vec<Position> {
        (0..size)
            .map(|index| Position {
                pci: format!("d{index}"),
                ..describe(index)
            })
            .collect()
    }

    fn pick(
        devices: &[Position],
        free: &[usize],
        must: &[usize],
        size: usize,
    ) -> Option<Vec<usize>> {
        choose(&devices.iter().collect::<Vec<_>>(), free, must, size)
    }

    fn two_sockets() -> Vec<Position> {
        node(8, |index| Position {
            numa: Some(index / 4),
            ..Position::default()
        })
    }

    #[test]
    fn a_partly_used_numa_node_fills_before_an_empty_one_opens() {
        assert_eq!(
            pick(&two_sockets(), &[0, 1, 2, 3, 5, 6, 7], &[], 2),
            Some(vec![5, 6])
        );
    }

    #[test]
    fn an_empty_numa_node_opens_rather_than_spanning_two() {
        assert_eq!(
            pick(&two_sockets(), &[2, 3, 4, 5, 6, 7], &[], 3),
            Some(vec![4, 5, 6])
        );
    }

    #[test]
    fn nvlink_outweighs_numa() {
        let mut devices = two_sockets();
        (devices[1].nvlinks, devices[6].nvlinks) = (vec!["d6".into()], vec!["d1".into()]);
        assert_eq!(pick(&devices, &[0, 1, 2, 6], &[], 2), Some(vec![1, 6]));
    }

    #[test]
    fn partitions_come_from_the_fewest_gpus() {
        let partition = |at: u32| Position {
            pci: (at / 8).to_string(),
            numa: Some(at / 32),
            hive: Some(1),
            ..Position::default()
        };
        let all: Vec<_> = (0..64).map(partition).collect();
        let free: Vec<_> = (0..64)
            .filter(|at| at % 8 < [8, 8, 1, 1, 7, 1, 1, 1][at / 8])
            .collect();
        let chosen = choose(&all.iter().collect::<Vec<_>>(), &free, &[], 16);
        assert_eq!(chosen, Some((0..16).collect()));
    }

    #[test]
    fn gaudi_cards_come_in_their_module_sets() {
        let modules = [6, 2, 7, 0, 4, 3, 1, 5];
        let devices = node(8, |index| Position {
            module: Some(modules[index as usize]),
            ..Position::default()
        });
        assert_eq!(pick(&devices, &[1, 2, 3, 4, 5], &[], 2), Some(vec![1, 5]));
        assert_eq!(
            pick(&devices, &[0, 1, 2, 3, 4, 5, 7], &[], 4),
            Some(vec![0, 2, 4, 7])
        );
        // One card comes from the pair that is broken already.
        assert_eq!(
            pick(&devices, &[0, 1, 2, 3, 4, 5, 7], &[], 1),
            Some(vec![3])
        );
    }

    #[test]
    fn a_request_that_cannot_be_met_has_no_answer() {
        let devices = two_sockets();
        assert_eq!(
            [
                pick(&devices, &[0], &[], 2),
                pick(&devices, &[0, 1], &[0, 1], 1),
                pick(&devices, &[9], &[], 1)
            ],
            [None, None, None]
        );
    }

    #[test]
    fn a_node_too_large_to_search_still_gets_one_numa_node() {
        let devices = node(24, |index| Position {
            numa: Some(index % 3),
            ..Position::default()
        });
        assert_eq!(
            pick(&devices, &(1..24).collect::<Vec<_>>(), &[], 8),
            Some((1..24).step_by(3).collect())
        );
    }

    proptest! {
        #[test]
        fn no_set_is_better_than_the_choice(
            places in prop::collection::vec((0..3_u32, 0..2_u32), 8),
            wires in prop::collection::vec((0..8_usize, 0..8_usize), 0..10),
            free_mask: u8, must_mask: u8, size in 1..=8_u32,
        ) {
            let must_mask = must_mask & must_mask >> 1 & free_mask;
            let members = |mask: u8| (0..8).filter(|bit| mask >> bit & 1 == 1).collect::<Vec<usize>>();
            let mut devices = node(8, |index| {
                let (numa, switch) = places[index as usize];
                let bridges = vec![format!("host{numa}"), format!("port{switch}"), "up".into(), format!("down{index}")];
                Position { numa: Some(numa), bridges, ..Position::default() }
            });
            for &(a, b) in wires.iter().filter(|(a, b)| a != b) {
                devices[a].nvlinks.push(format!("d{b}"));
                devices[b].nvlinks.push(format!("d{a}"));
            }
            // The goals in order, worked out from the generated facts and not from the product's matrix.
            let score = |set: &[usize]| {
                let links = wires.iter().filter(|(a, b)| a != b && set.contains(a) && set.contains(b)).count();
                let nodes: BTreeSet<u32> = set.iter().map(|&d| places[d].0).collect();
                let path = |a: usize, b: usize| if places[a] == places[b] { 4 } else if places[a].0 == places[b].0 { 2 } else { 0 };
                let paths: usize = set.iter().flat_map(|&a| set.iter().filter(move |&&b| b > a).map(move |&b| path(a, b))).sum();
                let unused = members(free_mask & !must_mask);
                let opened = nodes.iter().filter(|&&n| (0..8).all(|d| places[d].0 != n || unused.contains(&d))).count();
                (links, Reverse(nodes.len()), paths, Reverse(opened))
            };
            let allowed = |mask: &u8| mask.count_ones() == size && mask & !free_mask == 0 && mask & must_mask == must_mask;
            let sets: Vec<_> = (0..=u8::MAX).filter(allowed).map(members).collect();
            let chosen = pick(&devices, &members(free_mask), &members(must_mask), size as usize);
            prop_assert_eq!(chosen.as_deref().map(score), sets.iter().map(|set| score(set)).max());
            prop_assert!(chosen.as_ref().is_none_or(|chosen| sets.contains(chosen)));
            let backwards: Vec<_> = members(free_mask).into_iter().rev().collect();
            prop_assert_eq!(chosen, pick(&devices, &backwards, &members(must_mask), size as usize));
        }
    }
}

//! Whole GPUs on a node where some can also be taken in shares, or by claims. There the scheduler must say which ones a pod gets,
//! or two pods on their way could take one GPU in its two forms.

use itertools::Itertools;

use super::choice;
use super::topology::Position;

/// No machine has more. A status that says otherwise must not cost the scheduler a long search.
pub const MOST_GPUS_COMPARED: usize = 32;

/// A GPU that can be taken whole now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Whole {
    pub gpu: String,
    /// Where it is among the node's positions.
    pub at: usize,
    /// It could be taken in shares instead, or by a claim.
    pub has_other_uses: bool,
}

/// The sets of GPUs that spend as few on-demand ones as can be.
pub struct Candidates<'a> {
    taken: Vec<&'a Whole>,
    open: Vec<&'a Whole>,
    /// How many of the open ones are needed.
    more: usize,
}

impl<'a> Candidates<'a> {
    /// `None` when too few are free.
    pub fn new(free: impl Iterator<Item = &'a Whole>, count: usize) -> Option<Self> {
        let (on_demand, fixed): (Vec<&Whole>, Vec<_>) =
            free.partition(|whole| whole.has_other_uses);
        let (taken, open) = if fixed.len() >= count {
            (Vec::new(), fixed)
        } else {
            (fixed, on_demand)
        };
        let more = count - taken.len();
        (more <= open.len()).then_some(Self { taken, open, more })
    }

    /// The set with the lowest indices, which takes no search.
    pub fn first(&self) -> String {
        let chosen = self.taken.iter().chain(&self.open[..self.more]);
        chosen.map(|whole| &whole.gpu).join("+")
    }

    /// Whether these GPUs, as an assignment names them, are one of the sets.
    pub fn include(&self, assigned: &str) -> bool {
        let is_named = |whole: &&&Whole| assigned.split('+').any(|gpu| gpu == whole.gpu);
        assigned.split('+').count() == self.taken.len() + self.more
            && self.taken.iter().filter(is_named).count() == self.taken.len()
            && self.open.iter().filter(is_named).count() == self.more
    }

    /// How many sets there are.
    pub fn count(&self) -> u64 {
        choice::combinations(self.open.len(), self.more)
    }

    /// The set that the agent would choose.
    pub fn closest(&self, positions: &[Position]) -> Option<String> {
        if positions.len() > MOST_GPUS_COMPARED {
            return None;
        }
        let places = |wholes: &[&Whole]| wholes.iter().map(|whole| whole.at).collect_vec();
        let chosen = choice::choose(
            &positions.iter().collect_vec(),
            &places(&self.open),
            &places(&self.taken),
            self.taken.len() + self.more,
        )?;
        let all = self.taken.iter().chain(&self.open);
        let chosen = all.filter(|whole| chosen.contains(&whole.at));
        Some(chosen.map(|whole| &whole.gpu).join("+"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_gpus_go_first_and_then_the_fullest_numa_node_that_is_enough() {
        let positions = [0, 0, 0, 1, 1, 2].map(|numa| Position {
            numa: Some(numa),
            ..Position::default()
        });
        let whole = |(at, gpu): (usize, char)| Whole {
            gpu: gpu.into(),
            at,
            has_other_uses: gpu != 'f',
        };
        let gpus = "abcdef".chars().enumerate().map(whole).collect_vec();
        let take =
            |from: usize, count| Candidates::new(gpus[..from].iter(), count)?.closest(&positions);
        assert_eq!(
            [take(6, 1), take(6, 3), take(5, 2), take(5, 4), take(5, 6)],
            [
                Some("f".into()),
                Some("f+d+e".into()),
                Some("d+e".into()),
                Some("a+b+c+d".into()),
                None
            ]
        );
        let three = Candidates::new(gpus.iter(), 3).unwrap();
        assert_eq!((&*three.first(), three.count()), ("f+a+b", 10));
        assert_eq!(
            ["f+d+e", "a+b+c", "f+a", "f+a+z"].map(|assigned| three.include(assigned)),
            [true, false, false, false]
        );
    }
}

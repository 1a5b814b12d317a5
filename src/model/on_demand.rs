//! Whole GPUs on a node where some can also be taken in shares. There the scheduler must say which ones a pod gets,
//! or two pods on their way could take one GPU in its two forms.

use itertools::Itertools;

use super::choice;
use super::topology::Position;

/// No machine has more. A status that says otherwise must not cost the scheduler a long search.
const MOST_GPUS_COMPARED: usize = 32;

/// A GPU that can be taken whole now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Whole {
    pub gpu: String,
    /// Where it is among the node's positions.
    pub at: usize,
    pub on_demand: bool,
}

/// Spends as few on-demand GPUs as it can, and within that chooses as the agent does.
pub fn choose<'a>(
    positions: &[Position],
    free: &[&'a Whole],
    count: usize,
) -> Option<Vec<&'a str>> {
    let (on_demand, fixed): (Vec<&Whole>, Vec<_>) = free.iter().partition(|whole| whole.on_demand);
    let places = |wholes: &[&Whole]| wholes.iter().map(|whole| whole.at).collect_vec();
    let (must, open) = if fixed.len() >= count {
        (Vec::new(), places(&fixed))
    } else {
        (places(&fixed), places(&on_demand))
    };
    let chosen = if positions.len() <= MOST_GPUS_COMPARED {
        choice::choose(&positions.iter().collect_vec(), &open, &must, count)?
    } else {
        [must, open].concat().get(..count)?.to_vec()
    };
    let wholes = free.iter().filter(|whole| chosen.contains(&whole.at));
    Some(wholes.map(|whole| whole.gpu.as_str()).collect())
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
            on_demand: gpu != 'f',
        };
        let gpus = "abcdef".chars().enumerate().map(whole).collect_vec();
        let take = |from: usize, count| {
            choose(&positions, &gpus[..from].iter().collect_vec(), count)
                .map(|chosen| chosen.concat())
        };
        assert_eq!(
            [take(6, 1), take(6, 3), take(5, 2), take(5, 4), take(5, 6)],
            [
                Some("f".into()),
                Some("def".into()),
                Some("de".into()),
                Some("abcd".into()),
                None
            ]
        );
    }
}

//! Whole GPUs on a node where some can also be taken in shares. There the scheduler must say which ones a pod gets,
//! or two pods on their way could take one GPU in its two forms.

use std::collections::BTreeMap;

/// A GPU that can be taken whole now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Whole {
    pub gpu: String,
    pub numa: Option<u32>,
    pub on_demand: bool,
}

/// Spends as few on-demand GPUs as it can. Within that it takes the fullest NUMA node that holds them all, or else
/// spans as few as it can. `free` is in the order of the indices, in which linked GPUs are neighbours.
pub fn choose(mut free: Vec<&Whole>, count: usize) -> Option<Vec<&str>> {
    let fixed = free.iter().filter(|whole| !whole.on_demand).count();
    free.retain(|whole| fixed < count || !whole.on_demand);
    let mut beside: BTreeMap<Option<u32>, usize> = BTreeMap::new();
    for whole in &free {
        *beside.entry(whole.numa).or_default() += 1;
    }
    free.sort_by_key(|whole| {
        (
            whole.on_demand,
            beside[&whole.numa] < count,
            beside[&whole.numa].abs_diff(count),
            whole.numa,
        )
    });
    Some(free.get(..count)?.iter().map(|whole| &*whole.gpu).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_gpus_go_first_and_then_the_fullest_numa_node_that_is_enough() {
        let gpus = [
            ("a", 0, true),
            ("b", 0, true),
            ("c", 0, true),
            ("d", 1, true),
            ("e", 1, true),
            ("f", 2, false),
        ];
        let gpus = gpus.map(|(gpu, numa, on_demand)| Whole {
            gpu: gpu.into(),
            numa: Some(numa),
            on_demand,
        });
        let take = |from: usize, count| {
            choose(gpus[..from].iter().collect(), count).map(|chosen| chosen.concat())
        };
        assert_eq!(
            [take(6, 1), take(5, 2), take(5, 4), take(5, 6)],
            [
                Some("f".into()),
                Some("de".into()),
                Some("abcd".into()),
                None
            ]
        );
    }
}

//! A GPU's counts of uncorrectable errors.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use crate::timers;
use crate::vendors::sysfs;

/// Reading them asks the GPU, so its partitions share one of these.
#[derive(Default)]
pub struct Errors {
    /// By the file of each hardware block.
    counts: BTreeMap<String, u64>,
    read_at: Option<Instant>,
    rose_at: Option<Instant>,
}

impl Errors {
    /// When a count rose, if that was so lately that some partition's thread may not have heard of it.
    pub fn recent_rise(&mut self, gpu: &Path) -> Option<Instant> {
        if self
            .read_at
            .is_none_or(|at| at.elapsed() >= timers::DEVICE_SCAN.get())
        {
            let has_risen = self.follow(read(&gpu.join("ras")));
            self.read_at = Some(Instant::now());
            self.rose_at = self.read_at.filter(|_| has_risen).or(self.rose_at);
        }
        self.rose_at
            .filter(|at| at.elapsed() < timers::DEVICE_MEASURE.get())
    }

    /// True for a rise. A count that could not be read keeps its last value, and one that fell has begun again.
    fn follow(&mut self, now: BTreeMap<String, u64>) -> bool {
        let has_risen = now
            .iter()
            .any(|(block, count)| self.counts.get(block).is_some_and(|before| count > before));
        self.counts.extend(now);
        has_risen
    }
}

fn read(folder: &Path) -> BTreeMap<String, u64> {
    let count = |name: String| {
        let text = sysfs::read(&folder.join(&name)).ok()?;
        let count = text.lines().find_map(|line| line.strip_prefix("ue:"))?;
        Some((name, count.trim().parse().ok()?))
    };
    let files = sysfs::names_in(folder).filter(|name| name.ends_with("_err_count"));
    files.filter_map(count).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_count_that_rises_is_a_fault() {
        let mut errors = super::Errors::default();
        let readings = [
            Some(3),
            Some(3),
            None,
            Some(3),
            Some(0),
            Some(1),
            Some(1),
            None,
            Some(2),
        ];
        let faults = readings
            .map(|count| errors.follow(count.map(|own| ("umc".into(), own)).into_iter().collect()));
        assert_eq!(
            faults,
            [false, false, false, false, false, true, false, false, true]
        );
    }
}

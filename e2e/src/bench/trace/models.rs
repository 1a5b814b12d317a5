//! Two textbook policies, as yardsticks. Both place by best fit, and neither evicts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;

use super::harness::{Job, NODE_GPUS, Progress, Remaining, Scheduler};

/// Jobs that wait for the same nodes, the oldest first.
struct Line {
    nodes: Range<usize>,
    waiting: BTreeSet<usize>,
}

/// The nodes on which the first job fits soonest, and when that is.
#[derive(Clone)]
struct Reservation {
    job: usize,
    nodes: Vec<usize>,
    start: i64,
}

pub struct Model<'a> {
    jobs: &'a [Job],
    lines: Vec<Line>,
    /// A tenant that is not here is in the first line.
    line_of: BTreeMap<&'a str, usize>,
    backfills: bool,
    reservation: Option<Reservation>,
    free: Vec<u32>,
    /// Each running job's end and nodes.
    running: BTreeMap<usize, (i64, Vec<usize>)>,
    now: i64,
}

impl<'a> Model<'a> {
    /// One line for all the nodes. Others pass its first job only if they do not delay it, by their exact run times.
    pub fn easy_backfill(jobs: &'a [Job], nodes: usize) -> Self {
        Self {
            jobs,
            lines: vec![Line {
                nodes: 0..nodes,
                waiting: BTreeSet::new(),
            }],
            line_of: BTreeMap::new(),
            backfills: true,
            reservation: None,
            free: vec![NODE_GPUS; nodes],
            running: BTreeMap::new(),
            now: 0,
        }
    }

    /// Each tenant has nodes of its own, and is served first in, first out.
    pub fn partitions(jobs: &'a [Job], quotas: &'a BTreeMap<String, u32>) -> Self {
        let (mut lines, mut first) = (Vec::new(), 0);
        for quota in quotas.values() {
            let nodes = first..first + (quota / NODE_GPUS) as usize;
            first = nodes.end;
            lines.push(Line {
                nodes,
                waiting: BTreeSet::new(),
            });
        }
        Self {
            lines,
            line_of: quotas.keys().map(String::as_str).zip(0..).collect(),
            backfills: false,
            ..Self::easy_backfill(jobs, first)
        }
    }

    fn line(&mut self, job: usize) -> &mut Line {
        let own = self.line_of.get(self.jobs[job].tenant.as_str());
        &mut self.lines[own.copied().unwrap_or(0)]
    }

    fn best_fit(&self, job: usize, line: &Line, avoided: &[usize]) -> Option<Vec<usize>> {
        let job = &self.jobs[job];
        let has_room =
            |node: &usize| self.free[*node] >= job.gpus_of_a_pod() && !avoided.contains(node);
        let mut nodes: Vec<usize> = line.nodes.clone().filter(has_room).collect();
        nodes.sort_by_key(|node| self.free[*node]);
        nodes.get(..job.pods()).map(<[usize]>::to_vec)
    }

    fn reserve(&self, job: usize) -> Reservation {
        let (mut free, mut ready) = (self.free.clone(), vec![self.now; self.free.len()]);
        let mut running: Vec<_> = self.running.iter().collect();
        running.sort_by_key(|(_, (end, _))| *end);
        for (other, (end, nodes)) in running {
            for &node in nodes {
                if free[node] < self.jobs[job].gpus_of_a_pod() {
                    free[node] += self.jobs[*other].gpus_of_a_pod();
                    ready[node] = *end;
                }
            }
        }
        let mut nodes: Vec<usize> = (0..free.len()).collect();
        nodes.sort_by_key(|node| ready[*node]);
        nodes.truncate(self.jobs[job].pods());
        let start = nodes
            .iter()
            .map(|node| ready[*node])
            .max()
            .unwrap_or(self.now);
        Reservation { job, nodes, start }
    }

    fn next_start(&mut self) -> Option<(usize, Vec<usize>)> {
        let first_that_fits = self.lines.iter().find_map(|line| {
            let first = *line.waiting.first()?;
            Some((first, self.best_fit(first, line, &[])?))
        });
        if first_that_fits.is_some() || !self.backfills {
            return first_that_fits;
        }
        let line = &self.lines[0];
        let (first, most_free) = (*line.waiting.first()?, *self.free.iter().max()?);
        let small_enough = |job: &&usize| self.jobs[**job].gpus_of_a_pod() <= most_free;
        let mut candidates = line.waiting.iter().filter(small_enough).peekable();
        candidates.peek()?;
        let known = self.reservation.clone().filter(|own| own.job == first);
        let reservation = known.unwrap_or_else(|| self.reserve(first));
        let found = candidates.find_map(|&job| {
            let ends_in_time = self.now + self.jobs[job].duration_s <= reservation.start;
            let avoided = if ends_in_time {
                &[][..]
            } else {
                &reservation.nodes
            };
            Some((job, self.best_fit(job, line, avoided)?))
        });
        self.reservation = Some(reservation);
        found
    }
}

impl Scheduler for Model<'_> {
    fn submit(&mut self, job: usize, _: Remaining) -> Result<()> {
        self.line(job).waiting.insert(job);
        Ok(())
    }

    fn finish(&mut self, job: usize) -> Result<()> {
        for node in self.running.remove(&job).unwrap_or_default().1 {
            self.free[node] += self.jobs[job].gpus_of_a_pod();
        }
        self.reservation = None;
        Ok(())
    }

    fn run_until(&mut self, time: i64) -> Result<Progress> {
        let mut started = Vec::new();
        while let Some((job, nodes)) = self.next_start() {
            self.line(job).waiting.remove(&job);
            for &node in &nodes {
                self.free[node] -= self.jobs[job].gpus_of_a_pod();
            }
            let end = self.now + self.jobs[job].duration_s;
            self.running.insert(job, (end, nodes.clone()));
            started.push((job, nodes));
        }
        if started.is_empty() {
            self.now = time;
        }
        Ok(Progress {
            now: self.now,
            started,
            ..Progress::default()
        })
    }
}

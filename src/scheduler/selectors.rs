//! Evaluates device selectors away from the core, within a budget of CPU time.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::cache::Cache;
use super::cache::pod::PodId;
use crate::model::count;
use crate::model::dra::selection::{Evaluation, Verdicts};
use crate::timers;

/// The evaluator recurses as deep as an expression is nested. Only the part that it uses takes memory.
const STACK: usize = 128 << 20;

/// On a busy machine, the wall clock would condemn a sound selector.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// Blocks until it is done.
pub fn evaluate(evaluation: &Evaluation) -> Verdicts {
    let run = || {
        evaluation.run(|devices| {
            cpu_time()
                > timers::SELECTOR_BUDGET.get()
                    + timers::SELECTOR_BUDGET_FOR_EACH_DEVICE.get() * count(devices)
        })
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .name("selectors".into())
            .stack_size(STACK);
        match thread.spawn_scoped(scope, run) {
            Ok(thread) => thread
                .join()
                .unwrap_or_else(|_| Verdicts::broken("cannot be evaluated".into())),
            // It judges nothing, so it is asked for again.
            Err(_) => Verdicts::default(),
        }
    })
}

/// For a cache that no operator runs: evaluates what its classes and these pods' claims need, for a limited time.
pub fn evaluate_for(cache: &mut Cache, pods: &[PodId]) {
    for pod in pods
        .iter()
        .map(|pod| &cache[*pod])
        .filter(|pod| pod.constraints().is_some())
    {
        cache.ask_about(pod);
    }
    let deadline = Instant::now() + timers::OFFLINE_SELECTORS.get();
    while Instant::now() < deadline {
        let evaluations = cache.start_evaluations();
        if evaluations.is_empty() {
            return;
        }
        for evaluation in evaluations {
            cache.finish_evaluation(&evaluation, evaluate(&evaluation));
        }
    }
}

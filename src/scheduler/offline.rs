//! The scheduler's own reasoning on an index that no operator runs, for the command line.

use super::decide::Target;
use super::problem::Problem;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::cluster::gang::GangId;
use crate::cluster::index::Cache;
use crate::cluster::pod::Placed;
use crate::model::planner::{Plan, Refused};

fn with_problem<T>(index: &Cache, id: &GangId, ask: impl FnOnce(Problem) -> T) -> Result<T, Cause> {
    let census = index.census(id);
    let spec = index.spec(id, &census)?;
    Problem::new(index, &census, &spec, None).map(ask)
}

fn cause(problem: &Problem, plan: &Plan) -> Option<Cause> {
    plan.shortfall
        .as_ref()
        .map(|why| Reason::Unschedulable.because(why))
        .or_else(|| problem.blocked.clone())
}

/// Puts the gang's waiting members where the scheduler would, with no preemption. An error says why none fits.
pub fn place(index: &mut Cache, id: &GangId) -> Result<Vec<(Key, Placed)>, Cause> {
    let places = with_problem(index, id, |problem| {
        let plan = problem.plan_now();
        let why = cause(&problem, &plan).filter(|_| plan.seats.is_empty());
        let places = plan.seats.into_iter().map(|seat| {
            (
                Target::from(problem.members[seat.member].0),
                Placed {
                    node: seat.node,
                    gpus: seat.gpus,
                    attempt: None,
                    assumed: false,
                },
            )
        });
        why.map_or_else(|| Ok(places.collect::<Vec<_>>()), Err)
    })??;
    for (target, placed) in &places {
        index.place(&target.key, &target.uid, Some(placed.clone()));
    }
    index.take_touched();
    Ok(places
        .into_iter()
        .map(|(target, placed)| (target.key, placed))
        .collect())
}

/// Whether what fits on a node depends on that node alone.
pub fn is_independent(index: &Cache, id: &GangId) -> bool {
    with_problem(index, id, |problem| !problem.is_entangled()).unwrap_or(false)
}

#[derive(Default)]
pub struct Diagnosis {
    /// Absent when all its members fit.
    pub cause: Option<Cause>,
    pub refusals: Vec<Refused>,
    /// For a gang that lacks room, the pods whose end would let it in. Absent when no pod's end would.
    pub in_the_way: Option<Vec<Key>>,
}

pub fn diagnose(index: &Cache, id: &GangId) -> Diagnosis {
    let diagnosis = with_problem(index, id, |mut problem| {
        problem.itemize = true;
        let plan = problem.plan_now();
        let seats = plan
            .shortfall
            .as_ref()
            .and_then(|_| problem.eventual_seats(id));
        let in_the_way = seats.map(|seats| {
            problem
                .in_the_way(&seats, id)
                .into_iter()
                .cloned()
                .collect()
        });
        Diagnosis {
            cause: cause(&problem, &plan),
            refusals: plan.refusals,
            in_the_way,
        }
    });
    diagnosis.unwrap_or_else(|cause| Diagnosis {
        cause: Some(cause),
        ..Diagnosis::default()
    })
}

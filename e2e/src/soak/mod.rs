//! Seeded workloads under faults, judged by an independent checker.
//!
//! A seed fixes what the users and the faults do, and in which order. The processes' own timing still varies.

mod checker;
mod history;
mod long_run;
mod observe;
mod race;
mod site;
mod workload;
mod world;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;

use self::checker::{Violation, check};
use self::history::{Fact, Facts, History, Mark};
use self::race::Race;
use self::workload::Workload;
use self::world::{Victim, World};
use crate::rig::simulated::Simulated;

const STEPS: u32 = 60;
const STEP: Duration = Duration::from_millis(200);
/// The time to converge after the last fault, and to empty after the last deletion.
const CONVERGE: Duration = Duration::from_secs(90);
const SILENCE: Duration = Duration::from_secs(2);
/// Short, so that a run has many leaders. The long run must keep one, however busy the machine.
const LEASE_SECONDS: u64 = 4;
const LONG_LEASE_SECONDS: u64 = 60;
/// One seed in so many restarts the API server.
const RESTART_EVERY: u64 = 10;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 0)]
    first_seed: u64,
    #[arg(long, default_value_t = 0)]
    seeds: u64,
    /// So many more seeds, in which two schedulers race for GPUs through the device plugin and through claims.
    #[arg(long, default_value_t = 0)]
    races: u64,
    /// Kill each process after its Nth write in a short scenario, for every N, or every so many.
    #[arg(long, value_name = "STRIDE")]
    sweep: Option<usize>,
    /// Keep one set of processes at work this long, and check that their memory and descriptors stay flat.
    #[arg(long, default_value_t = 0)]
    minutes: u32,
    /// How many control planes run at once.
    #[arg(long, default_value_t = 4)]
    lanes: usize,
    /// The folder for the histories that break an invariant.
    #[arg(long, default_value = "target/histories")]
    histories: std::path::PathBuf,
}

#[derive(Clone, Copy, Debug)]
enum Plan {
    Seed(u64),
    Race(u64),
    Kill(Victim, usize),
    Last(Duration),
}

pub fn run(dir: &Path, options: &Options) -> Result<bool> {
    let mut plans: Vec<Plan> = (options.minutes > 0)
        .then(|| Plan::Last(Duration::from_mins(options.minutes.into())))
        .into_iter()
        .collect();
    plans.extend((options.first_seed..options.first_seed + options.seeds).map(Plan::Seed));
    plans.extend((options.first_seed..options.first_seed + options.races).map(Plan::Race));
    if let Some(stride) = options.sweep {
        for (victim, writes) in count_writes(&Simulated::start(&dir.join("count"))?)? {
            println!("In the short scenario the {victim:?} makes {writes} writes");
            plans.extend(
                (1..=writes)
                    .step_by(stride.max(1))
                    .map(|nth| Plan::Kill(victim, nth)),
            );
        }
    }
    let (total, queue) = (plans.len(), Mutex::new(plans.into_iter()));
    let lane = |lane: usize| {
        let (mut cluster, mut failed, mut planes) = (None, 0, 0);
        while let Some(plan) = queue.lock().ok().and_then(|mut queue| queue.next()) {
            if cluster.is_none() {
                planes += 1;
                cluster = Some(Simulated::start(&dir.join(format!("l{lane}-{planes}")))?);
            }
            if let Err(error) = judge(
                cluster.as_ref().context("no cluster")?,
                plan,
                &options.histories,
            ) {
                println!("{plan:?} ... FAILED on lane {lane}-{planes}: {error:#}");
                (cluster, failed) = (None, failed + 1);
            }
        }
        anyhow::Ok(failed)
    };
    let failed = std::thread::scope(|scope| {
        let lanes: Vec<_> = (0..options.lanes)
            .map(|number| scope.spawn(move || lane(number)))
            .collect();
        lanes
            .into_iter()
            .map(|lane| lane.join().ok().context("a lane panicked")?)
            .sum::<Result<usize>>()
    })?;
    println!("{} of {total} runs kept every invariant", total - failed);
    Ok(failed == 0)
}

fn judge(cluster: &Simulated, plan: Plan, folder: &Path) -> Result<()> {
    let (began, (name, again)) = (
        Instant::now(),
        match plan {
            Plan::Seed(seed) => (format!("s{seed}"), format!("--first-seed {seed} --seeds 1")),
            Plan::Race(seed) => (format!("r{seed}"), format!("--first-seed {seed} --races 1")),
            Plan::Kill(victim, nth) => (
                format!("{victim:?}{nth}").to_lowercase(),
                "--sweep 1".into(),
            ),
            Plan::Last(time) => ("long".into(), format!("--minutes {}", time.as_secs() / 60)),
        },
    );
    let lease = if matches!(plan, Plan::Last(_)) {
        LONG_LEASE_SECONDS
    } else {
        LEASE_SECONDS
    };
    let mut world = World::start(
        cluster,
        &name,
        if let Plan::Seed(seed) | Plan::Race(seed) = plan {
            seed
        } else {
            0
        },
        lease,
    )?;
    let played = play(&mut world, &name, plan);
    let facts = world.history.facts();
    let violations = check(&facts);
    if violations.is_empty() && played.is_ok() {
        let count = |such: fn(&Fact) -> bool| facts.iter().filter(|(_, fact)| such(fact)).count();
        let (starts, faults) = (
            count(|fact| matches!(fact, Fact::Started(_))),
            count(|fact| matches!(fact, Fact::Fault(_) | Fact::GpuFailed(_))),
        );
        let completions = count(
            |fact| matches!(fact, Fact::Pod(pod) if pod.ours && pod.phase == "Succeeded" && !pod.terminating),
        );
        let recoveries = count(|fact| matches!(fact, Fact::Group(group) if group.is_recovering));
        println!(
            "{plan:?} ... ok: {starts} containers, {completions} completions of Jobs, {faults} faults, {recoveries} statuses of recoveries, {:.0?}",
            began.elapsed()
        );
        return Ok(());
    }
    std::fs::create_dir_all(folder)?;
    history::save(&facts, &folder.join(format!("{name}.jsonl")))?;
    for invariant in violations
        .iter()
        .map(|(invariant, _)| *invariant)
        .collect::<BTreeSet<_>>()
    {
        history::save(
            &shortest(&facts, invariant),
            &folder.join(format!("{name}-{invariant}.jsonl")),
        )?;
    }
    let lines: Vec<_> = violations
        .iter()
        .map(|(invariant, evidence)| format!("\n  invariant {invariant}: {evidence}"))
        .collect();
    let trouble = played
        .err()
        .map(|error| format!("\n  {error:#}"))
        .unwrap_or_default();
    anyhow::bail!(
        "{}{trouble}\n  the history is in {}; replay with `oarlock-e2e soak {again}`",
        lines.concat(),
        folder.display()
    )
}

/// The beginning of the history up to the fact that first breaks the invariant.
fn shortest(facts: &Facts, invariant: u8) -> Facts {
    let breaks = |end: usize| {
        check(&facts[..end])
            .iter()
            .any(|(broken, _)| *broken == invariant)
    };
    // What is broken stays so, and a check of each length would take most of an hour for the long run.
    let ends: Vec<usize> = (0..facts.len()).collect();
    facts[..ends.partition_point(|end| !breaks(*end))].into()
}

fn play(world: &mut World, name: &str, plan: Plan) -> Result<()> {
    if let Plan::Kill(victim, nth) = plan {
        world.arm(
            victim,
            if victim == Victim::Operator {
                world.leader()
            } else {
                1
            },
            nth,
        );
    }
    let (nodes, on_demand) = (
        world.nodes.iter().map(|node| node.name().into()),
        matches!(plan, Plan::Seed(seed) if seed % 2 == 0),
    );
    let mut workload = Workload::start(world, name, nodes.collect(), on_demand)?;
    match plan {
        Plan::Kill(victim, _) => run_short(world, &mut workload, Some(victim))?,
        Plan::Seed(seed) => {
            if seed % 4 >= 2 {
                workload.add_queues(world)?;
            }
            let (mut users, mut faults) =
                (StdRng::seed_from_u64(seed), StdRng::seed_from_u64(!seed));
            // A random GPU is seldom a Job's, so one recovery is under way when the other faults begin.
            if seed % 3 > 0 {
                let (node, gpu) = workload.start_recoverable(world, seed % 3 == 2)?;
                world.fail_gpu(node, gpu)?;
                workload.await_a_recovery(world)?;
            }
            for step in 0..STEPS {
                if step % 5 == 1 {
                    world.disturb(&mut faults, true)?;
                }
                if seed % 3 > 0 && step % 15 == 14 {
                    world.fail_a_gpu(&mut faults)?;
                }
                workload.act(&mut users, false)?;
                if step == STEPS / 2 && seed % RESTART_EVERY == 1 {
                    world
                        .history
                        .add(Fact::Fault("an API server restart".into()));
                    world.cluster.control.restart_api_server()?;
                }
                pass(world, STEP)?;
            }
        }
        Plan::Race(seed) => run_race(world, &workload, seed)?,
        Plan::Last(time) => long_run::run(world, &mut workload, time)?,
    }
    workload.dismiss_thieves()?;
    world.calm()?;
    world.history.add(Fact::Mark(Mark::Calm));
    world.mend_the_gpus()?;
    finish(world, &workload)?;
    // An operator that ends is started again, so only its log shows a panic.
    let log = std::fs::read_to_string(world.cluster.control.dir.join("operator.log"))?;
    ensure!(!log.contains("panicked at"), "an operator has panicked");
    match plan {
        Plan::Race(_) => race::check_it_was_one(&world.history.facts()),
        _ => Ok(()),
    }
}

/// The sweep's scenario. The checker does not know that its gang fits, so a run in which nothing starts would pass.
fn run_short(world: &mut World, workload: &mut Workload, victim: Option<Victim>) -> Result<()> {
    workload.start_short()?;
    let history = world.history.clone();
    world.until("the short gang to start, or to be rolled back", || {
        // Shares are out of service while the agent is down, or the keeper and so the MPS daemons. The operator's
        // death is no reason for the kubelet to refuse a member.
        if matches!(victim, Some(Victim::Agent | Victim::Keeper)) {
            workload.replace_refused()?;
        }
        let facts = history.facts();
        let started = facts.iter().filter(|(_, fact)| {
            matches!(fact, Fact::Started(own) if own.mps_limit.is_some() && own.domain.is_some())
        });
        let is_evicted = |fact: &Fact| matches!(fact, Fact::Pod(pod) if pod.evicted);
        ensure!(
            started.count() >= 2 || facts.iter().any(|(_, fact)| is_evicted(fact)),
            "its two pods do not run with a share and a channel"
        );
        Ok(())
    })?;
    await_rest(world, could_settle).map(drop)
}

fn run_race(world: &mut World, workload: &Workload, seed: u64) -> Result<()> {
    let mut race = Race::start(workload.with_rules(world, &race::rules())?)?;
    let (mut users, mut faults) = (StdRng::seed_from_u64(seed), StdRng::seed_from_u64(!seed));
    for step in 0..2 * STEPS {
        if step % 10 == 9 {
            world.disturb(&mut faults, true)?;
        }
        race.act(&mut users)?;
        pass(world, STEP)?;
    }
    Ok(())
}

fn pass(world: &mut World, time: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < time {
        world.tend()?;
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Whether the history would pass if this mark came next.
fn would_pass(facts: &Facts, mark: Mark) -> bool {
    let mut facts = facts.clone();
    let before: BTreeSet<Violation> = check(&facts);
    facts.push((facts.last().map_or(0, |(time, _)| *time), Fact::Mark(mark)));
    check(&facts).is_subset(&before)
}

/// Waits until an operator leads, nothing has been written for a while, and the history has converged. At the deadline
/// it returns all the same, with the writes that it saw last, and leaves the verdict to the checker.
fn await_rest(world: &mut World, converged: fn(&History) -> bool) -> Result<Option<Vec<String>>> {
    let start = Instant::now();
    loop {
        let (before, led) = (world.writes(), world.is_led());
        pass(world, SILENCE)?;
        let new: Vec<_> = world
            .writes()
            .into_iter()
            .zip(before)
            .flat_map(|(now, before)| now.into_iter().skip(before.len()))
            .collect();
        if led && new.is_empty() && converged(&world.history) {
            return Ok(None);
        }
        if start.elapsed() > CONVERGE {
            return Ok(Some(new));
        }
    }
}

fn could_settle(history: &History) -> bool {
    would_pass(&history.facts(), Mark::Settled)
}

/// In one step, because a Job can make a pod at any time, when its back-off ends.
fn settle(history: &History) -> bool {
    history.mark_if(Mark::Settled, |facts| would_pass(facts, Mark::Settled))
}

fn finish(world: &mut World, workload: &Workload) -> Result<()> {
    if let Some(writes) = await_rest(world, settle)? {
        world.history.add(Fact::Mark(Mark::Settled));
        for write in writes.into_iter().take(3) {
            world.history.add(Fact::Write(write));
        }
    }
    workload.delete_all()?;
    let start = Instant::now();
    while !would_pass(&world.history.facts(), Mark::Emptied) && start.elapsed() < CONVERGE {
        pass(world, Duration::from_millis(300))?;
    }
    world.history.add(Fact::Mark(Mark::Emptied));
    workload.delete_queues();
    Ok(())
}

/// How many writes each kind of process makes in the short scenario.
fn count_writes(cluster: &Simulated) -> Result<[(Victim, usize); 3]> {
    let mut world = World::start(cluster, "count", 0, LEASE_SECONDS)?;
    let processes = [
        (Victim::Operator, world.leader()),
        (Victim::Agent, 1),
        (Victim::Keeper, 1),
    ];
    let before = processes.map(|(victim, at)| (victim, at, world.progress(victim, at)));
    let mut workload = Workload::start(&world, "count", Vec::new(), false)?;
    run_short(&mut world, &mut workload, None)?;
    Ok(before.map(|(victim, at, before)| (victim, world.progress(victim, at) - before)))
}

//! How the time to plan a gang grows with the cluster.

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::fleet::{self, CLIQUE, GPU};
use super::replay::{Script, mean_micros};
use super::{median, sized};

const TIMED: usize = 3000;
const NOVEL: usize = 100;
/// GPUs, CPUs and GiB of each member, and how many members.
const GANGS: [([u32; 3], u32); 8] = [
    ([1, 4, 32], 1),
    ([1, 12, 16], 1),
    ([1, 7, 60], 8),
    ([2, 10, 100], 1),
    ([2, 20, 64], 3),
    ([4, 24, 200], 4),
    ([8, 60, 480], 2),
    ([8, 48, 400], 8),
];

pub fn run(rounds: usize) -> Result<()> {
    println!(
        "\nThe mean time to take in and plan a gang, with no I/O, on a cluster that is half full and churns; medians of {rounds}"
    );
    let mut smaller: Option<[f64; 2]> = None;
    // A smaller cluster than the first cannot hold the gangs, so shrinking leaves out the larger ones.
    let sizes = [1000, 10_000, 100_000];
    for nodes in sizes.into_iter().filter(|nodes| *nodes <= sized(100_000)) {
        let [seen, novel] = measure(nodes, rounds)?;
        print!(
            "  {nodes} nodes: {seen:.0} µs for a shape seen before, {novel:.0} µs for one never seen"
        );
        if let Some([seen_before, novel_before]) = smaller {
            print!(
                " ({:.2} and {:.2} times that on a tenth of the nodes)",
                seen / seen_before,
                novel / novel_before
            );
        }
        println!();
        smaller = Some([seen, novel]);
    }
    Ok(())
}

fn measure(nodes: u32, rounds: usize) -> Result<[f64; 2]> {
    let mut script = write_script(nodes)?;
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        let answers = script.run()?;
        ensure!(
            answers.iter().all(|answer| !answer.places.is_empty()),
            "a gang did not fit"
        );
        let (seen, novel) = answers[answers.len() - TIMED - NOVEL..].split_at(TIMED);
        times[0].push(mean_micros(seen));
        times[1].push(mean_micros(novel));
    }
    Ok(times.map(median))
}

fn write_script(nodes: u32) -> Result<Script> {
    let (mut script, mut random) = (Script::new()?, StdRng::seed_from_u64(1));
    script.add_fleet((0..nodes).map(|number| fleet::node(number, 8)))?;
    let (mut running, mut used, mut filling, mut gangs) = (Vec::new(), 0, None, 0);
    while filling.is_none_or(|filling| gangs < filling + TIMED + NOVEL) {
        let ([gpus, cpus, memory], size) = GANGS[random.random_range(0..GANGS.len())];
        let novelty = if filling.is_some_and(|filling| gangs >= filling + TIMED) {
            gangs
        } else {
            0
        };
        let requests =
            json!({GPU: gpus, "cpu": cpus, "memory": ((memory as usize) << 30) + novelty});
        let (names, required): (Vec<_>, _) = (
            (0..size).map(|rank| format!("g{gangs}-{rank}")).collect(),
            (size > 1 && random.random_bool(0.5)).then_some(CLIQUE),
        );
        script.plan(
            names
                .iter()
                .map(|name| fleet::member(name, &format!("g{gangs}"), size, required, &requests))
                .collect(),
        )?;
        (used, gangs) = (used + gpus * size, gangs + 1);
        running.push((names, gpus * size));
        while used > nodes * 4 {
            let (names, gpus) = running.swap_remove(random.random_range(0..running.len()));
            script.add(
                "end",
                &names
                    .iter()
                    .map(|name| json!({"namespace": "default", "name": name}))
                    .collect(),
            )?;
            (used, filling) = (used - gpus, filling.or(Some(gangs)));
        }
    }
    Ok(script)
}

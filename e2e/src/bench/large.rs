//! What one tenant's extremes cost the planner: a very large gang, and a pod with thousands of terms.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fleet::{self, CLIQUE, GPU, HOST, ZONE};
use super::replay::{Script, mean_micros};
use super::{median, sized};

/// The gang takes half of the cluster's GPUs.
const MEMBERS_A_NODE: u32 = 4;
const TERMS: u32 = 8000;
const SMALL_GANGS: u32 = 200;

struct Case {
    name: &'static str,
    /// Gets each member with its rank.
    edit: fn(u32, &mut Value),
    /// Every GPU is held by a pod of lower priority.
    full: bool,
}

const fn idle(name: &'static str, edit: fn(u32, &mut Value)) -> Case {
    Case {
        name,
        edit,
        full: false,
    }
}

const CASES: [Case; 8] = [
    idle("plain", |_, _| {}),
    idle("segments of 16 by rack", |_, pod| segment(pod, CLIQUE, 16)),
    idle("segments of 4 by host", |_, pod| segment(pod, HOST, 4)),
    idle("segments of 1 by host", |_, pod| segment(pod, HOST, 1)),
    idle("affinity by zone", |_, pod| {
        fleet::require(pod, "podAffinity", ZONE, &own_gang());
    }),
    // There are more members than nodes, so each keeps away only from an eighth of the others.
    idle("anti-affinity by host", |rank, pod| {
        let role = json!(format!("r{}", rank % 8));
        fleet::require(pod, "podAntiAffinity", HOST, &json!({"role": role}));
        pod["metadata"]["labels"]["role"] = role;
    }),
    idle("spread by host", |_, pod| {
        fleet::spread(pod, HOST, &own_gang(), 1);
    }),
    Case {
        name: "a preemption",
        edit: |_, pod| pod["spec"]["priority"] = json!(1000),
        full: true,
    },
];

fn own_gang() -> Value {
    json!({"oarlock.dev/pod-group": "large"})
}

fn segment(pod: &mut Value, key: &str, size: u32) {
    pod["metadata"]["annotations"]["oarlock.dev/topology-segment"] = json!(format!("{key}={size}"));
}

pub fn run(rounds: usize) -> Result<()> {
    let nodes = sized(5000);
    println!(
        "\nTaking in and planning a gang of {} on {nodes} nodes, and half of it on half of them, with no I/O; medians of {rounds}",
        nodes * MEMBERS_A_NODE
    );
    let (mut plain, mut failed) = (None, 0);
    for case in &CASES {
        let measure = |nodes| large_gang_millis(case, nodes, rounds);
        // One case that fails must not cost the others' figures.
        let (half, whole) = match measure(nodes / 2).and_then(|half| Ok((half, measure(nodes)?))) {
            Ok(times) => times,
            Err(error) => {
                println!("  {}: FAILED: {error:#}", case.name);
                failed += 1;
                continue;
            }
        };
        println!(
            "  {}: {whole:.0} ms, {:.2} times the plain gang's and {:.2} times the half's",
            case.name,
            whole / *plain.get_or_insert(whole),
            whole / half
        );
    }
    let without = small_gang_micros(nodes, 0, rounds)?;
    let with = small_gang_micros(nodes, TERMS, rounds)?;
    println!(
        "  a gang of 8: {without:.0} µs, and {with:.0} µs beside a pod with {TERMS} anti-affinity terms that match nothing ({:.2} times)",
        with / without
    );
    ensure!(failed == 0, "{failed} cases failed");
    Ok(())
}

/// Only the second of its two zones can hold the large gang.
fn cluster(nodes: u32) -> Result<Script> {
    let mut script = Script::new()?;
    script.add_fleet((0..nodes).map(|number| {
        let mut node = fleet::node(number, 8);
        node["metadata"]["labels"][ZONE] = json!(if number < nodes * 2 / 5 { "a" } else { "b" });
        node
    }))?;
    Ok(script)
}

/// A running pod that is in no gang.
fn resident(name: &str, node: u32, gpus: u32) -> Value {
    let mut pod = fleet::member(name, "", 1, None, &json!({GPU: gpus}));
    pod["metadata"] = json!({"namespace": "default", "name": name});
    pod["spec"]["nodeName"] = json!(format!("n{node}"));
    pod["spec"]["priority"] = json!(0);
    pod["status"] = json!({"phase": "Running"});
    pod
}

fn large_gang_millis(case: &Case, nodes: u32, rounds: usize) -> Result<f64> {
    let (mut script, size) = (cluster(nodes)?, nodes * MEMBERS_A_NODE);
    if case.full {
        let residents =
            (0..2 * nodes).map(|number| resident(&format!("low{number}"), number / 2, 4));
        script.place(residents.collect())?;
    }
    let member = |rank: u32| {
        let mut pod = fleet::member(&format!("p{rank}"), "large", size, None, &json!({GPU: 1}));
        pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"] =
            json!(rank.to_string());
        (case.edit)(rank, &mut pod);
        pod
    };
    script.plan((0..size).map(member).collect())?;
    let least_victims = if case.full { size / 4 } else { 0 };
    let mut times = Vec::new();
    for _ in 0..rounds {
        for answer in script.run()? {
            let (placed, victims) = (answer.places.len(), answer.victims.len());
            ensure!(
                placed == size as usize && victims >= least_victims as usize,
                "{placed} of {size} members were placed, with {victims} victims"
            );
            times.push(answer.nanos / 1e6);
        }
    }
    Ok(median(times))
}

fn small_gang_micros(nodes: u32, terms: u32, rounds: usize) -> Result<f64> {
    let (mut script, mut aloof) = (cluster(nodes)?, resident("aloof", 0, 1));
    let term = |number| json!({"topologyKey": HOST, "labelSelector": {"matchLabels": {"app": format!("a{number}")}}});
    let terms: Vec<_> = (0..terms).map(term).collect();
    aloof["spec"]["affinity"]["podAntiAffinity"] =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
    script.place(vec![aloof])?;
    for gang in 0..SMALL_GANGS.min(nodes / 2) {
        let gang = format!("g{gang}");
        let member = |rank| {
            let mut pod =
                fleet::member(&format!("{gang}-{rank}"), &gang, 8, None, &json!({GPU: 1}));
            pod["metadata"]["labels"]["app"] = json!(gang);
            pod
        };
        script.plan((0..8).map(member).collect())?;
    }
    let mut times = Vec::new();
    for _ in 0..rounds {
        let answers = script.run()?;
        ensure!(
            answers.iter().all(|answer| answer.places.len() == 8),
            "a gang did not fit"
        );
        times.push(mean_micros(&answers));
    }
    Ok(median(times))
}

//! What an event that helps no waiting gang costs the operator.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fleet::{self, BLOCK, CLIQUE, GPU, HOST};
use super::{Traffic, cpu_seconds, median, sized};
use crate::rig::kube::{Kind, Kube, in_parallel, sum};
use crate::rig::process::Process;
use crate::rig::simulated::{Operator, Simulated, scrape};
use crate::rig::{until, within};

/// A round has this many events of one kind, or as many as its time allows.
const EVENTS_A_ROUND: u32 = 40;
const ROUND: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_mins(10);

/// Each gets a number that no other event has had.
type Event = (&'static str, fn(&Kube, u32) -> Result<()>);

const EVENTS: [Event; 4] = [
    ("a pod is scheduled and goes", |kube, number| {
        let name = format!("passing{number}");
        kube.create(Kind::Pod, &lone_pod(&name, &json!({GPU: 1, "cpu": 1})))?;
        kube.expect(Kind::Pod, &name, &json!({"spec": {"nodeName": "~"}}))?;
        kube.force_delete(&name)
    }),
    ("another scheduler's pod comes and goes", |kube, number| {
        let name = format!("foreign{number}");
        let mut pod = lone_pod(&name, &json!({"cpu": 1}));
        pod["spec"]["schedulerName"] = json!("default-scheduler");
        pod["spec"]["nodeName"] = json!(format!("n{}", number % 10));
        kube.create(Kind::Pod, &pod)?;
        kube.force_delete(&name)
    }),
    ("an unrelated claim is annotated", |kube, number| {
        let note = json!({"metadata": {"annotations": {"example.com/note": number.to_string()}}});
        kube.patch(Kind::Claim, "unrelated", &note)
    }),
    ("a node gets an unrelated label", |kube, number| {
        let label = json!({"metadata": {"labels": {"example.com/note": number.to_string()}}});
        kube.patch(Kind::Node, &format!("n{}", number % 10), &label)
    }),
];

/// The ways in which a gang is kept waiting. Every node has a resident with one GPU and eight CPUs.
const OBSTACLES: [fn(&mut Value); 8] = [
    |pod| ask(pod, GPU, 8),
    |pod| ask(pod, "cpu", 60),
    |pod| pod["spec"]["nodeSelector"] = json!({"example.com/absent": "true"}),
    |pod| fleet::mount(pod, "unreachable"),
    |pod| fleet::require(pod, "podAntiAffinity", HOST, &json!({"app": "resident"})),
    |pod| fleet::require(pod, "podAffinity", CLIQUE, &json!({"app": "absent"})),
    |pod| fleet::spread(pod, BLOCK, &json!({"app": "resident"}), 100),
    // It may preempt the pods that pass, but not the residents.
    |pod| {
        ask(pod, GPU, 8);
        pod["spec"]["priorityClassName"] = json!("middle");
    },
];

fn ask(pod: &mut Value, resource: &str, amount: u32) {
    for field in ["requests", "limits"] {
        pod["spec"]["containers"][0]["resources"][field][resource] = json!(amount);
    }
}

fn lone_pod(name: &str, requests: &Value) -> Value {
    let mut pod = fleet::member(name, "", 1, None, requests);
    pod["metadata"] = json!({"name": name});
    pod
}

pub fn run(dir: &Path, rounds: usize) -> Result<()> {
    let (nodes, gangs) = (sized(1000).max(10), sized(2000));
    let mut cluster = Simulated::start(dir)?;
    cluster.control.scheduler = None;
    let kube = &cluster.control.kube;
    furnish(kube, nodes)?;
    // A reservation that came half-way through would change what is measured.
    let operator =
        cluster.operator_through(&kube.kubeconfig, &["--reserve-after-seconds=86400"])?;
    let mut numbers = 0..;
    let mut measure = |waiting: u32| {
        await_rest(kube, &operator, waiting)?;
        let mut costs = EVENTS.map(|_| Vec::new());
        for _ in 0..rounds {
            for (own, (_, event)) in costs.iter_mut().zip(EVENTS) {
                let next = || event(kube, numbers.next().unwrap_or_default());
                own.push(millis_an_event(&operator.process, next)?);
            }
        }
        // This also shows that the events helped no one.
        await_rest(kube, &operator, waiting)?;
        anyhow::Ok(costs.map(median))
    };
    let empty = measure(0)?;
    in_parallel(&(0..2 * gangs).collect::<Vec<_>>(), |number| {
        let gang = number / 2;
        let requests = json!({GPU: 1, "memory": format!("{}Mi", 100 + gang)});
        let mut pod = fleet::member(
            &format!("w{number}"),
            &format!("w{gang}"),
            2,
            None,
            &requests,
        );
        OBSTACLES[gang as usize % OBSTACLES.len()](&mut pod);
        kube.create(Kind::Pod, &pod)
    })?;
    let full = measure(gangs)?;
    println!(
        "\nThe operator's CPU for an event that helps no one, on {nodes} nodes, with an unrelated anti-affinity pod there; medians of {rounds}"
    );
    for (at, (name, _)) in EVENTS.into_iter().enumerate() {
        println!(
            "  {name}: {:.2} ms with an empty queue, {:.2} ms behind {gangs} gangs of {} kinds ({:.2} times)",
            empty[at],
            full[at],
            OBSTACLES.len(),
            full[at] / empty[at]
        );
    }
    Ok(())
}

fn furnish(kube: &Kube, nodes: u32) -> Result<()> {
    for (name, value) in [("middle", 50), ("high", 100)] {
        let class = json!({"metadata": {"name": name}, "value": value});
        kube.send(
            "POST",
            "/apis/scheduling.k8s.io/v1/priorityclasses",
            Some(&class),
        )?;
    }
    fleet::create_nodes(kube, nodes, 8)?;
    fleet::create_shared_volume(kube, "unrelated", HOST)?;
    fleet::create_shared_volume(kube, "unreachable", "example.com/absent")?;
    in_parallel(&(0..nodes).collect::<Vec<_>>(), |number| {
        let mut pod = lone_pod(&format!("resident{number}"), &json!({GPU: 1, "cpu": 8}));
        pod["metadata"]["labels"]["app"] = json!("resident");
        pod["spec"]["nodeName"] = json!(format!("n{number}"));
        pod["spec"]["priorityClassName"] = json!("high");
        kube.create(Kind::Pod, &pod)
    })?;
    let mut aloof = lone_pod("aloof", &json!({"cpu": 1}));
    aloof["spec"]["nodeName"] = json!("n0");
    fleet::require(
        &mut aloof,
        "podAntiAffinity",
        HOST,
        &json!({"app": "aloof"}),
    );
    kube.create(Kind::Pod, &aloof)
}

/// Waits until the operator leads, counts just this many gangs as waiting, and writes nothing.
fn await_rest(kube: &Kube, operator: &Operator, gangs: u32) -> Result<()> {
    until("the operator", || scrape(operator.address, "readyz"))?;
    within(PATIENCE, "the operator to rest", || {
        let before = Traffic::of(kube, &[])?;
        std::thread::sleep(Duration::from_secs(2));
        let page = scrape(operator.address, "metrics")?;
        let waiting = sum(&page, "oarlock_waiting_gangs", &[]);
        ensure!(page.contains("\noarlock_leader 1"), "it does not lead");
        ensure!(
            (waiting - f64::from(gangs)).abs() < 0.5,
            "{waiting} gangs wait"
        );
        ensure!(
            Traffic::of(kube, &[])?.since(before).writes < 1.0,
            "it still writes"
        );
        Ok(())
    })
}

/// Each event comes once the last has been dealt with, so that no two share the work.
fn millis_an_event(operator: &Process, mut event: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, before, mut events) = (Instant::now(), cpu_seconds(operator)?, 0);
    while events < EVENTS_A_ROUND && start.elapsed() < ROUND {
        event()?;
        await_idle(operator, Duration::from_millis(25))?;
        events += 1;
    }
    // Work that was put off belongs to these events too.
    await_idle(operator, Duration::from_secs(1))?;
    Ok((cpu_seconds(operator)? - before) * 1000.0 / f64::from(events))
}

/// Waits for a span in which the process uses under a hundredth of a core.
fn await_idle(process: &Process, span: Duration) -> Result<()> {
    let start = Instant::now();
    loop {
        let before = cpu_seconds(process)?;
        std::thread::sleep(span);
        if cpu_seconds(process)? - before < span.as_secs_f64() / 100.0 {
            return Ok(());
        }
        ensure!(start.elapsed() < PATIENCE, "the operator is never idle");
    }
}

//! How fast a backlog of pods is bound when each has a resource claim.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::backlog::{Binder, each_rate, in_turns, measure_with, medians};
use super::{fleet, sized};
use crate::rig::dra;
use crate::rig::kube::{Kind, Kube, in_parallel};

/// The bare loop knows it too.
const DRIVER: &str = "gpu.example.com";

const BINDERS: [(&str, Binder); 3] = [
    ("kube-scheduler, rate limit lifted", Binder::KubeScheduler),
    ("a bare loop", Binder::BareLoop),
    ("Oarlock, gangs of 8", Binder::Oarlock(8)),
];

fn prepare(kube: &Kube, nodes: u32) -> Result<()> {
    fleet::create_nodes(kube, nodes, 0)?;
    kube.create(Kind::DeviceClass, &dra::class(DRIVER))?;
    kube.create(
        Kind::ClaimTemplate,
        &dra::template("one", &dra::spec(DRIVER, 1, None)),
    )?;
    in_parallel(&(0..nodes).collect::<Vec<_>>(), |number| {
        kube.create(
            Kind::Slice,
            &dra::slice(DRIVER, &format!("n{number}"), &dra::devices(8)),
        )
    })
}

fn claim(_: u32, pod: &mut Value) {
    pod["spec"]["resourceClaims"] = dra::from_template("one");
    pod["spec"]["containers"][0]["resources"] = json!({"claims": [{"name": "devices"}]});
}

pub fn compare(dir: &Path, rounds: usize) -> Result<()> {
    let (nodes, pods) = (sized(125) * 8, sized(625) * 8);
    println!(
        "\nBinding {pods} waiting pods with a claim each to {nodes} nodes; medians of {rounds}"
    );
    let runs = in_turns(&BINDERS, rounds, |(_, binder), name| {
        let dir = dir.join(format!("claims-{name}"));
        measure_with(
            &dir,
            binder,
            (nodes, pods),
            |kube| prepare(kube, nodes),
            claim,
        )
    })?;
    let (rates, cpu) = (
        medians(&runs, |run| run.rate),
        medians(&runs, |run| run.cpu_ms_per_pod),
    );
    for (at, (name, _)) in BINDERS.iter().enumerate() {
        println!(
            "  {name}: {:.0} pods/s ({}), {:.2} of kube-scheduler and {:.2} of the loop; {:.2} ms of CPU a pod, \
             {:.2} of kube-scheduler; {:.0} MiB; {:.2} writes a pod",
            rates[at],
            each_rate(&runs[at]),
            rates[at] / rates[0],
            rates[at] / rates[1],
            cpu[at],
            cpu[at] / cpu[0],
            medians(&runs, |run| run.mebibytes)[at],
            medians(&runs, |run| run.writes_per_pod)[at],
        );
    }
    Ok(())
}

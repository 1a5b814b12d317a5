//! How long a domain takes to form, and how much API traffic that is.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{Fault, Hardware, NODE};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::{Traffic, baselines};
use crate::rig::kube::{Kind, Kube, in_parallel, items, sum};
use crate::rig::kubelet::ADMIT_AFTER;
use crate::rig::process::Process;
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{RUNTIME, until, within};

const CAP: Duration = Duration::from_mins(1);
const OURS: [&str; 1] = ["group=\"oarlock.dev\""];

pub fn run(dir: &Path) -> Result<()> {
    println!(
        "\nForming a domain in cliques of 18, from its creation until it is Ready and every container may start"
    );
    for nodes in [18, 72, 288] {
        let (rows, ours) = (
            rows(&dir.join(format!("rows-{nodes}")), nodes)?,
            oarlock(&dir.join(format!("d{nodes}")), nodes)?,
        );
        for (name, (time, traffic)) in ["a row from each node", "Oarlock", "Oarlock with numNodes"]
            .into_iter()
            .zip([rows].iter().chain(&ours))
        {
            println!(
                "  {nodes} nodes, {name}: {}{:.2} s ({:.1} times as fast), {} writes ({:.2} a node), {:.2} MB watched",
                if *time >= CAP { "not done after " } else { "" },
                time.as_secs_f64(),
                rows.0.div_duration_f64(*time),
                traffic.writes,
                traffic.writes / f64::from(nodes),
                traffic.watch_bytes() / 1e6,
            );
        }
    }
    Ok(())
}

/// Creates the domain and waits until it is ready. Returns when that began.
fn form(kube: &Kube, name: &str, nodes: u32, spec: &Value) -> Result<Instant> {
    let start = Instant::now();
    kube.create(Kind::Domain, &json!({"apiVersion": "oarlock.dev/v1alpha1", "kind": "ComputeDomain", "metadata": {"name": name}, "spec": spec}))?;
    let (url, ready) = (
        format!("/apis/oarlock.dev/v1alpha1/namespaces/default/computedomains/{name}"),
        format!("\"readyNodes\":{nodes},"),
    );
    while !kube.raw(&url)?.contains(&ready) && start.elapsed() < CAP {
        std::thread::sleep((start.elapsed() / 25).max(Duration::from_millis(10)));
    }
    Ok(start)
}

fn check_indices(kube: &Kube, name: &str) -> Result<()> {
    let domain = kube.get(Kind::Domain, name)?;
    let rows = items(&domain["status"]["nodes"]);
    let seats: BTreeSet<_> = rows
        .iter()
        .map(|row| format!("{} {}", row["cliqueID"], row["index"]))
        .collect();
    ensure!(seats.len() == rows.len(), "two nodes have one index");
    Ok(())
}

fn rows(dir: &Path, nodes: u32) -> Result<(Duration, Traffic)> {
    let cluster = Simulated::start(dir)?;
    let kube = &cluster.control.kube;
    let _nodes = Process::start(
        Command::new(baselines()?)
            .args(["rows", &nodes.to_string()])
            .env("KUBECONFIG", &kube.kubeconfig),
        &dir.join("rows.log"),
    )?;
    until("every node to watch", || {
        let watches = sum(
            &kube.raw("/metrics")?,
            "apiserver_longrunning_requests",
            &["computedomains", "scope=\"namespace\""],
        );
        (watches >= nodes.into())
            .then_some(())
            .context("some do not")
    })?;
    let before = Traffic::of(kube, &OURS)?;
    let time = form(kube, "d", nodes, &json!({}))?.elapsed();
    let traffic = Traffic::of(kube, &OURS)?.since(before);
    check_indices(kube, "d").map(|()| (time, traffic))
}

fn oarlock(dir: &Path, count: u32) -> Result<[(Duration, Traffic); 2]> {
    let cluster = Simulated::start(dir)?;
    let (kube, _operator, mut keepers) =
        (&cluster.control.kube, cluster.operator()?, JoinSet::new());
    let boot = |number: u32| {
        let hardware = Hardware::new(
            cluster.address()?,
            1,
            Some(u8::try_from(1 + number / 18)?),
            0,
        );
        let mut node = cluster.bare_node(&format!("n{number}"), &json!({}), hardware)?;
        node.machine.sim.inject(NODE, Fault::NoEvents)?;
        node.install()?;
        keepers.spawn_on(instant_keeper(&node)?, RUNTIME.handle());
        node.start_agent().map(|()| node)
    };
    let nodes = (0..count).map(boot).collect::<Result<Vec<_>>>()?;
    nodes
        .iter()
        .try_for_each(|node| node.expect_ready().map(drop))?;
    let quiet = || {
        within(Duration::from_mins(2), "the writes to end", || {
            let before = Traffic::of(kube, &OURS)?;
            std::thread::sleep(Duration::from_secs(3));
            Some(Traffic::of(kube, &OURS)?)
                .filter(|now| now.since(before).writes < 1.0)
                .context("they go on")
        })
    };
    let measure = |name: &str, num_nodes: u32| {
        // The kubelets leave these pods alone, as the other side has no pods at all.
        in_parallel(&nodes, |node| {
            let container = json!({"name": "c", "image": "none", "resources": {"limits": {"oarlock.dev/imex-channel": 1}}});
            let metadata = json!({"name": format!("{name}-{}", node.name()), "labels": {"oarlock.dev/compute-domain": name}, "annotations": {ADMIT_AFTER: "never"}});
            kube.create(
                Kind::Pod,
                &json!({"metadata": metadata, "spec": {"nodeName": node.name(), "containers": [container]}}),
            )
        })?;
        let before = quiet()?;
        let start = form(kube, name, count, &json!({"numNodes": num_nodes}))?;
        for node in &nodes {
            while !std::fs::read_to_string(node.machine.dir.join("state/agent/fabric.json"))?
                .contains("\"hold\":false")
            {
                ensure!(start.elapsed() < CAP, "{} was not released", node.name());
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        let (time, traffic) = (start.elapsed(), quiet()?.since(before));
        check_indices(kube, name)?;
        in_parallel(&nodes, |node| {
            kube.force_delete(&format!("{name}-{}", node.name()))
        })?;
        kube.delete(Kind::Domain, name)?;
        kube.expect_gone(Kind::Domain, name)
            .map(|()| (time, traffic))
    };
    Ok([measure("follows", 0)?, measure("holds", count)?])
}

/// Speaks the keeper's protocol to a real agent, for a daemon that is ready as soon as it is asked for.
fn instant_keeper(node: &SimulatedNode) -> Result<impl Future<Output = Result<()>> + use<>> {
    let (folder, _runtime) = (node.machine.dir.join("state/keeper"), RUNTIME.enter());
    std::fs::create_dir_all(&folder)?;
    let (listener, mut daemons) = (UnixListener::bind(folder.join("keeper.sock"))?, json!({}));
    Ok(async move {
        loop {
            let (mut stream, mut line) =
                (BufReader::new(listener.accept().await?.0), String::new());
            stream.read_line(&mut line).await?;
            let request = serde_json::from_str::<Value>(&line)?["body"].take();
            let reply = match &request {
                Value::String(_) => json!({"daemons": daemons}),
                _ if request["run"].is_object() => {
                    json!({"output": {"success": true, "text": "READY\n"}})
                }
                _ => json!("done"),
            };
            if request["ensure"].is_object() {
                daemons = json!({"imex": {"daemon": request["ensure"]["daemon"], "pid": 1, "restarts": 0}});
            } else if request["stop"].is_object() {
                daemons = json!({});
            }
            stream
                .write_all(format!("{}\n", json!({"version": 1, "body": reply})).as_bytes())
                .await?;
        }
    })
}

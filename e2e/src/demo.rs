//! `make demo`.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use oarlock_hardware::Hardware;
use serde_json::json;

use crate::rig::kube::{Kind, Kube, condition, contains, text};
use crate::rig::simulated::{Simulated, SimulatedNode};
use crate::rig::{built, process, source, until};
use crate::scenarios::fixtures::{GPU, pod};

/// Each clique's name, its cluster UUID's byte, and its nodes.
const CLIQUES: [(&str, u8, u8); 2] = [("a", 0xaa, 4), ("b", 0xbb, 3)];
const SHARED_NODE: &str = "b-3";

pub fn on_its_cluster(dir: &Path, work: impl FnOnce(&Kube) -> Result<()>) -> Result<()> {
    println!(
        "The GPUs, NVIDIA's programs and the kubelets here are SIMULATED. The control plane and Oarlock are real.\n"
    );
    println!("Starting etcd, kube-apiserver, kube-controller-manager and kube-scheduler");
    let cluster = Simulated::start(dir)?;
    println!("Starting Oarlock on 7 nodes of 4 GPUs, in two NVLink cliques");
    let (_operator, _nodes) = (cluster.operator()?, nodes(&cluster)?);
    work(&cluster.control.kube)
}

/// The line that makes a shell use this cluster.
pub fn exports(kube: &Kube) -> Result<String> {
    Ok(format!(
        "export KUBECONFIG='{}' PATH='{}:{}':$PATH",
        kube.kubeconfig.display(),
        kube.kubectl.with_file_name("").display(),
        built("oarlock")?.with_file_name("").display()
    ))
}

pub fn stay(kube: &Kube) -> Result<()> {
    println!("\nThe cluster stays up until Ctrl-C. In another shell:\n");
    println!(
        "  {}\n  kubectl get oarlock\n  oarlock-e2e fault a-2 0    # fails a GPU; --help lists the other faults",
        exports(kube)?
    );
    loop {
        std::thread::park();
    }
}

pub fn run(kube: &Kube, stays: bool) -> Result<()> {
    show(kube, "get ndev -o wide")?;
    println!(
        "\n$ kubectl apply --server-side -k config/samples\n{}",
        kube.apply_folder("config/samples")?.trim_end()
    );

    println!("\n== A gang of four starts together, in the one clique that can hold it");
    let train = named(kube, Kind::Gang, "train-")?;
    kube.expect(
        Kind::Gang,
        &train,
        &json!({"status": {"phase": "Running", "running": 4}}),
    )?;
    let pods = show(
        kube,
        "get pods -l job-name=train -o custom-columns=NAME:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName",
    )?;
    ensure!(
        pods.matches(" a-").count() == 4,
        "the gang is not in clique a"
    );

    println!("\n== Its ComputeDomain was derived from the Job, and every node's IMEX daemon is up");
    kube.expect(
        Kind::Domain,
        &train,
        &json!({"status": {"status": "Ready", "readyNodes": 4}}),
    )?;
    show(kube, &format!("get cdom {train}"))?;

    println!("\n== Two pods share one GPU through MPS, each with its own limits");
    for (pod, limit) in [("quarter", "0=20389M"), ("half", "0=40778M")] {
        kube.expect(Kind::Pod, pod, &json!({"status": {"phase": "Running"}}))?;
        ensure!(
            show(kube, &format!("logs {pod}"))?.contains(limit),
            "{pod} does not have the limit {limit}"
        );
    }

    println!("\n== A gang that is too large holds nothing, and says why");
    let large = named(kube, Kind::Gang, "too-large-")?;
    kube.expect(
        Kind::Gang,
        &large,
        &condition("Scheduled", false, "Unschedulable", "2 of 20 members fit"),
    )?;
    show(kube, "get gangs")?;
    show(
        kube,
        &format!("get gang {large} -o jsonpath={{.status.conditions[0].message}}"),
    )?;

    heal(kube)?;
    borrow_and_reclaim(kube)?;

    if stays {
        return stay(kube);
    }
    println!("\nDone. `make demo STAY=1` keeps the cluster up for your own kubectl.");
    Ok(())
}

fn delete_workloads(kube: &Kube) -> Result<()> {
    let command = ["delete", "jobs,pods", "--all", "--cascade=foreground"];
    kube.kubectl(&command).map(drop)
}

fn heal(kube: &Kube) -> Result<()> {
    println!("\n== A GPU fails under a gang of three that has asked to restart");
    delete_workloads(kube)?;
    println!("\n$ kubectl apply --server-side -f config/samples/healing.yaml");
    kube.apply(&std::fs::read_to_string(source(
        "config/samples/healing.yaml",
    ))?)?;
    let gang = named(kube, Kind::Gang, "healing-")?;
    kube.expect(Kind::Gang, &gang, &json!({"status": {"running": 3}}))?;
    let places =
        "get pods -o custom-columns=NAME:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName";
    let before = show(kube, places)?;
    let node = before.split_whitespace().last().unwrap_or_default();
    let mut fault = Command::new(std::env::current_exe()?);
    let said = process::run(
        fault
            .args(["fault", node, "0"])
            .env("KUBECONFIG", &kube.kubeconfig),
    )?;
    println!("\n$ oarlock-e2e fault {node} 0\n{}", said.trim_end());

    println!(
        "\n== Its members are evicted, and their healthy nodes and a spare are held while the Job makes new ones"
    );
    let held = json!({"status": {"trouble": "Degraded", "reservation": {"nodeCount": 3}}});
    kube.expect(Kind::Gang, &gang, &held)?;
    show(kube, "get gangs")?;
    show(
        kube,
        &format!("get gang {gang} -o jsonpath={{.status.recovery.cause}}"),
    )?;
    let healed = json!({"status": {"trouble": null, "running": 3, "recovery": {"restarts": 1}}});
    kube.expect(Kind::Gang, &gang, &healed)?;
    ensure!(
        !show(kube, places)?.contains(node),
        "the gang is on {node} again"
    );
    let command = format!("clear-fault {node} 0");
    let cleared = kube.oarlock(&command, "")?.expect(0, &[])?;
    println!("\n$ oarlock {command}\n{}", cleared.stdout.trim_end());
    Ok(())
}

fn borrow_and_reclaim(kube: &Kube) -> Result<()> {
    println!("\n== Two teams are each guaranteed 12 GPUs. While speech is idle, vision borrows");
    delete_workloads(kube)?;
    let sample = std::fs::read_to_string(source("config/samples/queues.yaml"))?;
    println!("\n$ kubectl apply --server-side -f config/samples/queues.yaml");
    kube.apply(&sample)?;
    let submit = |team: &Kube, name: &str| {
        let mut job = pod(name, &json!({GPU: 4})).min_member("all").job(3, 3);
        let rule = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
        job["spec"]["podFailurePolicy"] = json!({"rules": [rule]});
        team.create(Kind::Job, &job)?;
        let running = json!({"status": {"phase": "Running"}});
        team.expect(Kind::Gang, &named(team, Kind::Gang, name)?, &running)
    };
    let expect = |queue, used: u32, waiting: u32| {
        let quota = json!([{"used": used, "waiting": waiting}]);
        kube.expect(Kind::Queue, queue, &json!({"status": {"quota": quota}}))
    };
    let (speech, vision) = (kube.new_namespace("speech")?, kube.new_namespace("vision")?);
    submit(&vision, "segment")?;
    submit(&vision, "detect")?;
    expect("vision", 24, 0)?;
    show(kube, "get queues")?;

    println!(
        "\n== Speech asks for its share, and gets it back. The gang that made way waits at the head of its queue"
    );
    submit(&speech, "transcribe")?;
    expect("speech", 12, 0)?;
    expect("vision", 12, 12)?;
    show(kube, "get queues")?;
    let overview = kube
        .oarlock("queues", "")?
        .expect(0, &["WAITING, IN ORDER"])?;
    println!("\n$ oarlock queues\n{}", overview.stdout.trim_end());
    Ok(())
}

fn nodes(cluster: &Simulated) -> Result<Vec<SimulatedNode>> {
    let mut nodes = Vec::new();
    for (clique, rack, size) in CLIQUES {
        for number in 1..=size {
            let name = format!("{clique}-{number}");
            let labels = json!({"example.com/shared-gpus": (name == SHARED_NODE).to_string()});
            let mut node = cluster.bare_node(
                &name,
                &labels,
                Hardware::new(cluster.address()?, 4, Some(rack), 0),
            )?;
            node.boot()?;
            nodes.push(node);
        }
    }
    for node in &nodes {
        node.expect_ready()?;
        let labelled = json!({"metadata": {"labels": {"nvidia.com/gpu.clique": "~"}}, "status": {"allocatable": {"nvidia.com/gpu": "4"}}});
        cluster
            .control
            .kube
            .expect(Kind::Node, node.name(), &labelled)?;
    }
    Ok(nodes)
}

fn named(kube: &Kube, kind: Kind, prefix: &str) -> Result<String> {
    until(&format!("the {kind:?} of {prefix}"), || {
        let found = kube
            .list(kind)?
            .into_iter()
            .find(|object| contains(&object["metadata"]["name"], &json!(format!("~{prefix}"))));
        found
            .map(|object| text(&object["metadata"]["name"]).into())
            .ok_or_else(|| anyhow::anyhow!("there is none"))
    })
}

fn show(kube: &Kube, command: &str) -> Result<String> {
    let output = kube.kubectl(&command.split(' ').collect::<Vec<_>>())?;
    let quoted = command.split(' ').map(|word| {
        if word.contains('{') {
            format!("'{word}'")
        } else {
            word.into()
        }
    });
    println!(
        "\n$ kubectl {}\n{}",
        quoted.collect::<Vec<_>>().join(" "),
        output.trim_end()
    );
    Ok(output)
}

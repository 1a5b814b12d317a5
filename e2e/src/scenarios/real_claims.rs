//! Resource claims for the agent's own drivers, on real kubelets.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oarlock_hardware::{CHANNEL_MAJOR, Hardware};
use serde_json::{Value, json};

use super::fixtures::{
    GPU, GPU_CLASS, IMEX_DAEMON, MPS_DAEMON, REPORT, SHARE_CLASS, STAY, claimant, same,
};
use super::real_path::{clear, expect_untouched};
use super::steps::name_of;
use super::{Test, scenarios};
use crate::rig::dra::{self, NVIDIA_DOMAIN, nvidia_domain};
use crate::rig::frameworks::crds;
use crate::rig::kube::{Kind, condition, items, text};
use crate::rig::real::images::WORKLOAD;
use crate::rig::real::profile::Profile;
use crate::rig::real::{Real, RealNode};
use crate::rig::{until, within};

scenarios! { Real:
    nvidias_own_workloads_run_under_both_schedulers,
    claims_outlast_the_agent_the_kubelet_and_a_power_cut,
}

/// A folder with manifests from NVIDIA's DRA driver.
const WORKLOADS: &str = "OARLOCK_E2E_NVIDIA_WORKLOADS";

fn script() -> String {
    format!(
        "echo APP=$(cuda-app); echo CHANNEL=$(stat -c %t:%T /dev/nvidia-caps-imex-channels/channel0); {REPORT}; {STAY}"
    )
}

fn nvidias_own_workloads_run_under_both_schedulers(test: &Test<Real>) -> Result<()> {
    let Some(folder) = std::env::var_os(WORKLOADS).map(PathBuf::from) else {
        println!("SKIPPED NVIDIA's workloads, as {WORKLOADS} is not set.");
        return Ok(());
    };
    crds::install(&test.kube, NVIDIA_DOMAIN, "ComputeDomain")?;
    // One manifest selects the even GPUs of eight A100s, and one wants instances of the odd ones. This node has no toolkit either.
    let large = test.cluster.add_node_with(6, Profile::Cos, |hardware| {
        *hardware = Hardware::new(hardware.address, 8, Some(0xaa), 0);
        for (index, gpu) in hardware.gpus.iter_mut().enumerate() {
            (gpu.product, gpu.mig) = ("NVIDIA A100-SXM4-40GB".into(), index % 2 == 1);
        }
    })?;
    let ran = run_all(test, &large, &folder);
    let cleared = clear(test).and(expect_untouched(&large));
    test.cluster.remove_node(large)?;
    ran.and(cleared)
}

fn run_all(test: &Test<Real>, large: &RealNode, folder: &Path) -> Result<()> {
    let [without_cdi, small] = &test.cluster.nodes;
    test.cluster.join(large)?;
    let ids = [1, 3, 5, 7].map(|index| large.machine.gpu(index));
    let mut odd = json!({"devices": {"ids": ids}, "strategy": "MIG", "offerAs": "DRA"});
    odd["mig"] = json!({"profiles": {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}});
    test.share(&json!({}), &json!([odd, {"offerAs": "DRA"}]))?;
    test.kube.expect(
        Kind::Devices,
        without_cdi.name(),
        &condition("Claims", false, "NoCdi", "set enable_cdi"),
    )?;
    let expect_devices = |node: &RealNode, count: usize| {
        until("the node's devices", || {
            same(test.published(node.name(), GPU_CLASS)?.len(), count)
        })
    };
    expect_devices(small, small.machine.hardware.gpus.len())?;
    expect_devices(large, 4 + 4 * 4)?;
    let mut files: Vec<PathBuf> = std::fs::read_dir(folder)?
        .map(|file| Ok(file?.path()))
        .collect::<Result<_>>()?;
    files.sort();
    ensure!(!files.is_empty(), "{} has no workloads", folder.display());
    for scheduler in [None, Some("oarlock")] {
        for file in &files {
            run_one(test, &[small, large], file, scheduler)
                .with_context(|| format!("{} under {scheduler:?}", file.display()))?;
        }
        // Only Oarlock's scheduler knows which places overlap.
        odd["mig"] = json!({"onDemand": true});
        test.share(&json!({}), &json!([odd, {"offerAs": "DRA"}]))?;
        expect_devices(large, 4 + 4 * 25)?;
    }
    Ok(())
}

/// Applies the manifest with only its images and commands replaced, checks each container, and deletes its workloads.
fn run_one(
    test: &Test<Real>,
    nodes: &[&RealNode],
    file: &Path,
    scheduler: Option<&str>,
) -> Result<()> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&std::fs::read_to_string(file)?)?;
    let (mut test, mut pods) = (
        Test {
            cluster: test.cluster,
            kube: test.kube.clone(),
        },
        0,
    );
    for object in &mut objects {
        let (replicas, spec) = match text(&object["kind"]) {
            "Namespace" => {
                test.kube = test.kube.in_namespace(name_of(object));
                continue;
            }
            "Pod" => (1, &mut object["spec"]),
            "Deployment" => (
                object["spec"]["replicas"].as_u64().unwrap_or(1),
                &mut object["spec"]["template"]["spec"],
            ),
            _ => continue,
        };
        pods += replicas;
        spec["schedulerName"] = json!(scheduler);
        for container in spec["containers"].as_array_mut().into_iter().flatten() {
            (container["image"], container["command"], container["args"]) =
                (json!(WORKLOAD), json!(["sh", "-c"]), json!([script()]));
        }
    }
    let manifest = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    until("the manifest to be accepted", || {
        test.kube.kubectl_with(&["apply", "-f", "-"], &manifest)
    })?;
    let checked = test.expect_all_bound(pods.try_into()?).and_then(|names| {
        names
            .iter()
            .try_for_each(|name| check_pod(&test, nodes, name))
    });
    let kinds =
        "deployments,pods,resourceclaims,resourceclaimtemplates,computedomains.resource.nvidia.com";
    test.kube
        .kubectl(&["delete", kinds, "--all", "--timeout=90s"])?;
    checked
}

/// Each container has just the devices of the requests that it names, set up as their configuration says.
fn check_pod(test: &Test<Real>, nodes: &[&RealNode], name: &str) -> Result<()> {
    let (pod, claim) = (test.expect_phase(name, "Running")?, test.claim_of(name)?);
    let node = nodes
        .iter()
        .find(|node| pod["spec"]["nodeName"] == node.name())
        .context("it is on a node with no driver")?;
    let allocation = &claim["status"]["allocation"]["devices"];
    for container in items(&pod["spec"]["containers"]) {
        let (report, request) = (
            test.report(name, text(&container["name"]))?,
            &container["resources"]["claims"][0]["request"],
        );
        let [result] = items(&allocation["results"])
            .iter()
            .filter(|own| request.is_null() || own["request"] == *request)
            .collect::<Vec<_>>()[..]
        else {
            anyhow::bail!("the check knows only containers with one device")
        };
        let mut configs = items(&allocation["config"]).iter();
        let config = configs.find(|own| items(&own["requests"]).contains(&result["request"]));
        let config = config.map_or(&Value::Null, |own| &own["opaque"]["parameters"]);
        if result["driver"] != GPU_CLASS {
            let channels = report
                .get("DEVICES")
                .split(' ')
                .filter(|path| path.contains("/channel"))
                .count();
            same(
                channels,
                if config["allocationMode"] == "All" {
                    2048
                } else {
                    1
                },
            )?;
            same(
                (report.get("CHANNEL"), node.pids(IMEX_DAEMON)?.len()),
                (&*format!("{CHANNEL_MAJOR:x}:0"), 1),
            )?;
            continue;
        }
        if let Some((parent, rest)) = text(&result["device"]).split_once("-mig-") {
            let (index, own) = report.instance(&node.machine)?;
            same(
                parent,
                format!("gpu-{}", node.machine.hardware.gpus[index].minor),
            )?;
            ensure!(
                rest.ends_with(&format!("-{}-{}", own.profile, own.start)),
                "it has {own:?} for {rest}"
            );
            continue;
        }
        let mut gpus = node.machine.hardware.gpus.iter().enumerate();
        let (index, gpu) = gpus
            .find(|(_, gpu)| result["device"] == format!("gpu-{}", gpu.minor))
            .context("no such GPU")?;
        same(report.gpus(&node.machine)?, [index])?;
        let (sim, sharing) = (&node.machine.sim, &config["sharing"]);
        same(
            sim.time_slice(&gpu.uuid),
            if sharing["timeSlicingConfig"]["interval"] == "Long" {
                3
            } else {
                0
            },
        )?;
        let expected = if sharing["strategy"] == "MPS" {
            let gib: u64 = text(&sharing["mpsConfig"]["defaultPinnedDeviceMemoryLimit"])
                .trim_end_matches("Gi")
                .parse()?;
            (
                format!(
                    "attached to {} with {}M and {}%",
                    gpu.uuid,
                    gib * 1024,
                    sharing["mpsConfig"]["defaultActiveThreadPercentage"]
                ),
                3,
            )
        } else {
            ("no daemon: running with no limits".into(), 0)
        };
        same(
            (report.get("APP").to_owned(), sim.compute_mode(&gpu.uuid)),
            expected,
        )?;
    }
    Ok(())
}

fn claims_outlast_the_agent_the_kubelet_and_a_power_cut(test: &Test<Real>) -> Result<()> {
    let node = &test.cluster.nodes[1];
    crds::install(&test.kube, NVIDIA_DOMAIN, "ComputeDomain")?;
    let shared = json!({"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 2, "offerAs": "DRA"});
    test.share_on(node.name(), &json!([shared, {"offerAs": "Both"}]))?;
    test.expect_shared()?;
    test.kube.create(NVIDIA_DOMAIN, &nvidia_domain("d", 0))?;
    test.add_claim_template("half", &dra::on_one_gpu(dra::spec(SHARE_CLASS, 2, None)))?;
    let mps = json!({"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 20}});
    test.add_claim_template(
        "mps",
        &dra::with_gpu_config(dra::spec(GPU_CLASS, 2, None), &mps),
    )?;
    let channel = json!({"name": "channel", "resourceClaimTemplateName": "d"});
    for pod in [
        claimant("half", "half").by_default_scheduler(),
        claimant("mps", "mps"),
    ] {
        test.add(
            &pod.claim(&channel)
                .script(&script())
                .spec("restartPolicy", json!("Always")),
        )?;
    }
    let check = || {
        let (half, mps) = (test.report("half", "main")?, test.report("mps", "main")?);
        same(
            half.get("APP"),
            format!("attached to {} with 40778M and 50%", node.machine.gpu(0)),
        )?;
        same(
            (
                mps.get("APP").matches("81559M and 20%").count(),
                mps.gpus(&node.machine)?.len(),
            ),
            (2, 2),
        )?;
        same(
            [half.get("CHANNEL"), mps.get("CHANNEL")],
            [&*format!("{CHANNEL_MAJOR:x}:0"); 2],
        )?;
        test.expect_allocatable(node, GPU, 1)
    };
    check()?;
    let daemons = || {
        anyhow::Ok(BTreeSet::from_iter(
            [node.pids(MPS_DAEMON)?, node.pids(IMEX_DAEMON)?].concat(),
        ))
    };
    let before = daemons()?;
    test.cluster.replace_agent(node)?;
    let slice = || {
        let mut slices = test.kube.list(Kind::Slice)?.into_iter();
        let own = slices.find(|own| {
            own["spec"]["nodeName"] == node.name() && own["spec"]["driver"] == GPU_CLASS
        });
        own.map(|own| own["metadata"]["uid"].clone())
            .context("there is none")
    };
    let old = until("the slice", slice)?;
    node.shell("kill -9 $(cat /run/kubelet.pid)")?;
    until("the slice that the kubelet deleted to be back", || {
        same(slice()? == old, false)
    })?;
    same((before.len(), &before), (3, &daemons()?))?;
    ["half", "mps"]
        .into_iter()
        .try_for_each(|name| test.expect_undisturbed(name))?;

    node.power_on()?;
    // The kubelet asks before the agent is back, and again only after more than a minute.
    let restarted =
        json!({"status": {"containerStatuses": [{"restartCount": 1, "state": {"running": {}}}]}});
    within(
        std::time::Duration::from_mins(4),
        "the pods to run again",
        || {
            ["half", "mps"]
                .into_iter()
                .try_for_each(|name| test.kube.check(Kind::Pod, name, &restarted).map(drop))
        },
    )?;
    check()?;
    test.kube.delete(NVIDIA_DOMAIN, "d")
}

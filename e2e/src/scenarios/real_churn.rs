//! Hundreds of short pods through two real kubelets.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oarlock_hardware::GPU_MEMORY_MIB;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::fixtures::{GIB, GPU, Pod, REPORT, SHARED, container, pod, same};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, items, text};
use crate::rig::real::{Real, RealNode};
use crate::rig::{until, within};

scenarios! { Real:
    two_hundred_mixed_pods_churn_within_their_limits,
    two_hundred_whole_and_sharing_pods_take_turns_on_demand,
}

const PODS: usize = 200;

/// Reports, with the node's clock before and after. A sidecar stays until it is told to end.
fn churn_pod(number: usize, random: &mut StdRng, other: (&str, u32), last: bool) -> Pod {
    let (resource, most) = if random.random_bool(0.5) {
        (SHARED, 3)
    } else {
        other
    };
    let probe = if resource == GPU {
        // A GPU's UUID ends in its index, and the minors run the other way.
        "echo MODES=$(for node in /dev/nvidia[0-9]; do tail -n 1 /sim/mode.*$((3 - ${node#/dev/nvidia})); done)"
    } else {
        "echo APP=$(cuda-app)"
    };
    let mut holder = |name: &str, rest: &str| {
        let clock = |label| format!("echo {label}=$(cut -d' ' -f1 /proc/uptime)");
        let script = format!(
            "end() {{ {}; exit; }}; trap end TERM; {}; {probe}; {REPORT}; {rest}; end",
            clock("END"),
            clock("START")
        );
        let mut container = container(
            name,
            &json!({resource: random.random_range(1..=most)}),
            &script,
        );
        container["volumeMounts"] = json!([{"name": "sim", "mountPath": "/sim", "readOnly": true}]);
        container
    };
    let work = if last {
        "sleep 3600 & wait"
    } else {
        "sleep 0.5"
    };
    let (mut early, mut main) = (Vec::new(), vec![holder("main", work)]);
    match number % 5 {
        0 => early.push(holder("init", "true")),
        1 => main.push(holder("second", work)),
        2 => {
            early.push(holder("sidecar", "sleep 3600 & wait"));
            early[0]["restartPolicy"] = json!("Always");
        }
        _ => {}
    }
    pod(&format!("p{number}"), &json!({}))
        .spec("containers", main.into())
        .spec("initContainers", early.into())
        .spec(
            "volumes",
            json!([{"name": "sim", "hostPath": {"path": "/usr/sim"}}]),
        )
        .spec("terminationGracePeriodSeconds", json!(20))
}

fn two_hundred_mixed_pods_churn_within_their_limits(test: &Test<Real>) -> Result<()> {
    let rules = json!([
        {"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 6, "maxPerContainer": 3},
        {"strategy": "MPS", "byMemory": true, "maxPerContainer": 30},
    ]);
    test.share(&json!({}), &rules)?;
    test.expect_shared()?;
    let mut random = StdRng::seed_from_u64(4);
    churn(test, &mut random, (GIB, 30))?;
    for number in PODS..PODS + 5 {
        test.add(&churn_pod(number, &mut random, (GIB, 30), true))?;
        test.expect_phase(&format!("p{number}"), "Running")?;
    }
    let holdings = test.cluster.nodes.iter().map(|node| {
        until("the ledger to equal the kubelet's record", || {
            compare_records(test, node)
        })
    });
    same(holdings.sum::<Result<usize>>()?, 8)
}

fn two_hundred_whole_and_sharing_pods_take_turns_on_demand(test: &Test<Real>) -> Result<()> {
    test.share(
        &json!({}),
        &json!([{"strategy": "MPS", "shares": 6, "maxPerContainer": 3, "onDemand": true}]),
    )?;
    test.expect_shared()?;
    test.cluster.expect_serving()?;
    churn(test, &mut StdRng::seed_from_u64(8), (GPU, 2))?;
    test.cluster.nodes.iter().try_for_each(|node| {
        test.expect_allocatable(node, GPU, 4)
            .and(test.expect_allocatable(node, SHARED, 24))
    })
}

/// Half the pods take shares and half the `other` resource. None may fail, or overlap with more than fits a GPU.
fn churn(test: &Test<Real>, random: &mut StdRng, other: (&str, u32)) -> Result<()> {
    (0..PODS).try_for_each(|number| test.add(&churn_pod(number, random, other, false)))?;
    let pods = within(Duration::from_mins(15), "every pod to end", || {
        std::thread::sleep(Duration::from_secs(2));
        let pods = test.kube.list(Kind::Pod)?;
        same(
            pods.iter()
                .filter(|pod| !["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])))
                .count(),
            0,
        )
        .map(|()| pods)
    })?;
    // Each container's own words: when it ran, and under which limit on which GPU.
    let mut steps: BTreeMap<String, Vec<(u64, i64, &str)>> = BTreeMap::new();
    for pod in &pods {
        let name = text(&pod["metadata"]["name"]);
        ensure!(
            pod["status"]["phase"] == "Succeeded",
            "{name} failed: {}",
            pod["status"]
        );
        for container in items(&pod["spec"]["containers"])
            .iter()
            .chain(items(&pod["spec"]["initContainers"]))
        {
            let report = test.report(name, text(&container["name"]))?;
            let machine = &test.cluster.node_of(pod)?.machine;
            let gpus = report
                .gpus(machine)?
                .into_iter()
                .map(|index| machine.gpu(index));
            let (gpu, limit) = (
                gpus.collect::<Vec<_>>().join(","),
                report
                    .get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
                    .trim_start_matches("0="),
            );
            let units = |resource| {
                text(&container["resources"]["limits"][resource])
                    .parse::<u64>()
                    .unwrap_or(0)
            };
            let mut memory = units(SHARED) * (GPU_MEMORY_MIB / 6) + units(GIB) * 1024;
            if units(GPU) > 0 {
                // The compute mode goes back only once the daemon has gone.
                same(
                    (
                        name,
                        gpu.split(',').count() as u64,
                        limit,
                        report.get("MODES").contains('3'),
                    ),
                    (name, units(GPU), "", false),
                )?;
                memory = GPU_MEMORY_MIB;
            } else {
                same(limit, format!("{memory}M"))?;
                ensure!(
                    !gpu.contains(',')
                        && report
                            .get("APP")
                            .starts_with(&format!("attached to {gpu} with {limit}")),
                    "{name}: {}",
                    report.0
                );
            }
            let time = |label| {
                report
                    .get(label)
                    .replace('.', "")
                    .parse::<u64>()
                    .with_context(|| format!("{name} has no {label}: {}", report.0))
            };
            for gpu in gpu.split(',') {
                steps.entry(gpu.into()).or_default().extend([
                    (time("START")?, i64::try_from(memory)?, name),
                    (time("END")?, -i64::try_from(memory)?, name),
                ]);
            }
        }
    }
    same((pods.len(), steps.len()), (PODS, 8))?;
    for (gpu, mut steps) in steps {
        steps.sort_unstable();
        let mut held = 0;
        for (at, (_, change, _)) in steps.iter().enumerate() {
            held += change;
            ensure!(
                held <= i64::try_from(GPU_MEMORY_MIB)?,
                "{gpu} had {held} MiB of limits at once, after {:?}",
                &steps[at.saturating_sub(6)..=at]
            );
        }
    }
    Ok(())
}

/// Compares NodeDevices with the kubelet's checkpoint file, and returns how many containers both list.
fn compare_records(test: &Test<Real>, node: &RealNode) -> Result<usize> {
    let running: Vec<_> = test
        .kube
        .list(Kind::Pod)?
        .into_iter()
        .filter(|pod| pod["status"]["phase"] == "Running")
        .map(|pod| pod["metadata"]["uid"].clone())
        .collect();
    let checkpoint: Value = serde_json::from_str(
        &node.shell("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")?,
    )?;
    // The checkpoint keeps pods that have ended until the next allocation.
    let entries = items(&checkpoint["Data"]["PodDeviceEntries"])
        .iter()
        .filter(|entry| running.contains(&entry["PodUID"]));
    let of_kubelet = entries.map(|entry| {
        let ids: Vec<_> = entry["DeviceIDs"]
            .as_object()
            .into_iter()
            .flatten()
            .flat_map(|(_, ids)| items(ids))
            .collect();
        let gpus: BTreeSet<_> = ids
            .iter()
            .filter_map(|id| text(id).split("::").next())
            .collect();
        format!(
            "{} {} {} {} {gpus:?}",
            entry["PodUID"],
            entry["ContainerName"],
            entry["ResourceName"],
            ids.len()
        )
    });
    let status = test.kube.get(Kind::Devices, node.name())?["status"].take();
    let of_ledger = items(&status["devices"]).iter().flat_map(|gpu| {
        items(&gpu["allocations"]).iter().map(|held| {
            format!(
                "{} {} {} {} {{{}}}",
                held["podUID"], held["container"], held["resource"], held["units"], gpu["id"]
            )
        })
    });
    let (of_kubelet, of_ledger): (BTreeSet<_>, BTreeSet<_>) =
        (of_kubelet.collect(), of_ledger.collect());
    same(&of_ledger, &of_kubelet).map(|()| of_ledger.len())
}

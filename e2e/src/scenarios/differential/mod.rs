//! Puts the same generated cases to Oarlock and to kube-scheduler, and compares whether each finds a node.
//! A case is built twice, on nodes of its own, so that neither scheduler sees what the other did.
//! Oarlock goes first. Where it finds a node, that is the only one on which kube-scheduler's case has room.

mod generate;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use self::generate::{Case, NAMESPACES, RUNTIME_CLASS, WITH_CLAIMS, claims};
use super::fixtures::same;
use super::{Test, scenarios};
use crate::rig::control_plane::Dra;
use crate::rig::kube::{Kind, Kube, in_parallel, items, text};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    oarlock_and_kube_scheduler_agree_on_a_sample,
    oarlock_and_kube_scheduler_agree_on_a_sample_of_claims,
}

const BATCH: usize = 250;

/// For each kind of constraint, the cases that had it: how many fitted, and how many did not.
type Coverage = BTreeMap<&'static str, [u32; 2]>;

/// For each probe that has had its turn: the node that was found for it, or why there was none.
type Verdicts = HashMap<String, Result<String, String>>;

fn oarlock_and_kube_scheduler_agree_on_a_sample(test: &Test<Simulated>) -> Result<()> {
    compare(
        &test.cluster.control.dir.join(&test.kube.namespace),
        &(0..200).collect::<Vec<_>>(),
        &mut Coverage::new(),
    )
}

fn oarlock_and_kube_scheduler_agree_on_a_sample_of_claims(test: &Test<Simulated>) -> Result<()> {
    compare(
        &test.cluster.control.dir.join(&test.kube.namespace),
        &(WITH_CLAIMS..WITH_CLAIMS + 100).collect::<Vec<_>>(),
        &mut Coverage::new(),
    )
}

pub fn run(dir: &Path, first: u64, cases: u64) -> Result<()> {
    let (seeds, mut coverage): (Vec<_>, _) = ((first..first + cases).collect(), Coverage::new());
    let mut failed = 0;
    for batch in seeds.chunks(BATCH) {
        let (first, last) = (batch[0], batch[batch.len() - 1]);
        match compare(&dir.join(first.to_string()), batch, &mut coverage) {
            Ok(()) => println!("They agree on seeds {first} to {last}"),
            Err(error) => {
                println!("Seeds {first} to {last}: {error:#}");
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} batches of cases failed");
    println!("\n{:<24}{:>6}{:>12}", "constraint", "fit", "did not fit");
    for (constraint, [refused, fitted]) in coverage {
        println!("{constraint:<24}{fitted:>6}{refused:>12}");
    }
    Ok(())
}

fn compare(dir: &Path, seeds: &[u64], coverage: &mut Coverage) -> Result<()> {
    let has_claims = seeds.iter().any(|seed| *seed >= WITH_CLAIMS);
    let cluster = Simulated::start_with(
        dir,
        if has_claims {
            Dra::WithGates
        } else {
            Dra::AsShipped
        },
    )?;
    let (_operator, kube) = (cluster.operator()?, &cluster.control.kube);
    for name in NAMESPACES {
        kube.new_namespace(name)?.patch(
            Kind::Namespace,
            name,
            &json!({"metadata": {"labels": {"team": name, "resource.kubernetes.io/admin-access": "true"}}}),
        )?;
    }
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": RUNTIME_CLASS}, "handler": "vm", "overhead": {"podFixed": {"cpu": "500m"}}});
    kube.apply(&class.to_string())?;
    for class in claims::classes() {
        kube.create(Kind::DeviceClass, &class)?;
    }
    let kube = kube.in_namespace(NAMESPACES[0]);
    let cases = |scheduler| -> Vec<Case> {
        seeds
            .iter()
            .map(|&seed| Case::new(seed, scheduler))
            .collect()
    };
    let (ours, mut theirs) = (cases("oarlock"), cases("default-scheduler"));
    put(&kube, &ours)?;
    let chosen = await_choices(&kube, &ours)?;
    for (case, twin) in ours.iter().zip(&mut theirs) {
        if let Some(Ok(node)) = chosen.get(&case.name) {
            twin.fill_all_but(node);
        }
    }
    put(&kube, &theirs)?;

    let agreed = || {
        let verdicts = verdicts(&kube)?;
        let (claims, mut differing) = (kube.list(Kind::ResourceClaim)?, Vec::new());
        for (case, twin) in ours.iter().zip(&theirs) {
            let (our, their) = (verdicts.get(&case.name), verdicts.get(&twin.name));
            let was_pinned = matches!(chosen.get(&case.name), Some(Ok(_)));
            let agree = match (our, their) {
                // The names of twin nodes differ in their first letter.
                (Some(Ok(our)), Some(Ok(their))) => !was_pinned || our[1..] == their[1..],
                (Some(Err(_)), Some(Err(_))) => true,
                _ => false,
            };
            if !agree {
                differing.push(format!(
                    "\n{} {:?}\n  Oarlock: {our:?}\n  kube-scheduler: {their:?}{}{}",
                    case.name,
                    case.features,
                    case.describe_devices(),
                    allocations(&claims, [case, twin])
                ));
            }
        }
        ensure!(
            differing.is_empty(),
            "they differ on {} cases:{}",
            differing.len(),
            differing[..differing.len().min(8)].concat()
        );
        Ok(verdicts)
    };
    let verdicts = until("both schedulers to agree", agreed)?;
    throughout(Duration::from_secs(2), "them to go on agreeing", || {
        agreed().map(drop)
    })?;
    let mut all = [0, 0];
    for case in &ours {
        let fitted = usize::from(verdicts[&case.name].is_ok());
        all[fitted] += 1;
        for feature in case.features.iter().copied().chain(["(all cases)"]) {
            coverage.entry(feature).or_default()[fitted] += 1;
        }
    }
    ensure!(
        seeds.len() < 100 || all.iter().all(|cases| cases * 5 > seeds.len()),
        "the cases are too one-sided to show anything: {all:?}"
    );
    Ok(())
}

/// The devices of the cases' claims, a claim on each line.
fn allocations(claims: &[Value], cases: [&Case; 2]) -> String {
    let mut lines = Vec::new();
    for claim in claims {
        let name = text(&claim["metadata"]["name"]);
        if cases
            .iter()
            .any(|case| name.starts_with(&format!("{}-", case.name)))
        {
            let results = items(&claim["status"]["allocation"]["devices"]["results"]).iter();
            let devices: Vec<_> = results
                .map(|own| format!("{}={}", text(&own["request"]), text(&own["device"])))
                .collect();
            lines.push(format!("\n  {name}: {}", devices.join(" ")));
        }
    }
    lines.concat()
}

/// Builds the cases, and then creates their probes.
fn put(kube: &Kube, cases: &[Case]) -> Result<()> {
    in_parallel(cases, |case| case.build(kube))?;
    until("the volume controller", || {
        let pending = |claim: &Value| {
            claim["spec"]["volumeName"].is_string() && claim["status"]["phase"] != "Bound"
        };
        let unseen = |volume: &Value| volume["status"]["phase"] == "Pending";
        ensure!(
            !kube.list(Kind::Volume)?.iter().any(unseen)
                && !kube.list(Kind::Claim)?.iter().any(pending),
            "some volumes are not settled"
        );
        Ok(())
    })?;
    in_parallel(cases, |case| kube.create(Kind::Pod, &case.probe))
}

/// A refusal can come from a cache that was behind, and is then taken back. A Binding cannot be.
/// So this waits until every probe has a verdict and no more of them find a node.
fn await_choices(kube: &Kube, cases: &[Case]) -> Result<Verdicts> {
    let found = |verdicts: &Verdicts| verdicts.values().flatten().count();
    until("Oarlock's choices", || {
        let first = verdicts(kube)?;
        for case in cases {
            ensure!(
                first.contains_key(&case.name),
                "{} has had no turn",
                case.name
            );
        }
        throughout(Duration::from_secs(1), "no more choices", || {
            same(found(&verdicts(kube)?), found(&first))
        })?;
        Ok(first)
    })
}

fn verdicts(kube: &Kube) -> Result<Verdicts> {
    // No provisioner runs, so for a new volume the choice of a node is as far as a scheduler gets.
    let claims = kube.list(Kind::Claim)?;
    let selected: HashMap<&str, &str> = claims
        .iter()
        .filter_map(|claim| {
            let node = &claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"];
            let (probe, _) = text(&claim["metadata"]["name"]).split_once('-')?;
            Some((probe, node.as_str()?))
        })
        .collect();
    let mut verdicts = Verdicts::new();
    let probes: Value = serde_json::from_str(&kube.raw("/api/v1/pods?labelSelector=probe")?)?;
    for pod in items(&probes["items"]) {
        let name = text(&pod["metadata"]["name"]);
        if let Some(node) = pod["spec"]["nodeName"]
            .as_str()
            .or(selected.get(name).copied())
        {
            verdicts.insert(name.into(), Ok(node.into()));
        } else if let Some(refusal) = pod["status"]["conditions"][0]["message"].as_str() {
            verdicts.insert(name.into(), Err(refusal.into()));
        }
    }
    Ok(verdicts)
}

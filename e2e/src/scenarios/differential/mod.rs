//! Puts the same generated cases to Oarlock and to kube-scheduler, and compares whether each finds a node.
//! A case is built twice, on nodes of its own, so that neither scheduler sees what the other did.

mod generate;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use self::generate::{Case, NAMESPACES, RUNTIME_CLASS};
use super::{Test, scenarios};
use crate::rig::kube::{Kind, Kube, contains, in_parallel, text};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated: oarlock_and_kube_scheduler_agree_on_a_sample }

const SCHEDULERS: [&str; 2] = ["oarlock", "default-scheduler"];
const BATCH: usize = 250;

/// For each kind of constraint, the cases that had it: how many fitted, and how many did not.
type Coverage = BTreeMap<&'static str, [u32; 2]>;

fn oarlock_and_kube_scheduler_agree_on_a_sample(test: &Test<Simulated>) -> Result<()> {
    compare(
        &test.cluster.control.dir.join(&test.kube.namespace),
        &(0..200).collect::<Vec<_>>(),
        &mut Coverage::new(),
    )
}

pub fn run(dir: &Path, first: u64, cases: u64) -> Result<()> {
    let (seeds, mut coverage): (Vec<_>, _) = ((first..first + cases).collect(), Coverage::new());
    for batch in seeds.chunks(BATCH) {
        compare(&dir.join(batch[0].to_string()), batch, &mut coverage)?;
        println!(
            "They agree on seeds {} to {}",
            batch[0],
            batch[batch.len() - 1]
        );
    }
    println!("\n{:<24}{:>6}{:>12}", "constraint", "fit", "did not fit");
    for (constraint, [refused, fitted]) in coverage {
        println!("{constraint:<24}{fitted:>6}{refused:>12}");
    }
    Ok(())
}

fn compare(dir: &Path, seeds: &[u64], coverage: &mut Coverage) -> Result<()> {
    let cluster = Simulated::start(dir)?;
    let (_operator, kube) = (cluster.operator()?, &cluster.control.kube);
    for name in NAMESPACES {
        kube.new_namespace(name)?.patch(
            Kind::Namespace,
            name,
            &json!({"metadata": {"labels": {"team": name}}}),
        )?;
    }
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": RUNTIME_CLASS}, "handler": "vm", "overhead": {"podFixed": {"cpu": "500m"}}});
    kube.apply(&class.to_string())?;
    let kube = kube.in_namespace(NAMESPACES[0]);
    let cases: Vec<Case> = seeds
        .iter()
        .flat_map(|&seed| SCHEDULERS.map(|scheduler| Case::new(seed, scheduler)))
        .collect();
    in_parallel(&cases, |case| case.build(&kube))?;
    until("the volume controller", || {
        let pending = |claim: &&Value| {
            claim["spec"]["volumeName"].is_string() && claim["status"]["phase"] != "Bound"
        };
        let unseen = kube
            .list(Kind::Volume)?
            .iter()
            .filter(|volume| volume["status"]["phase"] == "Pending")
            .count();
        ensure!(
            unseen + kube.list(Kind::Claim)?.iter().filter(pending).count() == 0,
            "some volumes are not settled"
        );
        Ok(())
    })?;
    in_parallel(&cases, |case| kube.create(Kind::Pod, &case.probe))?;

    // A refusal can come from a cache that was behind, and is then taken back. A Binding cannot be.
    let agreed = || {
        let verdicts = verdicts(&kube)?;
        let of = |case: &Case| verdicts.get(&case.name).cloned();
        let differing: Vec<_> = cases
            .chunks(2)
            .filter(|pair| {
                of(&pair[0])
                    .zip(of(&pair[1]))
                    .is_none_or(|(ours, theirs)| ours.is_ok() != theirs.is_ok())
            })
            .collect();
        let show = |pair: &&[Case]| {
            format!(
                "\n{} {:?}\n  Oarlock: {:?}\n  kube-scheduler: {:?}",
                pair[0].name,
                pair[0].features,
                of(&pair[0]),
                of(&pair[1])
            )
        };
        ensure!(
            differing.is_empty(),
            "they differ on {} cases:{}",
            differing.len(),
            differing.iter().take(8).map(show).collect::<String>()
        );
        Ok(verdicts)
    };
    let verdicts = until("both schedulers to agree", agreed)?;
    throughout(Duration::from_secs(2), "them to go on agreeing", || {
        agreed().map(drop)
    })?;
    let mut all = [0, 0];
    for case in cases.iter().step_by(2) {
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

/// For each probe that has had its turn: whether a node was found for it, or why not.
fn verdicts(kube: &Kube) -> Result<HashMap<String, Result<(), String>>> {
    // No provisioner runs, so for a new volume the choice of a node is as far as a scheduler gets.
    let chosen = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "~"}}});
    let provisioning: Vec<_> = kube
        .list(Kind::Claim)?
        .into_iter()
        .filter(|claim| contains(claim, &chosen))
        .collect();
    let verdict = |pod: &Value| {
        let name = text(&pod["metadata"]["name"]);
        let found = pod["spec"]["nodeName"].is_string()
            || provisioning
                .iter()
                .any(|claim| text(&claim["metadata"]["name"]).starts_with(&format!("{name}-")));
        let refusal = pod["status"]["conditions"][0]["message"]
            .as_str()
            .map(String::from);
        Some((name.to_owned(), if found { Ok(()) } else { Err(refusal?) }))
    };
    Ok(kube.list(Kind::Pod)?.iter().filter_map(verdict).collect())
}

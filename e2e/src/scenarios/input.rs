//! What tenants write, and what it cannot get them.

use std::time::Duration;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::domains::daemons;
use super::fixtures::{CHANNEL, GPU, pod, same};
use super::{Test, scenarios};
use crate::bench::replay::Script;
use crate::rig::kube::Kind;
use crate::rig::simulated::Simulated;
use crate::rig::throughout;

scenarios! { Simulated:
    a_quantity_is_worth_what_the_api_servers_canonical_form_of_it_is,
    labels_and_annotations_alone_claim_no_node_and_join_no_other_tenant,
}

fn a_quantity_is_worth_what_the_api_servers_canonical_form_of_it_is(
    test: &Test<Simulated>,
) -> Result<()> {
    let (mut random, mut script) = (StdRng::seed_from_u64(9), Script::new()?);
    let mut quantity = || {
        let suffix = [
            "", "m", "u", "n", "k", "M", "G", "Ki", "Mi", "Gi", "e0", "e3", "E-2", "e+6",
        ]
        .choose(&mut random)
        .copied()
        .unwrap_or_default();
        let (whole, fraction) = (random.random_range(1..5000), random.random_range(0..10_000));
        [
            format!("{whole}{suffix}"),
            format!("+0{whole}.{suffix}"),
            format!("{whole}.{fraction:04}{suffix}"),
            format!(".{whole}{suffix}"),
        ][fraction % 4]
            .clone()
    };
    let cases: Vec<_> = (0..400)
        .map(|number| {
            (
                quantity(),
                if number % 2 == 0 {
                    ("cpu", "1m")
                } else {
                    ("memory", "1")
                },
            )
        })
        .collect();
    for (number, (text, (resource, least))) in cases.iter().enumerate() {
        let node = json!({"metadata": {"name": format!("q{number}"), "labels": {"case": number.to_string()}}, "status": {"allocatable": {*resource: text, "pods": 9}}});
        let stored: Value = serde_json::from_str(&test.kube.send(
            "POST",
            "/api/v1/nodes?dryRun=All",
            Some(&node),
        )?)?;
        // The node has the canonical form. A pod that asks for the first form fits, and leaves not the least bit.
        script.add("node", &stored)?;
        for (name, amount) in [("all", text.as_str()), ("more", least)] {
            let mut asking = pod(&format!("{name}{number}"), &json!({}))
                .spec("nodeSelector", json!({"case": number.to_string()}))
                .0;
            asking["spec"]["containers"][0]["resources"]["requests"] = json!({*resource: amount});
            script.plan(vec![asking])?;
        }
    }
    let answers = script.run()?;
    same(answers.len(), 2 * cases.len())?;
    answers.chunks(2).zip(&cases).try_for_each(|(pair, case)| {
        same(
            (case, pair[0].places.len(), pair[1].places.len()),
            (case, 1, 0),
        )
    })
}

fn labels_and_annotations_alone_claim_no_node_and_join_no_other_tenant(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.node("n", Some(1))?;
    test.share_on(
        node.name(),
        &json!([{"strategy": "TimeSlicing", "shares": 2, "onDemand": true}]),
    )?;
    node.expect_allocatable("nvidia.com/gpu.shared", 8)?;
    let other = Test {
        cluster: test.cluster,
        kube: test.kube.new_namespace(&test.node_name("other"))?,
    };
    other.add_domain("d", 0)?;
    let every_gpu = (0..4)
        .map(|index| node.machine.gpu(index))
        .collect::<Vec<_>>()
        .join("+");
    let squatter = pod("squatter", &json!({}))
        .domain("d")
        .annotation("oarlock.dev/gpus", &format!("{GPU}={every_gpu}"));
    other.kube.create(
        Kind::Pod,
        &squatter.on(node.name()).by_default_scheduler().0,
    )?;
    other.kube.create(
        Kind::Pod,
        &pod("nowhere", &json!({CHANNEL: 1}))
            .domain("d")
            .on("no-such-node")
            .0,
    )?;
    other.kube.create(
        Kind::Pod,
        &pod("guest", &json!({})).gang("g").on(node.name()).0,
    )?;
    other.expect_phase("squatter", "Running")?;

    test.add_gang("g", &json!({"minMember": 2}))?;
    test.add_domain("d", 0)?;
    test.add(
        pod("first", &json!({GPU: 2, CHANNEL: 1}))
            .gang("g")
            .domain("d"),
    )?;
    test.expect_waiting("first", "WaitingForMembers", "1 of 2 pods exist")?;
    throughout(Duration::from_secs(1), "no daemon for a label", || {
        same(daemons(&[&node]).len(), 0)
    })?;
    test.add(
        pod("second", &json!({GPU: 2, CHANNEL: 1}))
            .gang("g")
            .domain("d"),
    )?;
    test.expect_members("d", &[(&node, 0)])?;
    test.expect_phase("second", "Running")?;
    other.expect_waiting("guest", "PodGroupMissing", &other.kube.namespace)?;
    other.kube.delete(Kind::Namespace, &other.kube.namespace)
}

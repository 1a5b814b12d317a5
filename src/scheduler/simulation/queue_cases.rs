//! How gangs wait and reserve room, in a cluster with no Queues.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::Event;
use super::objects::{key, node, pod};
use super::scene::{NOTHING, Scene};
use crate::scheduler::cache::Update;
use crate::scheduler::offline;
use crate::scheduler::order::GangId;

#[test]
fn a_nominated_pod_keeps_its_room_from_all_but_higher_priorities() {
    let scene = || {
        Scene::new(&[1]).with([pod("theirs")
            .set("spec.schedulerName", "other")
            .set("status.nominatedNodeName", "n0")])
    };
    assert_eq!(
        [0, 1].map(|priority| scene().with([pod("ours").priority(priority)]).until(0)),
        [NOTHING, "bind ours@n0"]
    );
}

#[test]
fn a_blocked_gang_reserves_after_its_wait_and_lets_go_at_the_limit() {
    let mut scene = Scene::new(&[2])
        .gang("g", 2)
        .with([pod("old").on("n0"), pod("g1"), pod("g2")]);
    scene.until(298);
    scene = scene.with([pod("small")]);
    assert_eq!(
        (scene.until(299).as_str(), &scene.record("g").reservation),
        ("bind small@n0", &None)
    );
    scene.until(300);
    assert!(scene.reason("g").contains("room on 1 node is reserved"));
    scene = scene.without("small").with([pod("next")]);
    assert_eq!(
        [1299, 1300].map(|second| scene.until(second)),
        [NOTHING, "bind next@n0"]
    );
    assert_eq!(scene.record("g").reservation, None);
}

#[test]
fn only_the_first_gang_that_could_fit_reserves() {
    let members = ["a1", "a2", "a3", "b1", "b2", "c1", "c2"].map(pod);
    let mut scene = Scene::new(&[2])
        .gang("a", 3)
        .gang("b", 2)
        .gang("c", 2)
        .with([pod("old").on("n0")])
        .with(members);
    scene.until(300);
    assert_eq!(
        ["a", "b", "c"].map(|gang| scene.record(gang).reservation.is_some()),
        [false, true, false]
    );
}

#[test]
fn a_reason_is_not_written_again_for_other_counts_of_nodes_alone() {
    let mut scene = Scene::new(&[1, 1]).with([pod("large").cpus(2)]);
    scene.until(1);
    let first = scene.reason("large").to_owned();
    scene.0.world.put_node(node("n2", "", &[("cpu", 1)]));
    scene.until(9);
    assert_eq!(scene.reason("large"), first);
    scene.0.world.change_node("n2", |node| {
        node.spec.as_mut().unwrap().unschedulable = Some(true);
    });
    scene.until(19);
    assert!(scene.reason("large").contains("1 is cordoned"));
}

#[test]
fn a_gang_that_could_not_reserve_at_first_tries_again() {
    let stuck = pod("stuck")
        .on("n1")
        .set("metadata.deletionTimestamp", "1970-01-01T00:00:00Z");
    let mut scene =
        Scene::new(&[1, 1])
            .gang("g", 2)
            .with([pod("old").on("n0"), stuck, pod("g1"), pod("g2")]);
    scene.until(400);
    assert_eq!(scene.record("g").reservation, None);
    scene = scene.without("stuck");
    scene.until(700);
    assert!(scene.record("g").reservation.is_some());
}

#[test]
fn a_reservation_leaves_a_node_whose_pod_is_stuck() {
    let stuck = pod("stuck")
        .on("n1")
        .set("metadata.deletionTimestamp", "1970-01-01T00:05:00Z");
    let mut scene = Scene::new(&[1, 1]).with([pod("old").on("n0"), stuck, pod("next")]);
    let nodes = [310, 340].map(|second| {
        scene.until(second);
        scene
            .record("next")
            .reservation
            .as_ref()
            .unwrap()
            .nodes
            .join(" ")
    });
    assert_eq!(nodes, ["n1", "n0"]);
}

#[test]
fn another_tenants_terms_use_up_none_of_a_gangs_steps() {
    let without =
        |key: &str| json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
    let term = |number: usize| match number % 2 {
        0 => {
            json!({"topologyKey": "rack", "labelSelector": without(&format!("k{number}")), "namespaceSelector": without("name")})
        }
        _ => {
            json!({"topologyKey": format!("k{number}"), "labelSelector": {}, "namespaceSelector": {}})
        }
    };
    let terms: Value = (0..8000).map(term).collect();
    let averse = pod("averse").on("n0").set(
        "spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution",
        terms,
    );
    let mut scene = Scene::new(&[99, 99])
        .gang("g", 180)
        .with([averse])
        .with((0..180).map(|rank| pod(&format!("g{rank}")).rank(rank)));
    let labels = [("name".into(), "ns".into())].into();
    scene
        .0
        .handle(Event::Watch(key("ns"), Update::Namespace(Some(labels))));
    assert_eq!(scene.until(0).matches("bind").count(), 180);
}

#[test]
fn room_that_cannot_be_enough_wakes_no_gang() {
    for (priority, launcher) in [(0, 5), (9, 5), (0, 1)] {
        let members = [
            pod("g0").cpus(launcher),
            pod("g1").cpus(5),
            pod("g2").cpus(5),
        ];
        let mut scene = Scene::new(&[8, 8])
            .group(
                "g",
                &json!({"minMember": 3, "topology": {"required": "rack"}}),
                &Value::Null,
            )
            .with(members.map(|member| member.priority(priority)))
            .with([pod("a").cpus(8).on("n0"), pod("b").on("n1")]);
        scene.until(1);
        let cycles = scene.cycles();
        scene = scene.without("a");
        scene.until(9);
        assert_eq!(scene.cycles(), cycles, "{priority} {launcher}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]

    #[test]
    fn no_gang_that_could_start_is_left_asleep(
        running in prop::collection::vec((0..3_usize, 1..=3_u64, 0..3_i32), 6..12),
        members in prop::collection::vec(2..=3_u64, 1..6),
        (spare, priority, in_one_rack, rule) in (0..2_usize, 0..3_i32, prop::bool::ANY, 0..6_usize),
    ) {
        let spec = json!({"minMember": (members.len() - spare).max(1), "topology": {"required": in_one_rack.then_some("rack")}});
        let others = running.iter().enumerate().map(|(at, &(node, cpus, priority))| pod(&format!("r{at}")).cpus(cpus).priority(priority).on(&format!("n{node}")));
        let members = members.iter().enumerate().map(|(at, &cpus)| {
            let member = pod(&format!("g{at}")).label("app", "g").cpus(cpus).priority(priority);
            match rule {
                0 => member.requires("podAntiAffinity", "r3", "rack"),
                1 => member.requires("podAffinity", "g", "rack"),
                2 => member.spreads("g", "rack"),
                _ => member,
            }
        });
        let mut scene = Scene::new(&[6, 6, 6]).group("g", &spec, &Value::Null).with(others).with(members);
        for (second, at) in (0..).zip(0..=running.len()) {
            if !scene.until(second).is_empty() {
                break;
            }
            prop_assert!(offline::plan(scene.0.core.cache(), &GangId::Group(key("g")), true).is_err());
            scene = scene.without(&format!("r{at}"));
        }
    }
}

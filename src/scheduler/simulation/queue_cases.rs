use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::objects::{NewPod, SHARE, key, node, pod, shared_gpus};
use super::scene::{NOTHING, Scene};
use super::world::Object;
use crate::api::names::resource::GPU;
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

fn urgent(cpus: u64) -> NewPod {
    pod("urgent").priority(9).cpus(cpus)
}

#[test]
fn an_elastic_gang_loses_one_member_and_is_taken_before_a_whole_pod() {
    let members = (0..11).map(|rank| pod(&format!("e{rank:02}")).rank(rank).on("n0"));
    assert_eq!(
        Scene::new(&[12])
            .gang("e", 1)
            .with(members)
            .with([pod("solo").on("n0"), urgent(1)])
            .until(0),
        "preempt e10"
    );
}

#[test]
fn the_fewest_victims_are_taken_and_a_gang_goes_whole() {
    let scene = |cpus: &[u64]| {
        Scene::new(cpus).gang("g", 3).with([
            pod("g1").on("n0"),
            pod("g2").on("n0"),
            pod("g3").on("n1"),
            urgent(2),
        ])
    };
    assert_eq!(scene(&[2, 1]).until(0), "preempt g1 g2 g3");
    let small = || [pod("s1").on("n2"), pod("s2").on("n2")];
    assert_eq!(scene(&[2, 1, 2]).with(small()).until(0), "preempt s1 s2");
    assert_eq!(
        scene(&[2, 1, 2, 3])
            .with(small())
            .with([pod("large").cpus(2).on("n3"), pod("tiny").on("n3")])
            .until(0),
        "preempt large"
    );
}

#[test]
fn no_one_is_preempted_unless_the_whole_gang_then_fits_and_may_preempt() {
    let scene =
        || Scene::new(&[1, 1]).with([pod("low").on("n0"), pod("equal").priority(9).on("n1")]);
    assert_eq!(
        scene()
            .gang("g", 2)
            .with(["g1", "g2"].map(|name| pod(name).priority(9)))
            .until(0),
        NOTHING
    );
    assert_eq!(
        scene()
            .with([urgent(1).set("spec.preemptionPolicy", "Never")])
            .until(0),
        NOTHING
    );
    assert_eq!(scene().with([urgent(1)]).until(0), "preempt low");
}

#[test]
fn a_disruption_budget_sends_the_preemptor_elsewhere() {
    let ready = json!([{"type": "Ready", "status": "True"}]);
    let guarded = |name| {
        pod(name)
            .cpus(2)
            .on("n0")
            .label("guarded", "yes")
            .phase("Running")
            .set("status.conditions", ready.clone())
    };
    let mut scene = Scene::new(&[4, 4])
        .with([guarded("a"), guarded("b"), urgent(4)])
        .with(["c", "d", "e", "f"].map(|name| pod(name).on("n1")));
    let budget = json!({"spec": {"selector": {"matchLabels": {"guarded": "yes"}}}, "status": {"disruptionsAllowed": 1}});
    scene
        .0
        .world
        .put("one", Object::Budget(from_value(budget).unwrap()));
    assert_eq!(scene.until(0), "preempt c d e f");
}

#[test]
fn a_pod_that_only_repels_the_preemptor_is_the_one_evicted() {
    let averse = urgent(1).requires("podAntiAffinity", "b", "rack");
    assert_eq!(
        Scene::new(&[9])
            .with(["a", "b", "c"].map(|name| pod(name).on("n0")))
            .with([averse])
            .until(0),
        "preempt b"
    );
}

#[test]
fn freed_room_is_kept_for_the_preemptor_which_backs_off_if_another_scheduler_takes_it() {
    let cleared = || {
        let mut scene = Scene::new(&[2, 2])
            .with([pod("a").on("n0"), pod("b").on("n0"), urgent(2)])
            .with(["c", "d"].map(|name| pod(name).priority(5).on("n1")));
        assert_eq!(scene.until(0), "preempt a b");
        scene.without("a")
    };
    let mut kept = cleared().with([pod("again")]);
    assert_eq!(kept.until(1), NOTHING);
    assert_eq!(kept.without("b").until(2), "bind urgent@n0");
    let mut robbed = cleared().with([pod("thief").on("n0").set("spec.schedulerName", "other")]);
    assert_eq!(robbed.until(1), NOTHING);
    robbed = robbed.without("b");
    assert_eq!(
        [29, 31].map(|second| robbed.until(second)),
        [NOTHING, "preempt thief"]
    );
}

#[test]
fn a_whole_pod_preempts_the_sharer_of_an_on_demand_gpu() {
    let devices = shared_gpus(1, |status| {
        let gpu = &mut status["devices"][0];
        gpu["onDemand"] = true.into();
        gpu["dormantOffer"] = json!({"resource": GPU, "units": 1});
        gpu["allocations"] = json!([{"pod": "ns/low", "podUID": "low", "container": "c", "resource": SHARE, "units": 1}]);
    });
    let mut scene = Scene::new(&[]).with([
        pod("low").on("n0").asks(SHARE, 1),
        urgent(1).asks(GPU, 1),
        pod("next").asks(SHARE, 1),
    ]);
    scene
        .0
        .world
        .put_node(node("n0", "", &[("cpu", 9), (SHARE, 4)]));
    scene.0.world.put("n0", Object::Devices(devices.into()));
    assert_eq!(scene.until(0), "preempt low");
    // The kubelet has not caught up, and the GPU is kept meanwhile.
    assert_eq!(scene.without("low").until(1), NOTHING);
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
        let cycles = scene.0.core.totals().cycles;
        scene = scene.without("a");
        scene.until(9);
        assert_eq!(
            scene.0.core.totals().cycles,
            cycles,
            "{priority} {launcher}"
        );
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

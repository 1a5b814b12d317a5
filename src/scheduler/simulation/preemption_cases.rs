//! Who is evicted for a higher priority, in a cluster with no Queues.

use serde_json::{from_value, json};

use super::objects::{NewPod, SHARE, node, pod, shared_gpus};
use super::scene::{NOTHING, Scene};
use super::world::Object;
use crate::api::names::resource::GPU;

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
fn a_gang_with_one_spare_member_is_not_evicted_whole_where_two_pods_would_do() {
    let members = (0..6).map(|rank| pod(&format!("e{rank}")).rank(rank).on(&format!("n{rank}")));
    let scene = Scene::new(&[1; 8])
        .gang("e", 5)
        .with(members)
        .with([pod("a").on("n6"), pod("b").on("n7")]);
    assert_eq!(
        scene
            .gang("u", 2)
            .with(["u1", "u2"].map(|name| pod(name).priority(9)))
            .until(0),
        "preempt a e5"
    );
}

#[test]
fn a_preemptor_spares_the_pod_that_it_must_be_near() {
    let near = urgent(1).requires("podAffinity", "cache", "rack");
    assert_eq!(
        Scene::new(&[2])
            .with([pod("cache").on("n0"), pod("low").on("n0"), near])
            .until(0),
        "preempt low"
    );
}

/// Running and ready, under the budget that `guard` makes.
fn guarded(name: &str, node: &str) -> NewPod {
    pod(name)
        .on(node)
        .label("guarded", "yes")
        .phase("Running")
        .set(
            "status.conditions",
            json!([{"type": "Ready", "status": "True"}]),
        )
}

fn guard(mut scene: Scene, allowed: u32) -> Scene {
    let spec = json!({"selector": {"matchLabels": {"guarded": "yes"}}, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
    let budget = json!({"spec": spec, "status": {"disruptionsAllowed": allowed}});
    scene
        .0
        .world
        .put("budget", Object::Budget(from_value(budget).unwrap()));
    scene
}

#[test]
fn a_disruption_budget_sends_the_preemptor_elsewhere() {
    let scene = Scene::new(&[4, 4])
        .with(["a", "b"].map(|name| guarded(name, "n0").cpus(2)))
        .with(["c", "d", "e", "f"].map(|name| pod(name).on("n1")));
    assert_eq!(
        guard(scene.with([urgent(4)]), 1).until(0),
        "preempt c d e f"
    );
}

#[test]
fn a_budget_over_many_nodes_does_not_hide_the_victim_beyond_it() {
    let pods = (0..140).map(|number| guarded(&format!("p{number}"), &format!("n{}", number / 2)));
    let scene = Scene::new(&[2; 71])
        .with(pods)
        .with([pod("free").cpus(2).priority(1).on("n70"), urgent(2)]);
    assert_eq!(guard(scene, 1).until(0), "preempt free");
}

#[test]
fn a_preemptor_is_woken_when_a_guarded_pod_turns_unready() {
    let mut scene = guard(Scene::new(&[1]).with([guarded("low", "n0"), urgent(1)]), 0);
    assert_eq!(scene.until(1), NOTHING);
    scene
        .0
        .world
        .change_pod("low", |pod| pod.status.as_mut().unwrap().conditions = None);
    assert_eq!(scene.until(2), "preempt low");
}

#[test]
fn the_members_that_make_up_the_minimum_decide_whom_a_gang_may_preempt() {
    let outcome = |minimum: u32| {
        Scene::new(&[2])
            .gang("g", minimum)
            .with([pod("victim").cpus(2).priority(5).on("n0")])
            .with([pod("g1").priority(9), pod("g2").priority(1)])
            .until(0)
    };
    assert_eq!([1, 2].map(outcome), ["preempt victim", NOTHING]);
}

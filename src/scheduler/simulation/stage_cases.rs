//! Gangs whose pods come in stages, with the clock and the leader in the test's hands.

use serde_json::{Value, from_value, json};

use super::objects::{NewPod, node, pod};
use super::scene::{NOTHING, Scene};
use super::world::{Kind, Object};
use crate::api::names::{annotation, jobset, leader_worker};
use crate::scheduler::source::jobset::JobSet;
use crate::scheduler::source::kubernetes::{PodGroup, V1Beta1};
use crate::scheduler::source::leader_worker::LeaderWorkerSet;
use crate::scheduler::source::{self, GangSource};

impl Scene {
    fn source<S: GangSource>(mut self, spec: &Value) -> Self {
        let object: source::Object<S> = from_value(json!({"spec": spec})).unwrap();
        self.0
            .world
            .put("set", Object::Source(S::KIND, S::describe(object)));
        self
    }
}

fn template(cpus: u64) -> Value {
    json!({"spec": {"containers": [{"name": "c", "resources": {"limits": {"cpu": cpus}}}]}})
}

/// A leader of one CPU, and two workers of two that come once it is ready.
fn leader_ready(cpus: &[u64]) -> Scene {
    let templates =
        json!({"size": 3, "leaderTemplate": template(1), "workerTemplate": template(2)});
    Scene::new(cpus).source::<LeaderWorkerSet>(
        &json!({"startupPolicy": "LeaderReady", "leaderWorkerTemplate": templates}),
    )
}

fn member(index: u64) -> NewPod {
    pod(&format!("m{index}"))
        .cpus(index.min(1) + 1)
        .annotate(annotation::MIN_MEMBER, "all")
        .annotate(leader_worker::SIZE, "3")
        .label(leader_worker::NAME, "set")
        .label(leader_worker::GROUP, "key")
        .label(leader_worker::INDEX, &index.to_string())
}

#[test]
fn the_room_of_a_stage_that_never_comes_is_given_up_at_the_deadline_whoever_leads() {
    let mut scene = leader_ready(&[5]).with([member(0)]);
    assert_eq!(scene.until(1), "bind m0@n0");
    let mut scene = scene.with([pod("x")]);
    assert_eq!(scene.until(500), NOTHING);
    let mut scene = scene.begins_at(600);
    assert_eq!(scene.until(999), NOTHING);
    assert_eq!(scene.until(1000), "bind x@n0");
    // The stage is still a gang.
    assert_eq!(scene.with([member(1), member(2)]).until(1100), NOTHING);
}

#[test]
fn a_new_leader_gives_a_stages_room_to_no_gang_ahead_of_it() {
    for workers in [vec![member(1)], vec![member(1), member(2)]] {
        let mut scene = leader_ready(&[5]).with([pod("x")
            .cpus(4)
            .set("spec.schedulingGates", json!([{"name": "g"}]))]);
        scene.until(5);
        let mut scene = scene.with([member(0)]);
        assert_eq!(scene.until(10), "bind m0@n0");
        scene.0.world.change_pod("x", |pod| {
            pod.spec.as_mut().unwrap().scheduling_gates = None
        });
        let expected = if workers.len() == 2 {
            "bind m1@n0, bind m2@n0"
        } else {
            NOTHING
        };
        assert_eq!(scene.with(workers).begins_at(20).until(30), expected);
    }
}

#[test]
fn the_held_room_moves_off_a_node_that_goes_and_ends_with_the_leader() {
    let mut scene = leader_ready(&[1, 4]).with([member(0)]);
    assert_eq!(scene.until(1), "bind m0@n0");
    scene.0.world.put_node(node("n2", "rack=n2", &[("cpu", 4)]));
    scene.until(2);
    scene.0.world.remove(Kind::Node, "n1");
    let mut scene = scene.with([pod("x")]);
    assert_eq!(scene.until(10), NOTHING);
    assert_eq!(scene.without("m0").until(11).matches("bind x").count(), 1);
}

#[test]
fn a_first_pod_preempts_for_its_whole_gang_or_not_at_all() {
    let others = |priority| {
        [
            pod("low").cpus(2).on("n0"),
            pod("other").cpus(2).priority(priority).on("n0"),
        ]
    };
    assert_eq!(
        leader_ready(&[5])
            .with(others(9))
            .with([member(0).priority(5)])
            .until(10),
        NOTHING
    );
    let mut scene = leader_ready(&[5])
        .with(others(0))
        .with([member(0).priority(5)]);
    assert_eq!(scene.until(10), "preempt low other");
    let mut scene = scene.without("low").without("other").with([pod("x")]);
    assert_eq!(scene.until(20), "bind m0@n0");
}

#[test]
fn every_phase_must_fit_and_a_member_that_runs_on_counts_in_each() {
    let jobs = |name: &str, cpus, pods: u64, after: &[&str]| {
        let after: Vec<_> = after
            .iter()
            .map(|name| json!({"name": name, "status": "Complete"}))
            .collect();
        json!({"name": name, "dependsOn": after, "template": {"spec": {"parallelism": pods, "template": template(cpus)}}})
    };
    let all = [
        jobs("server", 1, 1, &[]),
        jobs("fetch", 1, 1, &[]),
        jobs("train", 1, 4, &["fetch"]),
        jobs("check", 3, 1, &["train"]),
    ];
    let first = [("server", "0"), ("fetch", "1")].map(|(role, index)| {
        let own = pod(role)
            .annotate(annotation::MIN_MEMBER, "all")
            .label(jobset::NAME, "set");
        own.label(jobset::REPLICATED_JOB, role)
            .label(jobset::JOB_INDEX, index)
            .owned_by(role)
    });
    let starts = |cpus: &[u64]| {
        let scene = Scene::new(cpus).source::<JobSet>(&json!({"replicatedJobs": all}));
        scene.with(first.clone()).until(10).matches("bind").count()
    };
    assert_eq!([starts(&[4]), starts(&[2, 2, 2]), starts(&[5])], [0, 0, 2]);
}

#[test]
fn each_pod_of_a_basic_group_may_preempt_by_itself() {
    let own = |name| pod(name).set("spec.schedulingGroup", json!({"podGroupName": "set"}));
    let scene = Scene::new(&[2])
        .source::<PodGroup<V1Beta1>>(&json!({"schedulingPolicy": {"basic": {}}, "priority": 5}));
    let mut scene = scene.with([pod("low").on("n0"), own("a"), own("b")]);
    assert_eq!(scene.until(10), "bind a@n0, preempt low");
    assert_eq!(scene.without("low").until(20), "bind b@n0");
}

//! Claims beside what takes time: selectors, watches, stages and other gangs' plans.

use serde_json::{Value, json};

use super::objects::{ENTRY, claim_spec, gpus};
use crate::api::names::resource::GPU;
use crate::scheduler::simulation::Event;
use crate::scheduler::simulation::frameworks::{of_job_set, replicated_job};
use crate::scheduler::simulation::objects::{node, pod};
use crate::scheduler::simulation::scene::{NOTHING, Scene};
use crate::scheduler::source::jobset::JobSet;

const ANY_INDEX: &str = "device.attributes['gpu.example.com'].index >= 0";

#[test]
fn no_pod_is_preempted_while_a_free_device_has_yet_to_be_judged() {
    let mut scene = Scene::with_driver(&[1, 0]);
    scene
        .0
        .world
        .put_template("picky", claim_spec(1, Some(ANY_INDEX)));
    let mut scene = scene.running([pod("low").claims_from("picky")]);
    scene.0.world.put_pool("n1", &gpus(1));
    let mut scene = scene.with([pod("urgent").priority(9).claims_from("picky")]);
    assert_eq!(scene.pass(2), "allocate urgent=g0, bind urgent@n1");

    let mut scene = Scene::with_driver(&[0, 1]);
    scene
        .0
        .world
        .put_node(node("n0", "rack=n0", &[("cpu", 16), (GPU, 1)]));
    let pods = [
        pod("low").asks(GPU, 1).on("n0"),
        pod("urgent").priority(9).asks(GPU, 1),
    ];
    let log = scene.with(pods).begins_at(0).pass(2);
    assert!(
        log.ends_with("bind urgent@n1") && !log.contains("preempt"),
        "{log}"
    );
}

#[test]
fn a_new_leader_gives_no_one_the_room_of_a_gang_whose_selectors_it_has_yet_to_evaluate() {
    let mut scene = Scene::with_driver(&[1])
        .running([pod("low").claims(1)])
        .gang("g", 1);
    scene
        .0
        .world
        .put_template("picky", claim_spec(1, Some(ANY_INDEX)));
    let mut scene = scene.with([pod("g1").priority(9).cpus(16).claims_from("picky")]);
    assert_eq!(scene.pass(2), "preempt low");
    let mut scene = scene.without("low").with([pod("rival")]).begins_at(5);
    assert_eq!(scene.pass(2), "allocate g1=g0, bind g1@n0");
}

#[test]
fn a_claim_for_extended_resources_is_used_before_its_watch_shows_it() {
    let mut scene = Scene::with_driver(&[1]);
    scene.pass(1);
    let Scene(mut simulation) = scene.with([pod("p").asks(GPU, 1)]);
    simulation.catch_up();
    for _ in 0..9 {
        simulation.handle(Event::Tick);
        simulation.answer_all();
    }
    assert_eq!(
        simulation.log,
        ["allocate p-extended-resources-p=g0", "bind p@n0"]
    );
}

#[test]
fn a_later_stage_has_room_held_on_the_devices_of_the_one_before() {
    let claiming = |mut job: Value| {
        job["template"]["spec"]["template"]["spec"]["resourceClaims"] =
            json!([{"name": ENTRY, "resourceClaimTemplateName": "2"}]);
        job
    };
    let jobs = [
        replicated_job("first", 1, 1, &[]),
        replicated_job("second", 1, 1, &[("first", "Complete")]),
    ];
    let mut scene = Scene::with_driver(&[2])
        .source::<JobSet>(&json!({"replicatedJobs": jobs.map(claiming)}))
        .job("first", 1, 1, 0)
        .job("second", 1, 1, 0)
        .running([of_job_set("a", "first", 0).claims(2)])
        .with([pod("rival").claims(1)]);
    assert_eq!(scene.pass(2), NOTHING);
    scene.0.world.set_phase("a", "Succeeded");
    assert_eq!(scene.until(4), NOTHING);
    assert_eq!(scene.pass(2), NOTHING);
    let mut scene = scene.with([of_job_set("b", "second", 0).claims(2)]);
    assert_eq!(scene.pass(2), "allocate b=g0+g1, bind b@n0");
}

#[test]
fn a_pod_is_not_evicted_for_a_charge_that_would_pass_to_another() {
    let sharers = ["a1", "a2"].map(|name| {
        pod(name)
            .label("oarlock.dev/queue", "a")
            .names_claim("shared")
    });
    let scene = Scene::with_driver(&[8])
        .claim("shared", &claim_spec(2, None))
        .queue("a", &json!({"resource": GPU, "limit": 2}));
    let [first, second] = sharers;
    let urgent = pod("urgent")
        .label("oarlock.dev/queue", "a")
        .priority(5)
        .claims(1);
    assert_eq!(
        scene
            .running([first, second.priority(9)])
            .with([urgent])
            .pass(3),
        NOTHING
    );
}

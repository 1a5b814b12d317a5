//! How gangs get, share and give back the devices of resource claims.

use itertools::Itertools;
use serde_json::{from_value, json};

use super::objects::{claim_spec, gpus};
use crate::api::names::resource::GPU;
use crate::scheduler::simulation::objects::{NewPod, node, pod};
use crate::scheduler::simulation::scene::{NOTHING, Scene};
use crate::scheduler::simulation::world::Kind;

impl Scene {
    /// What a driver reports of the claim's first device.
    fn report(&mut self, claim: &str, condition: &str) {
        self.0.world.change_resource_claim(claim, |claim| {
            let status = claim.status.as_mut().unwrap();
            let result = &json!(status.allocation)["devices"]["results"][0];
            let condition = json!({"type": condition, "status": "True", "reason": "", "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z"});
            let device = json!({"driver": result["driver"], "pool": result["pool"], "device": result["device"], "conditions": [condition]});
            status.devices = from_value(json!([device])).unwrap();
        });
    }
}

fn pair(gpus: u64) -> [NewPod; 2] {
    ["g1", "g2"].map(|name| pod(name).claims(gpus))
}

fn verbs(log: &str) -> String {
    log.split(", ")
        .filter_map(|line| line.split(' ').next())
        .join(" ")
}

#[test]
fn a_gang_gets_all_its_devices_before_any_binding_or_none() {
    let mut scene = Scene::with_driver(&[2, 1]).gang("g", 2).with(pair(2));
    assert_eq!(scene.pass(5), NOTHING);
    assert!(
        scene.reason("g").contains("devices of the class gpu"),
        "{}",
        scene.reason("g")
    );
    scene.0.world.put_pool("n1", &gpus(2));
    assert_eq!(verbs(&scene.pass(1)), "allocate allocate bind bind");
}

#[test]
fn a_refused_claim_undoes_the_others_and_lets_the_next_gang_have_the_devices() {
    let mut scene = Scene::with_driver(&[2]).gang("g", 2).with(pair(1));
    scene.0.refused.insert("g1".into());
    let log = scene.pass(1);
    assert!(
        log.starts_with("allocate g2=g1, release g2") && !log.contains("bind"),
        "{log}"
    );
    let log = scene.with([pod("next").claims(2)]).pass(10);
    assert!(log.ends_with("allocate next=g0+g1, bind next@n0"), "{log}");
}

#[test]
fn a_new_leader_finishes_a_half_allocated_gang_or_gives_its_devices_back() {
    let half_allocated = || {
        let mut scene = Scene::with_driver(&[1, 1]).gang("g", 2).with(pair(1));
        while scene.0.world.tend_claims() {}
        while scene.0.log.is_empty() {
            scene.0.deliver_writes(1);
        }
        assert_eq!(scene.0.log.drain(..).join(", "), "allocate g2=g0");
        scene
    };
    assert_eq!(
        half_allocated().begins_at(1).pass(1),
        "allocate g1=g0, bind g1@n0, bind g2@n1"
    );
    let mut scene = half_allocated();
    scene.0.world.remove(Kind::Slice, "n0");
    assert_eq!(scene.begins_at(1).pass(5), "release g2");
    assert_eq!(
        half_allocated().without("g1").begins_at(1).pass(5),
        "release g2"
    );
}

#[test]
fn pods_that_share_a_claim_get_one_allocation_and_its_node() {
    let sharers = ["g1", "g2"].map(|name| pod(name).cpus(8).names_claim("shared"));
    let mut scene = Scene::with_driver(&[1, 1])
        .claim("shared", &claim_spec(1, None))
        .with([pod("other").on("n0")])
        .gang("g", 2)
        .with(sharers);
    assert_eq!(scene.pass(1), "allocate shared=g0, bind g1@n1, bind g2@n1");
    let mut scene = scene.with([pod("late").names_claim("shared")]);
    assert_eq!(scene.pass(1), NOTHING);
    assert_eq!(scene.without("g1").pass(1), "bind late@n1");
}

#[test]
fn devices_that_all_nodes_reach_are_given_out_once() {
    let mut scene = Scene::with_driver(&[0, 0]);
    scene.0.world.put_pool("fabric", &gpus(3));
    let spread = pair(2).map(|pod| pod.cpus(9));
    let mut scene = scene.gang("g", 2).with(spread);
    assert_eq!(scene.pass(2), NOTHING);
    scene.0.world.put_pool("fabric", &gpus(4));
    assert_eq!(verbs(&scene.pass(1)), "allocate allocate bind bind");
    let mut scene = scene.with([pod("late").claims(1)]);
    assert_eq!(scene.pass(2), NOTHING);
    assert_eq!(verbs(&scene.without("g1").pass(2)), "allocate bind");
}

#[test]
fn the_pod_that_holds_the_wanted_device_is_the_one_preempted() {
    let mut scene =
        Scene::with_driver(&[3]).running(["a", "b", "c"].map(|name| pod(name).claims(1)));
    let second = "device.attributes['gpu.example.com'].index == 1";
    scene
        .0
        .world
        .put_template("second", claim_spec(1, Some(second)));
    let mut scene = scene.with([pod("urgent").priority(9).claims_from("second")]);
    assert_eq!(scene.pass(2), "preempt b");
    // Its claim outlasts it for a moment, and no one else is evicted meanwhile.
    let mut scene = scene.without("b").with([pod("rival").claims(1)]);
    assert_eq!(scene.until(8), NOTHING);
    assert_eq!(scene.pass(1), "allocate urgent=g1, bind urgent@n0");
}

#[test]
fn a_shared_claim_is_freed_only_with_all_its_pods() {
    let scene = |priority| {
        let sharers = [pod("a"), pod("b").priority(priority)].map(|pod| pod.names_claim("shared"));
        Scene::with_driver(&[1])
            .claim("shared", &claim_spec(1, None))
            .running(sharers)
            .with([pod("urgent").priority(5).claims(1)])
    };
    assert_eq!(scene(9).pass(2), NOTHING);
    assert_eq!(scene(0).pass(2), "preempt a b");
}

#[test]
fn a_gang_is_bound_when_its_devices_are_ready_and_starts_anew_when_one_fails_or_takes_too_long() {
    let attaching = || {
        let mut devices = gpus(2);
        for device in &mut devices {
            device["bindingConditions"] = json!(["Attached"]);
            device["bindingFailureConditions"] = json!(["Broken"]);
        }
        let mut scene = Scene::with_driver(&[0]).gang("g", 2).with(pair(1));
        scene.0.world.put_pool("n0", &devices);
        assert_eq!(verbs(&scene.pass(2)), "allocate allocate");
        scene.report("g1", "Attached");
        let mut scene = scene.with([pod("rival").cpus(15)]);
        assert_eq!(scene.pass(2), NOTHING);
        scene
    };
    let mut scene = attaching().begins_at(100);
    assert_eq!(scene.pass(1), NOTHING);
    assert!(
        scene.reason("g").contains("lacks the condition Attached"),
        "{}",
        scene.reason("g")
    );
    scene.report("g2", "Attached");
    assert_eq!(scene.pass(1), "bind g1@n0, bind g2@n0");

    let mut scene = attaching().without("rival");
    scene.report("g2", "Broken");
    assert_eq!(verbs(&scene.pass(5)), "release release allocate allocate");

    let mut scene = attaching().without("rival");
    assert_eq!(scene.pass(590), NOTHING);
    assert_eq!(verbs(&scene.pass(20)), "release release allocate allocate");
}

#[test]
fn a_claim_that_cannot_be_served_says_why_and_stops_no_other_pod() {
    let mut unknown_class = claim_spec(1, None);
    unknown_class["devices"]["requests"][0]["exactly"]["deviceClassName"] = json!("nic");
    let mut unknown_mode = claim_spec(1, None);
    unknown_mode["devices"]["requests"][0]["exactly"]["allocationMode"] = json!("Some");
    let cases = [
        (
            claim_spec(
                1,
                Some("device.attributes['gpu.example.com'].colour == 'red'"),
            ),
            "it has no colour",
        ),
        (
            claim_spec(1, Some("isURL(device.driver)")),
            "Oarlock does not implement isURL",
        ),
        (claim_spec(1, Some("device.driver")), "not a bool"),
        (claim_spec(1, Some("false")), "too few devices that match"),
        (unknown_class, "the DeviceClass nic, which does not exist"),
        (unknown_mode, "an unknown allocationMode"),
    ];
    for (spec, why) in cases {
        let pods = [
            pod("bad").priority(9).names_claim("odd"),
            pod("sound").claims(1),
        ];
        let mut scene = Scene::with_driver(&[1]).claim("odd", &spec).with(pods);
        assert_eq!(scene.pass(2), "allocate sound=g0, bind sound@n0");
        assert!(scene.reason("bad").contains(why), "{}", scene.reason("bad"));
    }
}

#[test]
fn a_pod_starts_when_its_template_comes() {
    let mut scene = Scene::with_driver(&[1]).with([pod("p").claims_from("late")]);
    assert_eq!(scene.pass(2), NOTHING);
    assert_eq!(
        scene.reason("p"),
        "for pod p, the ResourceClaimTemplate late does not exist"
    );
    scene.0.world.put_template("late", claim_spec(1, None));
    assert_eq!(scene.pass(1), "allocate p=g0, bind p@n0");
}

#[test]
fn an_extended_resource_comes_through_a_claim_only_where_no_device_plugin_has_it() {
    let mut scene = Scene::with_driver(&[1, 1]);
    scene
        .0
        .world
        .put_node(node("n1", "rack=n1", &[("cpu", 16), (GPU, 1)]));
    let members = ["g1", "g2"].map(|name| pod(name).asks(GPU, 1));
    let log = scene.gang("g", 2).with(members).pass(1);
    assert_eq!(verbs(&log), "allocate bind bind");
    assert!(log.contains("-extended-resources-"), "{log}");
}

#[test]
fn a_device_that_another_scheduler_has_given_out_too_is_given_back() {
    let mut scene = Scene::with_driver(&[2]).with([pod("p").claims(1)]);
    while scene.0.world.tend_claims() {}
    while scene.0.log.is_empty() {
        scene.0.deliver_writes(1);
    }
    let mut theirs = scene.0.world.resource_claim("p").unwrap().clone();
    theirs.metadata = from_value(json!({"name": "theirs"})).unwrap();
    theirs.status.as_mut().unwrap().reserved_for = None;
    scene.0.world.put_resource_claim(theirs);
    assert_eq!(
        scene.begins_at(1).pass(5),
        "allocate p=g0, release p, allocate p=g1, bind p@n0"
    );
}

#[test]
fn without_the_api_a_pod_with_a_claim_says_so() {
    let mut scene = Scene::new(&[2]).with([pod("p").claims(1), pod("plain")]);
    scene.0.world.lacks_dra = true;
    let mut scene = scene.begins_at(0);
    assert_eq!(scene.pass(1), "bind plain@n0");
    assert!(
        scene
            .reason("p")
            .contains("does not serve resource.k8s.io/v1")
    );
}

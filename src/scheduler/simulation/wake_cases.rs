//! Which changes give a sleeping gang a turn.

use serde_json::{Value, from_value, json};

use super::objects::{NewPod, pod};
use super::scene::{NOTHING, Scene};
use super::world::Object;

/// A pod that only the label `near` on a node would let start, for each way in which a pod can ask for that.
fn kept_waiting() -> Vec<Scene> {
    let near = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "near", "operator": "Exists"}]}]});
    let alone = |member: NewPod| Scene::new(&[1]).with([member]);
    let mut with_volume = alone(pod("g1").mounts("data"));
    let claim = json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}, "spec": {"volumeName": "data"}});
    let volume = json!({"spec": {"nodeAffinity": {"required": near}}});
    let world = &mut with_volume.0.world;
    world.put("data", Object::Volume(from_value(volume).unwrap()));
    world.put("data", Object::Claim(from_value(claim).unwrap()));
    let in_one_domain = json!({"minMember": 1, "topology": {"required": "near"}});
    vec![
        with_volume,
        alone(pod("g1").set("spec.nodeSelector", json!({"near": "yes"}))),
        alone(pod("g1").set(
            "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution",
            near,
        )),
        alone(pod("g1").requires("podAffinity", "g1", "near")),
        alone(pod("g1").spreads("g1", "near")),
        Scene::new(&[1])
            .group("g", &in_one_domain, &Value::Null)
            .with([pod("g1")]),
    ]
}

fn label(scene: &mut Scene, key: &str) {
    scene.0.world.change_node("n0", |node| {
        let labels = node.metadata.labels.get_or_insert_default();
        labels.insert(key.into(), "yes".into());
    });
}

#[test]
fn a_label_wakes_the_gangs_that_read_it_and_no_others() {
    for (case, mut scene) in kept_waiting().into_iter().enumerate() {
        assert_eq!(scene.until(1), NOTHING, "{case}");
        let cycles = scene.0.core.totals().cycles;
        label(&mut scene, "unrelated");
        scene.until(5);
        assert_eq!(scene.0.core.totals().cycles, cycles, "{case}");
        label(&mut scene, "near");
        assert_eq!(scene.until(6), "bind g1@n0", "{case}");
    }
}

#[test]
fn a_new_taint_wakes_a_gang_whose_spread_it_evens_out() {
    let mut rule = json!({"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor"});
    rule["labelSelector"] = json!({"matchLabels": {"app": "old"}});
    let spread = pod("new")
        .label("app", "old")
        .set("spec.topologySpreadConstraints", json!([rule]));
    let mut scene = Scene::new(&[2, 0]).with([pod("old").on("n0"), spread]);
    assert_eq!(scene.until(1), NOTHING);
    scene.0.world.change_node("n1", |node| {
        let taints = json!([{"key": "broken", "effect": "NoSchedule"}]);
        node.spec.as_mut().unwrap().taints = from_value(taints).unwrap();
    });
    assert_eq!(scene.until(2), "bind new@n0");
}

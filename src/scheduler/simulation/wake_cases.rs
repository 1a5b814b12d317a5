//! Which changes give a sleeping gang a turn.

use serde_json::{Value, from_value, json};

use super::Event;
use super::objects::{NewPod, SHARE, key, node, pod, shared_gpus};
use super::scene::{NOTHING, Scene};
use super::world::Object;
use crate::api::names::resource::GPU;
use crate::scheduler::cache::Update;
use crate::scheduler::cache::storage::{
    CapacityEntry, ClassEntry, DriverEntry, NodeDrivers, StorageUpdate,
};

const ZONE: &str = "topology.kubernetes.io/zone";

fn requires_near() -> Value {
    json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "near", "operator": "Exists"}]}]})
}

impl Scene {
    fn put(mut self, name: &str, object: Object) -> Self {
        self.0.world.put(name, object);
        self
    }

    fn storage(mut self, update: StorageUpdate) -> Self {
        self.0
            .handle(Event::Watch(key("data"), Update::Storage(update)));
        self
    }
}

fn driver(spec: &Value) -> StorageUpdate {
    StorageUpdate::Driver(Some(DriverEntry::of(
        from_value(json!({"spec": spec})).unwrap(),
    )))
}

fn alone(member: NewPod) -> Scene {
    Scene::new(&[1]).with([member])
}

fn bound_claim(note: &str) -> Object {
    let annotations = json!({"pv.kubernetes.io/bind-completed": "yes", "note": note});
    let claim = json!({"metadata": {"annotations": annotations}, "spec": {"volumeName": "data"}});
    Object::Claim(from_value(claim).unwrap())
}

fn with_bound_volume(volume: Value) -> Scene {
    alone(pod("g1").mounts("data"))
        .put("data", Object::Volume(from_value(volume).unwrap()))
        .put("data", bound_claim(""))
}

/// Its claim, class and driver are all named `data`.
fn with_unbound_claim(provisioner: &str, topologies: &Value) -> Scene {
    let class = json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": topologies});
    let claim = json!({"spec": {"storageClassName": "data"}});
    alone(pod("g1").mounts("data"))
        .storage(StorageUpdate::Class(Some(ClassEntry::of(
            from_value(class).unwrap(),
        ))))
        .put("data", Object::Claim(from_value(claim).unwrap()))
}

/// Gives `n0` a label that means nothing, and then the one that the gang waits for.
#[track_caller]
fn assert_woken_only_by(key: &str, mut scene: Scene, expected: &str) {
    assert_eq!(scene.until(1), NOTHING);
    let cycles = scene.cycles();
    label(&mut scene, "unrelated");
    scene.until(5);
    assert_eq!(scene.cycles(), cycles);
    label(&mut scene, key);
    assert_eq!(scene.until(6), expected);
}

fn label(scene: &mut Scene, key: &str) {
    scene.0.world.change_node("n0", |node| {
        let labels = node.metadata.labels.get_or_insert_default();
        labels.insert(key.into(), "yes".into());
    });
}

#[test]
fn a_label_wakes_a_gang_whose_pods_read_it() {
    let affinity = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";
    for member in [
        pod("g1").set("spec.nodeSelector", json!({"near": "yes"})),
        pod("g1").set(affinity, requires_near()),
        pod("g1").requires("podAffinity", "g1", "near"),
        pod("g1").spreads("g1", "near"),
    ] {
        assert_woken_only_by("near", alone(member), "bind g1@n0");
    }
}

#[test]
fn a_label_wakes_a_gang_whose_topology_reads_it() {
    for topology in [
        json!({"required": "near"}),
        json!({"segment": {"key": "near", "size": 1}}),
    ] {
        let spec = json!({"minMember": 1, "topology": topology});
        let scene = Scene::new(&[1]).group("g", &spec, &Value::Null);
        assert_woken_only_by("near", scene.with([pod("g1")]), "bind g1@n0");
    }
}

#[test]
fn a_label_wakes_a_gang_whose_bound_volume_reads_it() {
    let by_affinity = json!({"spec": {"nodeAffinity": {"required": requires_near()}}});
    assert_woken_only_by("near", with_bound_volume(by_affinity), "bind g1@n0");

    let mut by_zone = with_bound_volume(json!({"metadata": {"labels": {ZONE: "yes"}}, "spec": {}}));
    by_zone
        .0
        .world
        .put_node(node("n0", &format!("{ZONE}=other"), &[("cpu", 1)]));
    assert_woken_only_by(ZONE, by_zone, "bind g1@n0");
}

#[test]
fn a_label_wakes_a_gang_whose_unbound_claim_reads_it() {
    let spec = json!({"storageClassName": "data", "nodeAffinity": {"required": requires_near()}});
    let volume = json!({"spec": spec, "status": {"phase": "Available"}});
    let by_volume = with_unbound_claim("kubernetes.io/no-provisioner", &Value::Null)
        .put("data", Object::Volume(from_value(volume).unwrap()));

    let topologies = json!([{"matchLabelExpressions": [{"key": "near", "values": ["yes"]}]}]);
    let by_class = with_unbound_claim("data", &topologies);

    let capacity = json!({"storageClassName": "data", "capacity": "1Gi", "nodeTopology": {"matchLabels": {"near": "yes"}}});
    let by_capacity = with_unbound_claim("data", &Value::Null)
        .storage(driver(&json!({"storageCapacity": true})))
        .storage(StorageUpdate::Capacity(CapacityEntry::of(
            from_value(capacity).unwrap(),
        )));

    assert_woken_only_by("near", by_volume, "claim data");
    assert_woken_only_by("near", by_class, "claim data");
    assert_woken_only_by("near", by_capacity, "claim data");
}

#[test]
fn an_unrelated_anti_affinity_pod_and_an_annotated_claim_wake_no_gang() {
    let out_of_reach = json!({"spec": {"nodeAffinity": {"required": requires_near()}}});
    let aloof = pod("aloof")
        .cpus(0)
        .requires("podAntiAffinity", "aloof", "rack");
    let mut scene = with_bound_volume(out_of_reach).with([
        pod("large").cpus(2),
        pod("lonely").requires("podAffinity", "absent", "rack"),
    ]);
    scene.until(1);
    let cycles = scene.cycles();
    scene = scene.with([aloof.on("n0")]);
    scene.until(2);
    scene = scene.put("data", bound_claim("new")).without("aloof");
    scene.until(9);
    assert_eq!(scene.cycles(), cycles);
}

/// The node's free room is none both before and after, so only its victims' room tells of the change.
#[test]
fn a_full_node_that_grows_wakes_a_gang_that_could_preempt_there() {
    let grow_by_kubelet = |size| Object::Node(node("n0", "", &[("cpu", 9), (SHARE, size)]).into());
    let grow_by_agent = |size: u64| {
        Object::Devices(shared_gpus(1, |status| {
            let offer = json!({"resource": GPU, "units": 1});
            let gpu = |index| json!({"id": format!("gpu{index}"), "index": index, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy", "strategy": "Exclusive", "offers": [offer]});
            status["devices"] = (0..size).map(gpu).collect();
        }).into())
    };
    let cases: [(&str, &dyn Fn(u64) -> Object); 2] =
        [(SHARE, &grow_by_kubelet), (GPU, &grow_by_agent)];
    for (resource, with_size) in cases {
        let roomy = node("n0", "", &[("cpu", 9), (resource, 4)]);
        let mut scene = Scene::new(&[])
            .put("n0", Object::Node(roomy.into()))
            .put("n0", with_size(3))
            .with([
                pod("high").priority(9).asks(resource, 1).on("n0"),
                pod("low").asks(resource, 3).on("n0"),
                pod("middle").priority(5).asks(resource, 3),
            ]);
        assert_eq!(scene.until(1), NOTHING);
        scene = scene.put("n0", with_size(4));
        assert_eq!(scene.until(2), "preempt low", "{resource}");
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

#[test]
fn a_pod_waits_for_a_kubelet_that_declares_the_feature_that_it_needs() {
    let with = |field: &str, value: Value| {
        pod("g1").set("spec.initContainers", json!([{"name": "i", field: value}]))
    };
    let restart = json!([{"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [42]}}]);
    let mount = json!([{"name": "v", "mountPath": "/v", "bindMountOptions": ["noexec"]}]);
    let in_user_namespace = pod("g1")
        .set("spec.hostNetwork", true)
        .set("spec.hostUsers", false);
    for (feature, member) in [
        (
            "RestartAllContainersOnContainerExits",
            with("restartPolicyRules", restart),
        ),
        ("UserNamespacesHostNetworkSupport", in_user_namespace),
        ("VolumeBindMountOptions", with("volumeMounts", mount)),
    ] {
        let mut scene = alone(member);
        assert_eq!(scene.until(1), NOTHING);
        assert!(
            scene.reason("g1").contains(feature),
            "{}",
            scene.reason("g1")
        );
        scene.0.world.change_node("n0", |node| {
            let declared = vec!["FromALaterRelease".into(), feature.into()];
            node.status.get_or_insert_default().declared_features = Some(declared);
        });
        assert_eq!(scene.until(2), "bind g1@n0");
    }
}

#[test]
fn a_pod_waits_for_a_csi_driver_that_asks_for_that_until_it_registers_or_stops_asking() {
    let registered = json!({"spec": {"drivers": [{"name": "data", "nodeID": "n0"}]}});
    let registered =
        StorageUpdate::NodeDrivers(Some(NodeDrivers::of(from_value(registered).unwrap())));
    for (name, update) in [("n0", registered), ("data", driver(&json!({})))] {
        let volume = json!({"spec": {"csi": {"driver": "data", "volumeHandle": "h"}}});
        let mut scene = with_bound_volume(volume)
            .storage(driver(&json!({"preventPodSchedulingIfMissing": true})));
        assert_eq!(scene.until(1), NOTHING);
        assert!(
            scene.reason("g1").contains("lacks the CSI driver"),
            "{}",
            scene.reason("g1")
        );
        scene
            .0
            .handle(Event::Watch(key(name), Update::Storage(update)));
        assert_eq!(scene.until(2), "bind g1@n0", "{name}");
    }
}

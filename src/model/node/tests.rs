use serde_json::{Value, from_value, json};

use super::*;

fn room(
    resource: &str,
    allocatable: u64,
    devices: &[Value],
    assignment: &DeviceAssignment,
) -> NodeInfo {
    let device = |(index, extra): (usize, &Value)| {
        let mut device = json!({"id": format!("g{index}"), "index": index, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy"});
        device
            .as_object_mut()
            .unwrap()
            .extend(extra.as_object().unwrap().clone());
        device
    };
    let devices: Vec<_> = devices.iter().enumerate().map(device).collect();
    let agent =
            from_value(json!({"metadata": {}, "spec": {}, "status": {"resources": [resource], "devices": devices}}))
                .unwrap();
    let pod = json!({"spec": {"containers": [{"name": "c", "resources": {"requests": {resource: "1"}}}]}});
    let pod = PodInfo {
        uid: "u",
        requests: &PodRequests::of(&from_value(pod).unwrap()),
        assignment,
        domain: None,
    };
    NodeInfo::of(
        &Node {
            allocatable: [(resource, allocatable)].into(),
            ..Node::default()
        },
        Some(&agent),
        &[pod],
    )
}

fn held(uid: &str) -> Value {
    json!([{"pod": "n/p", "podUID": uid, "container": "c", "resource": "x/r", "units": 1}])
}

#[test]
fn a_cordoned_device_is_not_free_once_its_holder_has_gone() {
    let open = json!({"offers": [{"resource": "x/r", "units": 1}]});
    let free = |holder| {
        room(
            "x/r",
            2,
            &[json!({"allocations": held(holder)}), open.clone()],
            &DeviceAssignment::new(),
        )
        .free
        .get("x/r")
    };
    assert_eq!((free("u"), free("gone")), (1, 0));
}

#[test]
fn a_gpu_that_awaits_a_change_takes_pods_only_while_it_has_one() {
    let gpu = json!({"id": "g", "index": 0, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy", "awaitsChange": true, "offers": [{"resource": "x/r", "units": 4}], "allocations": held("u")});
    let devices =
        from_value(json!({"metadata": {}, "spec": {}, "status": {"devices": [gpu]}})).unwrap();
    let offers = |pod: &str| {
        let status = still_on_offer(&devices, |uid| uid == pod)
            .into_owned()
            .status;
        status.unwrap().devices[0].offers.len()
    };
    assert_eq!((offers("u"), offers("another")), (1, 0));
}

#[test]
fn the_ledger_overrides_the_note_and_a_pod_with_neither_blocks_the_resource() {
    let shared = |allocations| json!({"strategy": "MPS", "offers": [{"resource": "x/r", "units": 4}], "allocations": allocations});
    let noted = room(
        "x/r",
        8,
        &[shared(json!([])), shared(held("u"))],
        &[("c".into(), "g0".into())].into(),
    );
    assert_eq!(
        noted
            .shares
            .iter()
            .map(|shared| shared.free_units)
            .collect::<Vec<_>>(),
        [4, 3]
    );
    assert!(noted.unsettled.is_empty());
    assert_eq!(
        room("x/r", 4, &[shared(json!([]))], &DeviceAssignment::new()).unsettled,
        ["x/r"]
    );
}

#[test]
fn allocatable_below_what_is_held_leaves_nothing() {
    let info = room(
        "x/r",
        0,
        &[json!({"offers": [{"resource": "x/r", "units": 1}]})],
        &DeviceAssignment::new(),
    );
    assert_eq!((info.free.get("x/r"), info.not_ready.len()), (0, 1));
}

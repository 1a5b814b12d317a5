use serde_json::json;

use super::*;
use crate::agent::ledger::Holding;
use crate::vendors::Fault;
use crate::vendors::injection::Method;

use crate::agent::sharing::{GpuActivity, GpuRecord};
use crate::agent::state::Readiness;
use crate::api::names::resource::{GPU, GPU_SHARED};

/// GPUs `a` and `b` in four MPS shares each, and `c` and `d` whole.
fn node() -> State {
    let gpu = |(index, id): (u32, &str)| Device {
        id: id.into(),
        index,
        product: "H100".into(),
        memory_mib: 4096,
        ..Device::default()
    };
    let rule = json!({"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3});
    let spec = serde_json::from_value(json!({"sharing": [rule]})).unwrap();
    let mut state = State::default();
    state.hardware.devices = (0..).zip(["a", "b", "c", "d"]).map(gpu).collect();
    state.orders.spec = spec;
    state
        .injection
        .extend(["a", "b", "c", "d"].map(|id| (id.into(), Ok(vec![Method::Env]))));
    for id in ["a", "b"] {
        let sharing = state.pending_division(id).unwrap().shares().cloned();
        state.shared.records.insert(
            id.into(),
            GpuRecord {
                sharing,
                touched: true,
                ..GpuRecord::default()
            },
        );
        state.shared.activity.insert(
            id.into(),
            GpuActivity {
                daemon: Readiness::Ready,
                ..GpuActivity::default()
            },
        );
    }
    state
}

fn ids(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn hold(state: &mut State, resource: &str, held: &str) {
    state.allocations.ledger.record(Holding {
        resource: resource.into(),
        ids: ids(held).into_iter().collect(),
        ..Holding::default()
    });
}

fn listed(state: &State, resource: &str) -> String {
    state
        .units(resource)
        .iter()
        .map(|unit| format!("{}{}", unit.id, if unit.healthy { "" } else { "!" }))
        .collect::<Vec<_>>()
        .join(" ")
}

fn add_pod(state: &mut State, name: &str, requests: &[(&str, u64)], assignment: &str) -> Holder {
    let request = |&(container, units): &(&str, u64)| DeviceRequest {
        container: container.into(),
        resource: GPU_SHARED.into(),
        units,
        init: container == "init",
    };
    let pod = LocalPod {
        uid: name.into(),
        requests: requests.iter().map(request).collect(),
        assignment: crate::api::workload::parse_pairs(assignment),
        ..LocalPod::default()
    };
    state.pods.all.insert(Key::new("ns", name), pod);
    Holder {
        pod: Key::new("ns", name),
        uid: Some(name.into()),
        container: requests[0].0.into(),
    }
}

fn prefer_one(state: &State, holder: &Holder) -> Vec<String> {
    state.prefer(
        &AllocationRequest {
            resource: GPU_SHARED,
            available: &ids("b::2 a::3 b::1 b::0"),
            must_include: &[],
            size: 1,
        },
        Some(holder),
    )
}

#[test]
fn a_cordon_withdraws_only_free_ids() {
    let mut state = node();
    hold(&mut state, GPU_SHARED, "a::1");
    state.orders.spec.as_mut().unwrap().cordoned = ids("a c");
    assert_eq!(
        (listed(&state, GPU_SHARED), listed(&state, GPU)),
        ("a::1 b::0 b::1 b::2 b::3".into(), "d".into())
    );
    assert_eq!(
        state.prefer(
            &AllocationRequest {
                resource: GPU,
                available: &ids("c d"),
                must_include: &[],
                size: 1
            },
            None
        ),
        ["d"]
    );
}

#[test]
fn one_fault_takes_all_the_shares_of_its_gpu() {
    let mut state = node();
    state.hardware.health.add(
        "a",
        Fault {
            reason: "Xid79".into(),
            message: "XID 79".into(),
            fatal: true,
        },
    );
    assert_eq!(
        listed(&state, GPU_SHARED),
        "a::0! a::1! a::2! a::3! b::0 b::1 b::2 b::3"
    );
    assert_eq!(
        state.grant(GPU_SHARED, &ids("a::0")).unwrap_err(),
        "a cannot be given out: XID 79"
    );
}

#[test]
fn a_dead_daemon_strands_no_other_gpus_shares() {
    let mut state = node();
    hold(&mut state, GPU_SHARED, "a::1");
    state.shared.activity.get_mut("a").unwrap().daemon = Readiness::Failing(String::new());
    assert_eq!(listed(&state, GPU_SHARED), "a::1 b::0 b::1 b::2 b::3");
}

#[test]
fn a_gpu_that_an_earlier_plugin_shared_is_not_offered_whole() {
    let mut state = node();
    hold(&mut state, GPU, "c::5");
    assert_eq!(listed(&state, GPU), "c::5 d");
}

#[test]
fn the_schedulers_note_is_followed_and_its_promises_are_kept() {
    let mut state = node();
    let unplanned = add_pod(&mut state, "unplanned", &[("main", 1)], "");
    assert_eq!(prefer_one(&state, &unplanned), ["a::3"]);
    let planned = add_pod(&mut state, "planned", &[("main", 1)], "main=b");
    assert_eq!(prefer_one(&state, &planned), ["b::0"]);
    add_pod(&mut state, "planned", &[("main", 1)], "main=a");
    assert_eq!(prefer_one(&state, &unplanned), ["b::0"]);
}

#[test]
fn an_init_container_goes_to_a_gpu_with_room_for_its_whole_pod() {
    let mut state = node();
    let holder = add_pod(&mut state, "p", &[("init", 1), ("main", 3)], "");
    assert_eq!(prefer_one(&state, &holder), ["b::0"]);
}

#[test]
fn the_first_use_of_an_on_demand_gpu_withdraws_and_refuses_the_other() {
    let mut state = node();
    state.orders.spec.as_mut().unwrap().sharing[0].on_demand = Some(true);
    state
        .shared
        .records
        .values_mut()
        .for_each(|gpu| gpu.sharing.as_mut().unwrap().on_demand = true);
    let whole = |state: &State, holder: &Holder| {
        state.prefer(
            &AllocationRequest {
                resource: GPU,
                available: &ids("a b c d"),
                must_include: &[],
                size: 1,
            },
            Some(holder),
        )
    };
    let (unplanned, planned) = (
        add_pod(&mut state, "u", &[("main", 1)], ""),
        add_pod(&mut state, "p", &[("main", 1)], "nvidia.com/gpu=b"),
    );
    assert_eq!(
        (
            listed(&state, GPU),
            whole(&state, &unplanned),
            whole(&state, &planned)
        ),
        ("a b c d".into(), ids("c"), ids("b"))
    );
    hold(&mut state, GPU_SHARED, "a::1");
    hold(&mut state, GPU, "b");
    assert_eq!(
        (listed(&state, GPU), listed(&state, GPU_SHARED)),
        ("b c d".into(), "a::0 a::1 a::2 a::3".into())
    );
    assert_eq!(
        (state.due_daemon("a").is_some(), state.due_daemon("b")),
        (true, None)
    );
    for (resource, id) in [(GPU, "a"), (GPU_SHARED, "b::0")] {
        assert!(
            state
                .grant(resource, &ids(id))
                .unwrap_err()
                .contains("in its other form")
        );
    }
}

#[test]
fn bad_sets_of_ids_are_refused_with_the_cause() {
    let cases = [
        (GPU, "", "at least one ID"),
        (GPU, "c c", "none twice"),
        (GPU, "a", "\"a\" is not a unit"),
        (GPU_SHARED, "a::4", "\"a::4\" is not a unit"),
        (GPU_SHARED, "a::0 a::1 a::2 a::3", "at most 3"),
        (GPU_SHARED, "a::0 b::0", "schedulerName: oarlock"),
        (resource::CHANNEL, "channel-999", "is not a unit"),
    ];
    for (resource, asked, cause) in cases {
        let refusal = node().grant(resource, &ids(asked)).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn the_cap_on_mps_clients_withdraws_the_remaining_units() {
    let mut state = node();
    state.orders.spec.as_mut().unwrap().sharing[0].shares = Some(20);
    state.shared.records.get_mut("a").unwrap().sharing =
        state.pending_division("a").unwrap().shares().cloned();
    (0..16).for_each(|unit| hold(&mut state, GPU_SHARED, &format!("a::{unit}")));
    assert_eq!(state.units(GPU_SHARED).len(), 16);
    assert!(
        state
            .grant(GPU_SHARED, &ids("a::16"))
            .unwrap_err()
            .contains("as many containers as MPS allows")
    );
}

#[test]
fn ids_that_seem_held_are_avoided_only_where_the_others_can_be_granted() {
    let prefer = |available| {
        let wanted = AllocationRequest {
            resource: GPU_SHARED,
            available: &ids(available),
            must_include: &[],
            size: 2,
        };
        node().prefer_unheld(&wanted, None, &ids("a::0 a::1"))
    };
    assert_eq!(prefer("a::0 a::1 b::0 b::1"), ["b::0", "b::1"]);
    assert_eq!(prefer("a::0 a::1 a::2 b::0"), ["a::0", "a::1"]);
}

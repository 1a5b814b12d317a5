use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::allocate::{DeviceConflict, allocate};
use super::allocation::Allocation;
use super::claim::{ClaimSpec, Class};
use super::device::Slice;
use super::pool::{NumberedSlice, Pool, PoolUse};
use super::selection::Evaluation;
use super::supply::{Preference, Supply};
use crate::model::node::Node;

/// One node's pool, and what earlier claims have of it.
struct Bench {
    slices: Vec<NumberedSlice>,
    held: Vec<Allocation>,
}

fn with(mut object: Value, more: &Value) -> Value {
    for (field, value) in more.as_object().unwrap() {
        object[field] = value.clone();
    }
    object
}

fn class(spec: &Value) -> Class {
    Class::of(from_value(json!({"metadata": {}, "spec": spec})).unwrap())
}

fn spec(devices: &Value) -> ClaimSpec {
    ClaimSpec::of(from_value(json!({"devices": devices})).unwrap())
}

fn on_numa(name: &str, numa: u8) -> Value {
    json!({"name": name, "attributes": {"numa": {"int": numa}}})
}

fn only_numa(numa: u8) -> Value {
    json!([{"cel": {"expression": format!("device.attributes['d'].numa == {numa}")}}])
}

fn exactly(name: &str, more: &Value) -> Value {
    json!({"name": name, "exactly": with(json!({"deviceClassName": "c"}), more)})
}

impl Bench {
    fn of(devices: &[Value]) -> Self {
        Self::of_slices(&[json!({"devices": devices})])
    }

    fn of_slices(specs: &[Value]) -> Self {
        let usual = json!({"driver": "d", "nodeName": "", "allNodes": true, "pool": {"name": "p", "generation": 1, "resourceSliceCount": 1}});
        let each = specs.iter().zip(0..).map(|(spec, number)| {
            let slice = json!({"metadata": {}, "spec": with(usual.clone(), spec)});
            NumberedSlice {
                first: number * 1000,
                slice: Arc::new(Slice::of(from_value(slice).unwrap())),
            }
        });
        Self {
            slices: each.collect(),
            held: Vec::new(),
        }
    }

    /// As `request=device` pairs. The devices stay taken.
    fn claim(&mut self, devices: &Value) -> Result<String, DeviceConflict> {
        let (spec, key) = (spec(devices), self.slices[0].slice.pool.clone());
        let pool = Pool::new(key, self.slices.iter().collect(), &[]);
        let mut used = PoolUse::default();
        for grant in self.held.iter().flat_map(|own| &own.grants) {
            used.add(&pool, grant);
        }
        let evaluate = |request| {
            Evaluation {
                selection: class(&json!({})).selection(Some(request)).unwrap(),
                slices: self.slices.clone(),
                end: u64::MAX,
            }
            .run(|_| false)
        };
        let verdicts: BTreeMap<_, _> = spec
            .alternatives()
            .map(|own| (own.name.clone(), evaluate(own)))
            .collect();
        let supply = Supply {
            node: &Node::default(),
            pools: vec![(&pool, Rc::new(used))],
            verdicts: &|request| verdicts.get(&request.name),
            own_gpus: &[],
            expects_own_gpus: false,
            preference: Preference::None,
            counts_withheld: false,
        };
        let found = allocate(&[&spec], &supply).0?.remove(0);
        let pairs = found
            .grants
            .iter()
            .map(|own| format!("{}={}", own.request, own.device))
            .join(" ");
        // Later claims see only what survives in the API.
        let written = found.result(&spec, Vec::new(), Timestamp::UNIX_EPOCH, String::new);
        self.held.push(Allocation::of(written));
        Ok(pairs)
    }

    fn request(&mut self, more: &Value) -> Result<String, DeviceConflict> {
        self.claim(&json!({"requests": [exactly("r", more)]}))
    }
}

fn three() -> Bench {
    Bench::of(&[on_numa("a", 0), on_numa("b", 1), on_numa("c", 1)])
}

#[test]
fn an_earlier_request_gives_way_to_a_later_one() {
    let requests = [
        exactly("any", &json!({"count": 2})),
        exactly("picky", &json!({"selectors": only_numa(0)})),
    ];
    assert_eq!(
        three().claim(&json!({"requests": requests})).unwrap(),
        "any=b any=c picky=a"
    );
}

#[test]
fn all_means_every_match_and_at_least_one() {
    let (mut bench, all) = (
        three(),
        |numa| json!({"allocationMode": "All", "selectors": only_numa(numa)}),
    );
    assert_eq!(three().request(&all(1)).unwrap(), "r=b r=c");
    assert_eq!(bench.request(&all(2)), Err(DeviceConflict::NoMatch));
    bench.request(&json!({"count": 2})).unwrap();
    assert_eq!(bench.request(&all(1)), Err(DeviceConflict::InUse));
}

#[test]
fn a_later_alternative_is_tried_also_for_the_sake_of_a_later_request() {
    let alternatives = json!({"name": "r", "firstAvailable": [
        {"name": "big", "deviceClassName": "c", "count": 3}, {"name": "small", "deviceClassName": "c", "count": 1},
    ]});
    assert_eq!(
        three().claim(&json!({"requests": [alternatives]})).unwrap(),
        "r/big=a r/big=b r/big=c"
    );
    let requests = [alternatives, exactly("s", &json!({}))];
    assert_eq!(
        three().claim(&json!({"requests": requests})).unwrap(),
        "r/small=a s=b"
    );
}

#[test]
fn constraints_bind_the_requests_that_they_list() {
    let claim = |count: u8, constraint: Value| {
        let requests = [
            exactly("r", &json!({"count": count})),
            exactly("s", &json!({})),
        ];
        three().claim(&json!({"requests": requests, "constraints": [constraint]}))
    };
    assert_eq!(
        claim(1, json!({"matchAttribute": "d/numa"})).unwrap(),
        "r=b s=c"
    );
    assert_eq!(
        claim(2, json!({"matchAttribute": "d/numa"})),
        Err(DeviceConflict::Constraint)
    );
    assert_eq!(
        claim(2, json!({"matchAttribute": "d/numa", "requests": ["r"]})).unwrap(),
        "r=b r=c s=a"
    );
    assert_eq!(
        claim(2, json!({"distinctAttribute": "d/numa", "requests": ["r"]})).unwrap(),
        "r=a r=b s=c"
    );
    assert_eq!(
        claim(1, json!({"matchAttribute": "other/numa"})),
        Err(DeviceConflict::Constraint)
    );
}

#[test]
fn administrative_access_takes_devices_in_use_and_holds_none() {
    let (mut bench, admin) = (three(), json!({"adminAccess": true, "count": 3}));
    bench.request(&json!({})).unwrap();
    assert_eq!(bench.request(&admin).unwrap(), "r=a r=b r=c");
    assert_eq!(bench.request(&json!({})).unwrap(), "r=b");
}

#[test]
fn a_taint_needs_its_toleration() {
    let tainted = |effect: &str| {
        Bench::of(&[json!({"name": "a", "taints": [{"key": "k", "value": "v", "effect": effect}]})])
    };
    let tolerating =
        |toleration: Value| tainted("NoSchedule").request(&json!({"tolerations": [toleration]}));
    assert_eq!(
        tainted("NoSchedule").request(&json!({})),
        Err(DeviceConflict::Tainted)
    );
    assert!(tainted("None").request(&json!({})).is_ok());
    assert!(tolerating(json!({"operator": "Exists"})).is_ok());
    assert!(tolerating(json!({"key": "k", "value": "v"})).is_ok());
    for other in [
        json!({"key": "k", "value": "w"}),
        json!({"operator": "Exists", "effect": "NoExecute"}),
    ] {
        assert_eq!(tolerating(other), Err(DeviceConflict::Tainted));
    }
}

#[test]
fn partitions_draw_on_their_pools_counters() {
    let part = |name: &str, memory: &str| json!({"name": name, "consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": memory}}}]});
    let pool = json!({"name": "p", "generation": 1, "resourceSliceCount": 2});
    let card = || {
        Bench::of_slices(&[
            json!({"pool": pool, "sharedCounters": [{"name": "card", "counters": {"memory": {"value": "8Gi"}}}]}),
            json!({"pool": pool, "devices": [part("whole", "8Gi"), part("left", "4Gi"), part("right", "4Gi")]}),
        ])
    };
    assert_eq!(
        card().request(&json!({"count": 2})).unwrap(),
        "r=left r=right"
    );
    let mut card = card();
    assert_eq!(card.request(&json!({})).unwrap(), "r=whole");
    assert_eq!(card.request(&json!({})), Err(DeviceConflict::InUse));
}

#[test]
fn shares_are_rounded_up_and_stay_within_the_capacity() {
    let policy = json!({"default": "1", "validRange": {"min": "1", "step": "2", "max": "7"}});
    let mut nic = Bench::of(&[
        json!({"name": "a", "allowMultipleAllocations": true, "capacity": {"rate": {"value": "10", "requestPolicy": policy}}}),
    ]);
    let mut ask = |rate: &str| {
        nic.request(&json!({"capacity": {"requests": {"rate": rate}}}))
            .map(drop)
    };
    assert_eq!(ask("8"), Err(DeviceConflict::NoMatch));
    assert_eq!(ask("6"), Ok(()));
    assert_eq!(ask("3001m"), Err(DeviceConflict::InUse));
    assert_eq!(ask("2"), Ok(()));
    assert_eq!(nic.request(&json!({})), Err(DeviceConflict::InUse));
}

#[test]
fn only_a_whole_and_valid_pool_of_the_last_generation_counts() {
    let slice = |generation: u8, slices: u8, device: &str| json!({"pool": {"name": "p", "generation": generation, "resourceSliceCount": slices}, "devices": [{"name": device}]});
    let first_of = |slices: &[Value]| Bench::of_slices(slices).request(&json!({}));
    assert_eq!(
        first_of(&[slice(1, 1, "old"), slice(2, 1, "new")]).unwrap(),
        "r=new"
    );
    assert_eq!(
        first_of(&[slice(1, 2, "a"), slice(2, 2, "b")]),
        Err(DeviceConflict::UnusablePool)
    );
    assert_eq!(
        first_of(&[slice(1, 2, "a"), slice(1, 2, "a")]),
        Err(DeviceConflict::UnusablePool)
    );
}

#[test]
fn a_search_with_too_many_combinations_gives_up() {
    let devices = (0..120)
        .map(|number| on_numa(&format!("d{number}"), number % 6))
        .collect_vec();
    let claim = json!({"requests": [exactly("r", &json!({"count": 21}))], "constraints": [{"matchAttribute": "d/numa"}]});
    assert_eq!(
        Bench::of(&devices).claim(&claim),
        Err(DeviceConflict::TooHard)
    );
    assert_eq!(
        Bench::of(&devices).request(&json!({"count": 33})),
        Err(DeviceConflict::TooMany)
    );
}

#[test]
fn the_allocation_has_the_classes_configuration_and_then_that_of_the_chosen_requests() {
    let opaque = |mark: &str| json!({"driver": "d", "parameters": {"mark": mark}});
    let entry = |request: &str| json!({"requests": [request], "opaque": opaque(request)});
    let claim = json!({
        "requests": [{"name": "r", "firstAvailable": [{"name": "big", "deviceClassName": "c", "count": 4}, {"name": "small", "deviceClassName": "c"}]}],
        "config": [entry("r/big"), entry("r/small"), entry("r")],
    });
    let mut bench = three();
    bench.claim(&claim).unwrap();
    let classes = [(
        "c".into(),
        class(&json!({"config": [{"opaque": opaque("class")}]})),
    )];
    let from = |source: &str, entry: Value| with(entry, &json!({"source": source}));
    assert_eq!(
        json!(bench.held[0].config(&spec(&claim), &classes.into())),
        json!([
            from(
                "FromClass",
                json!({"requests": ["r/small"], "opaque": opaque("class")})
            ),
            from("FromClaim", entry("r/small")),
            from("FromClaim", entry("r")),
        ])
    );
}

//! The features of a case that have to do with resource claims.

use serde_json::{Value, json};

use super::{Case, push};
use crate::rig::dra;
use crate::rig::kube::{Kind, items, text};

const DRIVER: &str = "dra.example.com";
const FAST: &str = "fast";
const CAPACITY: &str = "claims: capacity";
const ALL: &str = "claims: all devices";
const COUNTERS: &str = "claims: counters";
const NETWORK_POOLS: &str = "claims: network pools";
const TAINTS: &str = "claims: taints";
const CONSTRAINTS: &str = "claims: constraints";
const SLOT: &str = "example.com/slot";

/// The features that kube-scheduler 1.34 gets wrong together. A case that has the first of a pair loses the second.
const NOT_TOGETHER: [(&str, &str); 4] = [
    // Kubernetes' reports 133705 and 134100.
    (CAPACITY, ALL),
    (CAPACITY, COUNTERS),
    // It goes on counting a device that a taint or a constraint has ruled out.
    (TAINTS, COUNTERS),
    (CONSTRAINTS, COUNTERS),
];

const SELECTORS: [&str; 9] = [
    "device.attributes['dra.example.com'].model == 'a'",
    "device.attributes['dra.example.com'].numa > 0",
    "device.attributes['dra.example.com'].model.upperAscii().matches('^[B-Z]')",
    "device.attributes['dra.example.com'].firmware.isGreaterThan(semver('1.9.0'))",
    "device.capacity['dra.example.com'].memory.compareTo(quantity('0.0078125Ti')) >= 0",
    "cel.bind(own, device.attributes['dra.example.com'], own.numa == 0 && own.model in ['a', 'c'])",
    "device.attributes['other.example.com'].?link.orValue(false)",
    "has(device.attributes['other.example.com'].link) || device.attributes['dra.example.com'].firmware.major() == 2",
    "device.attributes['nowhere'].size() == 0 && !device.allowMultipleAllocations",
];

/// The slices' and the claim's parts, before they become objects.
struct Draft {
    slices: Vec<Value>,
    requests: Vec<Value>,
    constraints: Vec<Value>,
}

type Feature = (&'static str, fn(&mut Case, &mut Draft));

/// In the order in which they are applied.
const FEATURES: [Feature; 13] = [
    ("claims: selectors", Case::device_selectors),
    (ALL, |_, draft| draft.ask_for_all()),
    (CONSTRAINTS, Case::device_constraints),
    (TAINTS, Case::device_taints),
    (COUNTERS, Case::counters),
    (CAPACITY, Case::consumable_capacity),
    ("claims: admin access", Case::admin_access),
    ("claims: alternatives", Case::alternatives),
    (NETWORK_POOLS, Case::network_pool),
    ("claims: old slices", Case::old_generation),
    ("claims: several", Case::second_claim),
    ("claims: allocated", Case::allocated_claim),
    ("claims: extended", Case::extended_resource),
];

/// What all the cases share.
pub fn classes() -> [Value; 2] {
    let (mut any, mut fast) = (dra::class(DRIVER), dra::class(DRIVER));
    any["spec"]["extendedResourceName"] = json!(SLOT);
    fast["metadata"]["name"] = json!(FAST);
    push(
        &mut fast["spec"]["selectors"],
        dra::selectors(SELECTORS[0])[0].take(),
    );
    for class in [&mut any, &mut fast] {
        let is_real = "!has(device.attributes['dra.example.com'].filler)";
        let mut selectors = dra::selectors(is_real);
        for selector in items(&class["spec"]["selectors"]) {
            push(&mut selectors, selector.clone());
        }
        class["spec"]["selectors"] = selectors;
    }
    [any, fast]
}

/// kube-scheduler 1.34 crashes when a request gets more devices, from two pools, than one of their slices lists.
/// So the slice gets some that no class selects.
fn add_fillers(slice: &mut Value) {
    let all_nodes = slice["spec"]["perDeviceNodeSelection"].clone();
    for number in items(&slice["spec"]["devices"]).len()..10 {
        let filler = json!({"name": format!("filler-{number}"), "attributes": {"filler": {"bool": true}}, "allNodes": all_nodes});
        push(&mut slice["spec"]["devices"], filler);
    }
}

impl Draft {
    fn devices(&mut self) -> impl Iterator<Item = &mut Value> {
        let lists = self
            .slices
            .iter_mut()
            .filter_map(|slice| slice["spec"]["devices"].as_array_mut());
        lists.flatten()
    }

    fn ask_for_all(&mut self) {
        let request = &mut self.requests[0]["exactly"];
        (request["allocationMode"], request["count"]) = (json!("All"), Value::Null);
    }

    fn exact(&mut self) -> impl Iterator<Item = &mut Value> {
        self.requests
            .iter_mut()
            .map(|request| &mut request["exactly"])
    }
}

impl Case {
    pub(super) fn add_claims(&mut self) {
        for _ in 0..self.pick(&[1, 2, 2]) {
            let (name, _) = self.pick(&FEATURES);
            self.features.insert(name);
        }
        for (kept, dropped) in NOT_TOGETHER {
            if self.features.contains(kept) {
                self.features.remove(dropped);
            }
        }
        let mut draft = Draft {
            slices: Vec::new(),
            requests: Vec::new(),
            constraints: Vec::new(),
        };
        for node in self.nodes.clone() {
            let devices: Vec<_> = (0..self.pick(&[2, 3, 4, 5]))
                .map(|number| self.device(number))
                .collect();
            draft.slices.push(dra::slice(
                DRIVER,
                text(&node["metadata"]["name"]),
                &devices,
            ));
        }
        for number in 0..self.pick(&[1, 1, 2]) {
            draft
                .requests
                .push(json!({"name": format!("r{number}"), "exactly": self.request()}));
        }
        for (name, apply) in FEATURES {
            if self.features.contains(name) {
                apply(self, &mut draft);
            }
        }
        for mut slice in draft.slices {
            if slice["spec"]["pool"]["generation"] != 0 && self.chance(0.5) {
                self.hold_a_device(&slice);
            }
            if self.features.contains(NETWORK_POOLS) {
                add_fillers(&mut slice);
            }
            self.objects.push((Kind::Slice, slice));
        }
        if !draft.requests.is_empty() {
            let devices = json!({"requests": draft.requests, "constraints": draft.constraints});
            self.claim_for_the_probe("main", &json!({"devices": devices}), &Value::Null);
        }
    }

    /// The specs of its slices, claims and taint rules, one on each line.
    pub fn describe_devices(&self) -> String {
        let mut lines = Vec::new();
        for (kind, object) in &self.objects {
            if matches!(kind, Kind::Slice | Kind::ResourceClaim | Kind::TaintRule) {
                let name = text(&object["metadata"]["name"]);
                lines.push(format!("\n  {kind:?} {name}: {}", object["spec"]));
            }
        }
        lines.concat()
    }

    fn device(&mut self, number: u32) -> Value {
        let mut attributes = json!({
            "model": {"string": self.pick(&["a", "a", "b"])}, "numa": {"int": self.pick(&[0, 1])},
            "firmware": {"version": self.pick(&["1.10.0", "1.9.0", "2.0.0-rc.1"])},
        });
        if self.chance(0.6) {
            attributes["other.example.com/link"] = json!({"bool": self.chance(0.8)});
        }
        json!({"name": format!("d{number}"), "attributes": attributes, "capacity": {"memory": {"value": self.pick(&["4Gi", "8Gi", "8Gi"])}}})
    }

    fn request(&mut self) -> Value {
        json!({"deviceClassName": self.pick(&[DRIVER, DRIVER, FAST]), "count": self.device_count()})
    }

    /// kube-scheduler 1.34 gives one request the same shared device several times. Later versions and Oarlock do not.
    fn device_count(&mut self) -> u32 {
        if self.features.contains(CAPACITY) {
            1
        } else {
            self.pick(&[1, 1, 2, 3])
        }
    }

    fn claim_for_the_probe(&mut self, part: &str, spec: &Value, status: &Value) {
        let name = format!("{}-{part}", self.name);
        self.objects.push((
            Kind::ResourceClaim,
            json!({"metadata": {"name": name}, "spec": spec, "status": status}),
        ));
        push(
            &mut self.probe["spec"]["resourceClaims"],
            json!({"name": part, "resourceClaimName": name}),
        );
    }

    /// The status of a claim that has the slice's device, or half of it if it can be shared.
    fn holding(slice: &Value, device: &Value) -> Value {
        let spec = &slice["spec"];
        let mut result = json!({"request": "r", "driver": DRIVER, "pool": spec["pool"]["name"], "device": device["name"]});
        if device["allowMultipleAllocations"] == true {
            result["shareID"] = json!("3b1f0c5e-7a52-4d0e-9c11-5f2d8e6a4b70");
            result["consumedCapacity"] = json!({"memory": "4Gi"});
        }
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [spec["nodeName"]]}]});
        let selector = spec["nodeName"]
            .is_string()
            .then(|| json!({"nodeSelectorTerms": [term]}));
        let allocation = json!({"devices": {"results": [result]}, "nodeSelector": selector, "allocationTimestamp": "2026-01-01T00:00:00Z"});
        // kube-scheduler would deallocate a claim that has no consumer, to try other nodes.
        let consumer = json!({"apiGroup": "example.com", "resource": "services", "name": "other", "uid": "other"});
        json!({"allocation": allocation, "reservedFor": [consumer]})
    }

    fn hold_a_device(&mut self, slice: &Value) {
        let status = Self::holding(slice, &self.pick(&items(&slice["spec"]["devices"])[1..]));
        let claim = json!({"metadata": slice["metadata"], "spec": dra::spec(DRIVER, 1, None), "status": status});
        self.objects.push((Kind::ResourceClaim, claim));
    }

    fn device_selectors(&mut self, draft: &mut Draft) {
        for request in draft.exact() {
            request["selectors"] = dra::selectors(self.pick(&SELECTORS));
        }
    }

    /// There is no `distinctAttribute`, since kube-scheduler 1.34 takes any two values to differ.
    fn device_constraints(&mut self, draft: &mut Draft) {
        let attribute = self.pick(&[
            "dra.example.com/numa",
            "dra.example.com/firmware",
            "other.example.com/link",
        ]);
        draft
            .constraints
            .push(json!({"matchAttribute": attribute, "requests": self.pick(&[None, None, Some(["r0"])])}));
    }

    fn device_taints(&mut self, draft: &mut Draft) {
        let effects = ["NoSchedule", "NoExecute"];
        for device in draft.devices() {
            if self.chance(0.5) {
                device["taints"] = json!([{"key": self.pick(&["j", "k"]), "value": self.pick(&["", "v"]), "effect": self.pick(&effects)}]);
            }
        }
        if self.chance(0.4) {
            let selector =
                json!({"pool": self.node_name(), "device": self.pick(&[None, Some("d0")])});
            let spec =
                json!({"deviceSelector": selector, "taint": {"key": "k", "effect": "NoSchedule"}});
            self.objects.push((
                Kind::TaintRule,
                json!({"metadata": {"name": self.name}, "spec": spec}),
            ));
        }
        for request in draft.exact() {
            let tolerations = [
                json!([]),
                json!([{"key": "k", "operator": "Exists"}]),
                json!([{"key": self.pick(&["j", "k"]), "value": self.pick(&["", "v"])}]),
                json!([{"operator": "Exists", "effect": self.pick(&effects)}]),
            ];
            request["tolerations"] = self.pick(&tolerations);
        }
    }

    fn counters(&mut self, draft: &mut Draft) {
        for slice in &mut draft.slices {
            slice["spec"]["sharedCounters"] = json!([{"name": "card", "counters": {"cores": {"value": self.pick(&["3", "4", "6"])}}}]);
        }
        for device in draft.devices() {
            device["consumesCounters"] = json!([{"counterSet": "card", "counters": {"cores": {"value": self.pick(&["1", "1", "2", "3"])}}}]);
        }
    }

    fn consumable_capacity(&mut self, draft: &mut Draft) {
        let policies = [
            Value::Null,
            json!({"default": "2Gi", "validValues": ["2Gi", "4Gi"]}),
            json!({"default": "1Gi", "validRange": {"min": "1Gi", "step": "2Gi", "max": "5Gi"}}),
        ];
        for device in draft.devices() {
            // kube-scheduler 1.34 also asks the slice's first device for the capacity, whichever device it takes.
            if device["name"] == "d0" {
                device["capacity"]["memory"] = json!({"value": "8Gi"});
            } else if self.chance(0.8) {
                device["allowMultipleAllocations"] = json!(true);
                device["capacity"]["memory"] =
                    json!({"value": "8Gi", "requestPolicy": self.pick(&policies)});
            }
        }
        for request in draft.exact() {
            if let Some(memory) = self.pick(&[None, Some("1Gi"), Some("3500Mi"), Some("6Gi")]) {
                request["capacity"] = json!({"requests": {"memory": memory}});
            }
        }
    }

    fn admin_access(&mut self, draft: &mut Draft) {
        let at = self.pick(&[0, draft.requests.len() - 1]);
        draft.requests[at]["exactly"]["adminAccess"] = json!(true);
    }

    fn alternatives(&mut self, draft: &mut Draft) {
        let (mut first, mut second) = (draft.requests[0]["exactly"].take(), self.request());
        first
            .as_object_mut()
            .map(|fields| fields.remove("adminAccess"));
        (first["name"], second["name"]) = (json!("first"), json!("second"));
        draft.requests[0]["firstAvailable"] = json!([first, second]);
    }

    fn network_pool(&mut self, draft: &mut Draft) {
        let rule =
            json!({"key": self.key("zone"), "operator": "In", "values": [self.pick(&["a", "b"])]});
        let selector = json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
        let spec = &mut draft.slices[0]["spec"];
        let home = spec["nodeName"].take();
        if self.chance(0.5) {
            return spec["nodeSelector"] = selector;
        }
        spec["perDeviceNodeSelection"] = json!(true);
        for device in spec["devices"].as_array_mut().into_iter().flatten() {
            let (field, value) = self.pick(&[("nodeName", &home), ("nodeSelector", &selector)]);
            device[field] = value.clone();
        }
    }

    fn old_generation(&mut self, draft: &mut Draft) {
        let mut old = draft.slices[0].clone();
        old["metadata"]["name"] = json!(format!("{}-old", self.name));
        old["spec"]["pool"]["generation"] = json!(0);
        for device in old["spec"]["devices"].as_array_mut().into_iter().flatten() {
            device["name"] = json!(format!("old-{}", text(&device["name"])));
        }
        draft.slices.push(old);
    }

    fn second_claim(&mut self, _: &mut Draft) {
        let spec = json!({"devices": {"requests": [{"name": "r", "exactly": self.request()}]}});
        self.claim_for_the_probe("second", &spec, &Value::Null);
    }

    fn allocated_claim(&mut self, draft: &mut Draft) {
        let slice = &draft.slices[0];
        // No scheduler would have given it a tainted device.
        let device = &slice["spec"]["devices"][0];
        if device["taints"].is_null() {
            self.claim_for_the_probe(
                "settled",
                &dra::spec(DRIVER, 1, None),
                &Self::holding(slice, device),
            );
        }
    }

    fn extended_resource(&mut self, draft: &mut Draft) {
        let slots = self.device_count().to_string();
        let resources = &mut self.probe["spec"]["containers"][0]["resources"];
        (resources["requests"][SLOT], resources["limits"][SLOT]) = (json!(slots), json!(slots));
        if self.chance(0.5) {
            draft.requests.clear();
        }
        // Beside another claim, kube-scheduler 1.34 takes devices for the resource even where a device plugin offers it.
        let is_alone = draft.requests.is_empty() && self.probe["spec"]["resourceClaims"].is_null();
        if self.chance(0.4) && is_alone {
            self.nodes[0]["status"]["allocatable"][SLOT] = json!("1");
        }
    }
}

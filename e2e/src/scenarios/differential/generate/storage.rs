//! The features of a case that have to do with volumes.

use serde_json::{Value, json};

use super::{Case, NAMESPACES, ZONE};
use crate::rig::kube::Kind;

impl Case {
    pub(super) fn mount(claim: &str) -> Value {
        json!([{"name": "v", "persistentVolumeClaim": {"claimName": claim}}])
    }

    fn claim_spec(extra: &Value) -> Value {
        let mut spec = json!({"storageClassName": "", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}});
        extra
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(field, value)| spec[field] = value.clone());
        spec
    }

    /// Returns the `volumes` of a pod that uses it.
    pub(super) fn claim(&mut self, name: &str, extra: &Value) -> Value {
        let name = format!("{}-{name}", self.name);
        self.objects.push((
            Kind::Claim,
            json!({"metadata": {"name": name}, "spec": Self::claim_spec(extra)}),
        ));
        Self::mount(&name)
    }

    fn volume(&mut self, name: &str, mode: &str) -> &mut Value {
        let name = format!("{}-{name}", self.name);
        let spec = json!({"capacity": {"storage": "2Gi"}, "accessModes": [mode], "csi": {"driver": format!("{}.example.com", self.name), "volumeHandle": name}});
        self.objects.push((
            Kind::Volume,
            json!({"metadata": {"name": name}, "spec": spec}),
        ));
        let last = self.objects.len() - 1;
        &mut self.objects[last].1
    }

    fn bound_claim(&mut self, name: &str, mode: &str, edit: impl FnOnce(&mut Value)) -> Value {
        let own = format!("{}-{name}", self.name);
        let volume = self.volume(name, mode);
        volume["spec"]["claimRef"] = json!({"namespace": NAMESPACES[0], "name": own});
        edit(volume);
        self.claim(name, &json!({"volumeName": own, "accessModes": [mode]}))
    }

    fn zone_affinity(&mut self) -> Value {
        json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": self.key("zone"), "operator": "In", "values": [self.pick(&["a", "b"])]}]}]}})
    }

    pub(super) fn bound_volume(&mut self) {
        let (affinity, zones) = (
            self.zone_affinity(),
            self.pick(&[None, None, Some("a"), Some("b__c")]),
        );
        self.probe["spec"]["volumes"] =
            self.bound_claim("data", "ReadWriteOnce", |volume| match zones {
                Some(zones) => volume["metadata"]["labels"] = json!({ZONE: zones}),
                None => volume["spec"]["nodeAffinity"] = affinity,
            });
    }

    fn add_user(&mut self, volumes: Value) -> &mut Value {
        let pod = self.add_pod();
        (pod["metadata"]["namespace"], pod["spec"]["volumes"]) = (json!(NAMESPACES[0]), volumes);
        pod
    }

    pub(super) fn attach_limit(&mut self) {
        let (driver, mut last) = (format!("{}.example.com", self.name), Value::Null);
        for number in 0..self.nodes.len() {
            let node = self.nodes[number]["metadata"]["name"].clone();
            let drivers = json!([{"name": driver, "nodeID": node, "allocatable": {"count": self.pick(&[1, 1, 1, 2])}}]);
            self.objects.push((
                Kind::CsiNode,
                json!({"metadata": {"name": node}, "spec": {"drivers": drivers}}),
            ));
            last = self.bound_claim(&format!("used{number}"), "ReadWriteMany", |_| {});
            self.add_user(last.clone())["spec"]["nodeName"] = node;
        }
        self.probe["spec"]["volumes"] = if self.chance(0.25) {
            last
        } else {
            self.bound_claim("data", "ReadWriteOnce", |_| {})
        };
    }

    pub(super) fn exclusive_claim(&mut self) {
        let (mode, phase) = (
            self.pick(&["ReadWriteOncePod", "ReadWriteOncePod", "ReadWriteOnce"]),
            self.pick(&["Running", "Running", "Succeeded"]),
        );
        self.probe["spec"]["volumes"] = self.bound_claim("data", mode, |_| {});
        self.add_user(self.probe["spec"]["volumes"].clone())["status"] = json!({"phase": phase});
    }

    fn class(&mut self, provisioner: &str, topologies: &Value) {
        let class = json!({"metadata": {"name": self.name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": topologies});
        self.objects.push((Kind::Class, class));
    }

    pub(super) fn static_volumes(&mut self) {
        self.class("kubernetes.io/no-provisioner", &Value::Null);
        for name in ["one", "two"] {
            let (affinity, size, class) = (
                self.zone_affinity(),
                self.pick(&["1Gi", "2Gi", "3Gi"]),
                json!(self.name),
            );
            let (mode, tier) = (
                self.pick(&["ReadWriteOnce", "ReadWriteOnce", "ReadOnlyMany"]),
                self.pick(&["fast", "slow"]),
            );
            let volume = self.volume(name, mode);
            (
                volume["spec"]["nodeAffinity"],
                volume["spec"]["capacity"]["storage"],
                volume["spec"]["storageClassName"],
            ) = (affinity, json!(size), class);
            volume["metadata"]["labels"] = json!({"tier": tier});
        }
        let selector = self.pick(&[None, None, Some(json!({"matchLabels": {"tier": "fast"}}))]);
        self.probe["spec"]["volumes"] = self.claim(
            "data",
            &json!({"storageClassName": self.name, "selector": selector}),
        );
    }

    pub(super) fn new_volume(&mut self) {
        let driver = format!("{}.example.com", self.name);
        let zone = json!([{"matchLabelExpressions": [{"key": self.key("zone"), "values": [self.pick(&["a", "b"])]}]}]);
        let topologies = self.pick(&[Value::Null, zone]);
        self.class(&driver, &topologies);
        if self.chance(0.5) {
            self.objects.push((
                Kind::CsiDriver,
                json!({"metadata": {"name": driver}, "spec": {"storageCapacity": true}}),
            ));
            let (place, size) = (
                json!({"matchLabels": {self.key("zone"): self.pick(&["a", "b"])}}),
                self.pick(&["1Gi", "9Gi", "9Gi"]),
            );
            self.objects.push((Kind::Capacity, json!({"metadata": {"name": self.name}, "storageClassName": self.name, "nodeTopology": place, "capacity": size})));
        }
        let extra = json!({"storageClassName": self.name});
        let ephemeral = json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": Self::claim_spec(&extra)}}}]);
        self.probe["spec"]["volumes"] = if self.chance(0.5) {
            ephemeral
        } else {
            self.claim("data", &extra)
        };
    }
}

//! One seed gives a few nodes, the pods on them, and a probe pod with a few constraints.

pub mod claims;
mod storage;

use std::collections::BTreeSet;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::rig::kube::{Kind, Kube, text};
use crate::rig::kubelet::node_object;

pub const NAMESPACES: [&str; 2] = ["home", "away"];
pub const RUNTIME_CLASS: &str = "heavy";
/// The cases from this seed on have resource claims.
pub const WITH_CLAIMS: u64 = 1_000_000;
const ZONE: &str = "topology.kubernetes.io/zone";

type Feature = (&'static str, fn(&mut Case));

const FEATURES: [Feature; 20] = [
    ("requests", Case::requests),
    ("init and sidecars", Case::init_containers),
    ("overhead, pod level", Case::overhead),
    ("resize", Case::resize),
    ("pod count, lifecycle", Case::lifecycle),
    ("taints and cordons", Case::taints),
    ("node affinity", Case::node_affinity),
    ("host ports", Case::ports),
    ("pod affinity", |case| case.pod_affinity("podAffinity")),
    ("pod anti-affinity", |case| {
        case.pod_affinity("podAntiAffinity");
    }),
    ("others' anti-affinity", Case::repelled),
    ("topology spread", Case::spread),
    ("topology spread", Case::spread),
    ("nominated pods", Case::nominated),
    ("gates, unready claims", Case::never),
    ("bound volumes", Case::bound_volume),
    ("attach limits", Case::attach_limit),
    ("ReadWriteOncePod", Case::exclusive_claim),
    ("static volumes", Case::static_volumes),
    ("new volumes", Case::new_volume),
];

pub struct Case {
    /// Also the probe's name. Every name and label key of the case holds it.
    pub name: String,
    pub features: BTreeSet<&'static str>,
    pub probe: Value,
    random: StdRng,
    nodes: Vec<Value>,
    /// Their `status` is set after they are created. One with a `deletionGracePeriodSeconds` is then deleted.
    pods: Vec<Value>,
    /// Those of storage and of DRA. A `status` is set after the object is created.
    objects: Vec<(Kind, Value)>,
}

fn container(name: &str, requests: &Value) -> Value {
    json!({"name": name, "image": "none", "resources": {"requests": requests}})
}

fn push(list: &mut Value, item: Value) {
    *list = list
        .as_array()
        .into_iter()
        .flatten()
        .cloned()
        .chain([item])
        .collect();
}

impl Case {
    pub fn new(seed: u64, scheduler: &str) -> Self {
        let name = format!("{}{seed}", &scheduler[..1]);
        let spec = json!({"schedulerName": scheduler, "nodeSelector": {"case": name}, "containers": [container("c", &json!({}))]});
        let probe = json!({"metadata": {"name": name}, "spec": spec});
        let mut case = Self {
            name,
            features: BTreeSet::new(),
            probe,
            random: StdRng::seed_from_u64(seed),
            nodes: Vec::new(),
            pods: Vec::new(),
            objects: Vec::new(),
        };
        case.probe["metadata"]["labels"] = case.pod_labels();
        case.probe["metadata"]["labels"]["probe"] = json!("true");
        for number in 0..case.pick(&[1, 2, 2, 3]) {
            let mut labels = json!({"case": case.name, case.key("host"): number.to_string(), "size": case.pick(&["1", "2", "3"])});
            if let Some(zone) = case.pick(&[Some("a"), Some("a"), Some("b"), Some("b"), None]) {
                (labels[case.key("zone")], labels[ZONE]) = (json!(zone), json!(zone));
            }
            let mut node = node_object(&format!("{}-n{number}", case.name), &labels);
            node["status"]["allocatable"] = json!({"cpu": case.pick(&["2", "3", "4"]), "memory": "4Gi", "pods": "99", "example.com/card": case.pick(&["0", "2"])});
            case.nodes.push(node);
        }
        for _ in 0..case.pick(&[1, 2, 3]) {
            case.add_pod();
        }
        let has_claims = seed >= WITH_CLAIMS;
        for _ in 0..case.pick(if has_claims { &[0, 0, 1] } else { &[1, 1, 2] }) {
            let (name, apply) = case.pick(&FEATURES);
            let is_storage =
                |name: &str| FEATURES[14..].iter().any(|(storage, _)| *storage == name);
            if !(is_storage(name) && case.features.iter().any(|name| is_storage(name)))
                && case.features.insert(name)
            {
                apply(&mut case);
            }
        }
        if has_claims {
            case.add_claims();
        }
        case
    }

    /// Leaves no room on any node but the twin of this one, which is from the other scheduler's case.
    /// A selector or a taint would not do, as it changes which nodes count towards a spread.
    pub fn fill_all_but(&mut self, chosen: &str) {
        for node in &mut self.nodes {
            if text(&node["metadata"]["name"])[1..] != chosen[1..] {
                node["status"]["allocatable"]["pods"] = json!("0");
            }
        }
    }

    pub fn build(&self, kube: &Kube) -> Result<()> {
        self.nodes
            .iter()
            .try_for_each(|node| kube.create(Kind::Node, node))?;
        for (kind, object) in &self.objects {
            kube.create(*kind, object)?;
            if object["status"].is_object() {
                let status = format!("{}/status", text(&object["metadata"]["name"]));
                kube.patch(*kind, &status, &json!({"status": object["status"]}))?;
            }
        }
        for pod in &self.pods {
            let (kube, name) = (
                kube.in_namespace(text(&pod["metadata"]["namespace"])),
                text(&pod["metadata"]["name"]),
            );
            kube.create(Kind::Pod, pod)?;
            if pod["status"].is_object() {
                kube.patch(
                    Kind::Pod,
                    &format!("{name}/status"),
                    &json!({"status": pod["status"]}),
                )?;
            }
            if pod["metadata"]["deletionGracePeriodSeconds"].is_number() {
                kube.delete(Kind::Pod, name)?;
            }
        }
        Ok(())
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options
            .choose(&mut self.random)
            .unwrap_or(&options[0])
            .clone()
    }

    fn chance(&mut self, of: f64) -> bool {
        self.random.random_bool(of)
    }

    fn key(&self, name: &str) -> String {
        format!("{}.example.com/{name}", self.name)
    }

    fn topology_key(&mut self) -> String {
        let level = self.pick(&["host", "zone", "zone"]);
        self.key(level)
    }

    fn pod_labels(&mut self) -> Value {
        json!({self.key("app"): self.pick(&["x", "x", "y"]), "version": self.pick(&["1", "2"])})
    }

    fn node_name(&mut self) -> Value {
        let at = self.random.random_range(0..self.nodes.len());
        self.nodes[at]["metadata"]["name"].clone()
    }

    fn add_pod(&mut self) -> &mut Value {
        let metadata = json!({"name": format!("{}-p{}", self.name, self.pods.len()), "namespace": self.pick(&["home", "home", "away"]), "labels": self.pod_labels()});
        let containers = [container(
            "c",
            &json!({"cpu": self.pick(&["250m", "1"]), "memory": "1Gi"}),
        )];
        let spec = json!({"nodeName": self.node_name(), "containers": containers, "tolerations": [{"operator": "Exists"}]});
        self.pods.push(json!({"metadata": metadata, "spec": spec}));
        let last = self.pods.len() - 1;
        &mut self.pods[last]
    }

    fn ask_cpu(&mut self) {
        self.probe["spec"]["containers"][0]["resources"]["requests"]["cpu"] =
            json!(self.pick(&["1", "1750m", "2", "3"]));
    }

    fn requests(&mut self) {
        let cards = self.pick(&["0", "1", "2", "3"]);
        let requests = json!({"cpu": self.pick(&["0", "1.5", "2750m", "3"]), "memory": self.pick(&["1Gi", "3Gi", "3221225473"]), "example.com/card": cards});
        self.probe["spec"]["containers"][0]["resources"] =
            json!({"requests": requests, "limits": {"example.com/card": cards}});
    }

    fn init_containers(&mut self) {
        self.ask_cpu();
        for name in ["first", "second"] {
            let mut early = container(name, &json!({"cpu": self.pick(&["250m", "1", "2"])}));
            early["restartPolicy"] = json!(self.pick(&[None, Some("Always")]));
            let owner = if self.chance(0.75) {
                &mut self.probe
            } else {
                &mut self.pods[0]
            };
            push(&mut owner["spec"]["initContainers"], early);
        }
    }

    fn overhead(&mut self) {
        if self.chance(0.5) && self.features.len() == 1 {
            self.pods[0]["spec"]["resources"] =
                json!({"requests": {"cpu": self.pick(&["1", "2"])}});
            self.add_pod()["spec"]["resources"] = json!({"requests": {"cpu": "2"}});
        }
        self.ask_cpu();
        self.probe["spec"]["runtimeClassName"] = json!(RUNTIME_CLASS);
    }

    fn resize(&mut self) {
        self.ask_cpu();
        let (held, refused) = (
            json!({"cpu": self.pick(&["100m", "2"]), "memory": "1Gi"}),
            self.chance(0.4),
        );
        let status = json!({"name": "c", "image": "none", "imageID": "", "ready": true, "restartCount": 0, "allocatedResources": held, "resources": {"requests": held}});
        let conditions = Vec::from_iter(refused.then(
            || json!({"type": "PodResizePending", "status": "True", "reason": "Infeasible"}),
        ));
        self.add_pod()["status"] =
            json!({"phase": "Running", "containerStatuses": [status], "conditions": conditions});
    }

    fn lifecycle(&mut self) {
        for node in 0..self.nodes.len() {
            self.nodes[node]["status"]["allocatable"]["pods"] =
                json!(self.pick(&["0", "1", "1", "2"]));
        }
        for pod in 0..self.pods.len() {
            match self.pick(&["Succeeded", "Failed", "terminating", "Running"]) {
                "terminating" => {
                    self.pods[pod]["metadata"]["deletionGracePeriodSeconds"] = json!(30);
                }
                phase => self.pods[pod]["status"]["phase"] = json!(phase),
            }
        }
    }

    fn taints(&mut self) {
        let effects = ["NoSchedule", "NoExecute", "PreferNoSchedule"];
        for node in 0..self.nodes.len() {
            let taint = json!({"key": self.pick(&["j", "k"]), "value": self.pick(&["", "v"]), "effect": self.pick(&effects)});
            self.nodes[node]["spec"] =
                json!({"taints": [taint], "unschedulable": self.chance(0.25)});
        }
        let tolerations = [
            json!({"key": "k", "operator": "Exists"}),
            json!({"key": self.pick(&["j", "k"]), "value": self.pick(&["", "v"])}),
            json!({"operator": "Exists", "effect": self.pick(&effects)}),
            json!({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}),
        ];
        self.probe["spec"]["tolerations"] = json!([self.pick(&tolerations)]);
    }

    fn node_terms(&mut self) -> Value {
        let rule = |case: &mut Self| match case.pick(&[
            "In",
            "NotIn",
            "Exists",
            "DoesNotExist",
            "Gt",
            "Lt",
        ]) {
            operator @ ("Gt" | "Lt") => {
                json!({"key": "size", "operator": operator, "values": ["2"]})
            }
            operator @ ("In" | "NotIn") => {
                json!({"key": case.key("zone"), "operator": operator, "values": [case.pick(&["a", "b"])]})
            }
            operator => json!({"key": case.key("zone"), "operator": operator}),
        };
        let by_name = json!({"matchFields": [{"key": "metadata.name", "operator": self.pick(&["In", "NotIn"]), "values": [self.node_name()]}]});
        let (one, two) = (
            json!({"matchExpressions": [rule(self)]}),
            json!({"matchExpressions": [rule(self), rule(self)]}),
        );
        let terms = [
            json!([one]),
            json!([two]),
            json!([two, by_name]),
            json!([one, two]),
        ];
        self.pick(&terms)
    }

    fn node_affinity(&mut self) {
        self.probe["spec"]["affinity"]["nodeAffinity"] = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": self.node_terms()}});
    }

    fn ports(&mut self) {
        let port = |case: &mut Self| json!([{"containerPort": 1, "hostPort": case.pick(&[80, 80, 80, 81]), "protocol": case.pick(&["TCP", "TCP", "TCP", "UDP"]), "hostIP": case.pick(&["", "0.0.0.0", "10.0.0.1", "10.0.0.2"])}]);
        self.probe["spec"]["containers"][0]["ports"] = port(self);
        for node in 0..self.nodes.len() {
            let (mut server, place, node) = (
                container("server", &json!({})),
                self.pick(&["main", "main", "sidecar", "init"]),
                self.nodes[node]["metadata"]["name"].clone(),
            );
            (server["ports"], server["restartPolicy"]) =
                (port(self), json!((place == "sidecar").then_some("Always")));
            let spec = &mut self.add_pod()["spec"];
            spec["nodeName"] = node;
            push(
                &mut spec[if place == "main" {
                    "containers"
                } else {
                    "initContainers"
                }],
                server,
            );
        }
    }

    fn selector(&mut self) -> Value {
        let (key, value) = (self.key("app"), self.pick(&["x", "x", "y"]));
        let selectors = [
            json!({"matchLabels": {&key: value}}),
            json!({"matchExpressions": [{"key": key, "operator": "Exists"}, {"key": key, "operator": "NotIn", "values": [value]}]}),
        ];
        self.pick(&selectors)
    }

    fn pod_term(&mut self) -> Value {
        let mut term =
            json!({"topologyKey": self.topology_key(), "labelSelector": self.selector()});
        match self.pick(&[0, 0, 1, 2, 3, 4]) {
            1 => term["namespaces"] = json!([self.pick(&NAMESPACES)]),
            2 => {
                term["namespaceSelector"] =
                    json!({"matchLabels": {"team": self.pick(&NAMESPACES)}});
            }
            3 => term["namespaceSelector"] = json!({}),
            4 => term[self.pick(&["matchLabelKeys", "mismatchLabelKeys"])] = json!(["version"]),
            _ => {}
        }
        term
    }

    fn pod_affinity(&mut self, kind: &str) {
        let terms: Vec<_> = (0..self.pick(&[1, 1, 2]))
            .map(|_| self.pod_term())
            .collect();
        self.probe["spec"]["affinity"][kind] =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": terms});
    }

    fn repelled(&mut self) {
        for pod in 0..self.pods.len() {
            self.pods[pod]["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [self.pod_term()]}});
        }
    }

    fn spread(&mut self) {
        let policies = [None, Some("Honor"), Some("Ignore")];
        for level in self.pick(&[&["zone"][..], &["host"], &["host", "zone"]]) {
            let rule = json!({
                "topologyKey": self.key(level), "maxSkew": self.pick(&[1, 1, 2]), "whenUnsatisfiable": "DoNotSchedule", "labelSelector": self.selector(),
                "minDomains": self.pick(&[None, Some(2), Some(4)]), "nodeAffinityPolicy": self.pick(&policies), "nodeTaintsPolicy": self.pick(&policies),
                "matchLabelKeys": self.pick(&[None, None, Some(["version"])]),
            });
            push(&mut self.probe["spec"]["topologySpreadConstraints"], rule);
        }
        // Skew only refuses a pod that cannot go to the emptiest domain, so one node is put out of its reach.
        match self.pick(&["taint", "selector", "full"]) {
            "taint" => {
                self.nodes[0]["spec"]["taints"] = json!([{"key": "far", "effect": "NoSchedule"}]);
            }
            "selector" => {
                self.probe["spec"]["nodeSelector"]["size"] =
                    self.nodes[0]["metadata"]["labels"]["size"].clone();
            }
            _ => self.nodes[0]["status"]["allocatable"]["pods"] = json!("0"),
        }
        self.add_pod();
        self.add_pod()["metadata"]["deletionGracePeriodSeconds"] =
            json!(self.pick(&[None, Some(30)]));
    }

    fn nominated(&mut self) {
        self.ask_cpu();
        let pod = self.add_pod();
        pod["status"] = json!({"nominatedNodeName": pod["spec"]["nodeName"].take()});
        pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!("2");
        // The gate keeps kube-scheduler from acting on the nomination or clearing it.
        pod["spec"]["schedulingGates"] = json!([{"name": "example.com/wait"}]);
    }

    fn never(&mut self) {
        match self.pick(&["gate", "missing", "immediate"]) {
            "gate" => self.probe["spec"]["schedulingGates"] = json!([{"name": "example.com/wait"}]),
            "missing" => self.probe["spec"]["volumes"] = Self::mount("missing"),
            _ => {
                self.probe["spec"]["volumes"] =
                    self.claim("claim", &json!({"storageClassName": "none"}));
            }
        }
    }
}

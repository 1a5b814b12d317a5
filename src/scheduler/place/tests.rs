use std::collections::BTreeSet;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, from_value, json};

use super::*;
use crate::api::compute_domain::ComputeDomain;
use crate::api::names::label;
use crate::api::names::resource::{CHANNEL, GPU};
use crate::api::pod_group::PodGroup;
use crate::scheduler::cache::node::NodeObject;
use crate::scheduler::cache::{Cache, Update, When};
use crate::scheduler::offline::with_request;
use crate::scheduler::order::GangId;
use crate::scheduler::simulation::objects::{self, NewPod, entry, key, node, shared_gpus};

mod properties;

/// Nodes of 8 GPUs and 8 CPUs, each given as its labels and its free GPUs, and other pods on them.
#[derive(Clone)]
struct Fleet {
    nodes: Vec<k8s_openapi::api::core::v1::Node>,
    pods: Vec<NewPod>,
    /// Changes to an agent's status, by its node's number.
    agents: Vec<(usize, Value)>,
    domain_nodes: u32,
}

fn fleet(nodes: &[(&str, u64)]) -> Fleet {
    let mut fleet = Fleet {
        nodes: Vec::new(),
        pods: Vec::new(),
        agents: Vec::new(),
        domain_nodes: 0,
    };
    for (number, (labels, free)) in nodes.iter().enumerate() {
        let name = format!("n{number}");
        fleet
            .nodes
            .push(node(&name, labels, &[(GPU, 8), ("cpu", 8), (CHANNEL, 9)]));
        fleet.pods.push(
            objects::pod(&name)
                .cpus(0)
                .asks(GPU, 8 - free)
                .set("spec.nodeName", name),
        );
    }
    fleet
}

fn pod(gpus: u64) -> NewPod {
    objects::pod("a").cpus(0).asks(GPU, gpus)
}

fn pods(sizes: &[u64]) -> Vec<NewPod> {
    sizes.iter().copied().map(pod).collect()
}

fn in_a_domain(sizes: &[u64]) -> Vec<NewPod> {
    pods(sizes)
        .into_iter()
        .map(|pod| pod.asks(CHANNEL, 1).label(label::COMPUTE_DOMAIN, "own"))
        .collect()
}

fn add_pod(cache: &mut Cache, pod: NewPod) {
    let pod = entry(&pod.build());
    cache.observe_pod(&pod.key.clone(), Some(pod));
}

/// Adds the gang `name`, which needs all its members unless `spec` says otherwise.
fn add_gang(cache: &mut Cache, name: &str, pods: &[NewPod], spec: &Value) -> GangId {
    let mut spec = spec.clone();
    if spec["minMember"].is_null() {
        spec["minMember"] = pods.len().into();
    }
    cache.set_group(
        &key(name),
        Some(PodGroup::new(name, from_value(spec).unwrap()).into()),
    );
    for (rank, pod) in pods.iter().enumerate() {
        add_pod(
            cache,
            pod.clone()
                .named(&format!("{name}-{rank}"))
                .rank(rank)
                .in_group(name),
        );
    }
    GangId::Group(key(name))
}

impl Fleet {
    fn taint(&mut self, node: usize, key: &str, effect: &str) {
        let taint = Taint {
            key: key.into(),
            effect: effect.into(),
            ..Taint::default()
        };
        self.nodes[node].spec.as_mut().unwrap().taints = Some(vec![taint]);
    }

    fn cache(&self) -> Cache {
        let mut cache = Cache::default();
        for (number, node) in self.nodes.iter().enumerate() {
            cache.set_node(&format!("n{number}"), Some(NodeObject::of(node)));
        }
        for (number, changes) in &self.agents {
            let devices = shared_gpus(0, |status| {
                status["resources"] = json!([]);
                for (field, value) in changes.as_object().unwrap() {
                    status[field] = value.clone();
                }
            });
            cache.set_devices(&format!("n{number}"), Some(devices.into()));
        }
        let domain = ComputeDomain::new(
            "own",
            from_value(json!({"numNodes": self.domain_nodes})).unwrap(),
        );
        cache.apply(&key("own"), Update::Domain(Some(domain.into())));
        for pod in &self.pods {
            add_pod(&mut cache, pod.clone());
        }
        cache
    }

    /// Each waiting member's node, by rank, and why some have none.
    fn plan(&self, pods: &[NewPod], spec: &Value) -> (Vec<usize>, String) {
        let mut cache = self.cache();
        let gang = add_gang(&mut cache, "g", pods, spec);
        let plan = with_request(&cache, &gang, |request, _| {
            let mut txn = Txn::new(request, When::Now);
            let placement = search(&mut txn);
            let places = txn
                .places()
                .into_iter()
                .filter(|_| placement.is_enough)
                .sorted();
            let why = Diagnosis::of(&txn, &placement).map(|why| why.cause().message);
            (
                places
                    .map(|(_, node)| cache[node].name()[1..].parse().unwrap())
                    .collect(),
                why.unwrap_or_default(),
            )
        });
        plan.unwrap()
    }

    fn place(&self, pods: &[NewPod], spec: &Value) -> Vec<usize> {
        self.plan(pods, spec).0
    }
}

fn anywhere() -> Value {
    json!({})
}

fn one_rack() -> Value {
    json!({"topology": {"required": "rack"}})
}

fn pairs_by_rack() -> Value {
    json!({"topology": {"segment": {"key": "rack", "size": 2}}})
}

#[test]
fn a_gang_whose_total_fits_but_whose_members_do_not_gets_nothing() {
    let (nodes, why) =
        fleet(&[("", 6), ("", 2), ("", 2), ("", 2)]).plan(&pods(&[4, 4, 4]), &anywhere());
    assert!(nodes.is_empty());
    assert_eq!(
        why,
        "1 of 3 members fit; of 4 nodes, 4 have too little free nvidia.com/gpu; \
         enough nvidia.com/gpu is free in total, but not where the members could use it"
    );
}

#[test]
fn pack_takes_the_tightest_rack_and_the_fewest_nodes() {
    let racks = fleet(&[
        ("rack=big", 8),
        ("rack=big", 8),
        ("rack=small", 4),
        ("rack=fits", 4),
        ("rack=fits", 4),
    ]);
    assert_eq!(racks.place(&pods(&[4, 4]), &one_rack()), [3, 4]);
    assert_eq!(
        fleet(&[("", 1), ("", 8), ("", 3), ("", 2)]).place(&pods(&[1; 3]), &anywhere()),
        [2, 2, 2]
    );
}

#[test]
fn the_explanation_counts_every_node_once() {
    let mut fleet = fleet(&[
        ("rack=a", 8),
        ("rack=a", 8),
        ("rack=b", 8),
        ("", 8),
        ("rack=a", 8),
    ]);
    fleet.taint(4, "maintenance", "NoSchedule");
    let (nodes, why) = fleet.plan(&pods(&[8, 8, 8]), &one_rack());
    let expected = "2 of 3 members fit in the best rack (a); of 5 nodes, 2 have too little free nvidia.com/gpu, \
                    1 has the taint maintenance, 1 lacks the label rack and 1 is in another rack";
    assert!(nodes.is_empty() && why.starts_with(expected), "{why}");
}

#[test]
fn a_late_member_keeps_to_the_topology_of_the_others_unless_it_is_exempt() {
    let late = |free: u64, spec: Value, member: NewPod| {
        let mut fleet = fleet(&[("rack=a", 1), ("rack=b", 1), ("rack=a", free)]);
        // Only rack b has CPUs left.
        fleet.pods.extend(["n0", "n2"].map(|node| {
            objects::pod(&format!("on-{node}"))
                .cpus(8)
                .set("spec.nodeName", node)
        }));
        fleet.place(&[pod(1).set("spec.nodeName", "n0"), member], &spec)
    };
    assert_eq!(
        (
            late(0, one_rack(), pod(1)),
            late(0, one_rack(), pod(0).cpus(1))
        ),
        (vec![], vec![1])
    );
    assert_eq!(
        late(8, json!({"topology": {"preferred": ["rack"]}}), pod(1)),
        [2]
    );
}

#[test]
fn members_beyond_the_minimum_are_placed_as_room_allows() {
    let (nodes, why) = fleet(&[("", 3)]).plan(&pods(&[1; 5]), &json!({"minMember": 2}));
    assert!(nodes.len() == 3 && why.starts_with("3 of 5 members fit"));
}

#[test]
fn spread_uses_as_many_nodes_as_it_can() {
    assert_eq!(
        fleet(&[("", 8), ("", 4)]).place(&pods(&[1, 1]), &json!({"placement": "Spread"})),
        [0, 1]
    );
}

#[test]
fn preferred_levels_are_spanned_as_little_as_possible_with_ranks_in_order() {
    let levels = json!({"topology": {"preferred": ["spine", "leaf"]}});
    let nodes = [
        ("spine=x,leaf=1", 8),
        ("spine=y,leaf=3", 8),
        ("spine=x,leaf=2", 8),
        ("spine=y,leaf=4", 8),
        ("spine=y,leaf=3", 8),
        ("", 8),
    ];
    let place = |members| fleet(&nodes).place(&pods(&vec![8; members]), &levels);
    // Spine x is tighter for two, but only y has them under one leaf.
    assert_eq!(
        (place(2), place(3), place(4)),
        (vec![1, 4], vec![1, 4, 3], vec![1, 4, 3, 0])
    );
    assert_eq!(place(6).len(), 6);
}

#[test]
fn each_segment_stays_in_one_rack() {
    let racks = ["rack=a", "rack=b", "rack=a", "rack=b", "rack=a", "rack=c"];
    let fleet = fleet(&racks.map(|rack| (rack, 8)));
    let used = fleet
        .place(&pods(&[8; 4]), &pairs_by_rack())
        .into_iter()
        .map(|node| racks[node])
        .collect_vec();
    assert!(used[0] == used[1] && used[2] == used[3], "{used:?}");
    assert!(fleet.place(&pods(&[8; 6]), &pairs_by_rack()).is_empty());
    assert_eq!(
        fleet.place(
            &[pod(4).set("spec.nodeName", "n5"), pod(4)],
            &pairs_by_rack()
        ),
        [5]
    );
}

#[test]
fn preferences_steer_without_forbidding() {
    let mut fleet = fleet(&[("", 1), ("", 2), ("tier=fast", 3)]);
    let fast = json!([{"weight": 1, "preference": {"matchExpressions": [{"key": "tier", "operator": "Exists"}]}}]);
    let keen = pod(1).set(
        "spec.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution",
        fast,
    );
    assert_eq!(fleet.place(&vec![keen.clone(); 6], &anywhere()).len(), 6);
    assert_eq!(
        (
            fleet.place(&pods(&[1]), &anywhere()),
            fleet.place(&[keen], &anywhere())
        ),
        (vec![0], vec![2])
    );
    let apart = json!([{"weight": 1, "podAffinityTerm": {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "a"}}}}]);
    let shy = pod(1).set(
        "spec.affinity.podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution",
        apart,
    );
    assert_eq!(fleet.place(&vec![shy.clone(); 6], &anywhere()).len(), 6);
    assert_eq!(
        BTreeSet::from_iter(fleet.place(&vec![shy; 3], &anywhere())).len(),
        3
    );
    fleet.taint(0, "old", "PreferNoSchedule");
    assert_eq!(
        (
            fleet.place(&pods(&[1]), &anywhere()),
            fleet.place(&pods(&[1; 6]), &anywhere()).len()
        ),
        (vec![1], 6)
    );
}

#[test]
fn members_see_each_other_whatever_their_order() {
    let fleet = fleet(&[("zone=a", 8), ("zone=a", 8), ("zone=b", 8)]);
    let alone = pod(1).requires("podAntiAffinity", "a", "zone");
    assert_eq!(
        [2, 3].map(|members| fleet
            .place(&vec![alone.clone(); members], &anywhere())
            .len()),
        [2, 0]
    );
    let leader = pod(1)
        .set("spec.nodeSelector.zone", "b")
        .label("app", "leader");
    let mut pair = [pod(4).requires("podAffinity", "leader", "zone"), leader];
    assert_eq!(fleet.place(&pair, &anywhere()), [2, 2]);
    pair.reverse();
    assert_eq!(fleet.place(&pair, &anywhere()), [2, 2]);
    let spread = fleet.place(&vec![pod(1).spreads("a", "zone"); 6], &anywhere());
    assert_eq!(spread.iter().filter(|node| **node == 2).count(), 3);
    assert!(
        fleet
            .plan(&vec![pod(1).host_port(80); 4], &anywhere())
            .1
            .contains("3 have host port 80 in use")
    );
}

#[test]
fn a_node_of_another_domain_or_with_a_stopped_agent_is_passed_over() {
    let mut fleet = fleet(&[("", 8), ("", 8)]);
    fleet.pods.push(
        objects::pod("other")
            .asks(CHANNEL, 1)
            .set("spec.nodeName", "n0"),
    );
    fleet
        .agents
        .push((1, json!({"resources": [CHANNEL], "conditions": []})));
    assert_eq!(
        fleet.plan(&in_a_domain(&[1]), &anywhere()).1,
        "the pod does not fit; of 2 nodes, 1 has an agent that is not ready and 1 is in another ComputeDomain"
    );
}

#[test]
fn min_resources_and_an_unknown_label_hold_a_gang_back() {
    let fleet = fleet(&[("", 8)]);
    let (nodes, why) = fleet.plan(&pods(&[1]), &json!({"minResources": {GPU: "9"}}));
    assert!(nodes.is_empty() && why.contains("minResources"));
    let (nodes, why) = fleet.plan(&pods(&[1]), &one_rack());
    assert!(nodes.is_empty());
    assert_eq!(why, "no node has the label rack");
}

#[test]
fn a_large_case_that_cannot_be_solved_is_given_up() {
    // The total fits, and no node holds two, so only the limit on tries ends the search.
    let sizes: Vec<u64> = (0..41).map(|member| 5 + member % 3).collect();
    let (nodes, why) = fleet(&[("", 8); 40]).plan(&pods(&sizes), &anywhere());
    assert!(nodes.is_empty());
    assert!(why.starts_with("40 of 41 members fit"), "{why}");
}

#[test]
fn a_gang_covers_num_nodes_evenly_within_one_clique_that_has_as_many() {
    let cliques = fleet(&["c=a", "c=a", "c=b", "c=b", "c=b", "c=b"].map(|clique| (clique, 8)));
    let cover = |members, domain_nodes| {
        Fleet {
            domain_nodes,
            ..cliques.clone()
        }
        .plan(
            &in_a_domain(&vec![1; members]),
            &json!({"topology": {"preferred": ["c"]}}),
        )
    };
    assert_eq!(
        (cover(6, 3).0, cover(5, 4).0),
        (vec![2, 2, 3, 3, 4, 4], vec![2, 2, 3, 4, 5])
    );
    let (nodes, why) = cover(7, 7);
    assert!(
        nodes.is_empty() && why.contains("6 are in the ComputeDomain already"),
        "{why}"
    );
}

#[test]
fn a_failing_daemon_rules_its_node_out_and_a_failed_one_puts_it_last() {
    let mut fleet = fleet(&[("", 1), ("", 1), ("", 8)]);
    let fabric = |uid: Option<&str>| json!({"fabric": {"cliqueID": "", "ready": false, "message": "it exits", "domainUID": uid}});
    fleet.agents = vec![(0, fabric(Some("own"))), (1, fabric(None))];
    let plan = |sizes: &[u64]| fleet.plan(&in_a_domain(sizes), &anywhere());
    assert_eq!((plan(&[1]).0, plan(&[8, 1]).0), (vec![2], vec![2, 1]));
    assert!(plan(&[8, 1, 1]).1.contains("1 has a failing IMEX daemon"));
}

#[test]
fn comparing_gpus_has_a_bound_and_costs_no_member_its_place() {
    // Taking 8 of 16 means comparing 12,870 sets, of which the even GPUs are the best.
    let gpu = |index: usize| {
        json!({
            "id": index.to_string(), "index": index, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy",
            "strategy": "MPS", "numaNode": index % 2, "onDemand": true, "offers": [{"resource": GPU, "units": 1}],
        })
    };
    let devices = json!({"devices": (0..16).map(gpu).collect_vec()});
    let mut fleet = fleet(&[]);
    for number in 0..10 {
        fleet
            .nodes
            .push(node(&format!("n{number}"), "", &[(GPU, 16)]));
        fleet.agents.push((number, devices.clone()));
    }
    let mut cache = fleet.cache();
    let gang = add_gang(&mut cache, "g", &pods(&[8; 20]), &anywhere());
    let chosen = with_request(&cache, &gang, |request, _| {
        let mut txn = Txn::new(request, When::Now);
        assert!(search(&mut txn).is_enough);
        let wholes = txn.assignments().iter().map(|own| own.gpus[GPU].clone());
        wholes.counts()
    });
    let chosen = chosen.unwrap();
    assert_eq!(
        (chosen["0+2+4+6+8+10+12+14"], chosen["0+1+2+3+4+5+6+7"]),
        (4, 6)
    );
}

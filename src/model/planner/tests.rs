use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Pod, Taint};
use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::*;
use crate::api::names::resource::{CHANNEL, GPU};
use crate::api::workload::parse_pairs;
use crate::model::inter_pod_affinity::{Identity, Newcomer, Term};
use crate::model::node::Imex;

struct Fleet(Vec<(Node, NodeInfo)>);

/// Nodes of 8 GPUs and 8 CPUs, each given as its labels and its free GPUs.
fn fleet(nodes: &[(&str, u64)]) -> Fleet {
    let node = |(index, (labels, free)): (usize, &(&str, u64))| {
        let (name, room) = (format!("n{index}"), |gpus| {
            [(GPU, gpus), ("cpu", 8000), ("pods", 99)].into()
        });
        let labels = parse_pairs(&format!("{labels},host={name}"));
        (
            Node {
                name,
                labels,
                allocatable: room(8),
                ..Node::default()
            },
            NodeInfo {
                free: room(*free),
                ..NodeInfo::default()
            },
        )
    };
    Fleet(nodes.iter().enumerate().map(node).collect())
}

fn pod(gpus: u64) -> Value {
    json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "c", "resources": {"requests": {GPU: gpus}}}]}})
}

fn pods(sizes: &[u64]) -> Vec<Value> {
    sizes.iter().copied().map(pod).collect()
}

fn with(mut pod: Value, field: &str, value: Value) -> Value {
    pod["spec"][field] = value;
    pod
}

fn affinity(kind: &str, app: &str, key: &str) -> Value {
    json!({kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}]}})
}

impl Fleet {
    /// Each member's node, by rank, and the shortfall.
    fn plan(
        &self,
        pods: &[Value],
        topology: &Value,
        adjust: impl for<'a> FnOnce(&mut Gang<'a>, &[&'a Node]),
    ) -> (Vec<usize>, String) {
        let (topology, domain): (Topology, _) =
            (from_value(topology.clone()).unwrap(), Key::new("ns", "own"));
        let read = |pod: &Value| {
            let pod: Pod = from_value(pod.clone()).unwrap();
            let (spec, labels) = (
                pod.spec.as_ref().unwrap(),
                pod.metadata.labels.clone().unwrap(),
            );
            (
                PodRequests::of(&pod),
                Constraints::of(spec, "ns", &labels).unwrap(),
                Term::repelling(spec, "ns"),
                labels,
            )
        };
        let pods: Vec<_> = pods.iter().map(read).collect();
        let newcomers: Vec<_> = pods
            .iter()
            .map(|(_, constraints, repelling, labels)| Newcomer {
                identity: Identity {
                    namespace: "ns",
                    namespace_labels: labels,
                    labels,
                },
                repelling,
                constraints,
            })
            .collect();
        let nodes: Vec<_> = self.0.iter().map(|(node, _)| node).collect();
        let (tallies, ties) = Tallies::count(&newcomers, &nodes, &[], std::iter::empty);
        let members =
            pods.iter()
                .zip(ties)
                .enumerate()
                .map(|(rank, ((requests, constraints, ..), ties))| {
                    let segment = topology
                        .segment
                        .as_ref()
                        .map(|segment| rank / segment.size as usize);
                    Member {
                        requests,
                        constraints,
                        domain: Some(&domain),
                        ties,
                        volumes: Vec::new(),
                        exempt: false,
                        segment,
                    }
                });
        let (need, segments, min_resources) =
            (pods.len(), vec![None; pods.len()], Resources::default());
        let mix = WorkloadHistogram::default();
        let mut gang = Gang {
            members: members.collect(),
            need,
            topology: &topology,
            home: Vec::new(),
            domain_nodes: Vec::new(),
            cover: 0,
            segments,
            placement: Placement::Pack,
            min_resources,
            tallies,
            mix: &mix,
            itemize: false,
        };
        adjust(&mut gang, &nodes);
        let mut plan = plan(
            &gang,
            &self
                .0
                .iter()
                .map(|(node, room)| Candidate {
                    node,
                    room,
                    toll: 0,
                })
                .collect::<Vec<_>>(),
        );
        plan.seats.sort_by_key(|seat| seat.member);
        (
            plan.seats
                .iter()
                .map(|seat| seat.node[1..].parse().unwrap())
                .collect(),
            plan.shortfall.unwrap_or_default(),
        )
    }

    fn place(&self, pods: &[Value], topology: &Value) -> Vec<usize> {
        self.plan(pods, topology, |_, _| {}).0
    }
}

fn anywhere() -> Value {
    json!({})
}

fn one_rack() -> Value {
    json!({"required": "rack"})
}

#[test]
fn a_gang_whose_total_fits_but_whose_members_do_not_gets_nothing() {
    let (seats, why) = fleet(&[("", 6), ("", 2), ("", 2), ("", 2)]).plan(
        &pods(&[4, 4, 4]),
        &anywhere(),
        |_, _| {},
    );
    assert!(seats.is_empty());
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
    fleet.0[4].0.taints.push(Taint {
        key: "maintenance".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    });
    let (seats, why) = fleet.plan(&pods(&[8, 8, 8]), &one_rack(), |_, _| {});
    let expected = "2 of 3 members fit in the best rack (a); of 5 nodes, 2 have too little free nvidia.com/gpu, \
                    1 has the taint maintenance, 1 lacks the label rack and 1 is in another rack";
    assert!(seats.is_empty() && why.starts_with(expected), "{why}");
}

#[test]
fn a_late_member_keeps_to_the_topology_of_the_others_unless_it_is_exempt() {
    let late = |free, topology: Value, exempt| {
        let fleet = fleet(&[("rack=a", 0), ("rack=b", 1), ("rack=a", free)]);
        fleet
            .plan(&pods(&[1]), &topology, |gang, nodes| {
                (gang.home, gang.members[0].exempt) = (vec![nodes[0]], exempt)
            })
            .0
    };
    assert_eq!(
        (late(0, one_rack(), false), late(0, one_rack(), true)),
        (vec![], vec![1])
    );
    assert_eq!(late(8, json!({"preferred": ["rack"]}), false), [2]);
}

#[test]
fn members_beyond_the_minimum_are_placed_as_room_allows() {
    let (seats, why) = fleet(&[("", 3)]).plan(&pods(&[1; 5]), &anywhere(), |gang, _| gang.need = 2);
    assert!(seats.len() == 3 && why.starts_with("3 of 5 members fit"));
}

#[test]
fn spread_uses_as_many_nodes_as_it_can() {
    assert_eq!(
        fleet(&[("", 8), ("", 4)])
            .plan(&pods(&[1, 1]), &anywhere(), |gang, _| gang.placement =
                Placement::Spread)
            .0,
        [0, 1]
    );
}

#[test]
fn preferred_levels_are_spanned_as_little_as_possible_with_ranks_in_order() {
    let levels = json!({"preferred": ["spine", "leaf"]});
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
    let fleet = fleet(&[
        ("rack=a", 8),
        ("rack=b", 8),
        ("rack=a", 8),
        ("rack=b", 8),
        ("rack=a", 8),
        ("rack=c", 8),
    ]);
    let pairs = json!({"segment": {"key": "rack", "size": 2}});
    let racks: Vec<_> = fleet
        .place(&pods(&[8; 4]), &pairs)
        .into_iter()
        .map(|node| fleet.0[node].0.labels["rack"].clone())
        .collect();
    assert!(racks[0] == racks[1] && racks[2] == racks[3], "{racks:?}");
    assert!(fleet.place(&pods(&[8; 6]), &pairs).is_empty());
    assert_eq!(
        fleet
            .plan(&pods(&[8]), &pairs, |gang, _| gang.segments[0] = Some("c"))
            .0,
        [5]
    );
}

#[test]
fn preferences_steer_without_forbidding() {
    let mut fleet = fleet(&[("", 1), ("", 2), ("tier=fast", 3)]);
    let fast = json!([{"weight": 1, "preference": {"matchExpressions": [{"key": "tier", "operator": "Exists"}]}}]);
    let keen = with(
        pod(1),
        "affinity",
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": fast}}),
    );
    assert_eq!(
        (
            fleet.place(&pods(&[1]), &anywhere()),
            fleet.place(&[keen], &anywhere())
        ),
        (vec![0], vec![2])
    );
    let apart = json!([{"weight": 1, "podAffinityTerm": {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "a"}}}}]);
    let shy = with(
        pod(1),
        "affinity",
        json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}}),
    );
    assert_eq!(
        BTreeSet::from_iter(fleet.place(&vec![shy; 3], &anywhere())).len(),
        3
    );
    fleet.0[0].0.taints.push(Taint {
        key: "old".into(),
        effect: "PreferNoSchedule".into(),
        ..Taint::default()
    });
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
    let alone = with(pod(1), "affinity", affinity("podAntiAffinity", "a", "zone"));
    assert_eq!(
        (
            fleet.place(&vec![alone.clone(); 2], &anywhere()).len(),
            fleet.place(&vec![alone; 3], &anywhere()).len()
        ),
        (2, 0)
    );
    let mut leader = with(pod(1), "nodeSelector", json!({"zone": "b"}));
    leader["metadata"]["labels"]["app"] = json!("leader");
    assert_eq!(
        fleet.place(
            &[
                with(
                    pod(4),
                    "affinity",
                    affinity("podAffinity", "leader", "zone")
                ),
                leader
            ],
            &anywhere()
        ),
        [2, 2]
    );
    let rule = json!([{"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "a"}}}]);
    let spread = fleet.place(
        &vec![with(pod(1), "topologySpreadConstraints", rule); 6],
        &anywhere(),
    );
    assert_eq!(spread.iter().filter(|node| **node == 2).count(), 3);
    let mut server = pod(1);
    server["spec"]["containers"][0]["ports"] = json!([{"containerPort": 1, "hostPort": 80}]);
    assert!(
        fleet
            .plan(&vec![server; 4], &anywhere(), |_, _| {})
            .1
            .contains("3 have host port 80 in use")
    );
}

#[test]
fn a_node_of_another_domain_or_with_a_stopped_agent_is_passed_over() {
    let mut fleet = fleet(&[("", 8), ("", 8)]);
    fleet.0[0].1.domains.push(Key::new("ns", "other"));
    fleet.0[1].1.not_ready.push(GPU.into());
    let why = fleet.plan(&pods(&[1]), &anywhere(), |_, _| {}).1;
    assert_eq!(
        why,
        "the pod does not fit; of 2 nodes, 1 has an agent that is not ready and 1 is in another ComputeDomain"
    );
}

#[test]
fn min_resources_and_an_unknown_label_hold_a_gang_back() {
    let fleet = fleet(&[("", 8)]);
    let (seats, why) = fleet.plan(&pods(&[1]), &anywhere(), |gang, _| {
        gang.min_resources = [(GPU, 9)].into()
    });
    assert!(seats.is_empty() && why.contains("minResources"));
    assert_eq!(
        fleet.plan(&pods(&[1]), &one_rack(), |_, _| {}).1,
        "no node has the label rack"
    );
}

#[test]
fn a_large_case_that_cannot_be_solved_is_given_up() {
    // The total fits, and no node holds two, so only the budget ends the search.
    let sizes: Vec<u64> = (0..41).map(|member| 5 + member % 3).collect();
    assert!(
        fleet(&[("", 8); 40])
            .plan(&pods(&sizes), &anywhere(), |_, _| {})
            .1
            .starts_with("40 of 41 members fit")
    );
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn a_small_case_is_placed_whenever_it_can_be(
        nodes in prop::collection::vec((0..2_usize, 2..=8_u64), 2..=4),
        members in prop::collection::vec((1..=5_u64, 0..=5_u64, prop::option::weighted(0.2, 0..2_usize), prop::bool::weighted(0.15)), 2..=5),
        rule in 0..3_usize, spare in 0..2_usize,
    ) {
        let need = members.len() - spare;
        let valid = |seats: &[Option<usize>]| {
            let seated = || seats.iter().enumerate().filter_map(|(member, node)| Some((member, (*node)?)));
            let on = |node| seated().filter(move |(_, own)| *own == node).map(|(member, _)| members[member]);
            let roomy = (0..nodes.len()).all(|n| on(n).map(|m| m.0).sum::<u64>() <= nodes[n].1 && on(n).map(|m| m.1).sum::<u64>() <= 8);
            let selected = seated().all(|(member, node)| members[member].2.is_none_or(|rack| rack == nodes[node].0));
            let apart = (0..nodes.len()).all(|node| on(node).count() < 2 || on(node).all(|member| !member.3));
            let together = seated().all(|(a, x)| seated().all(|(b, y)| nodes[x].0 == nodes[y].0 || rule == 0 || (rule == 2 && a / 2 != b / 2)));
            seated().count() >= need && roomy && selected && apart && together
        };
        let (base, digits) = (nodes.len() + 1, 0..u32::try_from(members.len()).unwrap());
        let seating = |code: usize| digits.clone().map(|digit| (code / base.pow(digit) % base).checked_sub(1)).collect::<Vec<_>>();
        let exists = (0..base.pow(digits.end)).any(|code| valid(&seating(code)));

        let labels: Vec<_> = nodes.iter().map(|(rack, _)| format!("rack={rack}")).collect();
        let fleet = fleet(&labels.iter().zip(&nodes).map(|(labels, (_, free))| (&**labels, *free)).collect::<Vec<_>>());
        let spec = |&(gpus, cpus, rack, alone): &(u64, u64, Option<usize>, bool)| {
            let mut pod = with(pod(gpus), "nodeSelector", json!(rack.map(|rack| json!({"rack": rack.to_string()}))));
            pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!(cpus);
            with(pod, "affinity", json!(alone.then(|| affinity("podAntiAffinity", "a", "host"))))
        };
        let topology = [anywhere(), one_rack(), json!({"segment": {"key": "rack", "size": 2}})];
        let (seats, _) = fleet.plan(&members.iter().map(spec).collect::<Vec<_>>(), &topology[rule], |gang, _| gang.need = need);
        prop_assert_eq!(seats.len() >= need, exists);
        if seats.len() == members.len() {
            prop_assert!(valid(&seats.into_iter().map(Some).collect::<Vec<_>>()));
        }
    }
}

#[test]
fn a_gang_covers_num_nodes_evenly_within_one_clique_that_has_as_many() {
    let cliques = fleet(&[
        ("c=a", 8),
        ("c=a", 8),
        ("c=b", 8),
        ("c=b", 8),
        ("c=b", 8),
        ("c=b", 8),
    ]);
    let cover = |members, nodes| {
        cliques.plan(
            &pods(&vec![1; members]),
            &json!({"preferred": ["c"]}),
            |gang, _| gang.cover = nodes,
        )
    };
    assert_eq!(
        (cover(6, 3).0, cover(5, 4).0),
        (vec![2, 2, 3, 3, 4, 4], vec![2, 2, 3, 4, 5])
    );
    let (seats, why) = cover(7, 7);
    assert!(
        seats.is_empty() && why.contains("6 are in the ComputeDomain already"),
        "{why}"
    );
}

#[test]
fn a_failing_daemon_rules_its_node_out_and_a_failed_one_puts_it_last() {
    let mut fleet = fleet(&[("", 1), ("", 1), ("", 8)]);
    (fleet.0[0].1.imex, fleet.0[1].1.imex) = (Imex::Failing, Imex::Failed);
    let pods = |sizes: &[u64]| {
        let mut pods = pods(sizes);
        for pod in &mut pods {
            pod["spec"]["containers"][0]["resources"]["requests"][CHANNEL] = json!(1);
        }
        pods
    };
    fleet
        .0
        .iter_mut()
        .for_each(|(_, room)| room.free.set(CHANNEL, 9));
    assert_eq!(
        (
            fleet.place(&pods(&[1]), &anywhere()),
            fleet.place(&pods(&[8, 1]), &anywhere())
        ),
        (vec![2], vec![2, 1])
    );
    assert!(
        fleet
            .plan(&pods(&[8, 1, 1]), &anywhere(), |_, _| {})
            .1
            .contains("1 has a failing IMEX daemon")
    );
}

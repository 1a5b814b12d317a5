use k8s_openapi::api::core::v1::Taint;

use super::*;
use crate::api::names::resource::GPU;

struct Fleet(Vec<(Node, Room)>);

/// Nodes of 8 GPUs, each given as its rack and its free GPUs.
fn fleet(nodes: &[(&str, u64)]) -> Fleet {
    let node = |(index, (rack, free)): (usize, &(&str, u64))| {
        let labels = [("rack".to_owned(), (*rack).to_owned())].into_iter().filter(|_| !rack.is_empty()).collect();
        let node = Node { name: format!("n{index}"), labels, taints: Vec::new(), allocatable: [(GPU, 8)].into() };
        (node, Room { free: [(GPU, *free)].into(), ..Room::default() })
    };
    Fleet(nodes.iter().enumerate().map(node).collect())
}

impl Fleet {
    /// The nodes that members of these sizes get, in order of size, and the shortfall.
    fn plan(&self, sizes: &[u64], adjust: impl FnOnce(&mut Gang)) -> (Vec<String>, String) {
        let demands: Vec<_> =
            sizes.iter().map(|&n| Demand { requests: [(GPU, n)].into(), claims: Vec::new() }).collect();
        let (constraints, domain) = (Constraints::default(), Key::new("ns", "own"));
        let member = |demand| Member {
            demand,
            constraints: &constraints,
            domain: Some(&domain),
            barred: Vec::new(),
            exempt: false,
        };
        let members = demands.iter().map(member).collect();
        let mut gang = Gang {
            members,
            need: sizes.len(),
            required: None,
            pinned: None,
            placement: Placement::Pack,
            min_resources: Resources::default(),
        };
        adjust(&mut gang);
        let plan = plan(&gang, &self.0.iter().map(|(node, room)| Candidate { node, room }).collect::<Vec<_>>());
        (plan.seats.into_iter().map(|seat| seat.node).collect(), plan.shortfall.unwrap_or_default())
    }
}

fn in_one_rack(gang: &mut Gang) {
    gang.required = Some("rack");
}

#[test]
fn a_gang_whose_total_fits_but_whose_members_do_not_gets_nothing() {
    let (seats, why) = fleet(&[("", 6), ("", 2), ("", 2), ("", 2)]).plan(&[4, 4, 4], |_| {});
    assert!(seats.is_empty());
    assert_eq!(
        why,
        "1 of 3 members fit; of 4 nodes, 4 have too little free nvidia.com/gpu; \
         enough nvidia.com/gpu is free in total, but not where the members could use it"
    );
}

#[test]
fn pack_takes_the_tightest_rack_that_holds_the_gang() {
    let fleet = fleet(&[("big", 8), ("big", 8), ("small", 4), ("fits", 4), ("fits", 4)]);
    assert_eq!(fleet.plan(&[4, 4], in_one_rack).0, ["n3", "n4"]);
}

#[test]
fn the_explanation_counts_every_node_once() {
    let mut fleet = fleet(&[("a", 8), ("a", 8), ("b", 8), ("", 8), ("a", 8)]);
    fleet.0[4].0.taints.push(Taint { key: "maintenance".into(), effect: "NoSchedule".into(), ..Taint::default() });
    let (seats, why) = fleet.plan(&[8, 8, 8], in_one_rack);
    assert!(seats.is_empty());
    assert!(
        why.starts_with(
            "2 of 3 members fit in the best rack (a); of 5 nodes, 2 have too little free nvidia.com/gpu, \
         1 has the taint maintenance, 1 lacks the label rack and 1 is in another rack"
        ),
        "{why}"
    );
}

#[test]
fn a_late_member_keeps_to_the_rack_of_the_others_unless_it_is_exempt() {
    let fleet = fleet(&[("a", 0), ("b", 8)]);
    let late = |exempt| {
        fleet
            .plan(&[1], |gang| (gang.required, gang.pinned, gang.members[0].exempt) = (Some("rack"), Some("a"), exempt))
            .0
    };
    assert_eq!((late(false).len(), late(true).len()), (0, 1));
}

#[test]
fn members_beyond_the_minimum_are_placed_as_room_allows() {
    let (seats, why) = fleet(&[("", 3)]).plan(&[1; 5], |gang| gang.need = 2);
    assert_eq!(seats.len(), 3);
    assert!(why.starts_with("3 of 5 members fit"));
}

#[test]
fn large_members_go_first() {
    assert_eq!(fleet(&[("", 4), ("", 5)]).plan(&[2, 3, 4], |_| {}).0, ["n0", "n1", "n1"]);
}

#[test]
fn spread_uses_as_many_nodes_as_it_can() {
    let fleet = fleet(&[("", 8), ("", 4)]);
    assert_eq!(fleet.plan(&[1, 1], |_| {}).0, ["n1", "n1"]);
    assert_eq!(fleet.plan(&[1, 1], |gang| gang.placement = Placement::Spread).0, ["n0", "n1"]);
}

#[test]
fn a_node_of_another_domain_or_with_a_stopped_agent_is_passed_over() {
    let mut fleet = fleet(&[("", 8), ("", 8)]);
    fleet.0[0].1.domains.push(Key::new("ns", "other"));
    fleet.0[1].1.not_ready.push(GPU.into());
    let why = fleet.plan(&[1], |_| {}).1;
    assert_eq!(
        why,
        "the pod does not fit; of 2 nodes, 1 has an agent that is not ready and 1 is in another ComputeDomain"
    );
}

#[test]
fn min_resources_and_an_unknown_label_hold_a_gang_back() {
    let fleet = fleet(&[("", 8)]);
    let (seats, why) = fleet.plan(&[1], |gang| gang.min_resources = [(GPU, 9)].into());
    assert!(seats.is_empty() && why.contains("minResources"));
    assert_eq!(fleet.plan(&[1], in_one_rack).1, "no node has the label rack");
}

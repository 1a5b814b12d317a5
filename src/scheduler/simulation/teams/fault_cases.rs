//! GPUs and nodes fail under running gangs.

use std::time::Duration;

use itertools::Itertools;
use kube::ResourceExt;
use serde_json::{from_value, json};

use super::{GPU, Kind, NOTHING, Settings, Teams, Workload, annotation, job, limit, pod};
use crate::api::condition::{self, DEGRADED};
use crate::api::pod_group::{PodGroup, Trouble};
use crate::api::recovery::{OnDeviceFault, RecoveryStage};

pub(super) const FATAL: Option<&str> = Some("Xid79");

/// Nodes of two GPUs, each in the rack that its letter names.
fn fleet_with(racks: &str, settings: Settings) -> Teams {
    let mut teams = Teams::with_settings(&vec![2; racks.len()], settings);
    for (number, rack) in racks.chars().enumerate() {
        let name = format!("n{number}");
        teams.world().start_agent(&name, 2);
        teams.world().change_node(&name, |node| {
            node.labels_mut().insert("rack".into(), rack.into());
        });
    }
    teams
}

pub(super) fn fleet(racks: &str) -> Teams {
    fleet_with(racks, Settings::default())
}

/// A Job whose pods take a whole node each, and are in no gang.
pub(super) fn loose(name: &str, pods: usize, action: &str) -> Workload {
    let mut template = pod(name).asks(GPU, 2);
    if !action.is_empty() {
        template = template.annotate(annotation::ON_DEVICE_FAULT, action);
    }
    job(name, pods, 2).edit(|_| template)
}

/// The same as a gang, in one rack.
pub(super) fn gang(name: &str, pods: usize, action: &str) -> Workload {
    loose(name, pods, action).edit(|pod| {
        pod.annotate(annotation::MIN_MEMBER, "all")
            .annotate(annotation::TOPOLOGY_REQUIRED, "rack")
    })
}

impl Teams {
    fn nodes_of(&self, job: &str) -> Vec<String> {
        let pods = self
            .pods_of(job)
            .into_iter()
            .filter(super::PodEntry::is_active);
        pods.filter_map(|pod| Some(pod.placed?.node))
            .sorted()
            .collect()
    }

    /// Fails the first GPU of the Job's first node, and returns that node.
    fn strike(&mut self, job: &str, reason: Option<&str>) -> String {
        let node = self.nodes_of(job).remove(0);
        self.world().set_fault(&node, 0, reason);
        node
    }

    pub(super) fn set_ready(&mut self, node: &str, status: &str) {
        self.world().change_node(node, |node| {
            let conditions = json!([{"type": "Ready", "status": status}]);
            node.status.get_or_insert_default().conditions = from_value(conditions).unwrap();
        });
    }

    /// As a Job's controller in its back-off, it makes no pods during the `pause`.
    fn without_controller(&mut self, job: &str, pause: impl FnOnce(&mut Self)) {
        let at = self.jobs.iter().position(|own| own.name == job).unwrap();
        let workload = self.jobs.remove(at);
        pause(self);
        self.jobs.push(workload);
    }

    fn gang_of(&self, job: &str) -> Option<&PodGroup> {
        let mut groups = self.simulation.core.cache().groups();
        groups.find_map(|(key, group)| key.name.starts_with(&format!("{job}-")).then_some(group))
    }

    fn degraded(&self, job: &str) -> String {
        let conditions = &self
            .gang_of(job)
            .unwrap()
            .status
            .as_ref()
            .unwrap()
            .conditions;
        let own = condition::find(conditions, DEGRADED).unwrap();
        format!("{}: {}", own.reason, own.message)
    }

    fn assert_degraded(&self, job: &str, parts: &[&str]) {
        let text = self.degraded(job);
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }

    fn assert_recovered(&self, job: &str, restarts: u32) {
        let status = self.status(job);
        let recovery = status.recovery.unwrap();
        assert_eq!(
            (recovery.stage, recovery.restarts),
            (RecoveryStage::Ended, restarts)
        );
        assert_eq!((status.trouble, status.reservation), (None, None));
    }
}

#[test]
fn by_default_a_fault_is_only_reported() {
    let mut teams = fleet("aaa");
    teams.submit([gang("g", 2, "")]);
    let node = teams.strike("g", FATAL);
    assert_eq!(teams.wait(10), NOTHING);
    let device = format!("on node {node}: device {node}-gpu0 (index 0) has the fault Xid79");
    teams.assert_degraded(
        "g",
        &["DeviceFault: pod g-", &device, "onDeviceFault is Report"],
    );
    assert_eq!(teams.status("g").trouble, Some(Trouble::Degraded));
    teams.assert_at_rest();
    teams.world().set_fault(&node, 0, None);
    teams.wait(1);
    assert_eq!(teams.status("g").trouble, None);
}

#[test]
fn a_setting_changes_the_default_but_not_for_a_gang_that_asks_otherwise() {
    let settings = Settings {
        on_device_fault: OnDeviceFault::ReplaceMember,
        ..Settings::default()
    };
    let mut teams = fleet_with("aaaa", settings);
    teams.submit([gang("g", 1, ""), gang("h", 1, "Report")]);
    teams.strike("g", FATAL);
    teams.strike("h", FATAL);
    assert_eq!(teams.wait(100), "recover g, start g");
}

#[test]
fn a_members_place_is_held_in_its_rack_until_its_replacement_comes_even_for_a_new_leader() {
    let mut teams = fleet("aaab");
    teams.submit([gang("g", 2, "ReplaceMember")]);
    let kept = teams.nodes_of("g").remove(1);
    teams.without_controller("g", |teams| {
        teams.strike("g", FATAL);
        assert_eq!(teams.wait(5), "recover g");
        assert_eq!(
            teams.submit([gang("r", 1, ""), gang("s", 1, "")]),
            "start r"
        );
        assert_eq!(teams.nodes_of("r"), ["n3"]);
        teams.simulation.restart();
        assert_eq!(teams.wait(60), NOTHING);
        teams.assert_degraded("g", &["ReplaceMember is under way", "Xid79"]);
    });
    assert_eq!(teams.wait(5), "start g");
    assert_eq!(teams.nodes_of("g"), [&kept, "n2"]);
    teams.assert_recovered("g", 1);
    teams.end(&["s"]);
    teams.assert_at_rest();
}

#[test]
fn a_restart_keeps_the_healthy_nodes_and_waits_for_the_old_members_to_end() {
    // The other rack and the other nodes come free later, and would be as good a fit.
    for racks in ["bbaaa", "aaaaaa"] {
        let mut teams = fleet(racks);
        teams.submit([loose("x", 1, "").on("n0"), loose("y", 1, "").on("n1")]);
        teams.submit([gang("g", 2, "RestartGang")]);
        teams.end(&["x", "y"]);
        let (kept, place) = (teams.nodes_of("g").remove(1), teams.status("g").queued_at);
        teams.strike("g", FATAL);
        assert_eq!(teams.wait(2), "recover g");
        teams.assert_told("g", "Recovering: waiting for the evicted members to end");
        assert_eq!(teams.wait(5), "start g");
        assert!(teams.nodes_of("g").contains(&kept), "{racks}");
        assert_eq!(teams.status("g").queued_at, place);
        teams.assert_recovered("g", 1);
        teams.assert_at_rest();
    }
}

#[test]
fn a_restart_moves_to_another_rack_where_its_own_has_no_spare() {
    let mut teams = fleet("aabb");
    teams.submit([gang("g", 2, "RestartGang")]);
    let before = teams.nodes_of("g");
    teams.without_controller("g", |teams| {
        teams.strike("g", FATAL);
        assert_eq!(teams.wait(5), "recover g");
        assert_eq!(teams.submit([gang("r", 2, "")]), NOTHING);
        teams.assert_degraded("g", &["Recovering: RestartGang is under way"]);
    });
    assert_eq!(teams.wait(5), "start g");
    assert!(
        teams
            .nodes_of("g")
            .iter()
            .all(|node| !before.contains(node))
    );
}

#[test]
fn with_no_spare_anywhere_a_restart_holds_its_healthy_nodes_until_the_gpu_is_mended() {
    let mut teams = fleet("aa");
    teams.submit([gang("g", 2, "RestartGang"), gang("r", 1, "")]);
    let node = teams.strike("g", FATAL);
    assert_eq!(teams.wait(200), "recover g");
    teams.world().set_fault(&node, 0, None);
    assert_eq!(teams.wait(5), "start g");
}

#[test]
fn a_new_leader_finishes_a_recovery_once_from_any_point() {
    for (writes, action) in (0..12).cartesian_product(["RestartGang", "ReplaceMember"]) {
        let mut teams = fleet("aaa");
        teams.submit([gang("g", 2, action)]);
        teams.strike("g", FATAL);
        teams.simulation.deliver_writes(writes);
        teams.simulation.restart();
        assert_eq!(
            teams.wait(60),
            "recover g, start g",
            "{action}, after {writes} writes"
        );
        teams.assert_recovered("g", 1);
    }
}

#[test]
fn a_passing_fault_counts_only_once_it_has_lasted() {
    let mut teams = fleet("aaa");
    teams.submit([gang("g", 2, "ReplaceMember")]);
    for reason in ["Xid74", "DriverHung"] {
        let node = teams.strike("g", Some(reason));
        assert_eq!(teams.wait(50), NOTHING);
        teams.assert_degraded("g", &[reason, "follows if that lasts"]);
        teams.world().set_fault(&node, 0, None);
        assert_eq!(teams.wait(5), NOTHING);
    }
    teams.strike("g", Some("Xid74"));
    assert_eq!(teams.wait(70), "recover g, start g");
}

#[test]
fn a_passing_fault_is_counted_once_for_each_eviction_wherever_its_recovery_is_cut_short() {
    for (writes, has_passed) in (0..6).cartesian_product([true, false]) {
        let mut teams = fleet("aaa");
        teams.submit([gang("g", 2, "ReplaceMember")]);
        let node = teams.strike("g", Some("Xid74"));
        assert_eq!(teams.wait(50), NOTHING);
        teams.world().now += Duration::from_secs(15);
        teams.simulation.deliver_writes(writes);
        if has_passed {
            teams.world().set_fault(&node, 0, None);
        } else {
            teams.simulation.restart();
        }
        let evictions = teams.wait(200).matches("recover").count();
        assert!(has_passed || evictions == 1, "after {writes} writes");
        let counted = teams.status("g").recovery.map_or(0, |own| own.restarts);
        assert_eq!(counted as usize, evictions, "after {writes} writes");
    }
}

#[test]
fn restarts_are_counted_and_backed_off() {
    let mut teams = fleet("aaaaa");
    teams.submit([gang("g", 1, "RestartGang")]);
    teams.strike("g", FATAL);
    assert_eq!(teams.wait(5), "recover g, start g");
    for (restarts, seconds) in [(2, 20), (3, 40), (4, 80)] {
        teams.strike("g", Some("DeviceLost"));
        assert_eq!(teams.wait(seconds - 7), NOTHING);
        teams.assert_degraded("g", &["backed off until"]);
        teams.simulation.restart();
        assert_eq!(teams.wait(7), "recover g, start g");
        teams.assert_recovered("g", restarts);
    }
}

#[test]
fn a_fault_of_every_gpu_evicts_no_more_than_the_limit_however_long_it_lasts() {
    for (percent, is_in_a_gang, evicted) in [(0, true, 1), (30, true, 3), (30, false, 3)] {
        let settings = Settings {
            max_recovering_percent: percent,
            ..Settings::default()
        };
        let mut teams = fleet_with("aaaaaaaaaa", settings);
        let make = if is_in_a_gang { gang } else { loose };
        teams.submit((0..10).map(|number| make(&format!("g{number}"), 1, "RestartGang")));
        for (node, gpu) in (0..10).cartesian_product(0..2) {
            teams.world().set_fault(&format!("n{node}"), gpu, FATAL);
        }
        assert_eq!(teams.wait(2000).matches("recover").count(), evicted);
        if is_in_a_gang {
            teams.simulation.restart();
            assert_eq!(teams.wait(600), NOTHING);
            teams.assert_degraded("g9", &["waits for other gangs to recover"]);
        }
    }
}

#[test]
fn jobs_that_end_with_their_eviction_do_not_make_way_for_the_next_batch() {
    for make in [gang, loose] {
        let mut teams = fleet("aaaaaaaaaa");
        let names = (0..10).map(|number| format!("g{number}")).collect_vec();
        teams.submit(names.iter().map(|name| make(name, 1, "RestartGang")));
        for (node, gpu) in (0..10).cartesian_product(0..2) {
            teams.world().set_fault(&format!("n{node}"), gpu, FATAL);
        }
        let first = teams.wait(5);
        teams.end(&[first.strip_prefix("recover ").unwrap()]);
        assert_eq!(teams.wait(2000), NOTHING);
    }
}

#[test]
fn a_new_leader_holds_a_place_for_each_member_that_has_gone() {
    let mut teams = fleet("aaaaa");
    teams.submit([gang("g", 3, "ReplaceMember")]);
    teams.without_controller("g", |teams| {
        for node in &teams.nodes_of("g")[..2] {
            teams.world().set_fault(node, 0, FATAL);
        }
        teams.wait(30);
        teams.simulation.restart();
        assert_eq!(teams.submit([gang("r", 1, "")]), NOTHING);
    });
    assert_eq!(teams.wait(5), "start g");
}

#[test]
fn a_passing_fault_that_ends_its_member_restarts_the_rest_though_the_member_is_made_again() {
    let mut teams = fleet("aaaaa");
    teams.submit([gang("g", 2, "RestartGang")]);
    teams.budget("g", 0);
    let node = teams.strike("g", Some("Xid74"));
    teams.wait(2);
    let mut pods = teams.pods_of("g").into_iter();
    let dead = pods.find(|pod| pod.occupies() == Some(&node));
    teams.world().set_phase(&dead.unwrap().key.name, "Failed");
    assert_eq!(teams.wait(10), "start g");
    teams.world().remove(Kind::Budget, "g");
    assert_eq!(teams.wait(15), "recover g, start g");
    assert_eq!(teams.wait(200), NOTHING);
    teams.assert_recovered("g", 1);
}

#[test]
fn a_gang_that_has_no_spare_holds_back_none_that_has() {
    let mut teams = fleet("abb");
    let pinned = gang("g", 1, "RestartGang").on("n0");
    teams.submit([pinned, gang("h", 1, "ReplaceMember")]);
    teams.strike("g", FATAL);
    assert_eq!(teams.wait(5), "recover g");
    teams.strike("h", FATAL);
    assert_eq!(teams.wait(10), "recover h, start h");
}

#[test]
fn a_restart_that_a_budget_would_stop_halfway_does_not_begin() {
    let mut teams = fleet("aaa");
    teams.submit([gang("g", 2, "RestartGang")]);
    teams.budget("g", 1);
    teams.strike("g", FATAL);
    assert_eq!(teams.wait(60), NOTHING);
    teams.assert_degraded("g", &["waits for the PodDisruptionBudget g"]);
    teams.budget("g", 2);
    assert_eq!(teams.wait(15), "recover g, start g");
}

#[test]
fn the_room_of_a_job_that_is_deleted_while_it_recovers_is_given_up() {
    let mut teams = fleet("aaa");
    teams.submit([gang("g", 2, "RestartGang"), gang("r", 2, "")]);
    teams.without_controller("g", |teams| {
        teams.strike("g", FATAL);
        assert_eq!(teams.wait(20), "recover g");
        teams.world().remove(Kind::Owner, "g");
        assert_eq!(teams.wait(10), "start r");
        assert!(teams.gang_of("g").is_none());
    });
}

#[test]
fn a_member_that_dies_of_its_fault_while_the_restart_is_held_up_still_restarts_the_rest() {
    let mut teams = fleet("aaa");
    teams.submit([gang("g", 2, "RestartGang")]);
    teams.budget("g", 0);
    teams.without_controller("g", |teams| {
        let node = teams.strike("g", FATAL);
        teams.wait(2);
        let dead = teams
            .pods_of("g")
            .into_iter()
            .find(|pod| pod.occupies() == Some(&node));
        teams.world().set_phase(&dead.unwrap().key.name, "Failed");
        teams.world().remove(Kind::Budget, "g");
        assert_eq!(teams.wait(10), "recover g");
    });
    assert_eq!(teams.wait(5), "start g");
}

#[test]
fn a_lost_node_is_a_fault_and_gets_no_replacement() {
    let cases = [("Unknown", 0), ("False", 58)].into_iter();
    for ((ready, seconds), make) in cases.cartesian_product([gang, loose]) {
        let mut teams = fleet("aaa");
        teams.submit([make("g", 2, "RestartGang")]);
        let lost = teams.nodes_of("g").remove(0);
        teams.set_ready(&lost, ready);
        assert_eq!(teams.wait(seconds), NOTHING);
        assert_eq!(teams.wait(10), "recover g, start g");
        assert!(!teams.nodes_of("g").contains(&lost));
    }
}

#[test]
fn a_gang_at_its_queues_limit_recovers_and_keeps_its_part_of_that() {
    for action in ["ReplaceMember", "RestartGang"] {
        let mut teams = fleet("aaaa");
        teams.queue("ns", limit(4));
        teams.submit([gang("g", 2, action), gang("r", 1, "")]);
        teams.without_controller("g", |teams| {
            teams.strike("g", FATAL);
            assert_eq!(teams.wait(30), "recover g");
        });
        assert_eq!(teams.wait(5), "start g");
        teams.assert_at_rest();
    }
}

#[test]
fn a_preempted_job_shows_as_such_until_it_starts_again() {
    let mut teams = fleet("a");
    teams.submit([gang("g", 1, "")]);
    let trouble = |teams: &Teams| teams.gang_of("g").unwrap().status.as_ref().unwrap().trouble;
    teams.without_controller("g", |teams| {
        assert_eq!(
            teams.submit([gang("h", 1, "").priority(5)]),
            "evict g, start h"
        );
        teams.simulation.restart();
        teams.wait(20);
        assert_eq!(trouble(teams), Some(Trouble::Preempted));
    });
    assert_eq!(teams.end(&["h"]), "start g");
    assert_eq!(trouble(&teams), None);
}

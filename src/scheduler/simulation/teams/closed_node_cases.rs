//! Nodes fail or close under the room that waiting gangs have reserved.

use itertools::iproduct;
use k8s_openapi::api::core::v1::Node;
use serde_json::{from_value, json};

use super::fault_cases::{FATAL, fleet, gang, loose};
use super::{NOTHING, Teams};

#[test]
fn a_waiting_gang_keeps_no_room_on_a_node_that_is_closed_to_it() {
    let close = |teams: &mut Teams, how: &str| {
        let spec = match how {
            "lost" => return teams.set_ready("n0", "Unknown"),
            "short of a GPU" => return teams.world().set_fault("n0", 0, FATAL),
            "cordoned" => json!({"unschedulable": true}),
            _ => json!({"taints": [{"key": "repair", "effect": "NoSchedule"}]}),
        };
        let change = |node: &mut Node| node.spec = from_value(spec).unwrap();
        teams.world().change_node("n0", change);
    };
    let reserved = |teams: &Teams| teams.status("g").reservation.map(|own| own.nodes);
    let ways = ["lost", "short of a GPU", "cordoned", "tainted"];
    let mut wrong = Vec::new();
    for (how, has_queues, is_early) in iproduct!(ways, [false, true], [false, true]) {
        let mut teams = fleet("aaa");
        if has_queues {
            teams.queue("g", json!({}));
        }
        teams.submit(["g0", "g1", "g2"].map(|name| loose(name, 1, "")));
        if is_early {
            close(&mut teams, how);
        }
        teams.submit([gang("g", 2, "RestartGang")]);
        teams.wait(teams.simulation.settings.reserve_after_seconds);
        if !is_early {
            assert_eq!(reserved(&teams).unwrap(), ["n0", "n1"]);
            close(&mut teams, how);
            teams.wait(10);
        }
        if reserved(&teams).is_none_or(|nodes| nodes != ["n1", "n2"]) {
            wrong.push((how, has_queues, is_early, reserved(&teams)));
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn a_gang_that_avoids_a_lost_node_starts_there_once_it_is_back() {
    for has_queues in [false, true] {
        let mut teams = fleet("a");
        if has_queues {
            teams.queue("g", json!({}));
        }
        teams.set_ready("n0", "Unknown");
        assert_eq!(teams.submit([gang("g", 1, "RestartGang")]), NOTHING);
        teams.wait(teams.simulation.settings.reserve_after_seconds);
        teams.set_ready("n0", "True");
        assert_eq!(teams.wait(5), "start g");
    }
}

#[test]
fn a_preemptor_whose_free_node_is_lost_clears_another() {
    for has_queues in [false, true] {
        let mut teams = fleet("aaa");
        if has_queues {
            teams.queue("g", json!({}));
        }
        teams.submit([("g1", "n1"), ("g2", "n2")].map(|(name, node)| loose(name, 1, "").on(node)));
        teams.jobs.push(gang("g", 2, "RestartGang").priority(100));
        assert!(teams.wait(1).starts_with("evict"));
        teams.set_ready("n0", "Unknown");
        let events = teams.wait(30);
        assert!(events.ends_with("start g"), "{events}");
    }
}

//! A large gang reserves room, and others use it meanwhile.

use serde_json::json;

use super::{NOTHING, Settings, Teams, Workload, guarantee, job, jobs, with};

/// Its gangs reserve as soon as they are blocked.
fn impatient(gpus: &[u64], guarantees: &[u64]) -> Teams {
    let settings = Settings {
        reserve_after_seconds: 0,
        ..Settings::default()
    };
    Teams::with_settings(gpus, settings).guarantees(guarantees)
}

/// Two nodes, each half taken for 100 seconds, and a gang that waits for both.
fn reserved(guarantees: &[u64]) -> Teams {
    let mut teams = impatient(&[4, 4], guarantees);
    let holders = [job("a1", 1, 2).on("n0"), job("a2", 1, 2).on("n1")];
    teams.submit(holders.map(|job| job.declares(100)));
    assert_eq!(teams.submit([job("b1", 2, 4)]), NOTHING);
    assert_eq!(teams.status("b1").reservation.unwrap().nodes, ["n0", "n1"]);
    teams
}

#[test]
fn a_large_gang_is_not_starved_by_a_stream_of_small_jobs_that_keep_its_nodes_busy() {
    for (small, large) in [("a", "a0"), ("a", "b0")] {
        let mut teams = Teams::new(&[4, 4]).guarantees(&[0, 0]);
        teams.submit(jobs(small, 1..=8, 1));
        teams.submit([job(large, 2, 4)]);
        teams.wait(300);
        for oldest in 1..=8 {
            assert_eq!((teams.gpus_of(""), teams.gpus_of(large)), (8, 0));
            teams.submit(jobs(small, oldest + 8..=oldest + 8, 1));
            teams.end(&[&format!("{small}{oldest}")]);
        }
        assert_eq!(teams.gpus_of(large), 8);
        teams.assert_at_rest();
    }
}

#[test]
fn a_borrower_that_is_behind_lets_other_queues_pass_for_a_bounded_time() {
    let settings = Settings {
        reserve_after_seconds: 5,
        ..Settings::default()
    };
    // A gang that can never fit holds up no one.
    for (gpus, seconds) in [(1, 180), (5, 5)] {
        let mut teams = Teams::with_settings(&[4, 4], settings).guarantees(&[0, 0]);
        teams.queue("a", with(guarantee(0), "minRunSeconds", 1000));
        teams.submit([job("a1", 2, 4)]);
        let begin = teams.now().as_second();
        teams.submit([job("a2", 1, 4), job("b1", 1, gpus)]);
        teams.wait(200);
        let since = teams.status("a2").reservation.unwrap().since.unwrap();
        assert!((seconds..seconds + 3).contains(&(since.0.as_second() - begin)));
    }
}

#[test]
fn a_pod_that_needs_a_whole_node_reserves_one_too() {
    let mut teams = impatient(&[2], &[0]);
    teams.submit([job("a1", 1, 1), job("a2", 1, 2)]);
    teams.wait(30);
    assert_eq!(teams.submit([job("a3", 1, 1)]), "start a3");
    assert_eq!(teams.end(&["a1"]), "evict a3, start a2");
}

#[test]
fn a_gang_that_could_not_be_evicted_uses_reserved_room_only_if_it_ends_in_time() {
    let mut teams = reserved(&[4, 0, 0]);
    for name in ["c1", "c2", "c3"] {
        teams.budget(name, 0);
    }
    let candidates = [
        job("c1", 1, 2),
        job("c2", 1, 2).declares(500),
        job("c3", 1, 2).declares(30),
    ];
    assert_eq!(teams.submit(candidates), "start c3");
    assert_eq!(teams.end(&["c3"]), NOTHING);
    assert_eq!(teams.end(&["a1", "a2"]), "start b1");
}

#[test]
fn a_backfill_is_evicted_only_when_the_holder_can_then_start_after_a_restart_too() {
    let mut teams = reserved(&[4, 0, 0]);
    assert_eq!(teams.submit([job("c1", 1, 2).on("n1")]), "start c1");
    teams.simulation.restart();
    assert_eq!(teams.end(&["a1"]), NOTHING);
    assert_eq!(teams.end(&["a2"]), "evict c1, start b1");
    teams.assert_at_rest();
}

#[test]
fn a_guarantee_goes_before_a_borrowers_reservation_even_if_its_gang_overruns() {
    let mut teams = reserved(&[4, 0, 4]);
    assert_eq!(teams.submit([job("c1", 1, 2).declares(60)]), "start c1");
    assert_eq!(teams.end(&["a1", "a2"]), NOTHING);
    teams.assert_at_rest();
}

#[test]
fn a_gang_that_was_let_in_by_its_declared_end_is_evicted_when_it_overruns() {
    let mut teams = reserved(&[4, 8, 4]);
    assert_eq!(
        teams.submit([job("c1", 1, 2).declares(60), job("c2", 1, 2)]),
        "start c1"
    );
    assert_eq!(teams.end(&["a1", "a2"]), NOTHING);
    assert_eq!(teams.wait(35), NOTHING);
    assert_eq!(teams.wait(20), "evict c1, start b1");
    teams.assert_at_rest();
}

#[test]
fn a_gang_that_can_never_fit_reserves_nothing() {
    let mut teams = impatient(&[4, 4], &[8]);
    teams.submit([job("a1", 1, 1), job("a2", 3, 4), job("a3", 2, 4)]);
    assert_eq!(teams.status("a2").reservation, None);
    assert!(teams.status("a3").reservation.is_some());
}

#[test]
fn evictions_end_where_a_guarantee_would_bring_a_borrowers_victims_straight_back() {
    let mut teams = impatient(&[4; 5], &[4, 0, 4, 0]);
    teams.submit([job("c1", 1, 4), job("b1", 5, 4)]);
    teams.submit([job("a1", 1, 4), job("a2", 2, 4), job("d1", 1, 4)]);
    teams.end(&["c1"]);
    teams.wait(60);
    teams.assert_at_rest();
}

#[test]
fn reservations_that_overlap_come_to_rest() {
    let mut teams = impatient(&[8; 5], &[16, 0, 8, 16]);
    let sizes = [("b0", 3), ("d2", 3), ("c3", 2), ("c4", 1), ("d6", 2)];
    teams.submit(sizes.map(|(name, pods)| job(name, pods, 8)));
    teams.assert_at_rest();
}

#[test]
fn a_reclaim_on_its_nodes_does_not_make_a_holder_forget_who_passed_it() {
    let mut teams = impatient(&[4; 3], &[0, 0, 4, 4]);
    teams.submit([job("c1", 1, 4), job("b1", 3, 4)]);
    teams.submit(jobs("a", 1..=2, 4));
    teams.submit([job("d1", 1, 4)]);
    teams.wait(30);
    teams.end(&["d1"]);
    teams.end(&["c1"]);
    assert_eq!(teams.gpus_of("b1"), 12);
}

#[test]
fn a_holder_whose_wait_has_no_known_end_leaves_no_nodes_idle() {
    let runs = |spec_of_b, holder: Workload, small: Workload| {
        let mut teams = impatient(&[4, 4], &[0, 0, 1]);
        teams
            .queue("a", with(guarantee(0), "minRunSeconds", 600))
            .queue("b", spec_of_b);
        teams.submit([job("c1", 1, 1).edit(|pod| pod.cpus(8)), holder]);
        teams.submit([small]);
        teams.wait(1810);
        teams.gpus_of("") > 1
    };
    assert!(runs(json!({}), job("b1", 2, 4), job("a1", 1, 1)));
    assert!(runs(json!({"weight": 0}), job("b1", 2, 4), job("a1", 1, 1)));
    assert!(runs(
        guarantee(4),
        job("b1", 2, 4),
        job("b2", 1, 1).pinned()
    ));
    let of_cpus = job("b1", 2, 0).edit(|pod| pod.cpus(64));
    assert!(runs(json!({}), of_cpus, job("a1", 1, 1)));
}

#[test]
fn gangs_with_a_minimum_run_stop_passing_a_holder_that_waits_only_for_them() {
    let mut teams = impatient(&[2, 2], &[0, 0, 1]);
    teams.queue("a", with(guarantee(0), "minRunSeconds", 100));
    teams.submit([job("c1", 1, 1), job("b1", 2, 2)]);
    assert_eq!(teams.submit([job("a1", 1, 1)]), "start a1");
    teams.end(&["c1"]);
    assert_eq!(teams.submit([job("a2", 1, 1)]), NOTHING);
    assert_eq!(teams.wait(80), "evict a1, start b1");
}

#[test]
fn a_new_leader_gives_no_reserved_room_away() {
    let mut teams = impatient(&[4, 4], &[0, 0, 1]);
    teams.budget("a1", 0);
    teams.submit([job("b0", 1, 4), job("c1", 1, 1)]);
    teams.wait(600);
    teams.end(&["b0"]);
    assert_eq!(teams.submit([job("b1", 2, 4), job("a1", 1, 4)]), NOTHING);
    teams.assert_at_rest();
}

#[test]
fn a_borrower_leaves_a_gang_alone_that_only_a_lower_priority_keeps_outside_its_guarantee() {
    let mut teams = impatient(&[4, 4, 1], &[4, 0, 4]);
    teams.submit([job("c1", 1, 4), job("b1", 2, 4)]);
    teams.submit([job("a1", 1, 4).priority(5), job("a2", 1, 1).on("n2")]);
    assert_eq!(teams.end(&["c1"]), NOTHING);
    teams.assert_at_rest();
}

#[test]
fn a_gang_that_a_holder_could_not_evict_for_its_priority_does_not_backfill() {
    let mut teams = impatient(&[4, 4, 1], &[1, 0, 4]);
    teams.budget("a1", 0);
    teams.submit([job("a1", 1, 1).on("n2"), job("c1", 1, 4), job("b1", 2, 4)]);
    assert_eq!(teams.submit([job("a2", 1, 1).priority(5)]), NOTHING);
}

#[test]
fn a_holder_follows_a_change_of_the_tree() {
    let mut teams = reserved(&[4, 8, 4]);
    assert_eq!(teams.submit([job("c1", 1, 2).declares(60)]), "start c1");
    teams.queue("d", json!({}));
    teams.end(&["a1", "a2"]);
    assert_eq!(teams.wait(55), "evict c1, start b1");

    let mut teams = reserved(&[4, 0]);
    teams.queue("b", json!({"weight": 0}));
    teams.wait(5);
    assert!(teams.status("b1").reservation.unwrap().until.is_some());
}

//! A large gang reserves room, and others use it meanwhile.

use super::{NOTHING, Teams, job, jobs};

/// Two nodes, each half taken for 100 seconds, and a gang that waits for both.
fn reserved(guarantees: &[u64]) -> Teams {
    let mut teams = Teams::new(&[4, 4]).guarantees(guarantees);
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
fn a_pod_that_needs_a_whole_node_reserves_one_too() {
    let mut teams = Teams::new(&[2]).guarantees(&[0]);
    teams.submit([job("a1", 1, 1), job("a2", 1, 2)]);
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
fn a_guarantee_goes_before_a_borrowers_reservation_until_its_gang_overruns() {
    let mut teams = reserved(&[4, 0, 4]);
    assert_eq!(teams.submit([job("c1", 1, 2).declares(60)]), "start c1");
    assert_eq!(teams.end(&["a1", "a2"]), NOTHING);
    assert_eq!(teams.wait(35), NOTHING);
    assert!(teams.wait(20).starts_with("evict c1"));
    teams.wait(600);
    teams.assert_at_rest();
}

#[test]
fn a_gang_that_can_never_fit_reserves_nothing() {
    let mut teams = Teams::new(&[4, 4]).guarantees(&[8]);
    teams.submit([job("a1", 1, 1), job("a2", 3, 4), job("a3", 2, 4)]);
    assert_eq!(teams.status("a2").reservation, None);
    assert!(teams.status("a3").reservation.is_some());
}

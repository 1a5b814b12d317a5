//! A queue takes back its guarantee.

use itertools::Itertools;
use serde_json::json;

use super::{NOTHING, Teams, guarantee, job, jobs, limit, with};
use crate::api::names::resource::GPU;
use crate::api::names::{annotation, label};
use crate::scheduler::core::Event;
use crate::scheduler::effect::Write;
use crate::scheduler::simulation::objects::pod;
use crate::scheduler::simulation::world::Kind;

#[test]
fn a_victim_does_not_get_back_in_before_the_gang_that_evicted_it() {
    let mut teams = Teams::new(&[8]).guarantees(&[3, 5]);
    teams.submit([job("a1", 1, 4), job("b1", 1, 1)]);
    assert_eq!(teams.submit([job("b2", 1, 4)]), "evict a1, start b2");
    teams.assert_at_rest();
}

#[test]
fn a_queue_loses_only_what_it_has_borrowed() {
    let mut teams = Teams::new(&[4, 4]).guarantees(&[4, 4]);
    teams.submit(jobs("a", 1..=8, 1));
    teams.submit(jobs("b", 1..=8, 1));
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (4, 4));
    teams.assert_at_rest();
}

#[test]
fn two_claimants_at_once_do_not_both_take_what_a_queue_has_borrowed() {
    // The guarantees exceed the cluster, so only one of them can be served.
    let mut teams = Teams::new(&[4, 4]).guarantees(&[4, 4, 4]);
    teams.submit([job("a1", 1, 4), job("a2", 1, 4)]);
    for mut claimant in [job("b1", 1, 4), job("c1", 1, 4)] {
        while claimant.sync(teams.world()) {}
    }
    let simulation = &mut teams.simulation;
    for kind in [Kind::Owner, Kind::Pod].repeat(4) {
        simulation.tell(kind);
    }
    (0..20).for_each(|_| simulation.handle(Event::Tick));
    let evictions = simulation
        .writes
        .iter()
        .filter(|write| matches!(write, Write::Evict(_)));
    assert_eq!(evictions.count(), 1);
}

#[test]
fn priority_gains_nothing_against_another_queue() {
    let mut teams = Teams::new(&[4]).guarantees(&[4, 0]);
    teams.submit([job("a1", 1, 4)]);
    assert_eq!(teams.submit([job("b1", 1, 4).priority(1000)]), NOTHING);
    assert_eq!(
        teams.submit([job("a2", 1, 4).priority(1)]),
        "evict a1, start a2"
    );
    assert_eq!(teams.end(&["a2"]), "start a1");

    assert_eq!(teams.end(&["a1"]), "start b1");
    teams.wait(300);
    assert_eq!(
        teams.submit([job("a3", 1, 4).priority(-5)]),
        "evict b1, start a3"
    );
}

#[test]
fn a_higher_priority_evicts_no_more_of_its_own_queue_than_it_needs_room() {
    let mut teams = Teams::new(&[4, 4]).guarantees(&[2]);
    teams.submit(jobs("a", 1..=8, 1));
    let events = teams.submit([job("a9", 1, 1).priority(5)]);
    assert_eq!(events.split(' ').count(), 4, "{events}");
    assert_eq!((teams.gpus_of("a9"), teams.gpus_of("a")), (1, 8));
}

#[test]
fn a_queue_loses_its_lowest_priority_first() {
    let mut teams = Teams::new(&[2]).guarantees(&[1, 1]);
    teams.submit([job("a1", 1, 1), job("a2", 1, 1).priority(5)]);
    assert_eq!(teams.submit([job("b1", 1, 1)]), "evict a1, start b1");
}

#[test]
fn no_one_is_evicted_for_a_gang_that_would_still_not_fit() {
    let mut teams = Teams::new(&[4, 4, 4]).guarantees(&[0, 8, 4]);
    teams.submit([
        job("a1", 1, 4).on("n0"),
        job("a2", 1, 4).on("n1"),
        job("c1", 1, 4),
    ]);
    let in_one_host =
        job("b2", 2, 4).edit(|pod| pod.annotate(annotation::TOPOLOGY_REQUIRED, "host"));
    let near_nothing = job("b3", 1, 4).edit(|pod| pod.requires("podAffinity", "absent", "rack"));
    let hopeless = [
        job("b1", 1, 4).on("n2"),
        in_one_host,
        near_nothing,
        job("b4", 1, 5),
    ];
    assert_eq!(teams.submit(hopeless), NOTHING);
    teams.assert_at_rest();
}

#[test]
fn a_gang_goes_whole_and_an_elastic_one_gives_up_its_spare_members_first() {
    let mut teams = Teams::new(&[4, 4]).guarantees(&[4, 4]);
    teams.submit([job("a1", 8, 1)]);
    assert_eq!(teams.submit([job("b1", 1, 1)]), "evict a1, start b1");
    assert_eq!(teams.gpus_of("a"), 0);

    let mut teams = Teams::new(&[4, 4]).guarantees(&[4, 4]);
    teams.submit([job("a1", 8, 1).edit(|pod| pod.annotate(annotation::MIN_MEMBER, "4"))]);
    teams.submit([job("b1", 3, 1)]);
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (5, 3));
    teams.assert_at_rest();
}

#[test]
fn a_protected_queue_and_a_gang_that_never_fits_keep_no_one_from_its_guarantee() {
    let mut teams = Teams::new(&[4, 4, 4]).guarantees(&[4, 8, 0]);
    teams.queue("d", with(json!({}), "minRunSeconds", 9999));
    teams.submit([job("a1", 1, 4), job("d1", 1, 4), job("c1", 1, 4)]);
    assert_eq!(
        teams.submit([job("b1", 1, 5).priority(9), job("b2", 1, 4)]),
        "evict c1, start b2"
    );
}

#[test]
fn a_borrower_runs_for_the_minimum_that_its_queue_inherits() {
    let mut teams = Teams::new(&[4]);
    teams.queue("parent", json!({"minRunSeconds": 600}));
    teams
        .queue("a", json!({"parent": "parent"}))
        .queue("b", guarantee(4));
    teams.submit([job("a1", 1, 4)]);
    assert_eq!(teams.submit([job("b1", 1, 4)]), NOTHING);
    teams.simulation.restart();
    assert_eq!(teams.wait(580), NOTHING);
    assert_eq!(teams.wait(10), "evict a1, start b1");
}

#[test]
fn a_disruption_budget_holds_against_a_guarantee() {
    let mut teams = Teams::new(&[4]).guarantees(&[0, 4]);
    teams.budget("a1", 0);
    teams.submit([job("a1", 1, 4)]);
    assert_eq!(teams.submit([job("b1", 1, 4)]), NOTHING);
    teams.budget("a1", 1);
    assert_eq!(teams.wait(10), "evict a1, start b1");
}

#[test]
fn a_preempted_job_keeps_its_place() {
    let mut teams = Teams::new(&[4]).guarantees(&[0, 4]);
    teams.submit([job("a1", 2, 2), job("a2", 2, 2)]);
    assert_eq!(teams.submit([job("b1", 1, 4)]), "evict a1, start b1");
    teams.simulation.restart();
    assert_eq!(teams.end(&["b1"]), "start a1");
}

#[test]
fn a_gang_that_lost_a_member_gets_the_place_back_before_a_queue_that_has_less() {
    let mut teams = Teams::new(&[4, 4]).guarantees(&[0, 0]);
    teams.submit([job("a1", 2, 4), job("b1", 1, 4)]);
    let lost = teams.pods_of("a1")[0].key.name.clone();
    teams.world().delete_pod(&lost);
    assert_eq!(teams.wait(10), "start a1");

    // Here the place is free before the Job has made the new pod.
    let (lost, job) = (
        teams.pods_of("a1")[0].key.name.clone(),
        teams.jobs.remove(0),
    );
    teams.world().remove(Kind::Pod, &lost);
    teams.wait(2);
    teams.submit([job]);
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (8, 0));
    teams.assert_at_rest();
}

#[test]
fn another_schedulers_pod_is_charged_and_is_evicted_only_if_it_offers() {
    let foreign = |name: &str, node: &str| {
        let pod = pod(name).asks(GPU, 4).label(label::QUEUE, "a");
        pod.set("spec.schedulerName", "other")
            .set("spec.nodeName", node)
    };
    let mut teams = Teams::new(&[4, 4]).guarantees(&[0, 8]);
    teams.world().create_pod(foreign("stays", "n0"));
    teams
        .world()
        .create_pod(foreign("offers", "n1").annotate(annotation::PREEMPTIBLE, "true"));
    teams.wait(5);
    assert_eq!(teams.queue_status("a")["quota"][0]["used"], 8);
    assert_eq!(teams.submit(jobs("b", 1..=2, 4)), "evict offers, start b1");
}

#[test]
fn a_department_takes_from_its_own_teams_before_it_borrows_and_keeps_its_guarantee_for_them() {
    let mut teams = Teams::new(&[4, 4]);
    teams.queue("x", guarantee(4)).queue("c", guarantee(4));
    for team in ["a", "b"] {
        teams.queue(team, with(guarantee(2), "parent", "x"));
    }
    teams.submit(jobs("c", 1..=8, 1));
    teams.submit(jobs("a", 1..=8, 1));
    let shares = |teams: &Teams| ["a", "b", "c"].map(|queue| teams.gpus_of(queue));
    assert_eq!(shares(&teams), [4, 0, 4]);
    teams.submit(jobs("b", 1..=8, 1));
    assert_eq!(shares(&teams), [2, 2, 4]);
    teams.assert_at_rest();
}

#[test]
fn a_lowered_guarantee_evicts_only_when_another_queue_asks() {
    let mut teams = Teams::new(&[4]).guarantees(&[4, 0]);
    teams.submit([job("a1", 1, 4), job("b1", 1, 4)]);
    teams.queue("a", guarantee(0));
    assert_eq!(teams.wait(60), NOTHING);
    teams.queue("b", guarantee(4));
    assert_eq!(teams.wait(10), "evict a1, start b1");
}

#[test]
fn a_large_claim_takes_the_borrowed_part_of_many_queues() {
    let mut teams = Teams::new(&[4; 12]).guarantees(&[8, 8, 8, 24]);
    let names = (1..=16).cartesian_product(["a", "b", "c"]);
    teams.submit(names.map(|(number, queue)| job(&format!("{queue}{number}"), 1, 1)));
    teams.submit([job("d1", 6, 4)]);
    assert_eq!(
        ["a", "b", "c", "d"].map(|queue| teams.gpus_of(queue)),
        [8, 8, 8, 24]
    );
}

#[test]
fn where_gangs_are_ending_a_claimant_first_waits_half_a_minute_for_free_room() {
    let scene = || {
        let mut teams = Teams::new(&[2]).guarantees(&[0, 2]);
        teams.submit(jobs("a", 1..=3, 1));
        teams.end(&["a1"]);
        assert_eq!(teams.submit([job("b1", 1, 1)]), NOTHING);
        teams
    };
    assert_eq!(scene().end(&["a2"]), "start b1");
    assert_eq!(scene().wait(25), "evict a3, start b1");
}

#[test]
fn a_guarantee_and_a_fair_share_hold_under_a_parents_limit() {
    for (guaranteed, share) in [(2, 3), (0, 2), (3, 3)] {
        let mut teams = Teams::new(&[8]);
        teams
            .queue("x", limit(4))
            .queue("a", json!({"parent": "x"}));
        teams.queue("b", with(guarantee(guaranteed), "parent", "x"));
        for job in ["a1", "a2", "a3", "a4"] {
            teams.budget(job, 0);
        }
        teams.submit(jobs("a", 1..=4, 1));
        assert_eq!(teams.submit(jobs("b", 1..=4, 1)), NOTHING);
        for job in ["a1", "a2", "a3", "a4"] {
            teams.budget(job, 1);
        }
        teams.wait(20);
        assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (4 - share, share));
    }
}

#[test]
fn a_high_priority_moves_no_loss_to_another_queue() {
    let mut teams = Teams::new(&[4, 4, 1]).guarantees(&[0, 4, 0]);
    teams.submit([job("a0", 1, 1).on("n2"), job("c1", 1, 4)]);
    teams.wait(600);
    teams.submit([job("a1", 1, 4).priority(5)]);
    assert_eq!(teams.submit([job("b1", 1, 4)]), "evict a1, start b1");
}

#[test]
fn a_claimant_whose_eviction_is_slow_chooses_no_more_victims() {
    let mut teams = Teams::new(&[4, 4]).guarantees(&[0, 4]);
    teams.submit(jobs("a", 1..=2, 4));
    let mut claimant = job("b1", 1, 4);
    while claimant.sync(teams.world()) {}
    let simulation = &mut teams.simulation;
    simulation.tell(Kind::Owner);
    simulation.tell(Kind::Pod);
    for _ in 0..20 {
        simulation.world.now += std::time::Duration::from_millis(200);
        simulation.handle(Event::Tick);
    }
    let evictions = simulation
        .writes
        .iter()
        .filter(|write| matches!(write, Write::Evict(_)));
    assert_eq!(evictions.count(), 1);
}

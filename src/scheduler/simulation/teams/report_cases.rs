//! What the waiting gangs and the Queues are told.

use kube::ResourceExt;
use serde_json::json;

use super::{Teams, guarantee, job, jobs, with};
use crate::api::names::annotation;

/// The Job's position, and the second at which it is expected to start.
fn outlook(teams: &Teams, job: &str) -> (Option<u32>, Option<i64>) {
    let status = teams.status(job);
    (
        status.position,
        status.expected_start.map(|time| time.0.as_second()),
    )
}

#[test]
fn a_start_is_foretold_as_far_as_run_times_are_declared() {
    let mut teams = Teams::new(&[4]).guarantees(&[4]);
    let declared = [
        job("a1", 1, 4).declares(1000),
        job("a2", 1, 4).declares(500),
    ];
    teams.submit(declared.into_iter().chain(jobs("a", 3..=4, 4)));
    assert_eq!(
        ["a1", "a2", "a3", "a4"].map(|job| outlook(&teams, job)),
        [
            (None, None),
            (Some(1), Some(1001)),
            (Some(2), Some(1501)),
            (Some(3), None)
        ]
    );

    // The forecast is the same once the first has reserved its room.
    teams.wait(300);
    assert!(teams.status("a2").reservation.is_some());
    assert_eq!(outlook(&teams, "a3"), (Some(2), Some(1501)));

    let now = teams.now().as_second();
    teams.end(&["a1"]);
    assert_eq!(outlook(&teams, "a2"), (None, None));
    assert_eq!(outlook(&teams, "a3"), (Some(1), Some(now + 501)));
    // It could now end at any time, or never.
    teams.wait(510);
    assert_eq!(outlook(&teams, "a3"), (Some(1), None));
    teams.assert_at_rest();
}

#[test]
fn small_gangs_are_expected_together_in_the_room_of_a_large_one() {
    let mut teams = Teams::new(&[4]).guarantees(&[4]);
    teams.submit([job("a0", 1, 4).declares(1000)]);
    teams.submit(
        jobs("a", 1..=4, 1)
            .into_iter()
            .map(|job| job.declares(9000)),
    );
    assert_eq!(
        ["a1", "a2", "a4"].map(|job| outlook(&teams, job).1),
        [Some(1001); 3]
    );

    teams.world().change_pod("a0-0", |pod| {
        pod.annotations_mut()
            .insert(annotation::MAX_RUN_SECONDS.into(), "5000".into());
    });
    teams.wait(5);
    assert_eq!(outlook(&teams, "a1").1, Some(5001));
}

#[test]
fn one_members_deadline_is_not_the_end_of_its_gang() {
    let mut teams = Teams::new(&[4]).guarantees(&[4]);
    teams.submit([job("a1", 2, 2), job("a2", 1, 4)]);
    for (pod, expected) in [("a1-0", None), ("a1-1", Some(101))] {
        teams.world().change_pod(pod, |pod| {
            pod.spec.get_or_insert_default().active_deadline_seconds = Some(100);
        });
        teams.wait(5);
        assert_eq!(outlook(&teams, "a2").1, expected);
    }
}

#[test]
fn only_the_first_gangs_are_told_their_position() {
    let mut teams = Teams::new(&[1]).guarantees(&[1]);
    teams.submit(jobs("a", 0..=11, 1));
    assert_eq!(
        ["a10", "a11"].map(|job| outlook(&teams, job).0),
        [Some(10), None]
    );
    teams.submit([job("a12", 1, 1)
        .priority(1)
        .edit(|pod| pod.set("spec.preemptionPolicy", "Never"))]);
    assert_eq!(
        ["a12", "a1", "a10"].map(|job| outlook(&teams, job).0),
        [Some(1), Some(2), None]
    );
}

#[test]
fn a_parents_status_sums_up_its_children() {
    let mut teams = Teams::new(&[4, 4]);
    teams.queue("x", guarantee(4));
    for team in ["a", "b"] {
        teams.queue(team, with(guarantee(2), "parent", "x"));
    }
    teams.submit([job("a1", 2, 3), job("b1", 1, 1), job("a2", 1, 5)]);
    let status = teams.queue_status("x");
    assert_eq!(
        status["quota"],
        json!([{"used": 7, "borrowed": 3, "waiting": 5, "reserved": 0}])
    );
    assert_eq!([&status["running"], &status["waiting"]], [2, 1]);
    assert_eq!(teams.queue_status("a")["summary"], "6/2 nvidia.com/gpu");
    teams.assert_at_rest();
}

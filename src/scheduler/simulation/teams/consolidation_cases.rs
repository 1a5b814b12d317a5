//! Running gangs are moved to make room.

use super::{NOTHING, Settings, Teams, guarantee, job, with};

/// Each of two nodes runs one Job on two of its four GPUs, and a third Job waits for a whole node.
fn fragmented(consolidation: bool, prepare: impl FnOnce(&mut Teams)) -> (Teams, String) {
    let settings = Settings {
        consolidation,
        ..Settings::default()
    };
    let mut teams = Teams::with_settings(&[4, 4], settings).guarantees(&[8, 0]);
    prepare(&mut teams);
    teams.submit(["a1", "a2", "a3"].map(|name| job(name, 1, 2)));
    teams.end(&["a2"]);
    teams.submit([job("b1", 1, 4)]);
    let events = teams.wait(30);
    (teams, events)
}

#[test]
fn a_gang_is_moved_only_when_consolidation_is_on() {
    assert_eq!(fragmented(false, |_| {}).1, NOTHING);
    let (mut teams, events) = fragmented(true, |_| {});
    assert_eq!(events.matches("evict").count(), 1, "{events}");
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (4, 4));
    teams.assert_at_rest();
}

#[test]
fn budgets_and_the_minimum_run_bind_consolidation() {
    let guard = |teams: &mut Teams| {
        teams.budget("a1", 0);
        teams.budget("a3", 0);
    };
    assert_eq!(fragmented(true, guard).1, NOTHING);

    let patient = with(guarantee(8), "minRunSeconds", 100);
    let (mut teams, events) = fragmented(true, |teams| _ = teams.queue("a", patient));
    assert_eq!(events, NOTHING);
    assert!(teams.wait(50).starts_with("evict a1"));
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (4, 4));
}

#[test]
fn no_gang_is_moved_that_has_nowhere_to_go() {
    let settings = Settings {
        consolidation: true,
        ..Settings::default()
    };
    let mut teams = Teams::with_settings(&[4, 4], settings).guarantees(&[8, 0]);
    teams.submit([job("a1", 1, 2).on("n0"), job("a2", 1, 2).on("n1")]);
    assert_eq!(teams.submit([job("b1", 1, 4)]), NOTHING);

    let mut teams = Teams::with_settings(&[4, 4], settings).guarantees(&[8, 0]);
    teams.submit(["a1", "a2"].map(|name| job(name, 1, 3)));
    assert_eq!(teams.submit([job("b1", 1, 2)]), NOTHING);
}

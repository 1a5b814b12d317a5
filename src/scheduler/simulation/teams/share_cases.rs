//! How the spare room is divided.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{Settings, Teams, guarantee, job, jobs, with};
use crate::api::names::annotation;

#[test]
fn spare_room_goes_by_weight_whoever_came_first() {
    let mut teams = Teams::new(&[4, 4, 4]);
    teams.queue("a", json!({})).queue("b", json!({"weight": 2}));
    teams.submit(jobs("a", 1..=12, 1));
    teams.submit(jobs("b", 1..=12, 1));
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (4, 8));
    teams.assert_at_rest();
}

#[test]
fn a_queue_with_no_weight_gets_only_what_no_other_wants() {
    let mut teams = Teams::new(&[2]);
    teams.queue("a", json!({"weight": 0})).queue("b", json!({}));
    assert_eq!(teams.submit(jobs("a", 1..=2, 1)), "start a1, start a2");
    teams.submit(jobs("b", 1..=3, 1));
    assert_eq!(teams.gpus_of("b"), 2);
    assert_eq!(teams.end(&["b1"]), "start b3");
    teams.assert_at_rest();
}

#[test]
fn the_queue_that_borrowed_less_in_the_past_goes_first_after_a_restart_too() {
    for restarts in [false, true] {
        let mut teams = Teams::new(&[4]).guarantees(&[0, 0, 4]);
        teams.submit([job("a1", 1, 4)]);
        teams.wait(3600);
        teams.end(&["a1"]);
        teams.submit([job("c1", 1, 4), job("a2", 1, 4), job("b1", 1, 4)]);
        if restarts {
            teams.simulation.restart();
        }
        assert_eq!(teams.end(&["c1"]), "start b1");
    }
}

#[test]
fn a_queue_whose_gangs_are_ending_is_left_to_shrink_but_not_for_ever() {
    let mut teams = Teams::new(&[4, 4, 1]).guarantees(&[0, 0]);
    teams.submit([job("a1", 1, 4), job("a2", 1, 4), job("a3", 1, 1)]);
    teams.end(&["a3"]);
    teams.submit([job("b1", 1, 4)]);
    for name in ["a4", "a5", "a6"] {
        assert_eq!(teams.gpus_of("b"), 0);
        teams.submit([job(name, 1, 1)]);
        teams.end(&[name]);
        teams.wait(3600);
    }
    assert_eq!(teams.gpus_of("b"), 4);
}

#[test]
fn gangs_of_falling_sizes_do_not_evict_in_circles() {
    let mut teams = Teams::new(&[8]).guarantees(&[0, 0]);
    teams.submit(jobs("a", 1..=4, 2));
    let events = teams.submit([6, 5, 4, 3].map(|gpus| job(&format!("b{gpus}"), 1, gpus)));
    assert_eq!(events.matches("evict").count(), 1, "{events}");
    assert_eq!((teams.gpus_of("a"), teams.gpus_of("b")), (4, 4));
    teams.assert_at_rest();
}

#[test]
fn the_invariants_hold_and_evictions_end_under_any_fixed_demand() {
    let mut evictions = 0;
    for seed in crate::scheduler::simulation::seeds().flat_map(|seed| seed * 4..seed * 4 + 4) {
        eprintln!("seed {seed}");
        let mut random = SmallRng::seed_from_u64(seed);
        let settings = Settings {
            reserve_after_seconds: [0, 10, 300, 300][random.random_range(0..4)],
            ..Settings::default()
        };
        let mut teams = Teams::with_settings(&[4, 4, 4, 8], settings);
        teams.queue("x", json!({})).queue("y", json!({"weight": 2}));
        for name in ["a", "b", "c", "d"] {
            let mut spec = with(
                guarantee(random.random_range(0..7)),
                "weight",
                random.random_range(0..4),
            );
            spec["parent"] = json!([None, None, Some("x"), Some("y")][random.random_range(0..4)]);
            spec["minRunSeconds"] = json!([0, 0, 20][random.random_range(0..3)]);
            spec["quota"][0]["limit"] = json!(random.random_bool(0.3).then_some(10));
            teams.queue(name, spec);
        }
        for number in 0..random.random_range(6..20) {
            let name = format!(
                "{}{number}",
                ["a", "b", "c", "d"][random.random_range(0..4)]
            );
            let job = job(
                &name,
                random.random_range(1..=3),
                random.random_range(1..=4),
            );
            let job = job.priority([0, 0, 0, 5][random.random_range(0..4)]);
            teams.jobs.push(match random.random_range(0..8) {
                0 => job.pinned(),
                1 | 2 => job.declares(random.random_range(5..60)),
                3 => job.edit(|pod| pod.annotate(annotation::MIN_MEMBER, "1")),
                _ => job,
            });
            if random.random_bool(0.15) {
                let ended = teams.jobs[random.random_range(0..teams.jobs.len())]
                    .name
                    .clone();
                teams.end(&[&ended]);
            }
            evictions += teams
                .wait(random.random_range(0..6))
                .matches("evict")
                .count();
        }
        evictions += teams.wait(12_000).matches("evict").count();
        teams.assert_idle_for(300);
    }
    assert!(evictions > 0, "no seed comes to an eviction");
}

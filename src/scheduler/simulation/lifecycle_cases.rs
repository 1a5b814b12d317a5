//! How a gang starts whole, and what becomes of half a start or a lost member.

use serde_json::{Value, json};

use super::objects::pod;
use super::scene::{NOTHING, Scene};
use super::world::Kind;
use crate::api::names::annotation::ATTEMPT;

#[test]
fn a_gang_waits_for_its_last_pod() {
    let mut scene = Scene::new(&[2]).gang("g", 2).with([pod("g1")]);
    assert_eq!(scene.until(0), NOTHING);
    assert!(scene.reason("g").starts_with("1 of 2 pods exist"));
    assert_eq!(scene.with([pod("g2")]).until(1), "bind g1@n0, bind g2@n0");
}

fn half_started(cpus: u64) -> Scene {
    Scene::new(&[cpus])
        .gang("g", 2)
        .with([pod("g1").on("n0"), pod("g2")])
}

#[test]
fn half_a_start_is_finished_in_time_and_evicted_after_it() {
    let mut in_time = half_started(2).begins_at(119);
    in_time.until(119);
    assert_eq!(
        in_time.0.world.pod("g2").unwrap().attempt().unwrap().id,
        "first"
    );
    assert_eq!(half_started(2).begins_at(120).until(120), "bind g2@n0");
    let mut refused = half_started(2).begins_at(120);
    refused.0.refused.insert("g2".into());
    assert_eq!(refused.until(122), "roll back g1");
    let mut crowded = half_started(2).with([pod("other").on("n0")]);
    assert_eq!(
        [119, 120].map(|second| crowded.until(second)),
        [NOTHING, "roll back g1"]
    );
}

#[test]
fn the_room_of_a_failed_binding_is_kept_while_other_members_are_bound() {
    let mut scene = half_started(2).with([pod("next")]);
    scene.0.refused.insert("g2".into());
    assert_eq!(scene.until(60), NOTHING);
    scene.0.refused.clear();
    assert_eq!(scene.until(80), "bind g2@n0");
}

#[test]
fn editing_min_member_evicts_no_one() {
    let mut lowered = Scene::new(&[1]).gang("g", 1).with([pod("g1").on("n0")]);
    lowered.until(0);
    assert_eq!(lowered.gang("g", 2).with([pod("g2")]).until(9999), NOTHING);
    let spec = |min: u32| json!({"minMember": min, "onMemberLoss": "Evict"});
    let mut whole = Scene::new(&[2])
        .group("g", &spec(2), &Value::Null)
        .with([pod("g1").on("n0"), pod("g2").on("n0")]);
    whole.until(0);
    let mut raised = whole.group("g", &spec(3), &Value::Null).with([pod("g3")]);
    assert_eq!(raised.until(999), NOTHING);
    assert_eq!(raised.begins_at(1000).until(9999), NOTHING);
}

#[test]
fn a_second_wave_starts_only_whole() {
    let first_wave = ["g1", "g2"].map(|name| pod(name).on("n0").phase("Succeeded"));
    let mut scene = Scene::new(&[2]).gang("g", 2).with(first_wave).with([
        pod("other").on("n0"),
        pod("g3"),
        pod("g4"),
    ]);
    assert_eq!(scene.until(0), NOTHING);
    assert_eq!(scene.without("other").until(5).matches("bind").count(), 2);
}

#[test]
fn a_started_gang_that_is_a_member_short_is_evicted_only_if_it_asks() {
    let short = |spec: Value| {
        Scene::new(&[1])
            .group("g", &spec, &json!({"startedAttempt": "first"}))
            .with([pod("g1").on("n0"), pod("g2")])
    };
    let mut by_count = half_started(1).with([pod("g0").on("n0").phase("Failed")]);
    assert_eq!(
        [
            short(json!({"minMember": 2})).until(9999),
            by_count.until(9999)
        ],
        [NOTHING; 2]
    );
    let mut impatient = short(json!({"minMember": 2, "onMemberLoss": "Evict"})).begins_at(1000);
    assert_eq!(
        [1119, 1120].map(|second| impatient.until(second)),
        [NOTHING, "roll back g1"]
    );
}

#[test]
fn only_this_runs_successes_need_no_replacement() {
    let ended = || {
        Scene::new(&[1]).gang("g", 2).with([
            pod("g1").on("n0").phase("Succeeded"),
            pod("g2").on("n0").phase("Failed"),
        ])
    };
    assert_eq!(ended().with([pod("g3")]).until(0), "bind g3@n0");
    assert_eq!(
        ended()
            .with(["g3", "g4"].map(|name| pod(name).owned_by("next")))
            .until(0),
        NOTHING
    );
}

#[test]
fn a_replacement_returns_to_its_segment_with_or_without_ranks() {
    for ranked in [true, false] {
        let member = |rank: usize| {
            let pod = pod(&format!("g{rank}"));
            if ranked { pod.rank(rank) } else { pod }
        };
        let spec = json!({"minMember": 4, "topology": {"segment": {"key": "rack", "size": 2}}});
        let pods = [
            member(0).on("n0"),
            member(1).on("n0"),
            member(2).on("n1"),
            member(3),
        ];
        assert_eq!(
            Scene::new(&[3, 8, 1])
                .group("g", &spec, &Value::Null)
                .with(pods)
                .until(0),
            "bind g3@n1"
        );
    }
}

#[test]
fn a_gang_over_the_limit_waits_with_the_limit() {
    let mut scene = Scene::new(&[1]).gang("g", 20_001).with([pod("g1")]);
    assert_eq!(scene.until(0), NOTHING);
    assert!(scene.reason("g").contains("at most 20000"));
}

#[test]
fn a_member_that_half_a_start_has_lost_does_not_count_towards_it() {
    let bound = |name: &str, size: u32| {
        pod(name)
            .on("n0")
            .annotate(ATTEMPT, &format!("first,1970-01-01T00:00:00Z,{size}"))
    };
    let scene = || {
        Scene::new(&[9])
            .gang("g", 3)
            .with([bound("g0", 3).phase("Failed"), bound("g1", 3)])
    };
    let mut mended = scene().with([pod("g2"), pod("g3")]);
    mended.until(1);
    assert_eq!(mended.0.world.pod("g2").unwrap().attempt().unwrap().size, 4);
    assert_eq!(scene().with([bound("g2", 4)]).until(120), "roll back g1 g2");
    assert_eq!(
        scene().with([bound("g2", 4), bound("g3", 4)]).until(120),
        NOTHING
    );
}

#[test]
fn a_gang_that_two_attempts_bound_between_them_is_whole() {
    let late = pod("g2")
        .on("n0")
        .annotate(ATTEMPT, "second,1970-01-01T00:00:00Z,2");
    assert_eq!(
        Scene::new(&[2])
            .gang("g", 2)
            .with([pod("g1").on("n0"), late])
            .until(9999),
        NOTHING
    );
}

#[test]
fn half_a_start_whose_group_goes_with_no_finalizer_is_still_undone() {
    let mut scene = half_started(1);
    scene.until(0);
    scene.0.world.remove(Kind::Group, "g");
    assert_eq!(scene.until(120), "roll back g1");
}

#[test]
fn a_start_that_is_dated_in_the_future_has_no_more_time_for_that() {
    let forged = pod("g1")
        .on("n0")
        .annotate(ATTEMPT, "x,2999-01-01T00:00:00Z,2");
    assert_eq!(
        Scene::new(&[1])
            .gang("g", 2)
            .with([forged, pod("g2")])
            .until(0),
        "roll back g1"
    );
}

//! Gangs whose size and progress come from a Job or a ReplicaSet.

use serde_json::{Value, json};

use super::objects::{NewPod, pod};
use super::scene::{NOTHING, Scene};
use super::world::Object;
use crate::api::names::annotation::MIN_MEMBER;
use crate::api::pod_group::GangState;
use crate::scheduler::cache::owner::{JobProgress, Owner, Revision};

impl Scene {
    fn owner(mut self, uid: &str, owner: Owner) -> Self {
        self.0.world.put(uid, Object::Owner(owner));
        self
    }

    /// An indexed one.
    pub(super) fn job(self, uid: &str, size: usize, completions: usize, finished: usize) -> Self {
        self.owner(
            uid,
            Owner::Job(JobProgress {
                size,
                completions,
                finished,
                indexed: true,
                ..JobProgress::default()
            }),
        )
    }

    pub(super) fn ended(mut self, names: &[&str], phase: &str) -> Self {
        for name in names {
            self.0.world.set_phase(name, phase);
        }
        self
    }

    fn started(mut self) -> Self {
        assert!(self.until(0).starts_with("bind"));
        self
    }
}

/// The pod `g<rank>` of the Job `j`.
fn index(rank: usize) -> NewPod {
    pod(&format!("g{rank}")).rank(rank).owned_by("j")
}

#[test]
fn a_pod_that_exits_cleanly_as_it_is_deleted_has_not_done_its_work() {
    let mut scene = Scene::new(&[2])
        .gang("g", 2)
        .job("j", 2, 2, 0)
        .with([0, 1].map(index))
        .started();
    scene.0.world.delete_pod("g0");
    scene.0.world.delete_pod("g1");
    scene = scene.ended(&["g0"], "Succeeded").ended(&["g1"], "Failed");
    scene.until(1);
    scene = scene.without("g0").without("g1").with([
        pod("other").on("n0"),
        index(0).named("g0b"),
        index(1).named("g1b"),
    ]);
    assert_eq!(scene.until(2), NOTHING);
}

#[test]
fn a_replica_never_succeeds() {
    let mut scene = Scene::new(&[2])
        .gang("g", 2)
        .owner("j", Owner::Replicas(2))
        .with([0, 1].map(index))
        .started()
        .ended(&["g0"], "Succeeded");
    scene.until(1);
    assert_eq!(scene.record("g").lifecycle.state(), GangState::Degraded);
}

#[test]
fn an_index_that_fails_for_good_lets_no_pod_of_the_next_wave_start_alone() {
    let scene = Scene::new(&[2])
        .gang("g", 2)
        .job("j", 2, 6, 0)
        .with([0, 1].map(index))
        .started();
    // The Job makes its next pods before it says that the index has failed.
    let mut scene = scene.ended(&["g1"], "Failed").with([index(2)]);
    assert_eq!(scene.until(1), NOTHING);
    scene = scene.ended(&["g0"], "Succeeded").with([index(3)]);
    assert_eq!(scene.until(2), "bind g2@n0, bind g3@n0");
    scene = scene
        .job("j", 2, 6, 2)
        .ended(&["g3"], "Failed")
        .with([index(3).named("g3b")]);
    assert_eq!(scene.until(3), "bind g3b@n0");
}

#[test]
fn a_job_whose_waves_overlapped_under_the_first_release_gets_its_retry() {
    let done = (0..4).map(|rank| index(rank).on("n0").phase("Succeeded"));
    let mut scene = Scene::new(&[2])
        .gang("g", 2)
        .job("j", 2, 8, 4)
        .with(done)
        .with([4, 5].map(|rank| index(rank).on("n0")));
    scene.until(0);
    assert_eq!(
        scene
            .ended(&["g5"], "Failed")
            .with([index(5).named("g5b")])
            .until(1),
        "bind g5b@n0"
    );
}

#[test]
fn a_job_whose_parallelism_is_lowered_within_a_wave_gets_its_retry() {
    let mut scene = Scene::new(&[4])
        .gang("g", 4)
        .job("j", 4, 8, 0)
        .with((0..4).map(index))
        .started()
        .ended(&["g0", "g1"], "Succeeded");
    scene.until(1);
    scene = scene.gang("g", 2).job("j", 2, 8, 2);
    scene.until(2);
    assert_eq!(
        scene
            .ended(&["g3"], "Failed")
            .with([index(3).named("g3b")])
            .until(3),
        "bind g3b@n0"
    );
}

#[test]
fn one_jobs_successes_count_for_every_retry_of_the_other_job_in_its_gang() {
    let other = |name: &str| pod(name).owned_by("k");
    let mut scene = Scene::new(&[4])
        .gang("g", 4)
        .job("j", 2, 2, 0)
        .job("k", 2, 2, 0)
        .with([0, 1].map(index))
        .with(["ga", "gb"].map(other))
        .started();
    scene = scene.ended(&["g0", "g1"], "Succeeded");
    scene.until(1);
    scene = scene
        .without("ga")
        .without("gb")
        .with(["gc", "gd"].map(other));
    assert_eq!(scene.until(2), "bind gc@n0, bind gd@n0");
    scene = scene
        .without("gc")
        .without("gd")
        .with(["ge", "gf"].map(other));
    assert_eq!(scene.begins_at(3).until(3), "bind ge@n0, bind gf@n0");
}

#[test]
fn pods_that_come_before_the_news_of_their_owners_new_size_wait_for_it() {
    for size in [0, 2] {
        let pods = (0..4).map(|rank| index(rank).annotate(MIN_MEMBER, "all"));
        let mut scene = Scene::new(&[3])
            .owner("j", Owner::Replicas(size))
            .with(pods);
        assert_eq!(scene.until(1), NOTHING);
        assert_eq!(scene.owner("j", Owner::Replicas(4)).until(2), NOTHING);
    }
}

#[test]
fn half_a_wave_beside_a_running_launcher_is_rolled_back_without_the_launcher() {
    let launcher = pod("gl").owned_by("k");
    let scene = Scene::new(&[3])
        .gang("g", 3)
        .job("j", 2, 4, 0)
        .job("k", 1, 1, 0)
        .with([index(0), index(1), launcher])
        .started();
    let mut scene = scene
        .ended(&["g0", "g1"], "Succeeded")
        .job("j", 2, 4, 2)
        .with([2, 3].map(index));
    scene.0.refused.insert("g3".into());
    assert_eq!(scene.until(140), "bind g2@n0, roll back g2");
    scene.0.refused.clear();
    scene = scene.without("g2").with([index(2).named("g2b")]);
    assert_eq!(scene.until(170), "bind g2b@n0, bind g3@n0");
}

#[test]
fn a_replacement_whose_binding_is_refused_does_not_put_off_the_eviction() {
    let spec = json!({"minMember": 2, "onMemberLoss": "Evict"});
    let mut scene = Scene::new(&[2])
        .group("g", &spec, &Value::Null)
        .with(["g0", "g1"].map(pod))
        .started()
        .without("g1")
        .with([pod("g2")]);
    scene.0.refused.insert("g2".into());
    assert_eq!(
        [119, 140].map(|second| scene.until(second)),
        [NOTHING, "roll back g0"]
    );
}

#[test]
fn a_rollout_whose_cleared_room_is_taken_does_not_clear_it_again() {
    let revision = |number, replicas| {
        Owner::Revision(Revision {
            deployment: "d".into(),
            number,
            replicas,
            desired: 2,
        })
    };
    let scene = Scene::new(&[2, 2])
        .gang("g", 2)
        .owner("old", revision(1, 2))
        .owner("j", revision(2, 1));
    let low = |name: &str| pod(name).cpus(2);
    let mut scene = scene.with([
        low("a").on("n0"),
        low("b").on("n1"),
        index(0).cpus(2).priority(9),
    ]);
    assert_eq!(scene.until(0), "preempt a b");
    scene = scene.without("b").with([low("c")]);
    assert_eq!(scene.until(600), "bind c@n1");
}

//! Gangs with stages, some of whose Jobs complete or lose pods while the others run on.

use serde_json::{Value, json};

use super::frameworks::{job_set, leader_ready, member, of_job_set, replicated_job, template};
use super::objects::{NewPod, pod};
use super::scene::{NOTHING, Scene};
use crate::api::names::{annotation, jobset, kubeflow};
use crate::api::pod_group::{Phase, PodGroupStatus};
use crate::scheduler::source::jobset::JobSet;
use crate::scheduler::source::kubeflow::MpiJob;

impl Scene {
    /// Creates the pods, and returns what the next two seconds bring.
    fn creates(&mut self, pods: impl IntoIterator<Item = NewPod>) -> String {
        for pod in pods {
            self.0.world.create_pod(pod);
        }
        self.until(self.0.world.now.as_second() + 2)
    }

    fn status_of(&self, member: &str) -> &PodGroupStatus {
        let gang = self.0.world.pod(member).unwrap().gang().unwrap();
        let group = self.0.world.group(&gang.key().name).unwrap();
        group.status.as_ref().unwrap()
    }

    fn binds(&mut self, pods: impl IntoIterator<Item = NewPod>) -> usize {
        self.creates(pods).matches("bind").count()
    }
}

/// The pod `a1` has rank 1 in the Job `a`, which is the JobSet's first, and `a1x` replaces it.
fn pods<const N: usize>(role: &str, names: [&str; N]) -> [NewPod; N] {
    names.map(|name| {
        let [job, rank, ..] = *name.as_bytes() else {
            panic!("{name} has no rank");
        };
        of_job_set(name, role, (job - b'a').into())
            .rank((rank - b'0').into())
            .owned_by(&name[..1])
            .annotate(annotation::ON_MEMBER_LOSS, "Evict")
    })
}

/// The Jobs `a` and `b`, each in a rack of its own.
fn exclusive_jobs(size: usize) -> Value {
    let mut jobs = replicated_job("w", 1, size as u64, &[]);
    jobs["replicas"] = json!(2);
    jobs["template"]["metadata"] = json!({"annotations": {jobset::EXCLUSIVE: "rack"}});
    jobs
}

/// Their first pods have started.
fn exclusive(size: usize) -> Scene {
    let mut scene = job_set(&[size as u64; 2], &[exclusive_jobs(size)])
        .job("a", size, size, 0)
        .job("b", size, size, 0);
    assert_eq!(scene.binds(pods("w", ["a0", "b0"])), 2);
    scene
}

fn one_exclusive_job_has_completed() -> Scene {
    let mut scene = exclusive(2);
    assert_eq!(scene.binds(pods("w", ["a1", "b1"])), 2);
    scene.ended(&["a0", "a1"], "Succeeded")
}

#[test]
fn a_job_that_completes_before_its_siblings_is_no_lost_member() {
    let mut scene = one_exclusive_job_has_completed();
    assert_eq!(scene.until(500), NOTHING);
    let mut scene = scene.begins_at(600);
    assert_eq!(scene.until(1000), NOTHING);
    let mut scene = scene.without("b1");
    assert_eq!(scene.binds(pods("w", ["b1x"])), 1);
    assert_eq!(scene.without("b1x").until(1500), "roll back b0");
}

#[test]
fn an_exclusive_job_starts_again_after_its_sibling_has_completed() {
    let mut scene = one_exclusive_job_has_completed()
        .without("b0")
        .without("b1");
    assert_eq!(scene.binds(pods("w", ["b0x"])), 1);
    assert_eq!(scene.binds(pods("w", ["b1x"])), 1);
    assert_eq!(scene.until(500), NOTHING);
}

#[test]
fn a_first_pod_is_replaced_before_the_followers_that_were_lost_with_it() {
    let mut scene = exclusive(3);
    assert_eq!(scene.binds(pods("w", ["a1", "a2", "b1", "b2"])), 4);
    let mut scene = scene.without("b0").without("b1");
    assert_eq!(scene.binds(pods("w", ["b0x"])), 1);
    assert_eq!(scene.binds(pods("w", ["b1x"])), 1);
    assert_eq!(scene.until(500), NOTHING);
}

/// `a` and `b` have a pod each, and have started. `c` has three, and is still to come.
fn in_order() -> Scene {
    let jobs = [
        replicated_job("init", 1, 1, &[]),
        replicated_job("server", 1, 1, &[("init", "Ready")]),
        replicated_job("workers", 1, 3, &[("server", "Ready")]),
    ];
    let mut scene = job_set(&[5], &jobs)
        .job("a", 1, 1, 0)
        .job("b", 1, 1, 0)
        .job("c", 3, 3, 0);
    assert_eq!(scene.binds(pods("init", ["a0"])), 1);
    assert_eq!(scene.binds(pods("server", ["b0"])), 1);
    scene
}

#[test]
fn a_stage_starts_whole_after_an_earlier_role_has_ended() {
    let mut scene = in_order().ended(&["a0"], "Succeeded");
    assert_eq!(scene.until(500), NOTHING);
    assert_eq!(scene.binds(pods("workers", ["c0", "c1"])), 0);
    assert_eq!(scene.binds(pods("workers", ["c2"])), 3);
}

#[test]
fn a_new_stages_pod_is_not_taken_for_a_lost_members_replacement() {
    let mut scene = in_order().without("a0");
    assert_eq!(scene.binds(pods("workers", ["c0", "c1"])), 0);
    assert_eq!(scene.binds(pods("init", ["a0x"])), 0);
    assert_eq!(scene.binds(pods("workers", ["c2"])), 4);
}

#[test]
fn half_a_stage_is_rolled_back_also_when_it_is_no_larger_than_the_one_that_ended() {
    let jobs = [
        replicated_job("server", 1, 1, &[]),
        replicated_job("fetch", 1, 2, &[("server", "Ready")]),
        replicated_job("train", 1, 2, &[("fetch", "Complete")]),
    ];
    let mut scene = job_set(&[3], &jobs)
        .job("a", 1, 1, 0)
        .job("b", 2, 2, 0)
        .job("c", 2, 2, 0);
    assert_eq!(scene.binds(pods("server", ["a0"])), 1);
    assert_eq!(scene.binds(pods("fetch", ["b0", "b1"])), 2);
    let mut scene = scene.ended(&["b0", "b1"], "Succeeded");
    scene.0.refused.insert("c1".into());
    assert_eq!(scene.creates(pods("train", ["c0", "c1"])), "bind c0@n0");
    assert_eq!(scene.until(200), "roll back c0");
}

#[test]
fn a_later_stage_runs_in_whole_waves_beside_an_earlier_one() {
    let jobs = [
        replicated_job("init", 1, 1, &[]),
        replicated_job("server", 1, 1, &[("init", "Complete")]),
        replicated_job("train", 1, 2, &[("server", "Ready")]),
    ];
    let mut scene = job_set(&[3], &jobs)
        .job("a", 1, 1, 0)
        .job("b", 1, 1, 0)
        .job("c", 2, 4, 0);
    assert_eq!(scene.binds(pods("init", ["a0"])), 1);
    let mut scene = scene.ended(&["a0"], "Succeeded");
    assert_eq!(scene.binds(pods("server", ["b0"])), 1);
    assert_eq!(scene.binds(pods("train", ["c0", "c1"])), 2);
    let mut scene = scene.ended(&["c0"], "Succeeded");
    assert_eq!(scene.binds(pods("train", ["c2"])), 0);
    assert_eq!(scene.until(300), NOTHING);
    let mut scene = scene.ended(&["c1"], "Succeeded");
    assert_eq!(scene.binds(pods("train", ["c3"])), 2);
    assert_eq!(scene.until(600), NOTHING);
    assert_eq!(scene.without("c3").until(900), "roll back b0 c2");
}

#[test]
fn a_failed_binding_in_a_middle_stage_keeps_the_room_of_the_last() {
    let jobs = [
        replicated_job("first", 1, 1, &[]),
        replicated_job("second", 1, 2, &[("first", "Ready")]),
        replicated_job("third", 1, 1, &[("second", "Ready")]),
    ];
    let mut scene = job_set(&[4], &jobs)
        .job("a", 1, 1, 0)
        .job("b", 2, 2, 0)
        .job("c", 1, 1, 0);
    assert_eq!(scene.binds(pods("first", ["a0"])), 1);
    assert_eq!(scene.binds([pod("x")]), 0);
    scene.0.refused.insert("b1".into());
    assert_eq!(scene.creates(pods("second", ["b0", "b1"])), "bind b0@n0");
    assert_eq!(scene.until(30), NOTHING);
    scene.0.refused.clear();
    assert_eq!(scene.until(100), "bind b1@n0");
    assert_eq!(scene.creates(pods("third", ["c0"])), "bind c0@n0");
}

#[test]
fn a_leader_that_is_made_again_may_take_its_time_to_be_ready() {
    let evicting = |index| member(index).annotate(annotation::ON_MEMBER_LOSS, "Evict");
    let mut scene = leader_ready(&[5]);
    assert_eq!(scene.binds([evicting(0)]), 1);
    assert_eq!(scene.binds([evicting(1), evicting(2)]), 2);
    // The new leader can come before the old workers go.
    let mut scene = scene.without("m0");
    assert_eq!(scene.binds([evicting(0).named("new0")]), 1);
    let mut scene = scene.without("m1").without("m2");
    assert_eq!(scene.until(500), NOTHING);
    assert_eq!(scene.binds([evicting(1), evicting(2)]), 2);
}

#[test]
fn a_gang_whose_last_job_fails_has_failed() {
    let mut scene = one_exclusive_job_has_completed().ended(&["b0"], "Succeeded");
    scene.0.world.set_phase("b1", "Failed");
    let ended = json!({"spec": {"replicatedJobs": [exclusive_jobs(2)]}, "status": {"terminalState": "Failed"}});
    let mut scene = scene.object::<JobSet>(ended);
    scene.until(20);
    assert_eq!(scene.status_of("b1").phase, Phase::Failed);
}

#[test]
fn an_exclusive_job_starts_again_without_the_follower_that_has_succeeded() {
    let mut scene = exclusive(3);
    assert_eq!(scene.binds(pods("w", ["a1", "a2", "b1", "b2"])), 4);
    let mut scene = scene
        .ended(&["a0", "a1", "a2", "b1"], "Succeeded")
        .without("b0")
        .without("b2");
    assert_eq!(scene.binds(pods("w", ["b0x"])), 1);
    assert_eq!(scene.binds(pods("w", ["b2x"])), 1);
    assert_eq!(scene.until(500), NOTHING);
}

#[test]
fn a_launcher_that_has_succeeded_is_not_missed_when_its_pod_goes() {
    let role = json!({"replicas": 1, "template": template(1)});
    let spec = json!({"launcherCreationPolicy": "WaitForWorkersReady", "mpiReplicaSpecs": {"Launcher": role, "Worker": role}});
    let own = |name| {
        pod(name)
            .annotate(annotation::MIN_MEMBER, "all")
            .annotate(annotation::ON_MEMBER_LOSS, "Evict")
            .label("training.kubeflow.org/operator-name", "mpi-operator")
            .label("training.kubeflow.org/job-name", "set")
            .label(kubeflow::ROLE, name)
    };
    let mut scene = Scene::new(&[2]).source::<MpiJob>(&spec);
    assert_eq!(scene.binds([own("worker")]), 1);
    assert_eq!(scene.binds([own("launcher")]), 1);
    let status = json!({"conditions": [{"type": "Succeeded", "status": "True"}]});
    let mut scene = scene
        .ended(&["launcher"], "Succeeded")
        .object::<MpiJob>(json!({"spec": spec, "status": status}));
    scene.until(10);
    assert_eq!(scene.without("launcher").until(500), NOTHING);
}

/// `a0` has succeeded and `a1` runs on. The Job `b` comes next, two pods at a time.
fn half_a_job_has_succeeded(completions: usize) -> Scene {
    let jobs = [
        replicated_job("first", 1, 2, &[]),
        replicated_job("next", 1, 2, &[("first", "Ready")]),
    ];
    let mut scene = job_set(&[4], &jobs)
        .job("a", 2, 2, 0)
        .job("b", 2, completions, 0);
    assert_eq!(scene.binds(pods("first", ["a0", "a1"])), 2);
    scene.ended(&["a0"], "Succeeded")
}

#[test]
fn a_success_before_a_stage_hides_no_loss_and_no_half_start() {
    let next = || pods("next", ["b0", "b1"]);
    let mut scene = half_a_job_has_succeeded(2);
    assert_eq!(scene.binds(next()), 2);
    assert_eq!(scene.without("a1").until(500), "roll back b0 b1");

    let mut scene = half_a_job_has_succeeded(2);
    scene.0.refused.insert("b1".into());
    assert_eq!(scene.binds(next()), 1);
    assert_eq!(scene.ended(&["a1"], "Succeeded").until(500), "roll back b0");
}

#[test]
fn a_job_that_completes_beside_a_wave_does_not_end_it() {
    let mut scene = half_a_job_has_succeeded(4);
    assert_eq!(scene.binds(pods("next", ["b0", "b1"])), 2);
    let mut scene = scene.ended(&["b0"], "Succeeded");
    assert_eq!(scene.binds(pods("next", ["b2"])), 0);
    let mut scene = scene.ended(&["a1"], "Succeeded");
    assert_eq!(scene.until(500), NOTHING);
    let mut scene = scene.ended(&["b1"], "Succeeded");
    assert_eq!(scene.binds(pods("next", ["b3"])), 2);
    assert_eq!(scene.status_of("b3").run.as_ref().unwrap().restarts, 0);
}

#[test]
fn a_restarted_job_set_starts_whole_while_its_status_still_counts_a_completed_job() {
    let mut first = replicated_job("first", 1, 2, &[]);
    first["replicas"] = json!(2);
    let spec =
        json!({"replicatedJobs": [first, replicated_job("next", 0, 1, &[("first", "Ready")])]});
    let status = json!({"replicatedJobsStatus": [{"name": "first", "succeeded": 1}]});
    let starts = |cpus| {
        Scene::new(&[cpus])
            .object::<JobSet>(json!({"spec": spec, "status": status}))
            .binds(pods("first", ["a0", "a1", "b0", "b1"]))
    };
    assert_eq!([starts(3), starts(4)], [0, 4]);
}

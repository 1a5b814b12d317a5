//! Gangs whose pods come in stages, with the clock and the leader in the test's hands.

use serde_json::{from_value, json};

use super::frameworks::{job_set, leader_ready, member, of_job_set, replicated_job, template};
use super::objects::{NewPod, entry, key, node, pod};
use super::scene::{NOTHING, Scene};
use super::world::{Kind, Object};
use crate::api::names::{annotation, jobset, ray, resource};
use crate::model::quota::Quota;
use crate::scheduler::cache::Update;
use crate::scheduler::cache::owner::{JobProgress, Owner};
use crate::scheduler::core::Event;
use crate::scheduler::source::jobset::JobSet;
use crate::scheduler::source::kubernetes::{PodGroup, V1Beta1};
use crate::scheduler::source::leader_worker::LeaderWorkerSet;
use crate::scheduler::source::ray::RayCluster;
use crate::scheduler::source::volcano;

#[test]
fn the_room_of_a_stage_that_never_comes_is_given_up_at_the_deadline_whoever_leads() {
    let mut scene = leader_ready(&[5]).with([member(0)]);
    assert_eq!(scene.until(1), "bind m0@n0");
    let mut scene = scene.with([pod("x")]);
    assert_eq!(scene.until(500), NOTHING);
    let mut scene = scene.begins_at(600);
    assert_eq!(scene.until(999), NOTHING);
    assert_eq!(scene.until(1000), "bind x@n0");
    // The stage is still a gang.
    assert_eq!(scene.with([member(1), member(2)]).until(1100), NOTHING);
}

#[test]
fn a_new_leader_gives_a_stages_room_to_no_gang_ahead_of_it() {
    for workers in [vec![member(1)], vec![member(1), member(2)]] {
        let mut scene = leader_ready(&[5]).with([pod("x")
            .cpus(4)
            .set("spec.schedulingGates", json!([{"name": "g"}]))]);
        scene.until(5);
        let mut scene = scene.with([member(0)]);
        assert_eq!(scene.until(10), "bind m0@n0");
        scene.0.world.change_pod("x", |pod| {
            pod.spec.as_mut().unwrap().scheduling_gates = None;
        });
        let expected = if workers.len() == 2 {
            "bind m1@n0, bind m2@n0"
        } else {
            NOTHING
        };
        assert_eq!(scene.with(workers).begins_at(20).until(30), expected);
    }
}

#[test]
fn the_held_room_moves_off_a_node_that_goes_and_ends_with_the_leader() {
    let mut scene = leader_ready(&[1, 4]).with([member(0)]);
    assert_eq!(scene.until(1), "bind m0@n0");
    scene.0.world.put_node(node("n2", "rack=n2", &[("cpu", 4)]));
    scene.until(2);
    scene.0.world.remove(Kind::Node, "n1");
    let mut scene = scene.with([pod("x")]);
    assert_eq!(scene.until(10), NOTHING);
    assert_eq!(scene.without("m0").until(11).matches("bind x").count(), 1);
}

#[test]
fn a_first_pod_preempts_for_its_whole_gang_or_not_at_all() {
    let others = |priority| {
        [
            pod("low").cpus(2).on("n0"),
            pod("other").cpus(2).priority(priority).on("n0"),
        ]
    };
    assert_eq!(
        leader_ready(&[5])
            .with(others(9))
            .with([member(0).priority(5)])
            .until(10),
        NOTHING
    );
    let mut scene = leader_ready(&[5])
        .with(others(0))
        .with([member(0).priority(5)]);
    assert_eq!(scene.until(10), "preempt low other");
    let mut scene = scene.without("low").without("other").with([pod("x")]);
    assert_eq!(scene.until(20), "bind m0@n0");
}

#[test]
fn every_phase_must_fit_and_a_member_that_runs_on_counts_in_each() {
    let jobs = [
        replicated_job("server", 1, 1, &[]),
        replicated_job("fetch", 1, 1, &[]),
        replicated_job("train", 1, 4, &[("fetch", "Complete")]),
        replicated_job("check", 3, 1, &[("train", "Complete")]),
    ];
    let first = [of_job_set("s", "server", 0), of_job_set("f", "fetch", 1)];
    let starts = |cpus: &[u64]| {
        job_set(cpus, &jobs)
            .with(first.clone())
            .until(10)
            .matches("bind")
            .count()
    };
    assert_eq!([starts(&[4]), starts(&[2, 2, 2]), starts(&[5])], [0, 0, 2]);
}

#[test]
fn each_pod_of_a_basic_group_may_preempt_by_itself() {
    let own = |name| pod(name).set("spec.schedulingGroup", json!({"podGroupName": "set"}));
    let scene = Scene::new(&[2])
        .source::<PodGroup<V1Beta1>>(&json!({"schedulingPolicy": {"basic": {}}, "priority": 5}));
    let mut scene = scene.with([pod("low").on("n0"), own("a"), own("b")]);
    assert_eq!(scene.until(10), "bind a@n0, preempt low");
    assert_eq!(scene.without("low").until(20), "bind b@n0");
}

#[test]
fn nothing_is_preempted_for_a_later_phase_while_the_first_can_never_start() {
    let jobs = [
        replicated_job("fetch", 1, 1, &[]),
        replicated_job("train", 1, 4, &[("fetch", "Complete")]),
    ];
    let first = of_job_set("f", "fetch", 0)
        .priority(5)
        .set("spec.nodeSelector", json!({"rack": "none"}));
    assert_eq!(
        job_set(&[4], &jobs)
            .with([pod("low").on("n0"), first])
            .until(2000),
        NOTHING
    );
}

#[test]
fn a_gang_with_nothing_on_nodes_starts_again_only_when_the_rest_fits() {
    let jobs = [
        replicated_job("fetch", 1, 1, &[]),
        replicated_job("serve", 1, 1, &[("fetch", "Complete")]),
        replicated_job("train", 1, 2, &[("serve", "Ready")]),
    ];
    let pods = [
        of_job_set("f", "fetch", 0).on("n0").phase("Succeeded"),
        pod("other").on("n0"),
        of_job_set("s", "serve", 1),
    ];
    let mut scene = job_set(&[3], &jobs).with(pods);
    assert_eq!(scene.until(10), NOTHING);
    assert_eq!(scene.without("other").until(20), "bind s@n0");
}

#[test]
fn room_stays_held_when_the_quota_counts_a_pod_that_the_watch_has_not_brought() {
    let mut scene = leader_ready(&[5]).with([member(0)]);
    assert_eq!(scene.until(1), "bind m0@n0");
    let quota = Quota::of(
        from_value(json!({"status": {"hard": {"cpu": "5"}, "used": {"cpu": "3"}}})).unwrap(),
    );
    scene
        .0
        .handle(Event::Watch(key("team"), Update::Quota(Some(quota))));
    assert_eq!(scene.with([pod("x")]).until(10), NOTHING);
}

#[test]
fn a_first_pod_counts_against_a_quota_whose_watch_trails_it() {
    let starts = |hard: &str| {
        let status = json!({"status": {"hard": {"cpu": hard}, "used": {"cpu": "0"}}});
        let quota = Quota::of(from_value(status).unwrap());
        let mut scene = leader_ready(&[5]);
        scene.until(1);
        scene
            .0
            .handle(Event::Watch(key("team"), Update::Quota(Some(quota))));
        scene.with([member(0)]).until(10)
    };
    assert_eq!([starts("4"), starts("5")], [NOTHING, "bind m0@n0"]);
}

#[test]
fn a_first_pod_that_cannot_be_bound_holds_no_room_for_the_rest() {
    let mut scene = leader_ready(&[5]).with([member(0)]);
    scene.0.refused.insert("m0".into());
    assert_eq!(scene.until(20), NOTHING);
    assert_eq!(scene.with([pod("x").cpus(5)]).until(21), "bind x@n0");
}

#[test]
fn a_lost_later_stage_counts_as_lost_members() {
    let evicting = |index| member(index).annotate(annotation::ON_MEMBER_LOSS, "Evict");
    let mut scene = leader_ready(&[1, 4]).with([evicting(0)]);
    scene.until(1);
    let mut scene = scene.with([evicting(1), evicting(2)]);
    assert_eq!(scene.until(2), "bind m1@n1, bind m2@n1");
    scene.0.world.remove(Kind::Node, "n1");
    let mut scene = scene.without("m1").without("m2");
    scene.until(3);
    assert_eq!(
        scene.with([evicting(1), evicting(2)]).until(200),
        "roll back m0"
    );
}

#[test]
fn a_summed_gang_restarts_only_whole_after_one_of_its_jobs_has_completed() {
    let own = |name: &str| {
        let own = pod(name)
            .annotate(annotation::MIN_MEMBER, "all")
            .annotate(annotation::GROUP_BY, "run");
        own.label("run", "7").owned_by(&name[..1])
    };
    let mut scene = Scene::new(&[4]);
    for (name, size) in [("a", 1), ("b", 3)] {
        let progress = JobProgress {
            size,
            completions: size,
            finished: 0,
            indexed: false,
            ..JobProgress::default()
        };
        scene.0.world.put(name, Object::Owner(Owner::Job(progress)));
    }
    let mut scene = scene.with(["a0", "b0", "b1", "b2"].map(own));
    assert_eq!(scene.until(5).matches("bind").count(), 4);
    scene.0.world.set_phase("a0", "Succeeded");
    scene.until(6);
    let scene = scene
        .without("b0")
        .without("b1")
        .without("b2")
        .with([pod("other").cpus(2).on("n0")]);
    let mut scene = scene.with(["b3", "b4", "b5"].map(own));
    assert_eq!(scene.until(20), NOTHING);
    assert_eq!(scene.without("other").until(25).matches("bind").count(), 3);
}

fn in_rack(pod: NewPod, rack: &str) -> NewPod {
    pod.set("spec.nodeSelector", json!({"rack": rack}))
}

fn ray_cluster(cpus: &[u64]) -> Scene {
    let workers = json!([{"groupName": "gpu", "minReplicas": 1, "template": template(1)}]);
    Scene::new(cpus).source::<RayCluster>(
        &json!({"enableInTreeAutoscaling": true, "workerGroupSpecs": workers}),
    )
}

fn of_ray(name: &str, group: &str) -> NewPod {
    let owner = json!([{"kind": "RayCluster", "name": "set", "uid": "set", "controller": true}]);
    pod(name)
        .annotate(annotation::MIN_MEMBER, "all")
        .label(ray::GROUP, group)
        .set("metadata.ownerReferences", owner)
}

#[test]
fn a_head_is_never_preempted_as_a_spare_member() {
    let pods = [
        in_rack(of_ray("head", "headgroup"), "n0"),
        of_ray("gpu0", "gpu"),
        of_ray("gpu1", "gpu"),
    ];
    let mut scene = ray_cluster(&[1, 2]).with(pods);
    assert_eq!(scene.until(1).matches("bind").count(), 3);
    assert_eq!(
        scene.with([in_rack(pod("x").priority(5), "n0")]).until(10),
        "preempt gpu0 gpu1 head"
    );
}

#[test]
fn grouped_by_its_role_a_workload_has_a_gang_for_each() {
    let by_role = |name, group| of_ray(name, group).annotate(annotation::GROUP_BY, ray::GROUP);
    assert_eq!(
        ray_cluster(&[1])
            .with([by_role("head", "headgroup")])
            .until(10),
        "bind head@n0"
    );
}

#[test]
fn roles_need_not_repeat_each_others_wishes() {
    let workers = ["gpu0", "gpu1"]
        .map(|name| of_ray(name, "gpu").annotate(annotation::TOPOLOGY_REQUIRED, "rack"));
    let mut scene = ray_cluster(&[1, 3])
        .with([of_ray("head", "headgroup")])
        .with(workers);
    assert_eq!(scene.until(10).matches("@n1").count(), 3);
}

#[test]
fn spare_pods_do_not_stand_in_for_volcanos_min_resources() {
    let own = |name| pod(name).annotate("scheduling.k8s.io/group-name", "set");
    let starts = |cpus| {
        let scene = Scene::new(&[cpus])
            .source::<volcano::PodGroup>(&json!({"minMember": 1, "minResources": {"cpu": "3"}}));
        scene
            .with(["a", "b", "c"].map(own))
            .until(10)
            .matches("bind")
            .count()
    };
    assert_eq!([starts(2), starts(3)], [0, 3]);
}

#[test]
fn a_groups_priority_ends_with_the_group() {
    let own = pod("a").set("spec.schedulingGroup", json!({"podGroupName": "set"}));
    let scene = Scene::new(&[1]).source::<PodGroup<V1Beta1>>(&json!({"priority": 9}));
    let mut scene = scene.with([own]);
    assert_eq!(scene.until(1), "bind a@n0");
    let mut scene = scene.with([pod("x").priority(5)]);
    assert_eq!(scene.until(2), NOTHING);
    scene.0.world.remove(Kind::Source, "set");
    assert_eq!(scene.until(3), "preempt a");
}

#[test]
fn a_replacement_joins_the_domain_that_an_earlier_release_gave_its_job() {
    let own = |name| of_job_set(name, "train", 0).asks(resource::CHANNEL, 1);
    let mut scene = job_set(&[2], &[replicated_job("train", 1, 2, &[])])
        .with([own("old").on("n0"), own("young")]);
    scene.until(1);
    let domain = |name| {
        scene
            .0
            .core
            .cache()
            .pod(&key(name))
            .unwrap()
            .domain
            .clone()
            .unwrap()
    };
    assert_eq!(domain("young"), domain("old"));
}

#[test]
fn the_stand_ins_of_many_jobs_share_one_template() {
    let mut many = replicated_job("train", 0, 1, &[("first", "Ready")]);
    many["replicas"] = json!(50);
    let mut scene = job_set(&[1], &[replicated_job("first", 1, 1, &[]), many])
        .with([of_job_set("f", "first", 0)]);
    assert_eq!(scene.until(1), "bind f@n0");
    let templates: Vec<_> = scene
        .0
        .core
        .cache()
        .pods()
        .filter_map(|(_, pod)| pod.expected.as_ref())
        .collect();
    assert_eq!(templates.len(), 50);
    assert!(
        templates
            .iter()
            .all(|own| std::sync::Arc::ptr_eq(own, templates[0]))
    );
}

#[test]
fn room_that_was_cleared_for_one_phase_is_kept_while_another_is_cleared() {
    let mut train = replicated_job("train", 2, 1, &[("fetch", "Complete")]);
    train["template"]["spec"]["template"]["spec"]["nodeSelector"] = json!({"rack": "n1"});
    let first = in_rack(of_job_set("f", "fetch", 0), "n0").priority(5);
    let pods = [pod("a").on("n0"), pod("b").cpus(2).on("n1"), first];
    let mut scene = job_set(&[1, 2], &[replicated_job("fetch", 1, 1, &[]), train]).with(pods);
    assert_eq!(scene.until(10), "preempt b");
    let mut scene = scene.without("b").with([in_rack(pod("c").cpus(2), "n1")]);
    assert_eq!(scene.until(20), "preempt a");
    assert_eq!(scene.without("a").until(30), "bind f@n0");
}

#[test]
fn a_later_stages_topology_is_kept_from_the_first_pod_on() {
    let mut workers = template(2);
    workers["metadata"] = json!({"annotations": {annotation::TOPOLOGY_REQUIRED: "rack"}});
    let templates = json!({"size": 3, "leaderTemplate": template(1), "workerTemplate": workers});
    let scene = Scene::new(&[3, 2]).source::<LeaderWorkerSet>(
        &json!({"startupPolicy": "LeaderReady", "leaderWorkerTemplate": templates}),
    );
    assert_eq!(scene.with([member(0)]).until(10), NOTHING);
}

#[test]
fn half_a_later_stage_is_rolled_back_and_the_earlier_one_runs_on() {
    let mut scene = leader_ready(&[5]).with([member(0)]);
    scene.until(1);
    scene.0.refused.insert("m2".into());
    let mut scene = scene.with([member(1), member(2)]);
    assert_eq!(scene.until(200), "bind m1@n0, roll back m1");
}

#[test]
fn a_stage_that_loses_all_its_pods_is_degraded_before_any_replacement_exists() {
    let mut scene = leader_ready(&[5]);
    for pods in [vec![member(0)], vec![member(1), member(2)]] {
        scene = scene.with(
            pods.into_iter()
                .map(|pod| pod.annotate(annotation::ON_MEMBER_LOSS, "Evict")),
        );
        scene.until(scene.0.world.now.as_second() + 2);
    }
    assert_eq!(
        scene.without("m1").without("m2").begins_at(10).until(200),
        "roll back m0"
    );
}

#[test]
fn a_stage_needs_no_status_to_follow_one_that_has_succeeded() {
    let jobs = [
        replicated_job("first", 1, 1, &[]),
        replicated_job("train", 1, 2, &[("first", "Ready")]),
    ];
    let pods = [
        of_job_set("f", "first", 0).on("n0").phase("Succeeded"),
        of_job_set("a", "train", 1),
        of_job_set("b", "train", 1),
    ];
    assert_eq!(
        job_set(&[2], &jobs).with(pods).until(10),
        "bind a@n0, bind b@n0"
    );
}

#[test]
fn a_first_pod_does_not_start_alone_while_its_job_set_still_shows_as_suspended() {
    let jobs = [
        replicated_job("first", 1, 1, &[]),
        replicated_job("train", 1, 2, &[("first", "Ready")]),
    ];
    let scene =
        Scene::new(&[1]).source::<JobSet>(&json!({"suspend": true, "replicatedJobs": jobs}));
    assert_eq!(scene.with([of_job_set("f", "first", 0)]).until(10), NOTHING);
}

#[test]
fn grouped_by_its_name_a_job_set_keeps_its_stages_and_by_role_it_keeps_apart_from_others() {
    let jobs = [
        replicated_job("first", 1, 1, &[]),
        replicated_job("train", 1, 2, &[("first", "Ready")]),
    ];
    let grouped = |key| of_job_set("f", "first", 0).annotate(annotation::GROUP_BY, key);
    let starts = |cpus| {
        job_set(&[cpus], &jobs)
            .with([grouped(jobset::NAME)])
            .until(10)
    };
    assert_eq!([starts(2), starts(3)], [NOTHING, "bind f@n0"]);
    let gang = |set| {
        entry(
            &grouped(jobset::REPLICATED_JOB)
                .label(jobset::NAME, set)
                .build(),
        )
        .gang()
    };
    assert_ne!(gang("one"), gang("other"));
}

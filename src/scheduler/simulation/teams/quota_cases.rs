//! What is charged, what a limit stops, and who may use a queue.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{NOTHING, Teams, guarantee, job, jobs, limit, with};
use crate::api::names::resource::{CHANNEL, GPU};
use crate::api::names::{annotation, kai, label};
use crate::api::workload::parse_pairs;
use crate::scheduler::simulation::objects::{SHARE, node, shared_gpus};
use crate::scheduler::simulation::quota_checker::SHARER;
use crate::scheduler::simulation::workloads::Workload;
use crate::scheduler::simulation::world::{Kind, Object};

fn unlabelled(job: Workload) -> Workload {
    let labels = json!({"app": job.name});
    job.edit(|pod| pod.set("metadata.labels", labels))
}

fn ready(teams: &Teams, queue: &str) -> Value {
    teams.queue_status(queue)["conditions"][0]["reason"].clone()
}

#[test]
fn a_limit_holds_for_all_the_queues_below_it_and_does_not_call_for_new_nodes() {
    let mut teams = Teams::new(&[8]);
    teams.queue("x", limit(4));
    teams
        .queue("a", json!({"parent": "x"}))
        .queue("b", json!({"parent": "x"}));
    assert_eq!(teams.submit([job("a1", 1, 3), job("b1", 2, 1)]), "start a1");
    teams.assert_told(
        "b1",
        "QueueLimitReached: the Queue x has a limit of 4 nvidia.com/gpu",
    );
    assert_eq!(teams.end(&["a1"]), "start b1");
    assert_eq!(teams.submit([job("a2", 1, 3)]), NOTHING);
    teams.queue("x", limit(5));
    assert_eq!(teams.wait(5), "start a2");
    teams.queue("x", limit(0));
    teams.assert_at_rest();
}

#[test]
fn only_the_gangs_that_a_limit_would_let_start_are_shown_to_autoscalers() {
    let mut teams = Teams::new(&[1]);
    teams.queue("a", limit(8));
    teams.submit(jobs("a", 1..=3, 4));
    teams.assert_told("a1", "Unschedulable");
    teams.assert_told("a2", "Unschedulable");
    teams.assert_told("a3", "QueueLimitReached");
    teams.end(&["a1"]);
    teams.assert_told("a3", "Unschedulable");
}

#[test]
fn a_gang_that_fits_no_node_or_has_no_pods_holds_no_quota() {
    let mut teams = Teams::new(&[4, 4]);
    teams.queue("a", limit(8));
    let short = job("a2", 2, 4).edit(|pod| {
        pod.annotate(annotation::MIN_MEMBER, "3")
            .set("metadata.ownerReferences", json!([]))
    });
    teams.submit([
        job("a1", 1, 8),
        Workload {
            controller: super::Controller::Other,
            ..short.edit(|pod| pod.in_group("short"))
        },
    ]);
    teams.wait(600);
    assert_eq!(teams.queue_status("a")["quota"][0]["used"], 0);
    assert_eq!(teams.submit([job("a3", 2, 4)]), "start a3");
    teams.end(&["a3"]);
    assert_eq!(teams.queue_status("a")["quota"][0]["used"], 0);
}

fn two_types() -> Teams {
    let mut teams = Teams::new(&[]);
    for (name, kind) in [("n0", "H100"), ("n1", "A100")] {
        teams.world().put_node(node(
            name,
            &format!("type={kind}"),
            &[("cpu", 64), (GPU, 4)],
        ));
    }
    teams
}

fn of_type(kind: &str, field: &str, gpus: u64) -> Value {
    json!({"resource": GPU, "nodeSelector": {"type": kind}, field: gpus})
}

#[test]
fn a_limit_on_one_type_of_gpu_sends_a_gang_that_names_none_to_the_other() {
    let mut teams = two_types();
    teams.queue("a", json!({"quota": [of_type("H100", "limit", 1)]}));
    teams.submit(jobs("a", 1..=8, 1));
    assert_eq!(teams.gpus_of("a"), 5);
    assert_eq!(teams.queue_status("a")["quota"][0]["used"], 1);
}

#[test]
fn a_guarantee_of_one_type_of_gpu_takes_back_only_that_type() {
    let mut teams = two_types();
    teams.queue("a", json!({"quota": [of_type("A100", "guaranteed", 4)]}));
    teams.queue("b", json!({"weight": 9}));
    teams.submit([job("b1", 1, 4).on("n0"), job("b2", 1, 4).on("n1")]);
    assert_eq!(teams.submit([job("a1", 1, 4).on("n0")]), NOTHING);
    assert_eq!(teams.submit([job("a2", 1, 4)]), "evict b2, start a2");
    teams.assert_at_rest();
}

#[test]
fn a_share_counts_as_its_fraction_of_a_gpu() {
    let mut teams = Teams::new(&[]);
    teams
        .world()
        .put_node(node("n0", "rack=r", &[("cpu", 64), (SHARE, 8)]));
    teams
        .world()
        .put("n0", Object::Devices(shared_gpus(2, |_| {}).into()));
    teams.queue("a", limit(1));
    let shares = |name, shares| job(name, 1, 0).edit(|pod| pod.asks(SHARE, shares));
    assert_eq!(teams.submit([shares("a1", 3), shares("a2", 3)]), "start a1");
    assert_eq!(teams.queue_status("a")["quota"][0]["used"], "750m");
    assert_eq!(teams.submit([shares("a3", 1)]), "start a3");
}

#[test]
fn a_pod_that_takes_only_a_channel_is_charged_for_the_gpus_that_it_locks_away() {
    let mut teams = Teams::new(&[]);
    for name in ["n0", "n1"] {
        let room = [("cpu", 64), (GPU, 4), (CHANNEL, 8)];
        teams
            .world()
            .put_node(node(name, "nvidia.com/gpu.clique=c", &room));
    }
    teams.queue("a", limit(4));
    let locker = |name| job(name, 1, 0).edit(|pod| pod.asks(CHANNEL, 1));
    assert_eq!(teams.submit([locker("a1"), locker("a2")]), "start a1");
    assert_eq!(teams.queue_status("a")["quota"][0]["used"], 4);
    teams.assert_told("a2", "QueueLimitReached");
}

#[test]
fn other_resources_have_limits_too() {
    let mut teams = Teams::new(&[8]);
    teams.queue(
        "a",
        json!({"quota": [{"resource": "cpu", "limit": "2500m"}]}),
    );
    assert_eq!(teams.submit(jobs("a", 1..=3, 1)), "start a1, start a2");
}

#[test]
fn a_gang_that_may_not_be_evicted_starts_only_within_the_guarantee_and_then_stays() {
    let mut teams = Teams::new(&[8]).guarantees(&[4, 4]);
    assert_eq!(
        teams.submit([job("a1", 1, 4).pinned(), job("a2", 1, 4).pinned()]),
        "start a1"
    );
    teams.assert_told("a2", "OutsideGuarantee");
    teams.queue("a", guarantee(0)).queue("b", guarantee(8));
    assert_eq!(teams.submit([job("b1", 1, 8)]), NOTHING);
}

#[test]
fn a_namespace_uses_only_the_queues_that_select_it() {
    let mut teams = Teams::new(&[8]);
    teams.queue(
        "a",
        json!({"namespaceSelector": {"matchLabels": {"team": "a"}}}),
    );
    teams.queue("b", json!({"namespaceSelector": null}));
    assert_eq!(
        teams.submit(["a1", "b1", "c1"].map(|name| job(name, 1, 1))),
        NOTHING
    );
    teams.assert_told(
        "a1",
        "QueueClosed: the Queue a does not select the namespace ns",
    );
    teams.assert_told("b1", "QueueClosed");
    teams.assert_told("c1", "QueueMissing: the Queue c does not exist");
    teams
        .world()
        .put("ns", Object::Namespace(parse_pairs("team=a")));
    assert_eq!(teams.wait(5), "start a1");
    teams.queue("c", json!({}));
    assert_eq!(teams.wait(5), "start c1");
}

#[test]
fn a_gang_that_names_no_queue_takes_its_namespaces() {
    let mut teams = Teams::new(&[8]);
    let of_kai = |name, queue| unlabelled(job(name, 1, 1)).edit(|pod| pod.label(kai::QUEUE, queue));
    assert_eq!(teams.submit([of_kai("a1", "absent")]), "start a1");
    teams.queue("ns", with(limit(2), "namespaceSelector", Value::Null));
    let more = [
        unlabelled(job("a2", 1, 1)),
        of_kai("a3", "default-queue"),
        of_kai("a4", "absent"),
    ];
    assert_eq!(teams.submit(more), "start a2");
    assert_eq!(teams.status("a2").queue.as_deref(), Some("ns"));
    teams.assert_told("a3", "QueueLimitReached");
    teams.assert_told("a4", "QueueMissing");
}

#[test]
fn a_running_pod_gains_nothing_by_changing_its_queue_or_its_terms() {
    let mut teams = Teams::new(&[4]);
    teams.queue("a", limit(2)).queue("b", guarantee(4));
    teams.submit([job("a1", 1, 2)]);
    teams.world().change_pod("a1-0", |pod| {
        pod.labels_mut().remove(label::QUEUE);
        pod.annotations_mut()
            .insert(annotation::PREEMPTIBLE.into(), "false".into());
    });
    teams.simulation.restart();
    teams.world().change_pod("a1-0", |pod| {
        _ = pod.annotations_mut().remove(annotation::ADMITTED);
    });
    assert_eq!(teams.submit([job("a2", 1, 1)]), NOTHING);
    assert_eq!(teams.submit([job("b1", 1, 4)]), "evict a1, start b1");
}

#[test]
fn shares_under_any_name_count_against_the_limit_and_skew_no_other_nodes_pods() {
    for name in ["example.com/slice", GPU] {
        let mut teams = Teams::new(&[4]);
        let rename = |status: &mut Value| {
            status["resources"] = json!([name]);
            (0..2).for_each(|gpu| status["devices"][gpu]["offers"][0]["resource"] = json!(name));
        };
        teams
            .world()
            .put_node(node("shared", "rack=r", &[("cpu", 64), (name, 8)]));
        teams
            .world()
            .put("shared", Object::Devices(shared_gpus(2, rename).into()));
        teams.queue("a", limit(1));
        let shares = |own| {
            job(own, 1, 0)
                .edit(|pod| pod.asks(name, 3).label(SHARER, "yes"))
                .on("shared")
        };
        assert_eq!(
            teams.submit([shares("a1"), shares("a2"), job("a3", 1, 4).on("n0")]),
            "start a1"
        );
        assert_eq!(teams.queue_status("a")["quota"][0]["waiting"], "4750m");
    }
}

#[test]
fn a_bad_tree_is_a_condition_and_stops_no_other_queue() {
    let mut teams = Teams::new(&[8]);
    teams
        .queue("a", json!({"parent": "b"}))
        .queue("b", json!({"parent": "a"}));
    teams
        .queue("c", json!({"parent": "absent"}))
        .queue("d", json!({"parent": "d"}));
    teams.queue("e", guarantee(6)).queue("f", guarantee(6));
    let selector = json!({"matchExpressions": [{"key": "k", "operator": "Near"}]});
    teams.queue("g", json!({"namespaceSelector": selector}));
    let all = ["a", "b", "c", "d", "e", "f", "g"];
    let events = teams.submit(all.map(|queue| job(&format!("{queue}1"), 1, 1)));
    assert_eq!(events, "start e1, start f1");
    assert_eq!(
        all.map(|queue| ready(&teams, queue)),
        [
            "ParentCycle",
            "ParentCycle",
            "ParentMissing",
            "ParentCycle",
            "Active",
            "Overcommitted",
            "InvalidQueue"
        ]
    );
    teams.assert_told(
        "c1",
        "QueueNotReady: the Queue c is not ready: the parent of c, absent, does not exist",
    );
    teams.assert_at_rest();

    teams.queue("absent", json!({}));
    assert_eq!(teams.wait(5), "start c1");
    assert_eq!(ready(&teams, "c"), "Active");
}

#[test]
fn the_gangs_of_a_deleted_queue_run_on_as_borrowers() {
    let mut teams = Teams::new(&[4]).guarantees(&[4, 4]);
    teams.submit([job("a1", 1, 4), job("a2", 2, 2)]);
    teams.wait(300);
    assert!(teams.status("a2").reservation.is_some());
    teams.world().remove(Kind::Queue, "a");
    assert_eq!(teams.wait(10), NOTHING);
    teams.assert_told("a2", "QueueMissing");
    assert_eq!(teams.status("a2").reservation, None);
    assert_eq!(teams.submit([job("b1", 1, 4)]), "evict a1, start b1");
}

#[test]
fn without_its_last_queue_a_cluster_is_one_line_again() {
    let mut teams = Teams::new(&[4]).guarantees(&[4]);
    teams.submit([job("x1", 1, 3), job("x2", 2, 2), job("x3", 1, 4)].map(unlabelled));
    assert_eq!(teams.status("x3").position, Some(2));
    teams.world().remove(Kind::Queue, "a");
    assert_eq!(teams.end(&["x1"]), "start x2");
    assert_eq!(teams.status("x3").position, None);
}

#[test]
fn a_pod_that_started_in_no_queue_cannot_move_into_one() {
    let mut teams = Teams::new(&[4]).guarantees(&[4]);
    teams.submit([unlabelled(job("x1", 1, 4))]);
    teams.world().change_pod("x1-0", |pod| {
        pod.labels_mut().insert(label::QUEUE.into(), "a".into());
    });
    assert_eq!(teams.submit([job("a1", 1, 4)]), "evict x1, start a1");
}

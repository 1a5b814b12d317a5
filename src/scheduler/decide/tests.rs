use serde_json::{Value, from_value, json};

use super::*;
use crate::cluster::gang::GroupEntry;
use crate::cluster::node::NodeObject;
use crate::cluster::pod::PodEntry;
use crate::scheduler::waiting::{Waiter, Waiting};

const SETTINGS: Settings = Settings {
    max_schedule_timeout_seconds: 600,
    reserve_after_seconds: 300,
    reserve_for_seconds: 1000,
    preemption: true,
};

/// Nodes `n0`, `n1`, ... with so many CPUs, in racks of their own. Time starts at second 0.
struct Scene(Cache);

/// A pod of one CPU, in the hand-written gang that its name's first letter names, if there is one.
struct NewPod(Value);

fn pod(name: &str) -> NewPod {
    let spec = json!({"schedulerName": "oarlock", "containers": [{"name": "c", "resources": {"requests": {"cpu": "1"}}}]});
    NewPod(
        json!({"metadata": {"namespace": "ns", "name": name, "uid": name, "labels": {"app": name}}, "spec": spec}),
    )
}

impl NewPod {
    fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *path
            .split('.')
            .fold(&mut self.0, |at, field| &mut at[field]) = value.into();
        self
    }

    fn cpus(mut self, cpus: u32) -> Self {
        self.0["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!(cpus);
        self
    }

    fn priority(self, priority: i32) -> Self {
        self.set("spec.priority", priority)
    }

    /// Bound at second 0, by attempt `first` of size 2.
    fn on(self, node: &str) -> Self {
        self.set("spec.nodeName", node).set(
            "metadata.annotations",
            json!({"oarlock.dev/attempt": "first,1970-01-01T00:00:00Z,2"}),
        )
    }
}

impl Scene {
    fn new(cpus: &[u32]) -> Self {
        let mut index = Cache::default();
        for (number, cpus) in cpus.iter().enumerate() {
            let name = format!("n{number}");
            let node = json!({"metadata": {"name": name, "labels": {"rack": name}}, "status": {"allocatable": {"cpu": cpus, "pods": "99"}}});
            index.set_node(&name, Some(NodeObject::of(&from_value(node).unwrap())));
        }
        Self(index)
    }

    fn group(mut self, name: &str, spec: &Value, status: &Value) -> Self {
        let group = json!({"metadata": {}, "spec": spec, "status": status});
        self.0.set_group(
            &Key::new("ns", name),
            Some(GroupEntry::of(&from_value(group).unwrap())),
        );
        self
    }

    fn gang(self, name: &str, min: u32) -> Self {
        self.group(name, &json!({"minMember": min}), &json!({}))
    }

    fn id(&self, name: &str) -> GangId {
        let group = Key::new("ns", &name[..1]);
        if self.0.groups.contains_key(&group) {
            GangId::Group(group)
        } else {
            GangId::Pod(Key::new("ns", name))
        }
    }

    fn with(mut self, pods: impl IntoIterator<Item = NewPod>) -> Self {
        for NewPod(mut pod) in pods {
            let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
            if let GangId::Group(group) = self.id(&name) {
                pod["metadata"]["labels"]["oarlock.dev/pod-group"] = json!(group.name);
            }
            self.0.observe_pod(
                &Key::new("ns", &name),
                PodEntry::of(&from_value(pod).unwrap(), &["oarlock".into()]),
            );
        }
        self
    }

    fn without(mut self, name: &str) -> Self {
        self.0.observe_pod(&Key::new("ns", name), None);
        self
    }

    /// Takes the gang's turn, as the scheduler does.
    fn turn(&mut self, name: &str, second: i64) -> Decision {
        let (id, now) = (self.id(name), Timestamp::from_second(second).unwrap());
        self.0.note_members(&id, now);
        let decision = decide(
            &self.0,
            &id,
            &Moment {
                now,
                settings: SETTINGS,
                bind_failed: false,
                attempt_id: "new".into(),
            },
        );
        decision.assume(&mut self.0, &id);
        decision
    }

    /// The turn's write, as its verb and its pods.
    fn write(&mut self, name: &str, second: i64) -> String {
        let names = |pods: Vec<Target>| {
            pods.into_iter()
                .map(|pod| pod.key.name)
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect::<Vec<_>>()
                .join(" ")
        };
        match self.turn(name, second).write {
            Some(Write::Bind(pods)) => format!(
                "bind {}",
                pods.iter()
                    .map(|(pod, at)| format!("{}@{}", pod.key.name, at.node))
                    .collect::<Vec<_>>()
                    .join(" ")
            ),
            Some(Write::RollBack(pods)) => format!("roll back {}", names(pods)),
            Some(Write::Preempt(pods)) => format!("preempt {}", names(pods)),
            other => format!("{other:?}"),
        }
    }
}

impl Scene {
    /// Has the gang wait, if it is left to.
    fn wait(&mut self, name: &str) -> Option<Waiting> {
        let Decision {
            hope,
            verdict,
            write,
            hold,
            ..
        } = self.turn(name, 0);
        let mut waiting = Waiting::default();
        waiting.set(
            &self.id(name),
            Some(Waiter {
                hope,
                awaits_others: false,
                pods: 1,
            }),
        );
        (verdict.is_some() && write.is_none() && hold == Hold::Release).then_some(waiting)
    }

    fn wakes(&self, waiting: &mut Waiting, node: &str) -> bool {
        let mut due = std::collections::HashSet::new();
        waiting.offer(&self.0, &[node.into()], &mut due);
        !due.is_empty()
    }
}

const NOTHING: &str = "None";

#[test]
fn a_gang_waits_for_its_last_pod() {
    let mut scene = Scene::new(&[2]).gang("g", 2).with([pod("g1")]);
    assert!(
        scene
            .turn("g", 0)
            .verdict
            .unwrap()
            .message
            .starts_with("1 of 2 pods exist")
    );
    assert_eq!(scene.with([pod("g2")]).write("g", 0), "bind g1@n0 g2@n0");
}

#[test]
fn half_a_start_is_finished_in_time_and_evicted_after_it() {
    let scene = || {
        Scene::new(&[2])
            .gang("g", 2)
            .with([pod("g1").on("n0"), pod("g2")])
    };
    let Some(Write::Bind(pods)) = scene().turn("g", 119).write else {
        panic!("nothing was bound")
    };
    assert_eq!(pods[0].1.attempt.as_ref().unwrap().id, "first");
    assert_eq!(scene().write("g", 120), "bind g2@n0");
    let refused = Moment {
        now: Timestamp::from_second(120).unwrap(),
        settings: SETTINGS,
        bind_failed: true,
        attempt_id: String::new(),
    };
    assert!(matches!(
        decide(&scene().0, &scene().id("g"), &refused).write,
        Some(Write::RollBack(_))
    ));
    let mut crowded = scene().with([pod("other").on("n0")]);
    assert_eq!(
        [119, 120].map(|second| crowded.write("g", second)),
        [NOTHING, "roll back g1"]
    );
}

#[test]
fn the_seat_of_a_failed_binding_is_kept_while_other_members_are_bound() {
    let mut scene =
        Scene::new(&[2])
            .gang("g", 2)
            .with([pod("g1").on("n0"), pod("g2"), pod("next")]);
    assert_eq!(scene.write("g", 0), "bind g2@n0");
    scene.0.unassume(&scene.id("g"), Timestamp::MAX);
    assert_eq!(
        [scene.write("next", 1), scene.write("g", 1)],
        [NOTHING, "bind g2@n0"]
    );
}

#[test]
fn editing_min_member_evicts_no_one() {
    let mut lowered = Scene::new(&[1]).gang("g", 1).with([pod("g1").on("n0")]);
    lowered.turn("g", 0);
    assert_eq!(
        lowered.gang("g", 2).with([pod("g2")]).write("g", 9999),
        NOTHING
    );
    let spec = |min: u32| json!({"minMember": min, "onMemberLoss": "Evict"});
    let mut whole = Scene::new(&[2])
        .group("g", &spec(2), &json!({}))
        .with([pod("g1").on("n0"), pod("g2").on("n0")]);
    whole.turn("g", 0);
    let mut raised = whole.group("g", &spec(3), &json!({})).with([pod("g3")]);
    assert_eq!(
        [1, 9999].map(|second| raised.write("g", second)),
        [NOTHING; 2]
    );
}

#[test]
fn a_second_wave_starts_whole_too() {
    let first_wave = ["g1", "g2"].map(|name| pod(name).on("n0").set("status.phase", "Succeeded"));
    assert_eq!(
        Scene::new(&[1])
            .gang("g", 2)
            .with(first_wave)
            .with([pod("g3"), pod("g4")])
            .write("g", 0),
        NOTHING
    );
}

#[test]
fn a_started_gang_that_is_a_member_short_is_evicted_only_if_it_asks() {
    let short = |spec: Value| {
        Scene::new(&[1])
            .group("g", &spec, &json!({"startedAttempt": "first"}))
            .with([pod("g1").on("n0"), pod("g2")])
    };
    let mut by_count = Scene::new(&[1]).gang("g", 2).with([
        pod("g0").on("n0").set("status.phase", "Failed"),
        pod("g1").on("n0"),
        pod("g2"),
    ]);
    assert_eq!(
        [
            short(json!({"minMember": 2})).write("g", 9999),
            by_count.write("g", 9999)
        ],
        [NOTHING; 2]
    );
    let mut impatient = short(json!({"minMember": 2, "onMemberLoss": "Evict"}));
    assert_eq!(
        [1000, 1119, 1120].map(|second| impatient.write("g", second)),
        [NOTHING, NOTHING, "roll back g1"]
    );
}

#[test]
fn only_this_runs_successes_need_no_replacement() {
    let ended = || {
        Scene::new(&[1]).gang("g", 2).with([
            pod("g1").on("n0").set("status.phase", "Succeeded"),
            pod("g2").on("n0").set("status.phase", "Failed"),
        ])
    };
    assert_eq!(ended().with([pod("g3")]).write("g", 0), "bind g3@n0");
    let next_job = ["g3", "g4"].map(|name| {
        pod(name).set(
            "metadata.ownerReferences",
            json!([{"uid": "next", "controller": true}]),
        )
    });
    assert_eq!(ended().with(next_job).write("g", 0), NOTHING);
}

#[test]
fn a_replacement_returns_to_its_segment_with_or_without_ranks() {
    for ranked in [true, false] {
        let member = |rank: u32| {
            let labels = json!({"batch.kubernetes.io/job-completion-index": if ranked { rank.to_string() } else { "none".into() }});
            pod(&format!("g{rank}")).set("metadata.labels", labels)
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
                .group("g", &spec, &json!({}))
                .with(pods)
                .write("g", 0),
            "bind g3@n1"
        );
    }
}

#[test]
fn a_gang_over_the_limit_waits_with_the_limit() {
    assert!(
        Scene::new(&[1])
            .gang("g", 20_001)
            .with([pod("g1")])
            .turn("g", 0)
            .verdict
            .unwrap()
            .message
            .contains("at most 20000")
    );
}

#[test]
fn a_nominated_pod_keeps_its_room_from_all_but_higher_priorities() {
    let scene = || {
        Scene::new(&[1]).with([pod("theirs")
            .set("spec.schedulerName", "other")
            .set("status.nominatedNodeName", "n0")])
    };
    assert_eq!(
        [0, 1].map(|priority| scene()
            .with([pod("ours").priority(priority)])
            .write("ours", 0)),
        [NOTHING, "bind ours@n0"]
    );
}

#[test]
fn a_blocked_gang_reserves_after_its_wait_and_lets_go_at_the_limit() {
    let mut scene = Scene::new(&[2]).gang("g", 2).with([
        pod("old").on("n0"),
        pod("g1"),
        pod("g2"),
        pod("small"),
    ]);
    assert_eq!(
        (scene.turn("g", 299).hold, scene.write("small", 299)),
        (Hold::Release, "bind small@n0".into())
    );
    assert!(
        scene
            .turn("g", 300)
            .verdict
            .unwrap()
            .message
            .contains("room on 1 node is reserved")
    );
    let mut scene = scene.without("small").with([pod("next")]);
    assert_eq!(
        [scene.write("g", 301), scene.write("next", 301)],
        [NOTHING; 2]
    );
    assert!(matches!(scene.turn("g", 1300).hold, Hold::BackOff(_)));
    assert_eq!(scene.write("next", 1300), "bind next@n0");
}

#[test]
fn only_the_first_gang_that_could_fit_reserves() {
    let members = ["a1", "a2", "a3", "b1", "b2", "c1", "c2"].map(pod);
    let mut scene = Scene::new(&[2])
        .gang("a", 3)
        .gang("b", 2)
        .gang("c", 2)
        .with([pod("old").on("n0")])
        .with(members);
    for gang in ["c", "a", "b", "c"] {
        scene.turn(gang, 300);
    }
    let holders = ["a", "b", "c"].map(|gang| scene.0.gangs[&scene.id(gang)].reservation.is_some());
    assert_eq!(holders, [false, true, false]);
}

fn urgent(cpus: u32) -> NewPod {
    pod("urgent").priority(9).cpus(cpus)
}

#[test]
fn an_elastic_gang_loses_one_member_and_is_taken_before_a_whole_pod() {
    let members = (0..11).map(|number| pod(&format!("e{number:02}")).on("n0"));
    let write = Scene::new(&[12])
        .gang("e", 1)
        .with(members)
        .with([pod("solo").on("n0"), urgent(1)])
        .write("urgent", 0);
    assert!(
        write.starts_with("preempt e") && write.len() == "preempt e00".len(),
        "{write}"
    );
}

#[test]
fn the_fewest_victims_are_taken_and_a_gang_goes_whole() {
    let scene = |cpus: &[u32]| {
        Scene::new(cpus).gang("g", 3).with([
            pod("g1").on("n0"),
            pod("g2").on("n0"),
            pod("g3").on("n1"),
            urgent(2),
        ])
    };
    assert_eq!(scene(&[2, 1]).write("urgent", 0), "preempt g1 g2 g3");
    let small = || [pod("s1").on("n2"), pod("s2").on("n2")];
    assert_eq!(
        scene(&[2, 1, 2]).with(small()).write("urgent", 0),
        "preempt s1 s2"
    );
    assert_eq!(
        scene(&[2, 1, 2, 3])
            .with(small())
            .with([pod("large").cpus(2).on("n3"), pod("tiny").on("n3")])
            .write("urgent", 0),
        "preempt large"
    );
}

#[test]
fn no_one_is_preempted_unless_the_whole_gang_then_fits_and_may_preempt() {
    let scene =
        || Scene::new(&[1, 1]).with([pod("low").on("n0"), pod("equal").priority(9).on("n1")]);
    assert_eq!(
        scene()
            .gang("g", 2)
            .with(["g1", "g2"].map(|name| pod(name).priority(9)))
            .write("g", 0),
        NOTHING
    );
    assert_eq!(
        scene()
            .with([urgent(1).set("spec.preemptionPolicy", "Never")])
            .write("urgent", 0),
        NOTHING
    );
    assert_eq!(scene().with([urgent(1)]).write("urgent", 0), "preempt low");
}

#[test]
fn a_disruption_budget_sends_the_preemptor_elsewhere() {
    let guarded = |name| pod(name).on("n0").set("metadata.labels.guarded", "yes");
    let mut scene = Scene::new(&[4, 4])
        .with([guarded("a").cpus(2), guarded("b").cpus(2), urgent(4)])
        .with(["c", "d", "e", "f"].map(|name| pod(name).on("n1")));
    scene.0.budgets.insert(
        Key::new("ns", "one"),
        (
            from_value(json!({"matchLabels": {"guarded": "yes"}})).unwrap(),
            1,
        ),
    );
    assert_eq!(scene.write("urgent", 0), "preempt c d e f");
}

#[test]
fn a_pod_that_only_repels_the_preemptor_is_the_one_evicted() {
    let term = json!([{"topologyKey": "rack", "labelSelector": {"matchLabels": {"app": "b"}}}]);
    let averse = urgent(1).set(
        "spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution",
        term,
    );
    assert_eq!(
        Scene::new(&[9])
            .with(["a", "b", "c"].map(|name| pod(name).on("n0")))
            .with([averse])
            .write("urgent", 0),
        "preempt b"
    );
}

#[test]
fn freed_room_is_kept_for_the_preemptor_which_backs_off_if_another_scheduler_takes_it() {
    let cleared = || {
        let mut scene = Scene::new(&[2, 2])
            .with([pod("a").on("n0"), pod("b").on("n0"), urgent(2)])
            .with(["c", "d"].map(|name| pod(name).priority(5).on("n1")));
        assert_eq!(scene.write("urgent", 0), "preempt a b");
        scene.without("a").with([pod("b")
            .on("n0")
            .set("metadata.deletionTimestamp", "1970-01-01T00:00:01Z")])
    };
    let mut kept = cleared().with([pod("again")]);
    assert_eq!(
        [kept.write("again", 1), kept.write("urgent", 1)],
        [NOTHING; 2]
    );
    assert_eq!(kept.without("b").write("urgent", 2), "bind urgent@n0");
    let mut robbed = cleared().with([pod("thief").on("n0").set("spec.schedulerName", "other")]);
    assert_eq!(
        [1, 30, 31].map(|second| robbed.write("urgent", second)),
        [NOTHING, NOTHING, "preempt thief"]
    );
}

#[test]
fn a_member_that_half_a_start_has_lost_does_not_count_towards_it() {
    let attempt =
        |size: u32| json!({"oarlock.dev/attempt": format!("first,1970-01-01T00:00:00Z,{size}")});
    let bound = |name: &str, size| {
        pod(name)
            .on("n0")
            .set("metadata.annotations", attempt(size))
    };
    let scene = || {
        Scene::new(&[9])
            .gang("g", 3)
            .with([bound("g0", 3).set("status.phase", "Failed"), bound("g1", 3)])
    };
    let Some(Write::Bind(pods)) = scene().with([pod("g2"), pod("g3")]).turn("g", 1).write else {
        panic!("nothing was bound")
    };
    assert_eq!(pods[0].1.attempt.as_ref().unwrap().size, 4);
    assert_eq!(
        scene().with([bound("g2", 4)]).write("g", 120),
        "roll back g1 g2"
    );
    assert_eq!(
        scene()
            .with([bound("g2", 4), bound("g3", 4)])
            .write("g", 120),
        NOTHING
    );
}

#[test]
fn a_gang_that_two_attempts_bound_between_them_is_whole() {
    let late = pod("g2").on("n0").set(
        "metadata.annotations",
        json!({"oarlock.dev/attempt": "second,1970-01-01T00:00:00Z,2"}),
    );
    assert_eq!(
        Scene::new(&[2])
            .gang("g", 2)
            .with([pod("g1").on("n0"), late])
            .write("g", 9999),
        NOTHING
    );
}

#[test]
fn half_a_start_whose_group_goes_with_no_finalizer_is_still_undone() {
    let mut scene = Scene::new(&[1])
        .gang("g", 2)
        .with([pod("g1").on("n0"), pod("g2")]);
    let id = scene.id("g");
    scene.turn("g", 0);
    scene.0.set_group(&Key::new("ns", "g"), None);
    let moment = Moment {
        now: Timestamp::from_second(120).unwrap(),
        settings: SETTINGS,
        bind_failed: false,
        attempt_id: String::new(),
    };
    assert!(matches!(
        decide(&scene.0, &id, &moment).write,
        Some(Write::RollBack(_))
    ));
}

#[test]
fn a_whole_pod_preempts_the_sharer_of_an_on_demand_gpu() {
    let (whole, shared) = ("nvidia.com/gpu", "nvidia.com/gpu.shared");
    let asking = |mut pod: NewPod, resource: &str| {
        pod.0["spec"]["containers"][0]["resources"]["requests"][resource] = json!(1);
        pod
    };
    let mut scene = Scene::new(&[]);
    let node = json!({"metadata": {"name": "n0"}, "status": {"allocatable": {"cpu": 9, "pods": 9, shared: 4}}});
    let gpu = json!({
        "id": "g", "index": 0, "vendor": "nvidia", "product": "", "memoryMiB": 1, "health": "Healthy", "strategy": "MPS", "onDemand": true,
        "offers": [{"resource": shared, "units": 4}], "dormantOffer": {"resource": whole, "units": 1},
        "allocations": [{"pod": "ns/low", "podUID": "low", "container": "c", "resource": shared, "units": 1}],
    });
    let ready = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let status = json!({"resources": [whole, shared], "devices": [gpu], "conditions": [ready]});
    scene
        .0
        .set_node("n0", Some(NodeObject::of(&from_value(node).unwrap())));
    scene.0.set_devices(
        "n0",
        from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap(),
    );
    let mut scene = scene.with([
        asking(pod("low").on("n0"), shared),
        asking(urgent(1), whole),
        asking(pod("next"), shared),
    ]);
    assert_eq!(scene.write("urgent", 0), "preempt low");
    // The kubelet has not caught up, and the GPU is kept meanwhile.
    let mut scene = scene.without("low");
    assert_eq!(
        [scene.write("urgent", 1), scene.write("next", 1)],
        [NOTHING; 2]
    );
}

#[test]
fn room_that_cannot_be_enough_wakes_no_gang() {
    for (priority, launcher) in [(0, 5), (9, 5), (0, 1)] {
        let members = [
            pod("g0").cpus(launcher),
            pod("g1").cpus(5),
            pod("g2").cpus(5),
        ];
        let mut scene = Scene::new(&[8, 8])
            .group(
                "g",
                &json!({"minMember": 3, "topology": {"required": "rack"}}),
                &json!({}),
            )
            .with(members.map(|member| member.priority(priority)))
            .with([pod("a").cpus(8).on("n0"), pod("b").on("n1")]);
        let (mut waiting, scene) = (scene.wait("g").unwrap(), scene.without("a"));
        assert!(
            (0..3).all(|_| !scene.wakes(&mut waiting, "n0")),
            "{priority} {launcher}"
        );
    }
}

proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig::with_cases(150))]

    #[test]
    fn a_gang_that_freed_room_does_not_wake_could_not_have_used_it(
        running in proptest::collection::vec((0..3_usize, 1..=3_u32, 0..3_i32), 6..12),
        members in proptest::collection::vec(2..=3_u32, 1..6),
        (spare, priority, in_one_rack) in (0..2_usize, 0..3_i32, proptest::bool::ANY),
    ) {
        let spec = json!({"minMember": (members.len() - spare).max(1), "topology": {"required": in_one_rack.then_some("rack")}});
        let others = running.iter().enumerate().map(|(at, &(node, cpus, priority))| pod(&format!("r{at}")).cpus(cpus).priority(priority).on(&format!("n{node}")));
        let members = members.iter().enumerate().map(|(at, &cpus)| pod(&format!("g{at}")).cpus(cpus).priority(priority));
        let mut scene = Scene::new(&[6, 6, 6]).group("g", &spec, &json!({})).with(others).with(members);
        let Some(mut waiting) = scene.wait("g") else { return Ok(()) };
        for (at, (node, ..)) in running.iter().enumerate() {
            scene = scene.without(&format!("r{at}"));
            if scene.wakes(&mut waiting, &format!("n{node}")) {
                let Some(again) = scene.wait("g") else { break };
                waiting = again;
            } else {
                proptest::prop_assert_eq!(scene.write("g", 0), NOTHING);
            }
        }
    }

    #[test]
    fn a_plan_on_the_rankings_is_the_plan_on_every_node(
        cpus in proptest::collection::vec(1..=8_u32, 40),
        gangs in proptest::collection::vec((1..=3_u32, 1..=5_u32, proptest::bool::ANY, 0..12_usize), 12),
    ) {
        let mut scene = Scene::new(&cpus);
        for (name, (each, size, in_one_rack, leaver)) in ('a'..).zip(gangs) {
            let spec = json!({"minMember": size, "topology": {"required": in_one_rack.then_some("rack")}});
            let members = (0..size).map(|rank| pod(&format!("{name}{rank}")).cpus(each));
            scene = scene.group(&name.to_string(), &spec, &json!({})).with(members).without(&format!("{}0", ('a'..name).nth(leaver).unwrap_or('z')));
            let id = scene.id(&name.to_string());
            let (census, index) = (scene.0.census(&id), &scene.0);
            let spec = index.spec(&id, &census).unwrap();
            let problem = Problem::new(index, &census, &spec, None).unwrap();
            proptest::prop_assert_eq!(problem.plan_now().seats, problem.plan(&super::super::problem::Absent::new(), &Tolls::new()).seats);
            scene.turn(&name.to_string(), 0);
        }
    }
}

#[test]
fn a_start_that_is_dated_in_the_future_has_no_more_time_for_that() {
    let forged = pod("g1").on("n0").set(
        "metadata.annotations",
        json!({"oarlock.dev/attempt": "x,2999-01-01T00:00:00Z,2"}),
    );
    assert_eq!(
        Scene::new(&[1])
            .gang("g", 2)
            .with([forged, pod("g2")])
            .write("g", 0),
        "roll back g1"
    );
}

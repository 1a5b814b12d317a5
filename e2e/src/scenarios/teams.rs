//! Queues, with real Jobs. A Queue changes the rules for a whole cluster, so each scenario has its own.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{GPU, Pod, SHARED, is_invalid, ours, pod, same};
use super::steps::{gpu_pod, is_terminating, name_of};
use super::{Test, scenarios};
use crate::bench::trace::{Job, Policy, Trace};
use crate::rig::kube::{Kind, condition, contains, sum, text};
use crate::rig::simulated::{Simulated, scrape};
use crate::rig::until;

scenarios! { Simulated:
    a_team_takes_its_guarantee_back_from_a_job_that_keeps_its_place,
    limits_hold_for_shares_and_for_other_schedulers_pods,
    a_gang_waits_with_the_cause_while_its_queue_is_missing_closed_or_broken,
    a_reservation_is_backfilled_and_foretold_across_a_restart,
    consolidation_moves_a_job_to_make_room,
    the_replay_of_a_trace_shows_the_guarantee_kept,
}

const QUEUE: &str = "oarlock.dev/queue";
const MAX_RUN: &str = "oarlock.dev/max-run-seconds";

impl Test<'_, Simulated> {
    /// A Queue that every namespace may use, with one entry for GPUs.
    pub fn add_queue(&self, name: &str, mut entry: Value) -> Result<()> {
        entry["resource"] = json!(GPU);
        let spec = json!({"namespaceSelector": {}, "quota": [entry]});
        self.kube.create(Kind::Queue, &ours("Queue", name, &spec))
    }

    /// A gang that an eviction does not count against. Its queue is its name's first letter.
    fn add_job(&self, pod: Pod, pods: usize) -> Result<()> {
        let queue = name_of(&pod.0)[..1].to_owned();
        let mut job = pod.label(QUEUE, &queue).min_member("all").job(pods, pods);
        let rule = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
        job["spec"]["podFailurePolicy"] = json!({"rules": [rule]});
        job["spec"]["podReplacementPolicy"] = json!("Failed");
        self.add_workload(Kind::Job, job)
    }

    fn expect_gang_of(&self, job: &str, pattern: &Value) -> Result<Value> {
        until(&format!("the gang of {job} to match {pattern}"), || {
            let mut gangs = self.kube.list(Kind::Gang)?;
            gangs.retain(|gang| name_of(gang).starts_with(&format!("{job}-")));
            ensure!(
                gangs.len() == 1 && contains(&gangs[0], pattern),
                "it is {gangs:?}"
            );
            Ok(gangs.remove(0))
        })
    }

    fn pods_of(&self, job: &str) -> Result<Vec<Value>> {
        let mut pods = self.kube.list(Kind::Pod)?;
        pods.retain(|pod| pod["metadata"]["labels"]["job-name"] == job);
        Ok(pods)
    }

    /// Waits for the Job's Bindings, and does what a kubelet would.
    fn expect_start(&self, job: &str) -> Result<()> {
        self.expect_gang_of(job, &condition("Scheduled", true, "Bound", ""))?;
        self.pods_of(job)?
            .iter()
            .try_for_each(|pod| self.set_phase(name_of(pod), "Running"))
    }

    /// Waits until just this Job's pods are terminating, all of them, and stops them as a kubelet would.
    fn expect_eviction(&self, job: &str) -> Result<Vec<Value>> {
        let pods = until(&format!("the eviction of {job}"), || {
            let pods = self.pods_of(job)?;
            ensure!(!pods.is_empty() && pods.iter().all(is_terminating));
            Ok(pods)
        })?;
        same(self.terminating()?.len(), pods.len())?;
        self.stop(&pods, "Failed").map(|()| pods)
    }

    fn stop(&self, pods: &[Value], phase: &str) -> Result<()> {
        for pod in pods {
            self.set_phase(name_of(pod), phase)?;
        }
        let mut going = pods.iter().filter(|pod| is_terminating(pod));
        going.try_for_each(|pod| self.kube.force_delete(name_of(pod)))
    }

    fn finish(&self, job: &str) -> Result<()> {
        self.stop(&self.pods_of(job)?, "Succeeded")
    }

    fn expect_used(&self, queue: &str, quota: &Value) -> Result<()> {
        let pattern = json!({"status": {"quota": [quota]}});
        self.kube.expect(Kind::Queue, queue, &pattern).map(drop)
    }
}

fn a_team_takes_its_guarantee_back_from_a_job_that_keeps_its_place(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let (kube, operator) = (&test.kube, test.cluster.operator()?);
        for name in ["a", "b"] {
            test.add_plain_node(name, "r", 4)?;
            test.add_queue(name, json!({"guaranteed": 4}))?;
        }
        let slow = gpu_pod("a-old", 4).spec("terminationGracePeriodSeconds", json!(900));
        test.add_job(slow, 2)?;
        test.expect_start("a-old")?;
        test.add_job(gpu_pod("a-new", 4), 2)?;
        test.expect_gang_of("a-new", &json!({"status": {"queue": "a", "position": 1}}))?;
        test.expect_used("a", &json!({"used": 8, "borrowed": 4, "waiting": 8}))?;
        let table = kube.kubectl(&["get", "oq"])?;
        ensure!(table.contains("8/4 nvidia.com/gpu") && table.contains("0/4 nvidia.com/gpu"), "{table}");

        test.add_job(gpu_pod("b-due", 4), 1)?;
        test.expect_gang_of("b-due", &condition("Scheduled", false, "Preempting", ""))?;
        for pod in test.expect_eviction("a-old")? {
            same(&pod["metadata"]["deletionGracePeriodSeconds"], &json!(900))?;
        }
        test.expect_start("b-due")?;
        kube.expect_event("a-old", "Preempted", "whose queue takes back its guarantee")?;
        test.expect_gang_of("a-old", &json!({"status": {"position": 1}}))?;
        let behind = test.expect_gang_of("a-new", &json!({"status": {"position": 2}}))?;

        let shown = until("the queues", || kube.oarlock("queues", "")?.expect(0, &["GUARANTEED", "/b-due-", "WAITING, IN ORDER", "/a-old-"]))?;
        ensure!(shown.stdout.find("/a-old-") < shown.stdout.find("/a-new-"), "{}", shown.stdout);
        let only_b: Value = serde_json::from_str(&kube.oarlock("queues b -o json", "")?.stdout)?;
        same(only_b["queues"].as_array().map(Vec::len), Some(1))?;
        let expected = json!({"name": "b", "quota": [{"used": 4.0, "guaranteed": 4.0}], "running": [{"gpus": 4.0, "pods": 1}]});
        ensure!(contains(&only_b["queues"][0], &expected), "{only_b}");
        kube.oarlock("queues c", "")?.expect(2, &["there is no Queue c"])?;
        let explain = format!("explain -n {} {}", kube.namespace, name_of(&behind));
        kube.oarlock(&explain, "")?.expect(0, &["number 2 in the Queue a", "/a-old-", "have to borrow"])?;
        until("the metrics", || {
            let page = scrape(operator.address, "metrics")?;
            let of = |name, part| sum(&page, &format!("oarlock_{name}"), &[part]);
            ensure!(of("queue_gpu_seconds_total", "queue=\"a\"") > 0.0);
            ensure!(of("queue_oldest_wait_seconds", "queue=\"a\"") > 0.0);
            let found = [of("queue_used", "queue=\"b\""), of("queue_waiting", "queue=\"a\""), of("evictions_total", "reclaim")];
            same(found, [4.0, 16.0, 2.0])
        })?;

        test.finish("b-due")?;
        test.expect_start("a-old")
    })
}

fn limits_hold_for_shares_and_for_other_schedulers_pods(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let (kube, _operator, node) = (&test.kube, test.cluster.operator()?, test.node("n", None)?);
        let rule = json!({"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 10, "maxPerContainer": 10});
        test.share_on(node.name(), &json!([rule]))?;
        node.expect_allocatable(SHARED, 20)?;
        // It has the namespace's name, so it needs no selector and the pods need no label.
        let spec = json!({"quota": [{"resource": GPU, "limit": 2}]});
        kube.create(Kind::Queue, &ours("Queue", &kube.namespace, &spec))?;
        test.add(gpu_pod("foreign", 1).by_default_scheduler())?;
        test.expect_used(&kube.namespace, &json!({"used": 1}))?;
        let small = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod("p", &json!({SHARED: 3})).0["spec"]});
        let capacity = kube.oarlock(&format!("capacity -n {} -f - -o json", kube.namespace), &small.to_string())?;
        capacity.expect(0, &["\"copies\": 3,", "has a limit of 2"])?;

        test.add(pod("first", &json!({SHARED: 6})))?;
        test.expect_phase("first", "Running")?;
        test.add(pod("second", &json!({SHARED: 6})))?;
        test.expect_waiting("second", "QueueLimitReached", "has a limit of 2 nvidia.com/gpu")?;
        test.expect_used(&kube.namespace, &json!({"used": "1600m", "waiting": "600m"}))?;
        kube.oarlock(&format!("explain -n {} second", kube.namespace), "")?
            .expect(0, &["uses 1.6 of its limit of 2 nvidia.com/gpu, and the gang needs 0.6", "new nodes would not help"])?;
        test.remove("foreign")?;
        test.expect_phase("second", "Running").map(drop)
    })
}

fn a_gang_waits_with_the_cause_while_its_queue_is_missing_closed_or_broken(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let (kube, _operator) = (&test.kube, test.cluster.operator()?);
        test.add_plain_node("n", "r", 4)?;
        test.add_gang(
            "g",
            &json!({"minMember": 1, "queue": "team", "maxRunSeconds": 60}),
        )?;
        test.add(gpu_pod("p", 1).gang("g"))?;
        test.expect_waiting("p", "QueueMissing", "the Queue team does not exist")?;
        kube.oarlock("queues", "")?.expect(
            0,
            &[
                "There are no Queues",
                "/g waits: the Queue team does not exist",
            ],
        )?;

        let spec = json!({"parent": "lab", "namespaceSelector": {"matchLabels": {"team": "yes"}}});
        kube.create(Kind::Queue, &ours("Queue", "team", &spec))?;
        kube.expect(
            Kind::Queue,
            "team",
            &condition("Ready", false, "ParentMissing", "lab"),
        )?;
        test.expect_waiting("p", "QueueNotReady", "does not exist")?;
        kube.create(
            Kind::Queue,
            &ours("Queue", "lab", &json!({"parent": "team"})),
        )?;
        kube.expect(
            Kind::Queue,
            "team",
            &condition("Ready", false, "ParentCycle", ""),
        )?;
        test.add_queue("other", json!({"guaranteed": "4500m"}))?;
        kube.expect(
            Kind::Queue,
            "other",
            &condition(
                "Ready",
                false,
                "Overcommitted",
                "4.5 nvidia.com/gpu, but the cluster has 4",
            ),
        )?;
        test.add(gpu_pod("bystander", 1).label(QUEUE, "other"))?;
        test.node_of("bystander")?;
        kube.oarlock("queues", "")?
            .expect(0, &["The Queue lab is not ready. ParentCycle"])?;

        kube.patch(Kind::Queue, "lab", &json!({"spec": {"parent": null}}))?;
        test.expect_waiting("p", "QueueClosed", "does not select the namespace")?;
        kube.patch(
            Kind::Namespace,
            &kube.namespace,
            &json!({"metadata": {"labels": {"team": "yes"}}}),
        )?;
        test.node_of("p")?;
        kube.expect(Kind::Queue, "lab", &json!({"status": {"running": 1}}))?;

        for bad in ["lots", "-2"] {
            let result = test.add_queue("bad", json!({"limit": bad}));
            ensure!(is_invalid(&result), "the limit {bad} gave {result:?}");
        }
        test.add_queue("bad", json!({"limit": -1}))?;
        let invalid = condition("Ready", false, "InvalidQueue", "-1");
        kube.expect(Kind::Queue, "bad", &invalid).map(drop)
    })
}

fn a_reservation_is_backfilled_and_foretold_across_a_restart(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let flags = ["--reserve-after-seconds=0"];
        let operator = test.cluster.operator_with(&flags)?;
        for name in ["a", "b"] {
            test.add_plain_node(name, "r", 4)?;
            test.add_queue(name, json!({}))?;
        }
        test.add_job(gpu_pod("a-first", 3).spec("activeDeadlineSeconds", json!(7200)), 2)?;
        test.expect_start("a-first")?;
        test.add_job(gpu_pod("b-large", 4).annotation(MAX_RUN, "60"), 2)?;
        let reserved = json!({"spec": {"maxRunSeconds": 60}, "status": {"reservation": {"nodeCount": 2}, "expectedStart": "~"}});
        let large = test.expect_gang_of("b-large", &reserved)?;
        let time = |value: &Value| text(value).parse::<k8s_openapi::jiff::Timestamp>();
        let bound_at = time(&test.pods_of("a-first")?[0]["status"]["conditions"][0]["lastTransitionTime"])?;
        let after = time(&large["status"]["expectedStart"])?.duration_since(bound_at).as_secs();
        ensure!((7200..=7201).contains(&after), "it is expected {after} s after the first");

        test.add_job(gpu_pod("a-filler", 1), 1)?;
        test.expect_start("a-filler")?;
        operator.process.terminate()?;
        let _operator = test.cluster.operator_with(&flags)?;
        test.finish("a-first")?;
        test.expect_eviction("a-filler")?;
        test.expect_start("b-large")?;
        test.kube.expect_event("a-filler", "Preempted", "was waiting before it started")
    })
}

fn consolidation_moves_a_job_to_make_room(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let _operator = test.cluster.operator_with(&["--consolidation=true"])?;
        test.add_queue("a", json!({"guaranteed": 8}))?;
        let first = test.add_plain_node("first", "r", 4)?;
        test.add_job(gpu_pod("a-free", 2), 1)?;
        test.expect_start("a-free")?;
        let second = test.add_plain_node("second", "r", 4)?;
        test.add_job(gpu_pod("a-fixed", 2).on(&second), 1)?;
        test.expect_start("a-fixed")?;

        test.add(gpu_pod("whole", 4).label(QUEUE, "a"))?;
        test.expect_eviction("a-free")?;
        same(test.node_of("whole")?, first)?;
        until("the Job to move", || {
            same(
                text(&test.pods_of("a-free")?.pop().unwrap_or_default()["spec"]["nodeName"]),
                second.as_str(),
            )
        })
    })
}

/// One tenant fills both nodes for a day, and an hour later the other asks for its own.
fn the_replay_of_a_trace_shows_the_guarantee_kept(_: &Test<Simulated>) -> Result<()> {
    let job = |submit_s, duration_s, tenant: &str| Job {
        submit_s,
        duration_s,
        gpus: 8,
        tenant: tenant.into(),
    };
    let trace = Trace {
        jobs: vec![
            job(0, 86_400, "a"),
            job(0, 86_400, "a"),
            job(3660, 600, "b"),
        ],
        quotas: [("a".into(), 8), ("b".into(), 8)].into(),
    };
    let (alone, shared) = (
        trace.score(Policy::Partitions)?,
        trace.score(Policy::EasyBackfill)?,
    );
    same(
        (alone.mean_wait, shared.p99_start_in_quota),
        (480.0, 1379.0),
    )?;
    same(shared.tenants_worse_off(&alone), 1)?;
    let own = trace.score(Policy::Oarlock(Some(3)))?;
    // The victim loses a minute of work, waits for ten, and needs one to restart.
    same((own.mean_wait, own.p99_start_in_quota), (4.0, 0.0))?;
    same(own.tenants_worse_off(&alone), 0)
}

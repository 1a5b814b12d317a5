//! The command line as a team member has it: by the names of workloads, and with the rights of one namespace.

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::{GPU, pod, typed};
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::kube::{Kind, Kube};
use crate::rig::real::SYSTEM;
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    explain_takes_a_workloads_name_and_tells_queued_from_never,
    one_namespaces_rights_give_what_is_published_and_the_role_gives_all,
    a_gpu_that_is_unhealthy_or_whose_plugin_is_away_is_no_bound,
    capacity_names_the_rule_that_limits_it,
    status_says_when_no_operator_leads,
}

impl Test<'_, Simulated> {
    /// Runs the command until it prints all the parts.
    fn expect_said(&self, user: &Kube, words: &str, parts: &[&str]) -> Result<String> {
        let words = format!("{words} -n {}", self.kube.namespace);
        until(&words, || {
            Ok(user.oarlock(&words, "")?.expect(0, parts)?.stdout)
        })
    }

    /// A user with the role `view` in the test's namespace. Returns the account's full name too.
    pub fn viewer(&self) -> Result<(Kube, String)> {
        let name = &self.kube.namespace;
        let account = format!("--serviceaccount={SYSTEM}:{name}");
        self.kube
            .in_namespace(SYSTEM)
            .kubectl(&["create", "serviceaccount", name])?;
        self.kube.kubectl(&[
            "create",
            "rolebinding",
            "view",
            "--clusterrole=view",
            &account,
        ])?;
        Ok((
            Kube::connect(&self.cluster.control.kubeconfig_of(name, None)?)?,
            account,
        ))
    }

    pub fn grant_fleet_view(&self, account: &str) -> Result<()> {
        let role = "--clusterrole=oarlock-fleet-view";
        self.kube
            .kubectl(&[
                "create",
                "clusterrolebinding",
                &self.kube.namespace,
                role,
                account,
            ])
            .map(drop)
    }

    /// Two racks of one node with four GPUs. One Job has three of each node's, and another waits for two of each.
    fn crowd(&self) -> Result<()> {
        self.add_plain_node("a", "r1", 4)?;
        self.add_plain_node("b", "r2", 4)?;
        self.add_workload(Kind::Job, gpu_pod("first", 3).min_member("all").job(2, 2))?;
        self.expect_all_bound(2)?;
        self.add_workload(Kind::Job, gpu_pod("train", 2).min_member("all").job(2, 2))
    }
}

fn explain_takes_a_workloads_name_and_tells_queued_from_never(
    test: &Test<Simulated>,
) -> Result<()> {
    test.crowd()?;
    test.add_workload(Kind::Deployment, gpu_pod("web", 8).deployment(2))?;
    test.add_workload(Kind::Job, gpu_pod("many", 4).min_member("all").job(3, 3))?;
    let in_one_rack = gpu_pod("racked", 4)
        .min_member("all")
        .annotation("oarlock.dev/topology-required", "rack");
    test.add_workload(Kind::Job, in_one_rack.job(2, 2))?;
    let queued: &[&str] = &["is queued", "the end of"];
    let cases: [(&str, &[&str]); 7] = [
        ("job/train", queued),
        ("jobs.batch/train", queued),
        ("train", queued),
        ("first", &["does not wait"]),
        (
            "deploy/web",
            &[
                "can never fit",
                "has 4 nvidia.com/gpu, and a pod asks for 8",
                "has 1 more",
            ],
        ),
        (
            "many",
            &[
                "can never fit",
                "hold 2 such pods when they are empty, and the gang needs 3",
            ],
        ),
        (
            "racked",
            &[
                "can never fit",
                "holds 1 such pod when it is empty, and the gang needs 2",
            ],
        ),
    ];
    for (target, parts) in cases {
        let said = test.expect_said(&test.kube, &format!("explain {target}"), parts)?;
        let waits_in_vain =
            said.contains("never") && (said.contains("the end of") || said.contains("wait for"));
        ensure!(!waits_in_vain, "the advice contradicts itself: {said}");
    }
    let missing = test.kube.oarlock(
        &format!("explain jobset/train -n {}", test.kube.namespace),
        "",
    )?;
    missing
        .expect(2, &["jobset/train has no pods in namespace"])
        .map(drop)
}

fn one_namespaces_rights_give_what_is_published_and_the_role_gives_all(
    test: &Test<Simulated>,
) -> Result<()> {
    let queue = &test.kube.namespace;
    test.add_queue(queue, json!({"guaranteed": 6}))?;
    let told = (|| {
        test.crowd()?;
        test.add(gpu_pod("huge", 5))?;
        let (user, account) = test.viewer()?;
        let cases: [(&str, &[&str]); 4] = [
            (
                "explain job/train",
                &["/train-", "too little free nvidia.com/gpu"],
            ),
            (
                "explain huge",
                &[
                    "/huge can never fit",
                    "has 4 nvidia.com/gpu",
                    "ask for less",
                ],
            ),
            ("status", &["/train-", "/huge"]),
            ("queues", &[queue, "/first-", "/train-"]),
        ];
        for (words, parts) in cases {
            let unseen = ["This leaves out the nodes", "oarlock-fleet-view"];
            test.expect_said(&user, words, &[parts, &unseen].concat())?;
        }
        user.oarlock("status --exit-code", "")?
            .expect(2, &["a permission is missing"])?;
        test.grant_fleet_view(&account)?;
        for (words, parts) in cases {
            until("the full view", || {
                let said = test.expect_said(&user, words, &parts[..1])?;
                ensure!(!said.contains("leaves out"), "{words} said: {said}");
                Ok(())
            })?;
        }
        test.expect_said(&user, "status", &[&test.node_name("a")])
            .map(drop)
    })();
    test.kube.delete(Kind::Queue, queue).and(told)
}

fn a_gpu_that_is_unhealthy_or_whose_plugin_is_away_is_no_bound(
    test: &Test<Simulated>,
) -> Result<()> {
    let node = test.add_plain_node("a", "r1", 4)?;
    test.add(gpu_pod("p", 8))?;
    for (capacity, allocatable, answer) in [
        ("8", "7", "/p waits"),
        ("7", "7", "/p can never fit"),
        ("0", "0", "/p waits"),
    ] {
        let status =
            json!({"status": {"capacity": {GPU: capacity}, "allocatable": {GPU: allocatable}}});
        test.kube
            .patch(Kind::Node, &format!("{node}/status"), &status)?;
        test.expect_said(&test.kube, "explain p", &[answer])?;
    }
    Ok(())
}

fn capacity_names_the_rule_that_limits_it(test: &Test<Simulated>) -> Result<()> {
    let node = test.add_plain_node("a", "r1", 4)?;
    let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
        {"labelSelector": {"matchLabels": {"app": "p"}}, "topologyKey": "kubernetes.io/hostname"},
    ]}});
    let one = || pod("p", &json!({GPU: 1})).on(&node);
    let manifest = |object, version, kind| typed(object, version, kind).to_string();
    for (file, limit) in [
        (manifest(one().0, "v1", "Pod"), GPU),
        (
            manifest(
                one().label("app", "p").spec("affinity", apart).0,
                "v1",
                "Pod",
            ),
            "anti-affinity",
        ),
        (
            manifest(one().min_member("all").job(3, 3), "batch/v1", "Job"),
            "too little for a whole copy",
        ),
    ] {
        let words = format!("capacity -f - -n {}", test.kube.namespace);
        let said = until(limit, || {
            test.kube
                .oarlock(&words, &file)?
                .expect(0, &["MORE PODS", "WHAT STOPS THE NEXT", limit])
        })?;
        ensure!(!said.stdout.contains("USAGE"), "{}", said.stdout);
    }
    Ok(())
}

fn status_says_when_no_operator_leads(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let status = || test.kube.oarlock("status --exit-code", "");
        status()?.expect(1, &["No operator leads"])?;
        let operator = test.cluster.operator()?;
        until("a leader", || status()?.expect(0, &[]))?;
        operator.process.terminate()?;
        until("no leader", || status()?.expect(1, &["No operator leads"])).map(drop)
    })
}

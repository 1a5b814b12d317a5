//! The command line as a team member has it: by the names of workloads, and with the rights of one namespace.

use anyhow::{Result, ensure};
use rustix::process::Signal;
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
    a_gang_beyond_its_queues_limit_or_its_nodes_is_not_told_to_wait,
    explain_does_not_mix_what_has_passed_or_will_pass_with_never,
    a_pod_whose_binding_is_refused_is_not_called_queued,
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
    let of_a_set = gpu_pod("set-workers-0", 2).label("jobset.sigs.k8s.io/jobset-name", "set");
    test.add_workload(Kind::Job, of_a_set.job(1, 1))?;
    let queued: &[&str] = &["is queued", "the end of"];
    let cases: [(&str, &[&str]); 8] = [
        ("jobset/set", &["/set-workers-0-", "is queued"]),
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
    test.crowd()?;
    test.add(gpu_pod("huge", 5))?;
    let (user, account) = test.viewer()?;
    let cases: [(&str, &[&str]); 4] = [
        (
            "explain job/train",
            &[
                "/train-",
                "too little free nvidia.com/gpu",
                "the operator's Lease",
            ],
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
        (
            "queues",
            &[queue, "/first-", "/train-", "the pods that are in no gang"],
        ),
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
    let manifest = typed(gpu_pod("p", 1).0, "v1", "Pod").to_string();
    user.oarlock("capacity -f -", &manifest)?
        .expect(0, &["MORE PODS"])?;
    let node = test.node_name("a");
    for words in ["status", &format!("idlest {node}")] {
        test.expect_said(&user, words, &[&node])?;
    }
    Ok(())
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

fn a_gang_beyond_its_queues_limit_or_its_nodes_is_not_told_to_wait(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let (_operator, (user, _)) = (test.cluster.operator()?, test.viewer()?);
        test.add_plain_node("a", "r1", 4)?;
        test.add_plain_node("b", "r1", 4)?;
        test.add_queue(&test.kube.namespace, json!({"guaranteed": 2, "limit": 5}))?;
        test.run_pods(&[gpu_pod("runs", 3)])?;
        test.add_workload(Kind::Job, gpu_pod("many", 3).min_member("all").job(2, 2))?;
        test.add(gpu_pod("pinned", 3).annotation("oarlock.dev/preemptible", "false"))?;
        test.add(gpu_pod("wide", 5))?;
        let limit = "has a limit of 5 nvidia.com/gpu, and the gang needs 6";
        let guarantee = "is guaranteed 2 nvidia.com/gpu, and the gang needs 3";
        for (who, target, bound, advice) in [
            (&test.kube, "many", limit, "a higher limit"),
            (&user, "many", limit, "a higher limit"),
            (&test.kube, "pinned", guarantee, "a higher guarantee"),
            (&user, "pinned", guarantee, "a higher guarantee"),
            (
                &test.kube,
                "wide",
                "a pod asks for 5\nA limit binds",
                "larger or more nodes",
            ),
        ] {
            let parts = ["can never fit", bound, advice];
            let said = test.expect_said(who, &format!("explain {target}"), &parts)?;
            for futile in ["less use of it", "new nodes would not help", "the end of"] {
                ensure!(!said.contains(futile), "{target}: {said}");
            }
        }
        Ok(())
    })
}

fn explain_does_not_mix_what_has_passed_or_will_pass_with_never(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let (operator, mut node) = (test.cluster.operator()?, test.node("n", None)?);
        test.add(gpu_pod("huge", 8))?;
        test.expect_waiting("huge", "Unschedulable", "can never fit")?;

        node.signal_agent(Signal::STOP)?;
        let gpu = node.machine.gpu(0);
        test.kube
            .annotate_node(node.name(), "oarlock.dev/cordoned-devices", Some(gpu))?;
        node.expect(&json!({"spec": {"cordoned": [gpu]}}))?;
        test.add(gpu_pod("small", 1))?;
        let expect_to_pass = |advice| {
            let said = test.expect_said(&test.kube, "explain small", &[advice])?;
            ensure!(!said.contains("must change"), "{said}");
            Ok(())
        };
        expect_to_pass("wait a moment")?;
        node.agent = None;
        expect_to_pass("that their device plugin runs")?;

        // The operator's last word is out of date.
        operator.process.terminate()?;
        test.add_plain_node("large", "r1", 8)?;
        let said = test.expect_said(&test.kube, "explain huge", &["is queued"])?;
        ensure!(!said.contains("never"), "{said}");
        Ok(())
    })
}

fn a_pod_whose_binding_is_refused_is_not_called_queued(test: &Test<Simulated>) -> Result<()> {
    test.add_plain_node("n", "r1", 1)?;
    test.refuse_bindings()?;
    test.add(gpu_pod("refused", 1))?;
    let parts = ["waits (BindFailed)", "not today", "admission rule"];
    test.expect_said(&test.kube, "explain refused", &parts)
        .map(drop)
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

//! Installing in each way, upgrading, and removing it all again, on real kubelets.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, IMEX_DAEMON, MPS_DAEMON, SHARED, pod, same};
use super::real_path::{expect_untouched, train_job};
use super::{Test, scenarios};
use crate::manifests;
use crate::rig::kube::{Kind, Kube, contains};
use crate::rig::process::run;
use crate::rig::real::{Real, SYSTEM};
use crate::rig::{source, throughout, tools, until};

scenarios! { Real:
    a_keeper_is_upgraded_only_once_its_daemons_are_idle,
    each_way_of_installing_runs_a_gang_and_leaves_nothing_behind,
}

fn a_keeper_is_upgraded_only_once_its_daemons_are_idle(test: &Test<Real>) -> Result<()> {
    let ([busy, idle], system) = (&test.cluster.nodes, test.kube.in_namespace(SYSTEM));
    test.share(
        &json!({}),
        &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 2}]),
    )?;
    test.add(&pod("user", &json!({SHARED: 1, CHANNEL: 1})).on(busy.name()))?;
    test.add(&pod("whole", &json!({GPU: 1})).on(idle.name()))?;
    ["user", "whole"]
        .into_iter()
        .try_for_each(|pod| test.expect_phase(pod, "Running").map(drop))?;
    let name = |node, component| until("a ready pod", || test.cluster.system_pod(node, component));
    let daemons = || anyhow::Ok([busy.pids(MPS_DAEMON)?, busy.pids(IMEX_DAEMON)?]);
    let (old, old_idle, old_agent, before) = (
        name(busy, "keeper")?,
        name(idle, "keeper")?,
        name(busy, "agent")?,
        daemons()?,
    );

    test.cluster
        .set_settings(&json!({"OARLOCK_LOG_FORMAT": "json"}))?;
    system.kubectl(&["rollout", "restart", "deployment/oarlock-operator"])?;
    system.expect_gone(Kind::Pod, &old_idle)?;
    system.expect_gone(Kind::Pod, &old_agent)?;
    system.expect(
        Kind::Pod,
        &old,
        &json!({"metadata": {"annotations": {"oarlock.dev/upgrade": "pending"}}}),
    )?;
    test.kube
        .oarlock("status", "")?
        .expect(0, &["keeper upgrade pending"])?;
    test.cluster.expect_serving()?;
    ensure!(
        system
            .logs(&name(idle, "keeper")?, "keeper")?
            .starts_with('{'),
        "the new keeper does not log JSON"
    );
    throughout(Duration::from_secs(3), "the daemons in use to stay", || {
        same(&daemons()?, &before)
    })?;
    ["user", "whole"]
        .into_iter()
        .try_for_each(|pod| test.expect_undisturbed(pod))?;

    test.remove("user")?;
    system.expect_gone(Kind::Pod, &old)?;
    test.add(&pod("next", &json!({SHARED: 1})).on(busy.name()))?;
    test.expect_phase("next", "Running").map(drop)
}

/// Runs a gang to its end, and leaves another running with a daemon of each kind on each node.
fn put_to_work(test: &Test<Real>) -> Result<()> {
    test.kube.apply(&train_job()?.to_string())?;
    test.kube.expect(
        Kind::Job,
        "train",
        &json!({"status": {"succeeded": 2, "failed": null}}),
    )?;
    test.share(
        &json!({}),
        &json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": 2}]),
    )?;
    for node in &test.cluster.nodes {
        test.add(
            &pod(node.name(), &json!({SHARED: 1, CHANNEL: 1}))
                .on(node.name())
                .gang("pair")
                .annotation("oarlock.dev/min-member", "2"),
        )?;
    }
    for node in &test.cluster.nodes {
        test.expect_phase(node.name(), "Running")?;
        until("the daemons", || {
            same(
                (node.pids(MPS_DAEMON)?.len(), node.pids(IMEX_DAEMON)?.len()),
                (2, 1),
            )
        })?;
        ensure!(
            !node.shell("cat /etc/hosts")?.contains("oarlock-"),
            "the domain's names are in the host's own /etc/hosts"
        );
    }
    Ok(())
}

fn expect_nothing_left(test: &Test<Real>) -> Result<()> {
    let kube = test.cluster.kube();
    test.kube
        .kubectl(&["delete", "jobs,pods", "--all", "--timeout=60s"])?;
    until("Oarlock's objects to go", || {
        let left = kube.kubectl(&[
            "get",
            "crds,clusterroles,clusterrolebindings,validatingadmissionpolicies,namespaces",
            "-o",
            "name",
        ])?;
        same(left.lines().find(|name| name.contains("oarlock")), None)
    })?;
    for node in &test.cluster.nodes {
        expect_untouched(node)?;
        same(node.pids("oarlock")?.len(), 0)?;
        same(
            node.shell("grep -c /var/lib/oarlock/ /proc/mounts || true")?
                .trim(),
            "0",
        )?;
        let metadata = kube.get(Kind::Node, node.name())?["metadata"].take();
        let marks = [&metadata["labels"], &metadata["annotations"]]
            .map(Value::to_string)
            .concat()
            .replace("oarlock.dev/agent", "");
        ensure!(
            !["nvidia", "habana", "oarlock"]
                .iter()
                .any(|name| marks.contains(name)),
            "{} is still marked: {marks}",
            node.name()
        );
    }
    Ok(())
}

/// Asks what OpenShift asks before it admits a pod: only the accounts of privileged pods may use that SCC.
fn expect_privileged_accounts(kube: &Kube, namespace: &str) -> Result<()> {
    let pods = kube.in_namespace(namespace).list(Kind::Pod)?;
    ensure!(pods.len() >= 5, "{namespace} has only {} pods", pods.len());
    for pod in pods {
        let account = pod["spec"]["serviceAccountName"]
            .as_str()
            .unwrap_or_default();
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{namespace}:{account}"),
            "resourceAttributes": {
                "namespace": namespace, "verb": "use", "name": "privileged",
                "group": "security.openshift.io", "resource": "securitycontextconstraints",
            },
        }});
        let answer = kube.send(
            "POST",
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            Some(&review),
        )?;
        let answer: Value = serde_json::from_str(&answer)?;
        let is_privileged = pod["spec"]["containers"][0]["securityContext"]["privileged"] == true;
        same(
            (account, answer["status"]["allowed"] == true),
            (account, is_privileged),
        )?;
    }
    Ok(())
}

fn privileged_namespace(kube: &Kube, name: &str) -> Result<()> {
    kube.create(
        Kind::Namespace,
        &json!({"metadata": {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}),
    )
}

/// One after the other, since each needs the cluster without the last.
fn each_way_of_installing_runs_a_gang_and_leaves_nothing_behind(test: &Test<Real>) -> Result<()> {
    let (kube, path) = (test.cluster.kube(), |folder| {
        source(folder).display().to_string()
    });
    let critical =
        pod("critical", &json!({})).spec("priorityClassName", json!("system-node-critical"));
    ensure!(
        test.add(&critical)
            .is_err_and(|error| format!("{error:#}").contains("insufficient quota")),
        "this API server does not ask for a quota, as GKE's does"
    );
    put_to_work(test)?;
    expect_privileged_accounts(kube, SYSTEM)?;
    kube.oarlock("uninstall -n elsewhere", "")?
        .expect(2, &["pass -n oarlock-system"])?;
    kube.oarlock("uninstall", "")?
        .expect(0, &["2 nodes put back", "/node-1"])?;
    kube.kubectl(&["delete", "-k", &path("config/default"), "--timeout=120s"])?;
    expect_nothing_left(test)?;

    through_helm(test)?;
    kube.kubectl(&["delete", "-f", &path("config/chart/crds"), "--timeout=60s"])?;
    kube.delete(Kind::Namespace, "gpus")?;
    expect_nothing_left(test)?;

    through_olm(test)?;
    expect_nothing_left(test)?;
    test.cluster.install()
}

fn through_helm(test: &Test<Real>) -> Result<()> {
    let kube = test.cluster.kube();
    let helm = |args: &[&str]| {
        let mut command = Command::new(tools::HELM.main()?);
        run(command
            .args(args)
            .arg("--namespace=gpus")
            .env("KUBECONFIG", &kube.kubeconfig)
            .env("HOME", &test.cluster.control.dir))
    };
    privileged_namespace(kube, "gpus")?;
    let values = "--set=settings.OARLOCK_SYSFS_ROOT=/host/usr/sim/sys,settings.OARLOCK_PROC_ROOT=/host/usr/sim/proc,\
                  agents.tolerations[0].key=gpu,agents.tolerations[0].operator=Exists,agents.runtimeClass=plain";
    kube.apply(&json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"}).to_string())?;
    helm(&[
        "install",
        "oarlock",
        &source("config/chart").display().to_string(),
        values,
    ])?;
    put_to_work(test)?;
    expect_privileged_accounts(kube, "gpus")?;
    let agent = json!({"spec": {"runtimeClassName": "plain", "tolerations": [{"key": "gpu"}]}});
    same(
        kube.in_namespace("gpus")
            .list(Kind::Pod)?
            .iter()
            .filter(|pod| contains(pod, &agent))
            .count(),
        4,
    )?;
    helm(&["uninstall", "oarlock", "--timeout=150s"]).map(drop)
}

/// It is removed in the worst order: the operator, the agents' rights and the namespace go first.
fn through_olm(test: &Test<Real>) -> Result<()> {
    let (kube, objects) = (test.cluster.kube(), manifests::as_olm_would(SYSTEM)?);
    let list = |crds: bool| {
        json!({"apiVersion": "v1", "kind": "List", "items": objects.iter().filter(|o| (o["kind"] == "CustomResourceDefinition") == crds).collect::<Vec<_>>()}).to_string()
    };
    privileged_namespace(kube, SYSTEM)?;
    test.cluster.set_settings(&json!({}))?;
    [true, false]
        .into_iter()
        .try_for_each(|crds| kube.apply(&list(crds)))?;
    put_to_work(test)?;
    kube.kubectl(&[
        "get",
        "validatingadmissionpolicy/oarlock-agent",
        "validatingadmissionpolicybinding/oarlock-agent",
        "validatingadmissionpolicybinding/oarlock-operator",
        "validatingadmissionpolicybinding/oarlock-workloads",
    ])?;
    expect_privileged_accounts(kube, SYSTEM)?;

    kube.kubectl_with(&["delete", "-f", "-"], &list(false))?;
    kube.kubectl(&["delete", "namespace", SYSTEM, "--timeout=120s"])?;
    let node = &test.cluster.nodes[0].machine;
    same(node.sim.compute_mode(node.gpu(0)), 3)?;
    kube.oarlock(
        &format!("uninstall --image oarlock:{}", env!("CARGO_PKG_VERSION")),
        "",
    )?
    .expect(0, &["2 nodes put back"])?;
    kube.kubectl_with(&["delete", "--timeout=60s", "-f", "-"], &list(true))
        .map(drop)
}

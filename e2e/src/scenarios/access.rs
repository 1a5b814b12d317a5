//! Who may do what, and the bundle before the real API.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{ours, same};
use super::{Test, scenarios};
use crate::manifests;
use crate::rig::kube::{Kind, Kube};
use crate::rig::real::SYSTEM;
use crate::rig::simulated::Simulated;
use crate::rig::until;

scenarios! { Simulated:
    each_account_has_only_the_rights_that_it_needs,
    an_agent_can_write_only_its_own_nodes_objects,
    a_namespaces_users_manage_its_gangs_and_domains_and_nothing_else,
    the_real_crd_accepts_the_bundles_csv_and_the_api_its_examples,
}

/// The path of the Operator Framework's ClusterServiceVersion CRD.
const CSV_CRD: &str = "OARLOCK_E2E_CSV_CRD";

fn each_account_has_only_the_rights_that_it_needs(test: &Test<Simulated>) -> Result<()> {
    let cases = [
        ("operator", "create pods --subresource=binding", true),
        ("operator", "get secrets", false),
        ("operator", "create pods", false),
        ("operator", "patch daemonsets/oarlock-agent", false),
        ("operator", "update ndev --subresource=status", false),
        ("agent", "update ndev --subresource=status", true),
        ("agent", "update ndev", false),
        ("agent", "patch nodes", false),
        ("agent", "list cdom", false),
        ("keeper", "list pods", false),
    ];
    for (account, request, allowed) in cases {
        let command =
            format!("auth can-i {request} --as=system:serviceaccount:{SYSTEM}:oarlock-{account}");
        let answer = test
            .kube
            .kubectl(&command.split(' ').collect::<Vec<_>>())
            .unwrap_or_else(|refusal| refusal.to_string());
        ensure!(
            answer
                .lines()
                .any(|line| line == if allowed { "yes" } else { "no" }),
            "{command}: {answer}"
        );
    }
    Ok(())
}

fn refused(result: Result<()>, cause: &str) -> Result<()> {
    let refusal = result
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default();
    ensure!(
        refusal.contains(": 403 ") && refusal.contains(cause),
        "expected a refusal with {cause:?}, and got {refusal:?}"
    );
    Ok(())
}

fn an_agent_can_write_only_its_own_nodes_objects(test: &Test<Simulated>) -> Result<()> {
    let (own, other, bare) = (
        test.node("own", None)?,
        test.node("other", None)?,
        test.add_plain_node("bare", "r", 1)?,
    );
    let agent = |node| Kube::connect(&test.cluster.control.kubeconfig_of("oarlock-agent", node)?);
    let rewrite = |agent: &Kube, node: &str| {
        let url = format!("/apis/oarlock.dev/v1alpha1/nodedevices/{node}/status");
        until("a write with no conflict", || {
            match agent.send("PUT", &url, Some(&test.kube.get(Kind::Devices, node)?)) {
                Err(error) if error.to_string().contains(": 409 ") => Err(error),
                answered => Ok(answered.map(drop)),
            }
        })?
    };
    let event = |node: &str| -> Value {
        json!({
            "metadata": {"generateName": "e-"}, "eventTime": "2026-01-01T00:00:00.000000Z", "type": "Normal", "reason": "R", "action": "A",
            "reportingController": "example.com/test", "reportingInstance": "i", "regarding": {"kind": "Node", "name": node},
        })
    };
    let record = |agent: &Kube, node| {
        agent
            .send(
                "POST",
                "/apis/events.k8s.io/v1/namespaces/default/events",
                Some(&event(node)),
            )
            .map(drop)
    };
    let (bound, unbound) = (agent(Some(own.name()))?, agent(None)?);
    rewrite(&bound, own.name())?;
    record(&bound, own.name())?;
    refused(
        rewrite(&bound, other.name()),
        "only the NodeDevices of that node",
    )?;
    refused(
        record(&bound, other.name()),
        "only Events regarding that Node",
    )?;
    refused(
        bound.create(Kind::Devices, &ours("NodeDevices", &bare, &json!({}))),
        "only the NodeDevices of that node",
    )?;
    refused(
        agent(Some(&bare))?.create(
            Kind::Devices,
            &ours("NodeDevices", &bare, &json!({"cordoned": ["x"]})),
        ),
        "empty spec",
    )?;
    refused(rewrite(&unbound, own.name()), "names no node")
}

fn a_namespaces_users_manage_its_gangs_and_domains_and_nothing_else(
    test: &Test<Simulated>,
) -> Result<()> {
    for role in ["view", "edit"] {
        test.kube.kubectl(&[
            "create",
            "rolebinding",
            role,
            "--clusterrole",
            role,
            "--user",
            role,
        ])?;
    }
    let cases = [
        ("view", "list gangs", true),
        ("view", "watch cdom", true),
        ("view", "create gangs", false),
        ("edit", "create gangs", true),
        ("edit", "delete cdom", true),
        ("edit", "update cdom --subresource=status", false),
        ("edit", "create gangs --namespace=kube-system", false),
        ("edit", "list ndev --all-namespaces", false),
        ("edit", "create sharingpolicies --all-namespaces", false),
    ];
    for (user, request, allowed) in cases {
        let command = format!("auth can-i {request} --as={user}");
        until(&command, || {
            same(
                test.kube
                    .kubectl(&command.split(' ').collect::<Vec<_>>())
                    .is_ok(),
                allowed,
            )
        })?;
    }
    Ok(())
}

fn the_real_crd_accepts_the_bundles_csv_and_the_api_its_examples(
    test: &Test<Simulated>,
) -> Result<()> {
    let strictly = |object: &Value| {
        test.kube.kubectl_with(
            &["create", "--dry-run=server", "--validate=strict", "-f", "-"],
            &object.to_string(),
        )
    };
    for mut example in manifests::examples()? {
        example["metadata"]["namespace"].take();
        strictly(&example)?;
    }
    let Ok(path) = std::env::var(CSV_CRD) else {
        println!(
            "SKIPPED the check against the real ClusterServiceVersion CRD, as {CSV_CRD} is not set."
        );
        return Ok(());
    };
    test.kube
        .kubectl(&["apply", "--server-side", "-f", &path])?;
    let mut csv = manifests::csv()?;
    csv["metadata"]["namespace"] = json!(test.kube.namespace);
    until("the CRD to take the CSV", || strictly(&csv))?;
    csv["spec"]["instalModes"] = json!([]);
    same(
        strictly(&csv).is_err_and(|error| error.to_string().contains("unknown field")),
        true,
    )
}

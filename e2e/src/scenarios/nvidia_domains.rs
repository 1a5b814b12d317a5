//! NVIDIA's ComputeDomain, on top of Oarlock's own. Its CRD changes every node, so each scenario has a cluster to itself.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::{GPU, IMEX_DAEMON, Pod, claimant, ours, pod, same, typed};
use super::{Test, scenarios};
use crate::rig::dra::{self, NVIDIA_DOMAIN, nvidia_domain};
use crate::rig::frameworks::crds;
use crate::rig::kube::{Kind, condition, contains, text};
use crate::rig::simulated::Simulated;
use crate::rig::{throughout, until};

scenarios! { Simulated:
    a_domain_of_the_real_crd_gets_its_template_its_daemons_and_its_status,
    a_fleet_moves_from_nvidias_driver_node_by_node,
    a_channel_alone_is_charged_its_nodes_gpus,
}

const DRIVER: &str = "compute-domain.nvidia.com";
const CHANNEL_0: &str = "devices: /dev/nvidia-caps-imex-channels/channel0 ";

fn worker(name: &str, domain: &str) -> Pod {
    pod(name, &json!({GPU: 2})).claim(&dra::from_template(domain)[0])
}

fn a_domain_of_the_real_crd_gets_its_template_its_daemons_and_its_status(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let (kube, _operator) = (&test.kube, test.cluster.operator_with(&["--domain-leave-seconds=1"])?);
        crds::install(kube, NVIDIA_DOMAIN, "ComputeDomain")?;
        let nodes = [test.node("a", Some(1))?, test.node("b", Some(1))?];
        throughout(Duration::from_secs(3), "the CRD alone to change nothing", || same(kube.list(Kind::DeviceClass)?.len(), 0))?;
        // Its numNodes is more than it will have at first, and must hold no pod back.
        kube.create(NVIDIA_DOMAIN, &nvidia_domain("train", 2))?;
        let uid = kube.expect(NVIDIA_DOMAIN, "train", &json!({"status": {"status": "NotReady"}}))?["metadata"]["uid"].clone();
        let config = json!({"kind": "ComputeDomainChannelConfig", "domainID": uid, "allocationMode": "Single"});
        let devices = json!({
            "requests": [{"name": "channel", "exactly": {"deviceClassName": "compute-domain-default-channel.nvidia.com"}}],
            "config": [{"requests": ["channel"], "opaque": {"driver": DRIVER, "parameters": config}}],
        });
        let labels = json!({"resource.nvidia.com/computeDomain": uid, "resource.nvidia.com/computeDomainTarget": "Workload"});
        let made = json!({"metadata": {"labels": labels}, "spec": {"spec": {"devices": devices}}});
        kube.expect(Kind::ClaimTemplate, "train", &made)?;
        kube.delete(Kind::ClaimTemplate, "train")?;
        let template = kube.expect(Kind::ClaimTemplate, "train", &made)?;

        test.add(worker("first", "train").by_default_scheduler().on(nodes[0].name()))?;
        ensure!(test.report("first", "main")?.0.contains("/channel0"), "it has no channel");
        kube.expect(NVIDIA_DOMAIN, "train", &json!({"status": {"status": "NotReady", "nodes": [{"status": "Ready"}]}}))?;
        test.add_workload(Kind::Job, worker("rest", "train").min_member("all").job(3, 3))?;
        for name in test.expect_all_bound(4)? {
            test.expect_phase(&name, "Running")?;
        }
        let member = |at: usize| json!({"name": nodes[at].name(), "ipAddress": nodes[at].machine.hardware.address, "cliqueID": "~.", "index": at, "status": "Ready"});
        kube.expect(NVIDIA_DOMAIN, "train", &json!({"status": {"status": "Ready", "nodes": [member(0), member(1)]}}))?;
        same(nodes.each_ref().map(|node| node.daemons(IMEX_DAEMON).len()), [1, 1])?;

        // Oarlock's scheduler keeps another domain's pods off these nodes.
        kube.create(NVIDIA_DOMAIN, &nvidia_domain("other", 0))?;
        kube.expect(NVIDIA_DOMAIN, "other", &json!({"status": {"status": "Ready"}}))?;
        test.add(claimant("other", "other"))?;
        test.expect_waiting("other", "Unschedulable", "ComputeDomain")?;

        let thief = Test { cluster: test.cluster, kube: kube.new_namespace("thief")? };
        thief.add_claim_template("copy", &template["spec"]["spec"])?;
        thief.kube.create(Kind::Pod, &claimant("ours", "copy").0)?;
        thief.kube.create(Kind::Pod, &claimant("theirs", "copy").by_default_scheduler().0)?;
        thief.expect_waiting("ours", "ComputeDomainMissing", "does not exist in its namespace")?;
        thief.expect_unprepared("theirs", "this node belongs to another ComputeDomain")?;

        kube.delete(NVIDIA_DOMAIN, "train")?;
        kube.expect_gone(Kind::ClaimTemplate, "train")?;
        same(nodes.each_ref().map(|node| node.daemons(IMEX_DAEMON).len()), [1, 1])?;
        kube.delete(Kind::Job, "rest")?;
        test.remove("first")?;
        kube.expect_gone(Kind::Domain, &format!("nvidia-{}", text(&uid)))?;
        ensure!(test.report("other", "main")?.0.contains(CHANNEL_0), "it has no channel");
        Ok(())
    })
}

fn a_fleet_moves_from_nvidias_driver_node_by_node(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let kube = &test.kube;
        kube.apply_folder("config/nvidia-domains")?;
        let mut class = dra::class(DRIVER);
        for name in ["compute-domain-daemon.nvidia.com", "compute-domain-default-channel.nvidia.com"] {
            class["metadata"]["name"] = json!(name);
            kube.create(Kind::DeviceClass, &class)?;
        }
        // As NVIDIA's controller and kubelet plugin leave things.
        let mut domain = nvidia_domain("d", 0);
        domain["metadata"]["finalizers"] = json!(["resource.nvidia.com/computeDomain"]);
        until("the CRD", || kube.create(NVIDIA_DOMAIN, &domain))?;
        let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomainChannelConfig", "domainID": kube.get(NVIDIA_DOMAIN, "d")?["metadata"]["uid"]});
        let mut spec = dra::spec("compute-domain-default-channel.nvidia.com", 1, None);
        spec["devices"]["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
        test.add_claim_template("d", &spec)?;
        let operator = test.cluster.operator()?;
        let (old, new) = (test.node("old", Some(1))?, test.node("new", None)?);
        let _socket = std::os::unix::net::UnixListener::bind(old.kubelet.registry().join(format!("{DRIVER}-reg.sock")))?;
        kube.create(Kind::Slice, &dra::slice(DRIVER, old.name(), &[json!({"name": "channel-0"})]))?;
        test.add(claimant("stays", "d"))?;
        same(test.node_of("stays")?, old.name())?;
        same((kube.list(Kind::Domain)?.len(), test.published(new.name(), DRIVER)?.len()), (0, 0))?;

        operator.process.terminate()?;
        let _operator = test.cluster.operator_with(&["--nvidia-domains=always"])?;
        old.expect(&condition("Claims", false, "RivalDriver", DRIVER))?;
        test.add(claimant("moved", "d").on(new.name()))?;
        // A node with no clique has no channel to give.
        ensure!(!test.report("moved", "main")?.0.contains("channel"), "it has a channel");
        throughout(Duration::from_secs(2), "NVIDIA's node and status to be left alone", || {
            same((old.daemons(IMEX_DAEMON).len(), kube.get(NVIDIA_DOMAIN, "d")?["status"].is_null()), (0, true))
        })?;
        kube.patch(NVIDIA_DOMAIN, "d", &json!({"metadata": {"finalizers": null}}))?;
        let status = kube.expect(NVIDIA_DOMAIN, "d", &json!({"status": {"status": "Ready"}}))?;
        ensure!(!contains(&status["status"], &json!({"nodes": [{"name": old.name()}]})), "it has {}", status["status"]);

        let mut second = nvidia_domain("second", 0);
        second["spec"]["channel"]["resourceClaimTemplate"]["name"] = json!("d");
        kube.create(NVIDIA_DOMAIN, &second)?;
        kube.expect_event("second", "TemplateNotMade", "is not for this domain")?;
        kube.expect(NVIDIA_DOMAIN, "second", &json!({"status": {"status": "NotReady"}})).map(drop)
    })
}

fn a_channel_alone_is_charged_its_nodes_gpus(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        let (kube, _operator) = (&test.kube, test.cluster.operator()?);
        kube.apply_folder("config/nvidia-domains")?;
        let nodes = [test.node("a", Some(1))?, test.node("b", Some(1))?];
        until("the CRD", || {
            kube.create(NVIDIA_DOMAIN, &nvidia_domain("d", 0))
        })?;
        test.add(claimant("first", "d").on(nodes[0].name()))?;
        test.expect_phase("first", "Running")?;

        // A domain that is only in a file can have the other node.
        let planned = typed(worker("planned", "planned").0, "v1", "Pod");
        let file = format!("{}\n---\n{planned}", nvidia_domain("planned", 0));
        let command = format!("capacity -n {} -f - -o json", kube.namespace);
        until("room for two", || {
            kube.oarlock(&command, &file)?
                .expect(0, &["\"copies\": 2,"])
        })?;

        let quota = json!({"quota": [{"resource": GPU, "limit": 6}]});
        kube.create(Kind::Queue, &ours("Queue", &kube.namespace, &quota))?;
        kube.expect(
            Kind::Queue,
            &kube.namespace,
            &json!({"status": {"quota": [{"used": 4}]}}),
        )?;
        test.add(claimant("second", "d").on(nodes[1].name()))?;
        test.expect_waiting("second", "QueueLimitReached", "")
    })
}

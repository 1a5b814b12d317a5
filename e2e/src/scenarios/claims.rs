//! Resource claims for another vendor's driver, with the real claim controller.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::fixtures::{GPU, claimant, pod, same, typed};
use super::steps::{is_bound, name_of};
use super::{Test, scenarios};
use crate::rig::control_plane::Dra;
use crate::rig::kube::{Kind, condition, contains, items, text};
use crate::rig::real::SYSTEM;
use crate::rig::simulated::Simulated;
use crate::rig::{dra, until};

scenarios! { Simulated:
    a_job_gets_all_its_devices_or_none_and_the_next_gets_them_after_it,
    the_two_schedulers_keep_off_each_others_devices,
    a_pod_is_preempted_for_its_device,
    a_selector_that_fails_or_is_too_slow_stops_only_its_pod,
    a_new_leader_finishes_or_undoes_a_start_that_was_cut_off_at_any_write,
    the_features_behind_gates_work,
    the_operator_schedules_on_a_cluster_without_the_api,
}

impl<C> Test<'_, C> {
    fn allocated(&self) -> Result<Vec<Value>> {
        let mut claims = self.kube.list(Kind::ResourceClaim)?;
        claims.retain(|claim| claim["status"]["allocation"].is_object());
        Ok(claims)
    }

    /// The claim that is reserved for this pod.
    pub fn claim_of(&self, pod: &str) -> Result<Value> {
        let reserved = json!({"status": {"reservedFor": [{"resource": "pods", "name": pod}]}});
        until(&format!("the claim of {pod}"), || {
            let mut claims = self.allocated()?.into_iter();
            claims
                .find(|claim| contains(claim, &reserved))
                .context("it has none")
        })
    }
}

impl Test<'_, Simulated> {
    fn driver(&self) -> String {
        format!("{}.example.com", self.kube.namespace)
    }

    /// The test's own class, and the templates `one` and `two`.
    fn install_driver(&self) -> Result<()> {
        self.kube
            .create(Kind::DeviceClass, &dra::class(&self.driver()))?;
        self.add_template("one", 1, None)?;
        self.add_template("two", 2, None)
    }

    fn add_template(&self, name: &str, count: u32, selector: Option<&str>) -> Result<()> {
        let spec = dra::spec(&self.driver(), count, selector);
        self.add_claim_template(name, &spec)
    }

    fn add_node_with(&self, short: &str, devices: &[Value]) -> Result<String> {
        let node = self.add_plain_node(short, "r", 0)?;
        self.kube
            .create(Kind::Slice, &dra::slice(&self.driver(), &node, devices))?;
        Ok(node)
    }

    /// Once the pod is bound. They must be on its node.
    pub fn devices_of(&self, pod: &str) -> Result<Vec<String>> {
        let (node, claim) = (self.node_of(pod)?, self.claim_of(pod)?);
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let allocation = &claim["status"]["allocation"];
        same(
            &allocation["nodeSelector"],
            &json!({"nodeSelectorTerms": [term]}),
        )?;
        let each = items(&allocation["devices"]["results"])
            .iter()
            .map(|result| {
                same(text(&result["pool"]), &node)?;
                Ok(text(&result["device"]).into())
            });
        each.collect()
    }
}

fn a_job_gets_all_its_devices_or_none_and_the_next_gets_them_after_it(
    test: &Test<Simulated>,
) -> Result<()> {
    test.install_driver()?;
    test.add_node_with("a", &dra::devices(3))?;
    let small = test.add_node_with("b", &dra::devices(1))?;
    let job = |name| claimant(name, "two").min_member("all").job(2, 2);
    test.add_workload(Kind::Job, job("first"))?;
    test.expect_held_back(&[], 2, "Unschedulable")?;
    same(test.allocated()?.len(), 0)?;
    let explain = format!(
        "explain -n {} {}",
        test.kube.namespace,
        name_of(&test.active()?[0])
    );
    let explanation = test.kube.oarlock(&explain, "")?.stdout;
    ensure!(
        explanation.contains(&format!("devices of the class {}", test.driver())),
        "{explanation}"
    );
    // The file's own template counts, though it has not been applied.
    let template = dra::template("new", &dra::spec(&test.driver(), 1, None));
    let template = typed(template, "resource.k8s.io/v1", "ResourceClaimTemplate");
    let probe = typed(claimant("probe", "new").0, "v1", "Pod");
    same(
        &test.capacity(&[template, probe])?["workloads"][0]["copies"],
        &json!(4),
    )?;

    test.kube.patch(
        Kind::Slice,
        &small,
        &json!({"spec": {"devices": dra::devices(2)}}),
    )?;
    let first = test.expect_all_bound(2)?;
    for pod in &first {
        same(test.devices_of(pod)?, ["d0", "d1"])?;
    }
    test.add_workload(Kind::Job, job("second"))?;
    test.expect_held_back(&[&first[0], &first[1]], 2, "Unschedulable")?;
    for pod in &first {
        test.set_phase(pod, "Succeeded")?;
    }
    for pod in test.expect_all_bound(2)? {
        same(test.devices_of(&pod)?, ["d0", "d1"])?;
    }
    Ok(())
}

fn the_two_schedulers_keep_off_each_others_devices(test: &Test<Simulated>) -> Result<()> {
    test.install_driver()?;
    test.add_node_with("n", &dra::devices(3))?;
    let mut given = BTreeSet::new();
    for (name, scheduler) in [
        ("a", "default-scheduler"),
        ("b", "oarlock"),
        ("c", "default-scheduler"),
    ] {
        test.add(claimant(name, "one").spec("schedulerName", json!(scheduler)))?;
        given.extend(test.devices_of(name)?);
    }
    same(given.len(), 3)?;
    test.add(claimant("late", "one"))?;
    test.expect_waiting("late", "Unschedulable", "too few free devices")?;
    let freed = test.devices_of("c")?;
    test.kube.force_delete("c")?;
    same(test.devices_of("late")?, freed)
}

fn a_pod_is_preempted_for_its_device(test: &Test<Simulated>) -> Result<()> {
    test.install_driver()?;
    test.add_node_with("n", &dra::devices(2))?;
    test.run_pods(&[claimant("a", "one")])?;
    test.run_pods(&[claimant("b", "one")])?;
    let first = format!("device.attributes['{}'].index == 0", test.driver());
    test.add_template("first", 1, Some(&first))?;
    test.add(test.with_priority(claimant("urgent", "first"), 2000)?)?;
    until("the victim", || same(test.terminating()?, ["a"]))?;
    test.kube.force_delete("a")?;
    same(test.devices_of("urgent")?, ["d0"])?;
    same(test.terminating()?, [""; 0])
}

fn a_selector_that_fails_or_is_too_slow_stops_only_its_pod(test: &Test<Simulated>) -> Result<()> {
    test.install_driver()?;
    test.add_node_with("n", &dra::devices(128))?;
    // The API server accepts it, as it judges the cost of one device.
    let list = format!("{:?}", (0..40).collect::<Vec<_>>());
    let slow = format!("{list}.all(a, {list}.all(b, {list}.all(c, a + b + c >= 0)))");
    let cases = [
        ("slow", &*slow, "takes too long to evaluate"),
        (
            "failing",
            "device.attributes['other'].model == 'x'",
            "it has no model",
        ),
    ];
    for (name, selector, _) in cases {
        test.add_template(name, 1, Some(selector))?;
        test.add(claimant(name, name))?;
    }
    test.add(claimant("sound", "one"))?;
    same(test.devices_of("sound")?, ["d0"])?;
    cases
        .iter()
        .try_for_each(|(name, _, why)| test.expect_waiting(name, "InvalidRequest", why))
}

fn a_new_leader_finishes_or_undoes_a_start_that_was_cut_off_at_any_write(
    test: &Test<Simulated>,
) -> Result<()> {
    test.on_a_cluster(Dra::AsShipped, |test| {
        test.install_driver()?;
        let cluster = test.cluster;
        let leases = test.kube.in_namespace(SYSTEM);
        let lead = |kubeconfig| {
            // The last leader is dead, so the next need not wait for its Lease to run out.
            _ = leases.delete(Kind::Lease, "oarlock");
            cluster.operator_through(kubeconfig, &[])
        };
        let (proxy, kubeconfig) = cluster.proxy(&cluster.operator_config, 0)?;
        let mut undone = 0;
        // Each write is tried twice: the second time, the gang no longer fits.
        for round in 2.. {
            let (limit, still_fits, gang) = (round / 2, round % 2 == 0, format!("g{round}"));
            let node = test.add_node_with(&gang, &dra::devices(2))?;
            test.add_gang(&gang, &json!({"minMember": 2}))?;
            let pods = ["a", "b"].map(|end| format!("{gang}{end}"));
            for name in &pods {
                test.add(claimant(name, "one").gang(&gang).on(&node))?;
                let made = json!({"status": {"resourceClaimStatuses": [{"name": "devices"}]}});
                test.kube.expect(Kind::Pod, name, &made)?;
            }
            proxy.set(|faults| (faults.writes, faults.write_limit) = (Vec::new(), Some(limit)));
            let old = lead(&kubeconfig)?;
            until("the last write", || same(proxy.writes().len(), limit))?;
            drop(old);
            if proxy
                .writes()
                .iter()
                .any(|write| write.contains("/binding"))
            {
                same(test.allocated()?.len(), 2)?;
                break;
            }
            if !still_fits {
                undone += test.allocated()?.len();
                test.set_allocatable(&node, "pods", 1)?;
            }
            let _new = lead(&cluster.operator_config)?;
            if still_fits {
                ensure!(
                    test.devices_of(&pods[0])? != test.devices_of(&pods[1])?,
                    "they share a device"
                );
            } else {
                test.expect_waiting(&pods[0], "Unschedulable", "")?;
                until("the devices to be given back", || {
                    same(test.allocated()?.len(), 0)
                })?;
                same(test.active()?.iter().any(is_bound), false)?;
            }
            pods.iter()
                .try_for_each(|name| test.kube.force_delete(name))?;
            test.kube.delete(Kind::Gang, &gang)?;
            test.kube.expect_gone(Kind::Gang, &gang)?;
            until("the claims to go", || {
                same(test.kube.list(Kind::ResourceClaim)?.len(), 0)
            })?;
        }
        ensure!(undone > 0, "no start was cut off with a claim allocated");
        Ok(())
    })
}

fn the_features_behind_gates_work(test: &Test<Simulated>) -> Result<()> {
    test.on_a_cluster(Dra::WithGates, |test| {
        let _operator = test.cluster.operator()?;
        test.install_driver()?;
        an_extended_resource_gets_a_claim(test).context("extended resources")?;
        a_pod_waits_for_its_devices_condition(test).context("binding conditions")?;
        two_pods_get_shares_of_a_device(test).context("consumable capacity")
    })
}

fn an_extended_resource_gets_a_claim(test: &Test<Simulated>) -> Result<()> {
    let (node, card) = (
        test.add_node_with("cards", &dra::devices(2))?,
        "example.com/card",
    );
    test.kube.patch(
        Kind::DeviceClass,
        &test.driver(),
        &json!({"spec": {"extendedResourceName": card}}),
    )?;
    test.add(pod("first", &json!({card: 2})).on(&node))?;
    same(test.devices_of("first")?, ["d0", "d1"])?;
    let claim = test.claim_of("first")?;
    let request = &claim["spec"]["devices"]["requests"][0]["name"];
    let mapping = json!({"containerName": "main", "resourceName": card, "requestName": request});
    let status = json!({"resourceClaimName": name_of(&claim), "requestMappings": [mapping]});
    test.kube.check(
        Kind::Pod,
        "first",
        &json!({"status": {"extendedResourceClaimStatus": status}}),
    )?;

    test.add(pod("second", &json!({card: 1})).on(&node))?;
    test.expect_waiting("second", "Unschedulable", card)?;
    test.kube.force_delete("first")?;
    same(test.devices_of("second")?, ["d0"])?;
    test.kube.expect_gone(Kind::ResourceClaim, name_of(&claim))
}

fn a_pod_waits_for_its_devices_condition(test: &Test<Simulated>) -> Result<()> {
    let device = json!({"name": "far", "bindsToNode": true, "bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]});
    let node = test.add_node_with("fabric", &[device])?;
    test.add(claimant("patient", "one").on(&node))?;
    let report = |kind: &str| {
        test.expect_waiting(
            "patient",
            "WaitingForDevices",
            "lacks the condition Attached",
        )?;
        let condition = json!({"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let device = json!({"driver": test.driver(), "pool": node, "device": "far", "conditions": [condition]});
        let status = format!("{}/status", name_of(&test.claim_of("patient")?));
        test.kube.patch(
            Kind::ResourceClaim,
            &status,
            &json!({"status": {"devices": [device]}}),
        )
    };
    report("Broken")?;
    until("a new allocation", || {
        same(
            &test.claim_of("patient")?["status"]["devices"],
            &Value::Null,
        )
    })?;
    report("Attached")?;
    same(test.devices_of("patient")?, ["far"])
}

fn two_pods_get_shares_of_a_device(test: &Test<Simulated>) -> Result<()> {
    let rate =
        json!({"value": "2G", "requestPolicy": {"default": "1G", "validValues": ["1G", "2G"]}});
    let node = test.add_node_with(
        "nic",
        &[json!({"name": "nic", "allowMultipleAllocations": true, "capacity": {"rate": rate}})],
    )?;
    let mut shares = BTreeSet::new();
    for name in ["left", "right"] {
        test.add(claimant(name, "one").on(&node))?;
        let result = &test.claim_of(name)?["status"]["allocation"]["devices"]["results"][0];
        same(&result["consumedCapacity"], &json!({"rate": "1G"}))?;
        shares.insert(text(&result["shareID"]).to_owned());
    }
    same(shares.len(), 2)?;
    test.add(claimant("third", "one").on(&node))?;
    test.expect_waiting("third", "Unschedulable", "too few matching devices free")
}

fn the_operator_schedules_on_a_cluster_without_the_api(test: &Test<Simulated>) -> Result<()> {
    test.on_a_cluster(Dra::Absent, |test| {
        ensure!(
            test.kube.list(Kind::Slice).is_err(),
            "the cluster serves it"
        );
        let (_operator, node) = (test.cluster.operator()?, test.add_plain_node("n", "r", 1)?);
        test.add(pod("p", &json!({})))?;
        same(test.node_of("p")?, node)?;
        test.kube.oarlock("explain -n own p", "")?.expect(0, &[])?;
        let served = test.node("served", None)?;
        test.share_on(served.name(), &json!([{"offerAs": "Both"}]))?;
        let cause = condition("Ready", false, "ApplyFailed", "need resource.k8s.io/v1");
        test.kube.expect(Kind::Policy, "own", &cause)?;
        test.add(pod("plugin", &json!({GPU: 4})))?;
        test.expect_phase("plugin", "Running").map(drop)
    })
}

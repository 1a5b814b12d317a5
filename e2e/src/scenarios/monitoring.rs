//! A real Prometheus on a real operator and agent.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, ensure};
use oarlock_hardware::{Fault, Hardware};
use serde_json::{Value, json};

use super::fixtures::{CHANNEL, GPU, SHARED, pod, same};
use super::{Test, scenarios};
use crate::manifests;
use crate::rig::kube::{items, text};
use crate::rig::process::{Process, run};
use crate::rig::simulated::Simulated;
use crate::rig::{source, tools, until};

scenarios! { Simulated: prometheus_scrapes_every_metric_that_a_rule_a_panel_or_the_reference_names }

fn prometheus_scrapes_every_metric_that_a_rule_a_panel_or_the_reference_names(
    test: &Test<Simulated>,
) -> Result<()> {
    test.alone(|test| {
        let operator = test.cluster.operator_with(&["--log-format=json"])?;
        let mut node = test.bare_node("n", |address| Hardware::new(address, 2, Some(1), 2))?;
        node.env.push(("OARLOCK_IDLE_SECONDS", "1".into()));
        node.boot()?;
        test.share_on(node.name(), &json!([{"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 3}]))?;
        test.add_queue(&test.kube.namespace, json!({"guaranteed": 1, "limit": 9}))?;
        test.add(pod("sharer", &json!({SHARED: 3, CHANNEL: 1})))?;
        test.expect_phase("sharer", "Running")?;
        node.machine.sim.inject(node.machine.gpu(1), Fault::Idle)?;
        test.add(pod("hung", &json!({GPU: 1})).gang("hung").min_member("1"))?;
        test.expect_phase("hung", "Running")?;
        test.add(pod("waiter", &json!({GPU: 2})))?;
        test.kube.expect_event("waiter", "Unschedulable", "too little free")?;

        let (dir, address) = (&test.cluster.control.dir, format!("{}:29090", test.cluster.address()?));
        let job = |name, address, labels| json!({"job_name": name, "static_configs": [{"targets": [format!("{address}:28080")], "labels": labels}]});
        let jobs = [job("oarlock-operator", operator.address, json!({})), job("oarlock-agent", node.machine.hardware.address, json!({"node": node.name()}))];
        let config = json!({"global": {"scrape_interval": "500ms"}, "rule_files": [source("config/monitoring/rules.yaml")], "scrape_configs": jobs});
        std::fs::write(dir.join("prometheus.yml"), config.to_string())?;
        let mut command = Command::new(tools::PROMETHEUS.main()?);
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address", &address]);
        let _prometheus = Process::start(command.current_dir(dir), &dir.join("prometheus.log"))?;
        let query = |expression: &str| {
            let mut curl = Command::new("curl");
            curl.args(["--silent", "--fail-with-body", "--noproxy", "*", "--max-time", "10", "--data-urlencode"]);
            let reply: Value = serde_json::from_str(&run(curl.arg(format!("query={expression}")).arg(format!("http://{address}/api/v1/query")))?)?;
            anyhow::Ok(items(&reply["data"]["result"]).to_vec())
        };

        let (gpu, card) = (node.machine.gpu(0), &node.machine.hardware.cards[0].serial);
        let values = [
            ("count(up == 1)".into(), "2"),
            ("oarlock_waiting_pods".into(), "1"),
            ("oarlock_queue_wait_seconds_count + oarlock_bind_duration_seconds_count + oarlock_domain_formation_seconds_count".into(), "5"),
            (format!("oarlock_device_units_used{{device='{gpu}'}} / oarlock_device_units"), "0.75"),
            (format!("oarlock_device_holder_units{{device='{gpu}',holder_pod='sharer',holder_container='main'}}"), "3"),
            (format!("oarlock_device_utilization_ratio{{device='{gpu}'}}"), "0.37"),
            (format!("oarlock_device_utilization_ratio{{device='{card}'}}"), "0.52"),
            (format!("oarlock_device_memory_used_bytes{{device='{card}'}}"), "1073741824"),
            ("sum(oarlock_queue_used) / sum(oarlock_queue_guaranteed)".into(), "1.75"),
            ("oarlock_gang_idle_devices{gang=~'hung.*'}".into(), "1"),
            (format!("oarlock_device_temperature_celsius{{device='{gpu}'}}"), "61"),
            (format!("oarlock_device_power_watts{{device='{gpu}'}}"), "312.5"),
            (format!("oarlock_device_throttled{{device='{gpu}',cause='power_cap'}}"), "1"),
            (format!("sum(oarlock_device_throttled{{device='{gpu}'}})"), "1"),
            (format!("oarlock_device_ecc_errors_total{{device='{gpu}',kind='corrected'}}"), "5"),
            (format!("oarlock_device_nvlink_errors_total{{device='{gpu}',kind='crc'}}"), "36"),
            ("count(oarlock_daemon_restarts_total == 0)".into(), "2"),
        ];
        for (expression, value) in values {
            until(&expression, || same(query(&expression)?.iter().map(|series| text(&series["value"][1])).collect::<Vec<_>>(), [value]))?;
        }

        let expressions = manifests::expressions()?;
        expressions.iter().try_for_each(|expression| query(expression).map(drop))?;
        let reference = std::fs::read_to_string(source("docs/reference/api.md"))?;
        let words = expressions.iter().chain([&reference]).flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
        let names: BTreeSet<_> = words.filter(|word| word.starts_with("oarlock_")).collect();
        ensure!(names.len() > 20, "only {names:?} were found");
        for name in names {
            ensure!(!query(&format!("{name} or {name}_count"))?.is_empty(), "there is no metric {name}");
        }
        let log = std::fs::read_to_string(&operator.process.log)?;
        let lines = log.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        same(lines.iter().any(|line| line["level"] == "INFO" && line["message"] == "leading"), true)
    })
}

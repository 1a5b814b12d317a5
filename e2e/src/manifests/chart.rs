//! Checks of the Helm chart, by rendering it.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::Programs;
use super::objects::{find, kind, kustomize, name, parse, remove, same};
use crate::rig::kube::items;
use crate::rig::process::run;
use crate::rig::source;

const SYSTEM: &str = "oarlock-system";
const OPERATOR: &str = "oarlock-operator";
const CHECKSUM: &str = "/spec/template/metadata/annotations/checksum~1settings";

fn helm(programs: &Programs, args: &[&str], values: &Value) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, values.to_string())?;
    let mut command = Command::new(&programs.helm);
    run(command
        .args(args)
        .arg(source("config/chart"))
        .args(["--kube-version=1.33.0", "--values"])
        .arg(file.path()))
}

fn render(programs: &Programs, namespace: &str, values: &Value) -> Result<Vec<Value>> {
    parse(&helm(
        programs,
        &[
            "template",
            "oarlock",
            "--include-crds",
            "--namespace",
            namespace,
        ],
        values,
    )?)
}

/// By kind and name, without what only one installer has: the Namespace, the hook and the settings' checksum.
fn comparable(objects: Vec<Value>) -> Value {
    let mut all = Map::new();
    for mut object in objects {
        if object.pointer(CHECKSUM).is_some() {
            remove(&mut object["spec"]["template"]["metadata"], "annotations");
        }
        if kind(&object) != "Namespace"
            && object["metadata"]["annotations"]["helm.sh/hook"].is_null()
        {
            all.insert(format!("{}/{}", kind(&object), name(&object)), object);
        }
    }
    all.into()
}

pub fn equals_kustomize(programs: &Programs) -> Result<()> {
    let installs: [(Value, &[&str]); 3] = [
        (json!({}), &["config/default"]),
        (
            json!({"agents": {"enabled": false}}),
            &["config/scheduler-only"],
        ),
        (
            json!({"monitoring": {"enabled": true}}),
            &["config/default", "config/monitoring"],
        ),
    ];
    for (values, folders) in installs {
        let built = folders
            .iter()
            .map(|folder| kustomize(programs, folder))
            .collect::<Result<Vec<_>>>()?;
        same(
            "",
            &comparable(render(programs, SYSTEM, &values)?),
            &comparable(built.concat()),
        )
        .with_context(|| format!("the chart with {values} against {folders:?}"))?;
    }
    Ok(())
}

pub fn values_land(programs: &Programs) -> Result<()> {
    settings_land(programs)?;
    let (secrets, selector) = (json!([{"name": "pull"}]), json!({"pool": "system"}));
    let tolerations = json!([{"key": "system", "operator": "Exists"}]);
    let resources = json!({"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"memory": "2Gi"}});
    let values = json!({
        "image": {"repository": "example.com:5000/a/oarlock", "tag": "edge", "pullPolicy": "Always"},
        "imagePullSecrets": secrets,
        "operator": {"replicas": 3, "resources": resources, "nodeSelector": selector, "tolerations": tolerations},
        "monitoring": {"enabled": true, "labels": {"release": "metrics"}},
        "uninstall": {"timeoutSeconds": 30},
    });
    let all = render(programs, "gpu", &values)?;
    let (operator, hook) = (
        find(&all, "Deployment", OPERATOR)?,
        find(&all, "Job", "oarlock-uninstall")?,
    );
    let image = "example.com:5000/a/oarlock:edge";
    for pod in [operator, hook].map(|owner| &owner["spec"]["template"]["spec"]) {
        same("imagePullSecrets", &pod["imagePullSecrets"], &secrets)?;
        same("nodeSelector", &pod["nodeSelector"], &selector)?;
        same("tolerations", &pod["tolerations"], &tolerations)?;
        same("image", &pod["containers"][0]["image"], &json!(image))?;
        same(
            "imagePullPolicy",
            &pod["containers"][0]["imagePullPolicy"],
            &json!("Always"),
        )?;
        same("resources", &pod["containers"][0]["resources"], &resources)?;
    }
    same("replicas", &operator["spec"]["replicas"], &json!(3))?;
    let args = json!([
        "uninstall",
        "--namespace=gpu",
        format!("--image={image}"),
        "--timeout-seconds=30"
    ]);
    same(
        "the hook's args",
        &hook["spec"]["template"]["spec"]["containers"][0]["args"],
        &args,
    )?;
    for (kind, name) in [
        ("PodMonitor", OPERATOR),
        ("PodMonitor", "oarlock-agent"),
        ("PrometheusRule", "oarlock"),
    ] {
        same(
            name,
            &find(&all, kind, name)?["metadata"]["labels"],
            &values["monitoring"]["labels"],
        )?;
    }

    let digest = format!("sha256:{}", "0".repeat(64));
    let all = render(
        programs,
        SYSTEM,
        &json!({"image": {"tag": "edge", "digest": digest}}),
    )?;
    let container =
        &find(&all, "Deployment", OPERATOR)?["spec"]["template"]["spec"]["containers"][0];
    same(
        "image",
        &container["image"],
        &json!(format!("oarlock@{digest}")),
    )
}

fn settings_land(programs: &Programs) -> Result<()> {
    let agents = |values: Value| json!({"agents": values});
    let cases = [
        (
            agents(json!({"nodeSelector": {"a/b": "c", "d": ""}})),
            "AGENT_NODE_SELECTOR",
            "a/b=c,d=",
        ),
        (
            agents(json!({"nodeSelector": {}})),
            "AGENT_NODE_SELECTOR",
            "",
        ),
        (
            agents(json!({"tolerations": [{"key": "gpu"}]})),
            "AGENT_TOLERATIONS",
            r#"[{"key":"gpu"}]"#,
        ),
        (
            agents(json!({"tolerations": []})),
            "AGENT_TOLERATIONS",
            "[]",
        ),
        (
            agents(json!({"driverRoot": "/driver"})),
            "DRIVER_ROOT",
            "/driver",
        ),
        (
            agents(json!({"kubeletDir": "/kubelet"})),
            "KUBELET_DIR",
            "/kubelet",
        ),
        (agents(json!({"stateDir": "/state"})), "STATE_DIR", "/state"),
        (agents(json!({"injection": "cdi"})), "INJECTION", "cdi"),
        (
            agents(json!({"runtimeClass": "nvidia"})),
            "RUNTIME_CLASS",
            "nvidia",
        ),
        (
            json!({"schedulerNames": ["a", "b"]}),
            "SCHEDULER_NAMES",
            "a,b",
        ),
        (json!({"log": {"format": "json"}}), "LOG_FORMAT", "json"),
        (json!({"log": {"level": "debug"}}), "LOG_LEVEL", "debug"),
        (
            json!({"log": {"level": "debug"}, "settings": {"OARLOCK_LOG_LEVEL": "warn"}}),
            "LOG_LEVEL",
            "warn",
        ),
        (
            json!({"settings": {"OARLOCK_PREEMPTION": false}}),
            "PREEMPTION",
            "false",
        ),
        (
            json!({"settings": {"OARLOCK_AUDIT_SECONDS": 1_000_000}}),
            "AUDIT_SECONDS",
            "1000000",
        ),
    ];
    let mut checksums = Vec::new();
    for (values, variable, wanted) in cases {
        let all = render(programs, SYSTEM, &values)?;
        let data = &find(&all, "ConfigMap", "oarlock-settings")
            .with_context(|| format!("with {values}"))?["data"];
        same(
            &format!("with {values}, data"),
            data,
            &json!({format!("OARLOCK_{variable}"): wanted}),
        )?;
        let checksum = find(&all, "Deployment", OPERATOR)?
            .pointer(CHECKSUM)
            .cloned();
        ensure!(
            checksum.is_some() && !checksums.contains(&checksum),
            "{values} would not restart the operator"
        );
        checksums.push(checksum);
    }
    Ok(())
}

pub fn refuses_bad_values(programs: &Programs) -> Result<()> {
    let cases = [
        (json!({"agent": {"enabled": false}}), "agent"),
        (json!({"agents": {"enabled": "no"}}), "enabled"),
        (json!({"agents": {"injection": "volume"}}), "injection"),
        (
            json!({"agents": {"kubeletDir": "var/lib/kubelet"}}),
            "kubeletDir",
        ),
        (
            json!({"agents": {"nodeSelector": {"a": "b,c=d"}}}),
            "nodeSelector",
        ),
        (
            json!({"agents": {"tolerations": [{"operator": "Any"}]}}),
            "tolerations",
        ),
        (
            json!({"agents": {"runtimeClass": "Not One"}}),
            "runtimeClass",
        ),
        (json!({"image": {"repository": "oarlock:1"}}), "repository"),
        (json!({"image": {"pullPolicy": "Sometimes"}}), "pullPolicy"),
        (json!({"imagePullSecrets": ["pull"]}), "imagePullSecrets"),
        (json!({"operator": {"replicas": 0}}), "replicas"),
        (json!({"schedulerNames": []}), "schedulerNames"),
        (json!({"schedulerNames": ["a,b"]}), "schedulerNames"),
        (json!({"log": {"format": "xml"}}), "format"),
        (
            json!({"settings": {"OARLOCK_IGNORED_XIDS": [13]}}),
            "OARLOCK_IGNORED_XIDS",
        ),
    ];
    for (values, field) in cases {
        let error = render(programs, SYSTEM, &values)
            .err()
            .with_context(|| format!("{values} was accepted"))?;
        let named = error
            .to_string()
            .split_once("schema")
            .is_some_and(|(_, causes)| causes.contains(field));
        ensure!(
            named,
            "the schema did not refuse {values} for its {field}: {error}"
        );
    }
    Ok(())
}

pub fn keeps_to_its_namespace(programs: &Programs) -> Result<()> {
    // Unquoted, this name would be a number.
    let namespace = "123";
    for object in render(
        programs,
        namespace,
        &json!({"log": {"format": "json"}, "monitoring": {"enabled": true}}),
    )? {
        let what = format!("{} {}", kind(&object), name(&object));
        ensure!(
            !object.to_string().contains(SYSTEM),
            "{what} names {SYSTEM}"
        );
        let global = ["Cluster", "Custom", "Validating"]
            .iter()
            .any(|start| kind(&object).starts_with(start));
        for part in items(&object["subjects"])
            .iter()
            .chain((!global).then_some(&object["metadata"]))
        {
            same(&what, &part["namespace"], &json!(namespace))?;
        }
    }
    Ok(())
}

pub fn lints(programs: &Programs) -> Result<()> {
    let variants = [
        json!({}),
        json!({"agents": {"enabled": false}, "monitoring": {"enabled": true}}),
    ];
    variants
        .iter()
        .try_for_each(|values| helm(programs, &["lint", "--strict"], values).map(drop))
}

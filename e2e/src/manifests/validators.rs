//! What OLM and its validators ask of a bundle. Each rule comes with ways to break it.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Programs;
use super::bundle::{Bundle, CRD};
use super::objects::{find, kind, name, of_kind, text};
use crate::rig::kube::items;

/// A part of the complaint that an edit must draw, and the edit.
type Breakage = (&'static str, fn(&mut Bundle));

struct Rule {
    check: fn(&Bundle) -> Result<()>,
    breakages: &'static [Breakage],
}

const RULES: &[Rule] = &[
    Rule {
        check: is_annotated,
        breakages: &[
            ("mediatype", |bundle| bundle.annotations = json!({})),
            ("default channel", |bundle| {
                bundle.annotations["operators.operatorframework.io.bundle.channels.v1"] =
                    json!("other");
            }),
        ],
    },
    Rule {
        check: is_named_for_its_version,
        breakages: &[
            ("must be named", |bundle| {
                bundle.csv["metadata"]["name"] = json!("oarlock");
            }),
            ("X.Y.Z", |bundle| {
                bundle.csv["spec"]["version"] = json!("1.0");
            }),
            ("X.Y.Z", |bundle| {
                bundle.csv["spec"]["minKubeVersion"] = json!("v1.33.0");
            }),
        ],
    },
    Rule {
        check: can_be_listed,
        breakages: &[
            ("provider", |bundle| {
                bundle.csv["spec"]["provider"] = json!({});
            }),
            ("maintainers", |bundle| {
                bundle.csv["spec"]["maintainers"] = json!([]);
            }),
            ("links", |bundle| bundle.csv["spec"]["links"] = json!([])),
            ("icon", |bundle| bundle.csv["spec"]["icon"] = json!([])),
            ("icon", |bundle| {
                bundle.csv["spec"]["icon"][0]["mediatype"] = json!("image/bmp");
            }),
            ("capabilities", |bundle| {
                bundle.csv["metadata"]["annotations"]["capabilities"] = json!("Some");
            }),
            ("categories", |bundle| {
                bundle.csv["metadata"]["annotations"]["categories"] = json!("AI");
            }),
        ],
    },
    Rule {
        check: owns_the_crds_that_it_ships,
        breakages: &[
            ("not shipped", |bundle| {
                bundle.objects.retain(|object| kind(object) != CRD);
            }),
            ("not shipped", |bundle| {
                first_owned(bundle)["version"] = json!("v9");
            }),
            ("description", |bundle| {
                first_owned(bundle)["description"] = json!("");
            }),
            ("not owned", |bundle| {
                bundle.csv["spec"]["customresourcedefinitions"]["owned"] = json!([]);
            }),
        ],
    },
    Rule {
        check: has_valid_examples,
        breakages: &[
            ("cannot parse", |bundle| {
                bundle.csv["metadata"]["annotations"]["alm-examples"] = json!("[");
            }),
            ("no example", |bundle| {
                bundle.csv["metadata"]["annotations"]["alm-examples"] = json!("[]");
            }),
            ("not shipped", |bundle| {
                set_example(bundle, "Gang", &json!({}));
            }),
            ("is required", |bundle| {
                set_example(bundle, "PodGroup", &json!({}));
            }),
            ("not a field", |bundle| {
                set_example(bundle, "PodGroup", &json!({"minMember": 1, "size": 1}));
            }),
        ],
    },
    Rule {
        check: holds_only_what_olm_installs,
        breakages: &[
            ("cannot hold", |bundle| {
                bundle.objects.push(json!({"kind": "DaemonSet"}));
            }),
            ("cannot hold", |bundle| {
                bundle
                    .objects
                    .push(json!({"kind": "ValidatingAdmissionPolicy"}));
            }),
            ("a namespace", |bundle| {
                bundle
                    .objects
                    .push(json!({"kind": "Role", "metadata": {"namespace": "a"}}));
            }),
            ("a namespace", |bundle| {
                bundle
                    .objects
                    .push(json!({"kind": "RoleBinding", "subjects": [{"namespace": "a"}]}));
            }),
        ],
    },
    Rule {
        check: suits_all_namespaces,
        breakages: &[
            ("AllNamespaces", |bundle| {
                bundle.csv["spec"]["installModes"] = json!([{"type": "AllNamespaces"}]);
            }),
            ("dependencies", |bundle| {
                bundle.csv["spec"]["customresourcedefinitions"]["required"] = json!([{}]);
            }),
            ("every namespace", |bundle| {
                bundle.csv["spec"]["install"]["spec"]["permissions"] = json!([{}]);
            }),
        ],
    },
    Rule {
        check: leaves_its_accounts_to_olm,
        breakages: &[
            ("twice", |bundle| {
                bundle.objects.push(
                    json!({"kind": "ServiceAccount", "metadata": {"name": "oarlock-operator"}}),
                );
            }),
            ("no permissions", |bundle| {
                pod(bundle)["serviceAccountName"] = json!("other");
            }),
        ],
    },
    Rule {
        check: declares_its_requests_and_images,
        breakages: &[
            ("requests", |bundle| {
                pod(bundle)["containers"][0]["resources"] = json!({});
            }),
            ("relatedImages", |bundle| {
                pod(bundle)["containers"][0]["image"] = json!("other");
            }),
            ("OARLOCK_IMAGE", |bundle| {
                pod(bundle)["containers"][0]["env"] = json!([]);
            }),
        ],
    },
];

pub fn hold(_: &Programs) -> Result<()> {
    let bundle = Bundle::read()?;
    RULES.iter().try_for_each(|rule| (rule.check)(&bundle))
}

pub fn catch_breakage(_: &Programs) -> Result<()> {
    let sound = Bundle::read()?;
    for rule in RULES {
        for (wanted, breakage) in rule.breakages {
            let mut bundle = sound.clone();
            breakage(&mut bundle);
            let complaint = (rule.check)(&bundle)
                .err()
                .map(|error| format!("{error:#}"))
                .unwrap_or_default();
            ensure!(
                complaint.contains(wanted),
                "expected a complaint with {wanted:?}, and got {complaint:?}"
            );
        }
    }
    Ok(())
}

fn first_owned(bundle: &mut Bundle) -> &mut Value {
    &mut bundle.csv["spec"]["customresourcedefinitions"]["owned"][0]
}

fn pod(bundle: &mut Bundle) -> &mut Value {
    &mut bundle.csv["spec"]["install"]["spec"]["deployments"][0]["spec"]["template"]["spec"]
}

fn set_example(bundle: &mut Bundle, kind: &str, spec: &Value) {
    let examples = json!([{"apiVersion": "oarlock.dev/v1alpha1", "kind": kind, "spec": spec}]);
    bundle.csv["metadata"]["annotations"]["alm-examples"] = json!(examples.to_string());
}

fn is_annotated(bundle: &Bundle) -> Result<()> {
    for (key, wanted) in [
        ("mediatype", "registry+v1"),
        ("manifests", "manifests/"),
        ("metadata", "metadata/"),
    ] {
        ensure!(
            bundle.annotation(key)? == wanted,
            "the annotation {key} must be {wanted}"
        );
    }
    let default = bundle.annotation("channel.default")?;
    ensure!(
        bundle
            .annotation("channels")?
            .split(',')
            .any(|one| one == default),
        "the default channel is not a channel"
    );
    Ok(())
}

fn is_named_for_its_version(bundle: &Bundle) -> Result<()> {
    for pointer in ["/spec/version", "/spec/minKubeVersion"] {
        let release = text(&bundle.csv, pointer)?
            .split(['-', '+'])
            .next()
            .unwrap_or_default();
        let numbers: Result<Vec<u32>, _> = release.split('.').map(str::parse).collect();
        ensure!(
            numbers.is_ok_and(|numbers| numbers.len() == 3),
            "{pointer} is not X.Y.Z"
        );
    }
    let wanted = format!(
        "{}.v{}",
        bundle.annotation("package")?,
        text(&bundle.csv, "/spec/version")?
    );
    ensure!(
        name(&bundle.csv) == wanted,
        "the CSV must be named {wanted}"
    );
    Ok(())
}

fn can_be_listed(bundle: &Bundle) -> Result<()> {
    let required = "displayName description provider/name maintainers/0/name maintainers/0/email links/0/name \
                    links/0/url icon/0/base64data";
    for path in required.split(' ') {
        text(&bundle.csv, &format!("/spec/{path}"))?;
    }
    let levels = [
        "Basic Install",
        "Seamless Upgrades",
        "Full Lifecycle",
        "Deep Insights",
        "Auto Pilot",
    ];
    let choices: [(&str, &[&str]); 3] = [
        (
            "/spec/icon/0/mediatype",
            &["image/gif", "image/jpeg", "image/png", "image/svg+xml"],
        ),
        ("/metadata/annotations/capabilities", &levels),
        ("/metadata/annotations/categories", &["AI/Machine Learning"]),
    ];
    for (pointer, allowed) in choices {
        ensure!(
            allowed.contains(&text(&bundle.csv, pointer)?),
            "{pointer} must be one of {allowed:?}"
        );
    }
    Ok(())
}

/// The schema of a kind that the bundle ships.
fn schema<'a>(bundle: &'a Bundle, api_version: &str, kind: &str) -> Result<&'a Value> {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    let specs = of_kind(&bundle.objects, CRD).map(|crd| &crd["spec"]);
    let specs = specs.filter(|spec| spec["group"] == group && spec["names"]["kind"] == kind);
    let found = specs
        .flat_map(|spec| items(&spec["versions"]))
        .find(|served| served["name"] == version);
    Ok(
        &found.with_context(|| format!("{kind} {api_version} is not shipped"))?["schema"]["openAPIV3Schema"],
    )
}

fn owns_the_crds_that_it_ships(bundle: &Bundle) -> Result<()> {
    for owned in bundle.owned() {
        let (_, group) = text(owned, "/name")?.split_once('.').unwrap_or_default();
        schema(
            bundle,
            &format!("{group}/{}", text(owned, "/version")?),
            text(owned, "/kind")?,
        )?;
        text(owned, "/description")?;
    }
    for crd in of_kind(&bundle.objects, CRD).map(name) {
        ensure!(
            bundle.owned().iter().any(|owned| owned["name"] == crd),
            "{crd} is not owned"
        );
    }
    Ok(())
}

fn has_valid_examples(bundle: &Bundle) -> Result<()> {
    let examples = bundle.examples()?;
    for example in &examples {
        let schema = schema(bundle, text(example, "/apiVersion")?, kind(example))?;
        has_the_fields(
            kind(example),
            &example["spec"],
            &schema["properties"]["spec"],
        )?;
    }
    for owned in bundle.owned().iter().map(kind) {
        ensure!(
            of_kind(&examples, owned).next().is_some(),
            "{owned} has no example"
        );
    }
    Ok(())
}

/// Values and CEL rules take an API server to judge.
fn has_the_fields(path: &str, value: &Value, schema: &Value) -> Result<()> {
    for required in items(&schema["required"]).iter().filter_map(Value::as_str) {
        ensure!(
            value.get(required).is_some(),
            "{path}.{required} is required"
        );
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        let schema = schema["properties"]
            .get(key)
            .or(schema.get("additionalProperties"));
        let path = format!("{path}.{key}");
        has_the_fields(
            &path,
            field,
            schema.with_context(|| format!("{path} is not a field"))?,
        )?;
    }
    items(value)
        .iter()
        .try_for_each(|item| has_the_fields(path, item, &schema["items"]))
}

fn holds_only_what_olm_installs(bundle: &Bundle) -> Result<()> {
    let allowed = "CustomResourceDefinition Service ServiceAccount Role RoleBinding ClusterRole ClusterRoleBinding \
                   ConfigMap ServiceMonitor PodMonitor PrometheusRule PodDisruptionBudget PriorityClass NetworkPolicy";
    for object in &bundle.objects {
        ensure!(
            allowed.split(' ').any(|one| one == kind(object)),
            "a bundle cannot hold a {}",
            kind(object)
        );
        let fixed = items(&object["subjects"])
            .iter()
            .chain([&object["metadata"]])
            .any(|part| !part["namespace"].is_null());
        ensure!(
            !fixed,
            "{} {} names a namespace, which the installer chooses",
            kind(object),
            name(object)
        );
    }
    Ok(())
}

fn suits_all_namespaces(bundle: &Bundle) -> Result<()> {
    let spec = &bundle.csv["spec"];
    let mode = json!({"type": "AllNamespaces", "supported": true});
    ensure!(
        items(&spec["installModes"]).contains(&mode),
        "OLM v1 needs the mode AllNamespaces"
    );
    ensure!(
        items(&spec["customresourcedefinitions"]["required"]).is_empty(),
        "OLM v1 refuses dependencies"
    );
    ensure!(
        bundle.install("permissions").is_empty(),
        "OLM would grant `permissions` in every namespace"
    );
    Ok(())
}

fn leaves_its_accounts_to_olm(bundle: &Bundle) -> Result<()> {
    for deployment in bundle.install("deployments") {
        let account = text(deployment, "/spec/template/spec/serviceAccountName")?;
        let granted = bundle
            .install("clusterPermissions")
            .iter()
            .any(|grant| grant["serviceAccountName"] == account);
        ensure!(
            granted,
            "OLM would not create {account}, which has no permissions"
        );
        ensure!(
            find(&bundle.objects, "ServiceAccount", account).is_err(),
            "{account} would be created twice"
        );
    }
    Ok(())
}

fn declares_its_requests_and_images(bundle: &Bundle) -> Result<()> {
    let related = |image: &Value| {
        items(&bundle.csv["spec"]["relatedImages"])
            .iter()
            .any(|one| one["image"] == *image)
    };
    let pods = bundle
        .install("deployments")
        .iter()
        .map(|deployment| &deployment["spec"]["template"]["spec"]);
    for container in pods.flat_map(|pod| items(&pod["containers"])) {
        text(container, "/resources/requests/cpu")?;
        text(container, "/resources/requests/memory")?;
        ensure!(
            related(&container["image"]),
            "{} is not in relatedImages",
            container["image"]
        );
        let operand = items(&container["env"])
            .iter()
            .find(|variable| variable["name"] == "OARLOCK_IMAGE");
        ensure!(
            operand.is_some_and(|operand| related(&operand["value"])),
            "OARLOCK_IMAGE must be a related image"
        );
    }
    Ok(())
}

//! The OLM bundle: how it is made from the kustomize install, and what OLM makes of it.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::objects::{self, IMAGE, find, kind, name, of_kind, remove, text};
use super::{Programs, VERSION};
use crate::rig::kube::items;

pub const BASE: &str = "config/olm/base";
pub const MANIFESTS: &str = "config/olm/bundle/manifests";
pub const CRD: &str = "CustomResourceDefinition";
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Clone)]
pub struct Bundle {
    pub csv: Value,
    /// The other manifests.
    pub objects: Vec<Value>,
    pub annotations: Value,
}

impl Bundle {
    /// The one on disk.
    pub fn read() -> Result<Self> {
        let manifests = objects::files_in(MANIFESTS)?
            .iter()
            .map(|path| objects::read(path))
            .collect::<Result<Vec<_>>>()?;
        let (mut csvs, objects): (Vec<_>, _) = manifests
            .into_iter()
            .flatten()
            .partition(|object| kind(object) == "ClusterServiceVersion");
        ensure!(
            csvs.len() == 1,
            "{MANIFESTS} has {} ClusterServiceVersions",
            csvs.len()
        );
        Ok(Self {
            csv: csvs.remove(0),
            objects,
            annotations: annotations()?,
        })
    }

    pub fn build(programs: &Programs) -> Result<Self> {
        let all = objects::kustomize(programs, BASE)?;
        let mut bundle = Self {
            csv: objects::read_one(&format!("{BASE}/csv.yaml"))?,
            objects: Vec::new(),
            annotations: annotations()?,
        };
        let mut operator = find(&all, "Deployment", "oarlock-operator")?.clone();
        let image = text(&operator, IMAGE)?.to_owned();
        let environment =
            operator["spec"]["template"]["spec"]["containers"][0]["env"].as_array_mut();
        // Tools that mirror a bundle look for the operands' images here.
        environment
            .context("the operator has no env")?
            .push(json!({"name": "OARLOCK_IMAGE", "value": image}));

        // A ClusterRoleBinding must name its subject's namespace, which only OLM knows. So these go in the CSV.
        let mut in_csv = vec![
            ("Namespace", "oarlock-system"),
            ("Deployment", "oarlock-operator"),
        ];
        let mut permissions = Vec::new();
        for binding in of_kind(&all, "ClusterRoleBinding") {
            let (role, account) = (
                text(binding, "/roleRef/name")?,
                text(binding, "/subjects/0/name")?,
            );
            permissions
                .push(json!({"serviceAccountName": account, "rules": find(&all, "ClusterRole", role)?["rules"]}));
            in_csv.extend([
                ("ClusterRoleBinding", name(binding)),
                ("ClusterRole", role),
                ("ServiceAccount", account),
            ]);
        }
        // Roles stay manifests: in AllNamespaces mode, OLM grants a CSV's `permissions` in every namespace.
        let others = all
            .iter()
            .filter(|object| !in_csv.contains(&(kind(object), name(object))));
        bundle.objects = others.cloned().map(without_namespace).collect();

        let examples = objects::read(&format!("{BASE}/examples.yaml"))?;
        bundle.csv["metadata"]["name"] =
            json!(format!("{}.v{VERSION}", bundle.annotation("package")?));
        bundle.csv["metadata"]["annotations"]["alm-examples"] =
            json!(serde_json::to_string_pretty(&examples)?);
        bundle.csv["metadata"]["annotations"]["containerImage"] = json!(image);
        let deployment = json!({"name": name(&operator), "label": operator["metadata"]["labels"], "spec": operator["spec"]});
        let spec = &mut bundle.csv["spec"];
        spec["version"] = json!(VERSION);
        spec["relatedImages"] = json!([{"name": "oarlock", "image": image}]);
        spec["customresourcedefinitions"]["owned"] =
            of_kind(&all, CRD).flat_map(describe).collect();
        spec["install"] = json!({"strategy": "deployment", "spec": {"clusterPermissions": permissions, "deployments": [deployment]}});
        Ok(bundle)
    }

    /// One of metadata/annotations.yaml, by the middle of its key.
    pub fn annotation(&self, key: &str) -> Result<&str> {
        text(
            &self.annotations,
            &format!("/operators.operatorframework.io.bundle.{key}.v1"),
        )
    }

    /// A list in the CSV's install strategy.
    pub fn install(&self, list: &str) -> &[Value] {
        items(&self.csv["spec"]["install"]["spec"][list])
    }

    pub fn owned(&self) -> &[Value] {
        items(&self.csv["spec"]["customresourcedefinitions"]["owned"])
    }

    pub fn examples(&self) -> Result<Vec<Value>> {
        serde_json::from_str(text(&self.csv, "/metadata/annotations/alm-examples")?)
            .context("cannot parse alm-examples")
    }
}

fn annotations() -> Result<Value> {
    Ok(objects::read_one("config/olm/bundle/metadata/annotations.yaml")?["annotations"].take())
}

/// A RoleBinding's subject with no namespace is in the binding's own.
fn without_namespace(mut object: Value) -> Value {
    remove(&mut object["metadata"], "namespace");
    for subject in object
        .get_mut("subjects")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        remove(subject, "namespace");
    }
    object
}

fn describe(crd: &Value) -> impl Iterator<Item = Value> {
    let kind = &crd["spec"]["names"]["kind"];
    items(&crd["spec"]["versions"]).iter().map(move |version| {
        json!({
            "name": name(crd),
            "version": version["name"],
            "kind": kind,
            "displayName": kind,
            "description": version["schema"]["openAPIV3Schema"]["description"],
        })
    })
}

pub fn csv() -> Result<Value> {
    Ok(Bundle::read()?.csv)
}

pub fn examples() -> Result<Vec<Value>> {
    Bundle::read()?.examples()
}

/// What OLM creates from the bundle on disk in AllNamespaces mode, in an order that can be applied.
pub fn as_olm_would(namespace: &str) -> Result<Vec<Value>> {
    let bundle = Bundle::read()?;
    let mut all = bundle.objects.clone();
    for (index, grant) in bundle
        .install("clusterPermissions")
        .iter()
        .chain(bundle.install("permissions"))
        .enumerate()
    {
        let account = text(grant, "/serviceAccountName")?;
        if find(&all, "ServiceAccount", account).is_err() {
            all.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}}));
        }
        // OLM makes up the names, so nothing may rely on them.
        let (version, role) = (
            format!("{RBAC}/v1"),
            format!("{}-{index}", name(&bundle.csv)),
        );
        all.push(
            json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": role}, "rules": grant["rules"]}),
        );
        all.push(json!({
            "apiVersion": version,
            "kind": "ClusterRoleBinding",
            "metadata": {"name": role},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
        }));
    }
    for deployment in bundle.install("deployments") {
        let metadata = json!({"name": deployment["name"], "labels": deployment["label"]});
        let mut spec = deployment["spec"].clone();
        spec["template"]["metadata"]["annotations"]["olm.targetNamespaces"] = json!("");
        all.push(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}));
    }
    for object in &mut all {
        if ![CRD, "ClusterRole", "ClusterRoleBinding", "PriorityClass"].contains(&kind(object)) {
            object["metadata"]["namespace"] = json!(namespace);
        }
    }
    Ok(all)
}

pub fn labels_agree(_: &Programs) -> Result<()> {
    let dockerfile = objects::read_text("config/olm/bundle.Dockerfile")?;
    let labels = dockerfile
        .lines()
        .filter_map(|line| line.strip_prefix("LABEL ")?.split_once('='));
    let labels: Map<_, _> = labels
        .map(|(key, value)| (key.into(), value.into()))
        .collect();
    objects::same("labels", &labels.into(), &annotations()?)
        .context("bundle.Dockerfile against annotations.yaml")
}

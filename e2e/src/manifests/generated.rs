//! Which files are generated, and from what.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::bundle::{self, Bundle};
use super::objects::{files_in, kind, name, read_one, read_text};
use super::{Programs, catalog, monitoring};
use crate::rig::source;

const CHART_CRDS: &str = "config/chart/crds";
const CHART_FILES: &str = "config/chart/files";
const CHART_TEMPLATES: &str = "config/chart/templates/generated";
/// These hold nothing written by hand.
const FOLDERS: [&str; 5] = [
    CHART_CRDS,
    CHART_FILES,
    CHART_TEMPLATES,
    bundle::MANIFESTS,
    catalog::FOLDER,
];

/// Manifests that the chart takes as they are, but for the namespace, and whether only agents need them.
const SHARED_WITH_THE_CHART: [(&str, bool); 11] = [
    ("admission/workloads.yaml", false),
    ("rbac/operator.yaml", false),
    ("rbac/users.yaml", false),
    ("operator/disruption-budget.yaml", false),
    ("operator/quota.yaml", false),
    ("rbac/node-manager.yaml", true),
    ("rbac/privileged.yaml", true),
    ("admission/operator.yaml", true),
    ("rbac/agent.yaml", true),
    ("rbac/keeper.yaml", true),
    ("admission/policy.yaml", true),
];

pub fn generate(programs: &Programs) -> Result<()> {
    let files = contents(programs)?;
    for folder in FOLDERS {
        fs::create_dir_all(source(folder))?;
    }
    for path in leftovers(&files)? {
        fs::remove_file(source(&path)).with_context(|| format!("cannot remove {path}"))?;
    }
    files.iter().try_for_each(|(path, text)| {
        fs::write(source(path), text).with_context(|| format!("cannot write {path}"))
    })
}

pub fn are_current(programs: &Programs) -> Result<()> {
    let files = contents(programs)?;
    let mut stale = leftovers(&files)?;
    let differs = |path: &&String| read_text(path).ok().as_ref() != files.get(*path);
    stale.extend(files.keys().filter(differs).cloned());
    ensure!(
        stale.is_empty(),
        "run `make generate`; these are out of date: {}",
        stale.join(", ")
    );
    Ok(())
}

fn leftovers(files: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let present = FOLDERS
        .into_iter()
        .map(files_in)
        .collect::<Result<Vec<_>>>()?;
    Ok(present
        .into_iter()
        .flatten()
        .filter(|path| !files.contains_key(path))
        .collect())
}

/// The text of each generated file, by its path.
fn contents(programs: &Programs) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for path in files_in("crds")? {
        if let Some(plural) = path
            .strip_prefix("crds/")
            .and_then(|file| file.strip_suffix(".yaml"))
        {
            files.insert(
                format!("{CHART_CRDS}/{plural}.yaml"),
                header(&path) + &read_text(&path)?,
            );
        }
    }
    for (path, for_agents) in SHARED_WITH_THE_CHART {
        files.insert(
            format!("{CHART_TEMPLATES}/{}", path.replace('/', "-")),
            template(path, for_agents)?,
        );
    }
    files.insert(
        format!("{CHART_FILES}/rules.yaml"),
        header(monitoring::RULES) + &read_text(monitoring::RULES)?,
    );
    files.insert(
        format!("{CHART_FILES}/dashboard.json"),
        read_text(monitoring::DASHBOARD)?,
    );

    let rule = json!({
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "oarlock"},
        "spec": read_one(monitoring::RULES)?,
    });
    files.insert(
        "config/monitoring/prometheus-rule.yaml".into(),
        header(monitoring::RULES) + &yaml(&rule)?,
    );

    let bundle = Bundle::build(programs)?;
    for object in bundle.objects.iter().chain([&bundle.csv]) {
        // The CSV's own name holds the version.
        let stem = if *object == bundle.csv {
            bundle.annotation("package")?
        } else {
            name(object)
        };
        let path = format!(
            "{}/{stem}.{}.yaml",
            bundle::MANIFESTS,
            kind(object).to_lowercase()
        );
        files.insert(path, header(bundle::BASE) + &yaml(object)?);
    }
    let entries = catalog::entries(&bundle)?
        .iter()
        .map(yaml)
        .collect::<Result<Vec<_>>>()?;
    files.insert(
        catalog::FILE.into(),
        header(bundle::BASE) + &entries.join("---\n"),
    );
    Ok(files)
}

fn header(origin: &str) -> String {
    format!("# Generated from {origin} by `make generate`.\n")
}

fn yaml(value: &Value) -> Result<String> {
    Ok(serde_saphyr::to_string(value)?)
}

fn template(path: &str, for_agents: bool) -> Result<String> {
    let path = format!("config/{path}");
    // Quoted, since a namespace may be called 123 or no.
    let quoted =
        read_text(&path)?.replace("namespace: oarlock-system", "namespace: \"oarlock-system\"");
    let body = header(&path) + &quoted.replace("oarlock-system", "{{ .Release.Namespace }}");
    let names =
        "'scheduler-plugins-scheduler'{{ range .Values.schedulerNames }}, {{ toJson . }}{{ end }}]";
    let body = body.replace("'scheduler-plugins-scheduler']", names);
    Ok(if for_agents {
        ["{{- if .Values.agents.enabled }}\n", &body, "{{- end }}\n"].concat()
    } else {
        body
    })
}

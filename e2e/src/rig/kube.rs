//! The API server as tests use it. Objects are JSON, so that tests see what users see and share no types with the product.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::{Value, json};

use super::process::{Outcome, outcome, run_with};
use super::{RUNTIME, tools, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pod,
    Node,
    Namespace,
    Event,
    Job,
    Deployment,
    Budget,
    Lease,
    Gang,
    Domain,
    Devices,
    Policy,
    Queue,
    ForeignGroup,
    Claim,
    Volume,
    Class,
    CsiNode,
    CsiDriver,
    Capacity,
    StatefulSet,
    DeviceClass,
    Slice,
    TaintRule,
    ResourceClaim,
    ClaimTemplate,
    /// Any other namespaced kind, by the path of its API and its plural.
    Other(&'static str, &'static str),
}

/// A client whose namespaced calls go to one namespace.
#[derive(Clone)]
pub struct Kube {
    pub client: Client,
    pub namespace: String,
    pub kubeconfig: PathBuf,
    pub kubectl: PathBuf,
}

impl Kube {
    pub fn connect(kubeconfig: &Path) -> Result<Self> {
        let client = RUNTIME.block_on(async {
            let mut config = Config::from_custom_kubeconfig(
                Kubeconfig::read_from(kubeconfig)?,
                &KubeConfigOptions::default(),
            )
            .await?;
            (config.default_retry, config.proxy_url) = (false, None);
            anyhow::Ok(Client::try_from(config)?)
        })?;
        Ok(Self {
            client,
            namespace: "default".into(),
            kubeconfig: kubeconfig.into(),
            kubectl: tools::KUBECTL.main()?,
        })
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            ..self.clone()
        }
    }

    /// Creates a namespace that is ready for pods.
    pub fn new_namespace(&self, name: &str) -> Result<Self> {
        self.create(Kind::Namespace, &json!({"metadata": {"name": name}}))?;
        until("the namespace's service account", || {
            self.raw(&format!(
                "/api/v1/namespaces/{name}/serviceaccounts/default"
            ))
        })?;
        Ok(self.in_namespace(name))
    }

    fn url(&self, kind: Kind, name: &str) -> String {
        let (core, ours, storage, dra) = (
            "api/v1",
            "apis/oarlock.dev/v1alpha1",
            "apis/storage.k8s.io/v1",
            "apis/resource.k8s.io/v1",
        );
        let (group, plural, namespaced) = match kind {
            Kind::Pod => (core, "pods", true),
            Kind::Node => (core, "nodes", false),
            Kind::Namespace => (core, "namespaces", false),
            Kind::Event => (core, "events", true),
            Kind::Claim => (core, "persistentvolumeclaims", true),
            Kind::Volume => (core, "persistentvolumes", false),
            Kind::Class => (storage, "storageclasses", false),
            Kind::CsiNode => (storage, "csinodes", false),
            Kind::CsiDriver => (storage, "csidrivers", false),
            Kind::Capacity => (storage, "csistoragecapacities", true),
            Kind::DeviceClass => (dra, "deviceclasses", false),
            Kind::Slice => (dra, "resourceslices", false),
            Kind::TaintRule => ("apis/resource.k8s.io/v1alpha3", "devicetaintrules", false),
            Kind::ResourceClaim => (dra, "resourceclaims", true),
            Kind::ClaimTemplate => (dra, "resourceclaimtemplates", true),
            Kind::ForeignGroup => ("apis/scheduling.x-k8s.io/v1alpha1", "podgroups", true),
            Kind::Other(api, plural) => (api, plural, true),
            Kind::StatefulSet => ("apis/apps/v1", "statefulsets", true),
            Kind::Job => ("apis/batch/v1", "jobs", true),
            Kind::Deployment => ("apis/apps/v1", "deployments", true),
            Kind::Budget => ("apis/policy/v1", "poddisruptionbudgets", true),
            Kind::Lease => ("apis/coordination.k8s.io/v1", "leases", true),
            Kind::Gang => (ours, "podgroups", true),
            Kind::Domain => (ours, "computedomains", true),
            Kind::Devices => (ours, "nodedevices", false),
            Kind::Queue => (ours, "queues", false),
            Kind::Policy => (ours, "sharingpolicies", false),
        };
        let scope = if namespaced {
            format!("namespaces/{}/", self.namespace)
        } else {
            String::new()
        };
        format!("/{group}/{scope}{plural}/{name}")
            .trim_end_matches('/')
            .into()
    }

    pub fn send(&self, method: &str, url: &str, body: Option<&Value>) -> Result<String> {
        let content = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let request = http::Request::builder()
            .method(method)
            .uri(url)
            .header("content-type", content);
        let request = request.body(
            body.map(|body| body.to_string().into_bytes())
                .unwrap_or_default(),
        )?;
        let reply = RUNTIME.block_on(async {
            tokio::time::timeout(
                std::time::Duration::from_secs(30),
                self.client.request_text(request),
            )
            .await
        })?;
        reply.map_err(|error| match error {
            kube::Error::Api(status) => {
                anyhow::anyhow!("{method} {url}: {} {}", status.code, status.message)
            }
            other => other.into(),
        })
    }

    pub fn raw(&self, url: &str) -> Result<String> {
        self.send("GET", url, None)
    }

    pub fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.raw(&self.url(kind, name))?)?)
    }

    pub fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        Ok(items(&self.get(kind, "")?["items"]).to_vec())
    }

    pub fn create(&self, kind: Kind, object: &Value) -> Result<()> {
        self.send(
            "POST",
            &format!("{}?fieldValidation=Strict", self.url(kind, "")),
            Some(object),
        )
        .map(drop)
    }

    /// A merge patch. The name may end in `/status`.
    pub fn patch(&self, kind: Kind, name: &str, patch: &Value) -> Result<()> {
        self.send("PATCH", &self.url(kind, name), Some(patch))
            .map(drop)
    }

    pub fn annotate_node(&self, node: &str, key: &str, value: Option<&str>) -> Result<()> {
        self.patch(
            Kind::Node,
            node,
            &json!({"metadata": {"annotations": {key: value}}}),
        )
    }

    pub fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        self.send(
            "DELETE",
            &self.url(kind, name),
            Some(&json!({"propagationPolicy": "Background"})),
        )
        .map(drop)
    }

    /// For a pod on a node that has no kubelet.
    pub fn force_delete(&self, pod: &str) -> Result<()> {
        self.send(
            "DELETE",
            &self.url(Kind::Pod, pod),
            Some(&json!({"gracePeriodSeconds": 0})),
        )
        .map(drop)
    }

    pub fn logs(&self, pod: &str, container: &str) -> Result<String> {
        self.raw(&format!(
            "{}/log?container={container}",
            self.url(Kind::Pod, pod)
        ))
    }

    /// Waits until the object contains the pattern.
    pub fn expect(&self, kind: Kind, name: &str, pattern: &Value) -> Result<Value> {
        until(&format!("{kind:?} {name} to match {pattern}"), || {
            self.check(kind, name, pattern)
        })
    }

    pub fn check(&self, kind: Kind, name: &str, pattern: &Value) -> Result<Value> {
        let object = self.get(kind, name)?;
        ensure!(
            contains(&object, pattern),
            "it has the spec {} and the status {}",
            object["spec"],
            object["status"]
        );
        Ok(object)
    }

    pub fn expect_gone(&self, kind: Kind, name: &str) -> Result<()> {
        until(&format!("{kind:?} {name} to go"), || {
            match self.get(kind, name) {
                Ok(object) => anyhow::bail!("it has the status {}", object["status"]),
                Err(error) if error.to_string().contains(": 404 ") => Ok(()),
                Err(error) => Err(error),
            }
        })
    }

    /// Waits for an Event about an object of this namespace.
    pub fn expect_event(&self, object: &str, reason: &str, message: &str) -> Result<()> {
        let pattern = json!({"involvedObject": {"name": object}, "reason": reason, "message": format!("~{message}")});
        until(&format!("the Event {pattern}"), || {
            self.list(Kind::Event)?
                .iter()
                .any(|event| contains(event, &pattern))
                .then_some(())
                .context("there is none")
        })
    }

    /// The name of the namespace's one object of this kind.
    pub fn only(&self, kind: Kind) -> Result<String> {
        until(&format!("exactly one {kind:?}"), || {
            match &self.list(kind)?[..] {
                [object] => Ok(text(&object["metadata"]["name"]).into()),
                all => anyhow::bail!("there are {}", all.len()),
            }
        })
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.kubectl_with(args, "")
    }

    pub fn kubectl_with(&self, args: &[&str], input: &str) -> Result<String> {
        run_with(&mut self.kubectl_command(args), input)
    }

    /// What the API server warns of when the manifest is applied as a dry run.
    pub fn warnings(&self, manifest: &str) -> Result<String> {
        let mut command = self.kubectl_command(&["apply", "--dry-run=server", "-f", "-"]);
        Ok(outcome(&mut command, manifest)?.expect(0, &[])?.stderr)
    }

    fn kubectl_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.kubectl);
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .arg("--cache-dir")
            .arg(self.kubeconfig.with_extension("cache"));
        if self.namespace != "default" {
            command.args(["--namespace", &self.namespace]);
        }
        command.args(args);
        command
    }

    /// Runs `oarlock` as a person would, with these words as its arguments.
    pub fn oarlock(&self, words: &str, input: &str) -> Result<Outcome> {
        let mut command = Command::new(super::built("oarlock")?);
        outcome(
            command
                .args(words.split_whitespace())
                .env("KUBECONFIG", &self.kubeconfig),
            input,
        )
    }

    pub fn apply(&self, manifest: &str) -> Result<()> {
        self.kubectl_with(&["apply", "--server-side", "-f", "-"], manifest)
            .map(drop)
    }

    /// Applies a kustomization of the source tree.
    pub fn apply_folder(&self, folder: &str) -> Result<String> {
        self.kubectl(&[
            "apply",
            "--server-side",
            "-k",
            super::source(folder)
                .to_str()
                .context("the source path is not UTF-8")?,
        ])
    }
}

/// The sum of a metric's series that have all these parts, in a page of metrics.
pub fn sum(page: &str, name: &str, parts: &[&str]) -> f64 {
    let is_wanted = |line: &&str| {
        line.strip_prefix(name)
            .is_some_and(|rest| rest.starts_with(['{', ' ']))
            && parts.iter().all(|part| line.contains(part))
    };
    page.lines()
        .filter(is_wanted)
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum()
}

/// Makes many calls, sixteen at a time.
pub fn in_parallel<T: Sync>(all: &[T], call: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = all
            .chunks(all.len().div_ceil(16).max(1))
            .map(|part| scope.spawn(|| part.iter().try_for_each(&call)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a call panicked")?)
    })
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// Whether the value has all that the pattern has. `null` means absent, a string that starts with `~` may
/// occur anywhere in the text, and each item of a list must match some item.
pub fn contains(value: &Value, pattern: &Value) -> bool {
    match pattern {
        Value::Object(fields) => {
            value.is_object()
                && fields
                    .iter()
                    .all(|(key, pattern)| contains(&value[key], pattern))
        }
        Value::Array(patterns) => patterns
            .iter()
            .all(|pattern| items(value).iter().any(|item| contains(item, pattern))),
        Value::String(part) if part.starts_with('~') => value
            .as_str()
            .is_some_and(|whole| whole.contains(&part[1..])),
        _ => value == pattern,
    }
}

/// The pattern for an object with this condition.
pub fn condition(kind: &str, holds: bool, reason: &str, message: &str) -> Value {
    let status = if holds { "True" } else { "False" };
    json!({"status": {"conditions": [{"type": kind, "status": status, "reason": reason, "message": format!("~{message}")}]}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_fails_on_any_difference() {
        let value = json!({"a": [{"b": "some text", "c": 1}, {"c": 2}]});
        assert!(contains(
            &value,
            &json!({"a": [{"c": 2, "b": null}, {"b": "~text"}], "d": null})
        ));
        for pattern in [
            json!({"a": [{"b": "~text", "c": 2}]}),
            json!({"a": null}),
            json!({"d": {"e": null}}),
            json!({"d": "~"}),
        ] {
            assert!(!contains(&value, &pattern), "{pattern}");
        }
    }
}

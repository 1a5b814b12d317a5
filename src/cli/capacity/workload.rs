//! The pod that a manifest's object would make, as the API server would store it.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::Client;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::api::names::label;
use crate::cli::manifest::Document;
use crate::client::{Error, call};
use crate::model::quantity;

pub const KINDS: &str = "Pod, Job, CronJob, Deployment, StatefulSet or ReplicaSet";

pub struct Workload<'a> {
    pub document: &'a Document,
    /// Where the pod, or its template, is in the document.
    path: Vec<String>,
    /// How many pods run at once.
    pub size: u32,
    pod: Pod,
}

fn path(base: &[String], steps: &str) -> Vec<String> {
    base.iter()
        .cloned()
        .chain(
            steps
                .split('.')
                .filter(|step| !step.is_empty())
                .map(String::from),
        )
        .collect()
}

impl<'a> Workload<'a> {
    /// `None` for a kind that makes no pods.
    pub fn of(document: &'a Document) -> anyhow::Result<Option<Self>> {
        let (spec, sizes): (_, &[_]) = match document.kind() {
            "Pod" => ("", &[]),
            "Job" => ("spec", &["parallelism", "completions"]),
            "CronJob" => ("spec.jobTemplate.spec", &["parallelism", "completions"]),
            "Deployment" | "StatefulSet" | "ReplicaSet" => ("spec", &["replicas"]),
            _ => return Ok(None),
        };
        let spec = path(&[], spec);
        let given = |field: &str| {
            document
                .has(&path(&spec, field))
                .then(|| document.typed::<u32>(&path(&spec, field)))
                .transpose()
        };
        let sizes = sizes
            .iter()
            .map(|field| given(field))
            .collect::<anyhow::Result<Vec<_>>>()?;
        let size = sizes.iter().skip(1).flatten().fold(
            sizes.first().copied().flatten().unwrap_or(1),
            |size, cap| size.min(*cap),
        );

        let at = if spec.is_empty() {
            spec
        } else {
            path(&spec, "template")
        };
        let metadata = document
            .has(&path(&at, "metadata"))
            .then(|| document.typed::<ObjectMeta>(&path(&at, "metadata")))
            .transpose()?;
        let pod = Pod {
            metadata: metadata.unwrap_or_default(),
            spec: Some(document.typed::<PodSpec>(&path(&at, "spec"))?),
            status: None,
        };
        let workload = Self {
            document,
            path: at,
            size: size.max(1),
            pod,
        };
        workload.check().map(|()| Some(workload))
    }

    fn check(&self) -> anyhow::Result<()> {
        let spec = self.pod.spec.clone().unwrap_or_default();
        if spec.containers.is_empty() {
            return Err(self.document.error(
                &path(&self.path, "spec.containers"),
                "a pod needs a container",
            ));
        }
        for (list, containers) in [
            ("containers", spec.containers),
            ("initContainers", spec.init_containers.unwrap_or_default()),
        ] {
            for (at, resources) in containers
                .into_iter()
                .enumerate()
                .filter_map(|(at, container)| Some((at, container.resources?)))
            {
                for (kind, amounts) in [
                    ("requests", resources.requests),
                    ("limits", resources.limits),
                ] {
                    for (name, amount) in amounts.into_iter().flatten() {
                        let place = [
                            path(&self.path, &format!("spec.{list}.{at}.resources.{kind}")),
                            vec![name],
                        ]
                        .concat();
                        quantity::units(&amount.0)
                            .map_err(|error| self.document.error(&place, error))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// A dry run adds what admission would: default requests, a runtime class's overhead, tolerations. Where the
    /// user may not create pods, only the limits become requests, and the second value says so.
    pub async fn admitted(
        &self,
        client: &Client,
        namespace: &str,
    ) -> anyhow::Result<(Pod, Option<String>)> {
        let mut labels = self.pod.metadata.labels.clone().unwrap_or_default();
        labels.retain(|key, _| !label::RANKS.contains(&key.as_str()));
        if self.document.kind() == "Job" {
            labels.extend(
                ["job-name", "batch.kubernetes.io/job-name"]
                    .map(|key| (key.into(), self.document.name().into())),
            );
        }
        let annotations = self.pod.metadata.annotations.clone();
        let metadata = ObjectMeta {
            generate_name: Some("capacity-".into()),
            labels: Some(labels),
            annotations,
            ..ObjectMeta::default()
        };
        let mut spec = self.document.typed::<Value>(&path(&self.path, "spec"))?;
        if let Some(fields) = spec.as_object_mut() {
            // A pod that was saved from a cluster has these, and a new one must not.
            fields.retain(|name, _| {
                !["nodeName", "schedulingGates", "ephemeralContainers"].contains(&name.as_str())
            });
        }
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let url = format!(
            "{}?dryRun=All&fieldValidation=Strict",
            <Pod as kube::Resource>::url_path(&(), Some(namespace))
        );
        let request = http::Request::post(url)
            .header("content-type", "application/json")
            .body(serde_json::to_vec(&pod)?);
        match call(client.request::<Pod>(
            request.map_err(|_| anyhow::anyhow!("{namespace:?} is not a namespace's name"))?,
        ))
        .await
        {
            Ok(pod) => Ok((pod, None)),
            Err(Error::Refused {
                code: 400, message, ..
            }) => Err(self.document.error(&path(&self.path, "spec"), message)),
            Err(Error::Refused {
                code: 403 | 404 | 422,
                message,
                ..
            }) => {
                let mut pod: Pod = serde_json::from_value(pod)?;
                pod.metadata.namespace = Some(namespace.into());
                let containers = pod.spec.iter_mut().flat_map(|spec| {
                    spec.containers
                        .iter_mut()
                        .chain(spec.init_containers.iter_mut().flatten())
                });
                for resources in containers.filter_map(|container| container.resources.as_mut()) {
                    resources.requests = Some(
                        resources
                            .limits
                            .clone()
                            .into_iter()
                            .chain(resources.requests.take())
                            .flatten()
                            .collect(),
                    );
                }
                Ok((
                    pod,
                    Some(format!(
                        "counted without the cluster's defaults, since a dry run of the pod failed: {message}"
                    )),
                ))
            }
            Err(error) => Err(error.about::<Pod>("try")),
        }
    }
}

//! A manifest's pod template, and the pod that the API server would store for it.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod, PodSpec};
use kube::Client;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::names::label;
use crate::cli::manifest::Document;
use crate::client::{Error, call};
use crate::model::quantity;
use crate::scheduler::ingest::AnyPod;
use crate::scheduler::source::fill_in_requests;

pub struct Template<'a> {
    document: &'a Document,
    /// Where the pod, or its template, is in the document.
    path: Vec<String>,
    pub metadata: ObjectMeta,
    /// A StatefulSet's claim templates.
    pub claims: Vec<PersistentVolumeClaim>,
}

pub struct Admitted {
    pub pod: Pod,
    /// The claims that each such pod gets.
    pub claims: Vec<PersistentVolumeClaimSpec>,
    /// Why the dry run failed, if it did.
    pub refusal: Option<String>,
}

pub fn path(base: &[String], steps: &str) -> Vec<String> {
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

impl<'a> Template<'a> {
    pub fn at(document: &'a Document, at: Vec<String>) -> anyhow::Result<Self> {
        let template = Self {
            metadata: document
                .optional(&path(&at, "metadata"))?
                .unwrap_or_default(),
            claims: Vec::new(),
            document,
            path: at,
        };
        template.check(document.typed(&path(&template.path, "spec"))?)?;
        Ok(template)
    }

    fn check(&self, spec: PodSpec) -> anyhow::Result<()> {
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

    /// A dry run adds what admission would: default requests, a runtime class's overhead, tolerations. Where it is
    /// refused, only the limits become requests.
    pub async fn admitted(&self, client: &Client, namespace: &str) -> anyhow::Result<Admitted> {
        let mut labels = self.metadata.labels.clone().unwrap_or_default();
        labels.retain(|key, _| !label::RANKS.contains(&key.as_str()));
        let metadata = ObjectMeta {
            generate_name: Some("capacity-".into()),
            labels: Some(labels),
            annotations: self.metadata.annotations.clone(),
            ..ObjectMeta::default()
        };
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.new_spec()?});
        let (mut pod, refusal): (Pod, _) =
            match dry_run::<AnyPod>(client, namespace, "pods", &pod).await? {
                Ok(pod) => (pod.into(), None),
                Err(Error::Refused {
                    code: 400, message, ..
                }) => return Err(self.document.error(&path(&self.path, "spec"), message)),
                Err(Error::Refused {
                    code: 403 | 404 | 422,
                    message,
                    ..
                }) => (serde_json::from_value::<AnyPod>(pod)?.into(), Some(message)),
                Err(error) => return Err(error.about::<Pod>("try")),
            };
        pod.metadata.namespace = Some(namespace.into());
        if let Some(spec) = &mut pod.spec {
            fill_in_requests(spec);
            spec.volumes
                .iter_mut()
                .for_each(|volumes| volumes.retain(|volume| !self.is_claim_template(&volume.name)));
        }

        let mut claims = Vec::new();
        for claim in &self.claims {
            // This gives it the default class.
            let new = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"generateName": "capacity-"}, "spec": claim.spec});
            let stored =
                dry_run::<PersistentVolumeClaim>(client, namespace, "persistentvolumeclaims", &new)
                    .await?;
            claims.extend(stored.map_or_else(|_| claim.spec.clone(), |stored| stored.spec));
        }
        Ok(Admitted {
            pod,
            claims,
            refusal,
        })
    }

    fn is_claim_template(&self, volume: &str) -> bool {
        self.claims
            .iter()
            .any(|claim| claim.metadata.name.as_deref() == Some(volume))
    }

    /// The spec as written, since the API server's types may be newer than Oarlock's.
    fn new_spec(&self) -> anyhow::Result<Value> {
        let mut spec = self
            .document
            .typed::<serde_json::Map<String, Value>>(&path(&self.path, "spec"))?;
        // A pod that was saved from a cluster has these, and a new one must not.
        spec.retain(|name, _| {
            !["nodeName", "schedulingGates", "ephemeralContainers"].contains(&name.as_str())
        });
        if let Value::Array(volumes) = spec.entry("volumes").or_insert(json!([])) {
            volumes.retain(|volume| {
                !self.is_claim_template(volume["name"].as_str().unwrap_or_default())
            });
            let names = self.claims.iter().map(|claim| &claim.metadata.name);
            volumes.extend(
                names.map(
                    |name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}),
                ),
            );
        }
        Ok(spec.into())
    }
}

async fn dry_run<K: DeserializeOwned>(
    client: &Client,
    namespace: &str,
    plural: &str,
    object: &Value,
) -> anyhow::Result<Result<K, Error>> {
    let url = format!("/api/v1/namespaces/{namespace}/{plural}?dryRun=All&fieldValidation=Strict");
    let request = http::Request::post(url)
        .header("content-type", "application/json")
        .body(serde_json::to_vec(object)?)
        .map_err(|_| anyhow::anyhow!("{namespace:?} is not a namespace's name"))?;
    Ok(call(client.request(request)).await)
}

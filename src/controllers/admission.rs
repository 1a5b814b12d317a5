//! The policy that keeps each agent to its own node, for installs that cannot ship one.

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::api::names::{label, object};
use crate::client::request;
use crate::timers;

const POLICY: &str = include_str!("../../config/admission/policy.yaml");

pub async fn apply(client: &Client, namespace: &str) {
    while let Err(error) = try_apply(client, namespace).await {
        tracing::warn!(
            "cannot apply the admission policy {}: {error:#}",
            object::AGENT
        );
        tokio::time::sleep(timers::RECONCILE_RETRY.get()).await;
    }
}

async fn try_apply(client: &Client, namespace: &str) -> anyhow::Result<()> {
    for mut part in
        serde_saphyr::from_multiple::<Value>(&POLICY.replace("oarlock-system", namespace))?
    {
        part["metadata"]["labels"] = json!({label::DERIVED: "true"});
        if part["kind"] == "ValidatingAdmissionPolicy" {
            request::apply(
                &Api::<ValidatingAdmissionPolicy>::all(client.clone()),
                object::AGENT,
                &part,
            )
            .await?;
        } else {
            request::apply(
                &Api::<ValidatingAdmissionPolicyBinding>::all(client.clone()),
                object::AGENT,
                &part,
            )
            .await?;
        }
    }
    Ok(())
}

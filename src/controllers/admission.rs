//! The policy that keeps each agent to its own node, for installs that cannot ship one.

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::RETRY;
use crate::api::names::{MANAGER, label, object};
use crate::client::call;

const POLICY: &str = include_str!("../../config/admission/policy.yaml");

pub async fn apply(client: &Client, namespace: &str) {
    while let Err(error) = try_apply(client, namespace).await {
        tracing::warn!(
            "cannot apply the admission policy {}: {error:#}",
            object::AGENT
        );
        tokio::time::sleep(RETRY).await;
    }
}

async fn try_apply(client: &Client, namespace: &str) -> anyhow::Result<()> {
    let params = PatchParams::apply(MANAGER).force();
    for mut part in
        serde_saphyr::from_multiple::<Value>(&POLICY.replace("oarlock-system", namespace))?
    {
        part["metadata"]["labels"] = json!({label::DERIVED: "true"});
        if part["kind"] == "ValidatingAdmissionPolicy" {
            call(Api::<ValidatingAdmissionPolicy>::all(client.clone()).patch(
                object::AGENT,
                &params,
                &Patch::Apply(part),
            ))
            .await?;
        } else {
            call(
                Api::<ValidatingAdmissionPolicyBinding>::all(client.clone()).patch(
                    object::AGENT,
                    &params,
                    &Patch::Apply(part),
                ),
            )
            .await?;
        }
    }
    Ok(())
}

//! The admission policies and the quota, for an install that cannot ship them.

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::api::names::object;
use crate::client::{request, write};
use crate::timers;

const USUAL_SCHEDULERS: &str = "['oarlock', 'volcano', 'scheduler-plugins-scheduler']";

/// Objects of the kustomize install that share a name.
#[derive(Clone, Copy)]
pub struct Manifest {
    name: &'static str,
    text: &'static str,
}

pub const AGENT_POLICY: Manifest = Manifest {
    name: object::AGENT,
    text: include_str!("../../config/admission/policy.yaml"),
};
pub const OPERATOR_POLICY: Manifest = Manifest {
    name: object::OPERATOR,
    text: include_str!("../../config/admission/operator.yaml"),
};
pub const WORKLOADS_POLICY: Manifest = Manifest {
    name: object::WORKLOADS,
    text: include_str!("../../config/admission/workloads.yaml"),
};
pub const QUOTA: Manifest = Manifest {
    name: object::QUOTA,
    text: include_str!("../../config/operator/quota.yaml"),
};

impl Manifest {
    /// Returns once it is applied.
    pub async fn apply(self, client: &Client, namespace: &str, schedulers: &[String]) {
        while let Err(error) = self.try_apply(client, namespace, schedulers).await {
            tracing::warn!("cannot apply {}: {error:#}", self.name);
            tokio::time::sleep(timers::RECONCILE_RETRY.get()).await;
        }
    }

    async fn try_apply(
        self,
        client: &Client,
        namespace: &str,
        schedulers: &[String],
    ) -> anyhow::Result<()> {
        let text = self.text.replace("oarlock-system", namespace);
        let text = text.replace(USUAL_SCHEDULERS, &json!(schedulers).to_string());
        for mut part in serde_saphyr::from_multiple::<Value>(&text)? {
            part["metadata"]["labels"] = json!(write::derived_labels());
            let client = client.clone();
            if part["kind"] == "ResourceQuota" {
                // As text, since YAML reads a namespace called 123 as a number.
                part["metadata"]["namespace"] = namespace.into();
                let api = Api::<ResourceQuota>::namespaced(client, namespace);
                request::apply(&api, self.name, &part).await?;
            } else if part["kind"] == "ValidatingAdmissionPolicy" {
                let api = Api::<ValidatingAdmissionPolicy>::all(client);
                request::apply(&api, self.name, &part).await?;
            } else {
                let api = Api::<ValidatingAdmissionPolicyBinding>::all(client);
                request::apply(&api, self.name, &part).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::workload::KNOWN_KEYS;

    #[test]
    fn the_policy_for_workloads_knows_the_keys_that_the_operator_knows() {
        let policy = &serde_saphyr::from_multiple::<Value>(WORKLOADS_POLICY.text).unwrap()[0];
        let expression = |name: &str| {
            let mut variables = policy["spec"]["variables"].as_array().unwrap().iter();
            variables.find(|own| own["name"] == name).unwrap()["expression"]
                .as_str()
                .unwrap()
        };
        assert_eq!(expression("schedulers"), USUAL_SCHEDULERS);
        for (name, keys) in ["wishes", "records", "labels"].into_iter().zip(KNOWN_KEYS) {
            assert_eq!(
                serde_saphyr::from_str::<Vec<String>>(expression(name)).unwrap(),
                keys
            );
        }
    }
}

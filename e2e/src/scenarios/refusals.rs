//! Admission policies that make the API server refuse what Oarlock writes.

use anyhow::Result;
use serde_json::{Value, json};

use super::Test;
use super::fixtures::{pod, same};
use crate::rig::kube::Kind;
use crate::rig::until;

fn on_bindings(expression: &str, message: &str) -> Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]});
    let check = json!({"expression": expression, "message": message});
    json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [check]})
}

impl<C> Test<'_, C> {
    /// Applies a ValidatingAdmissionPolicy and its binding, both of this name. They take effect a moment later.
    pub fn deny(&self, name: &str, policy: &Value) -> Result<()> {
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        for (kind, spec) in [
            ("ValidatingAdmissionPolicy", policy),
            ("ValidatingAdmissionPolicyBinding", &binding),
        ] {
            let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            self.kube.apply(&object.to_string())?;
        }
        Ok(())
    }

    /// Has the API server refuse every Binding of this namespace's pods whose names start with `refused`.
    pub fn refuse_bindings(&self) -> Result<()> {
        let name = &self.kube.namespace;
        let allowed =
            format!("request.namespace != '{name}' || !request.name.startsWith('refused')");
        self.deny(name, &on_bindings(&allowed, "not today"))?;
        self.expect_binding_refused("refused-probe", "any", "not today")
    }

    /// Waits until a dry run of the Binding is refused. The pod is made for this, and no scheduler takes it.
    fn expect_binding_refused(&self, name: &str, node: &str, message: &str) -> Result<()> {
        let probe = pod(name, &json!({})).spec("schedulerName", json!("nobody"));
        self.kube.create(Kind::Pod, &probe.0)?;
        let namespace = &self.kube.namespace;
        let url = format!("/api/v1/namespaces/{namespace}/pods/{name}/binding?dryRun=All");
        let binding = json!({"metadata": {"name": name}, "target": {"name": node}});
        until("the policy to take effect", || {
            let reply = self.kube.send("POST", &url, Some(&binding));
            same(
                reply.is_err_and(|error| error.to_string().contains(message)),
                true,
            )
        })
    }

    pub fn refuse_bindings_to(&self, node: &str) -> Result<()> {
        let allowed = format!("object.target.name != '{node}'");
        self.deny(node, &on_bindings(&allowed, "not there"))?;
        self.expect_binding_refused("probe", node, "not there")
    }
}

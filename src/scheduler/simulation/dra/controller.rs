//! What the controller manager does for resource claims.

use itertools::Itertools;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use serde_json::{from_value, json};

use super::objects::ENTRY;
use crate::api::workload::controller_uid;
use crate::model::dra::status::StatusChange;
use crate::scheduler::cache::dra::PodClaim;
use crate::scheduler::simulation::world::{Kind, Object, World};

impl World {
    /// Makes one change. False when none is needed.
    pub fn tend_claims(&mut self) -> bool {
        let version = self.version;
        for claim in self.resource_claims().cloned().collect_vec() {
            self.clean_up(&claim);
            if self.version != version {
                return true;
            }
        }
        self.make_a_claim();
        self.version != version
    }

    /// Pods' names are their UIDs.
    fn is_done(&self, pod: &str) -> bool {
        self.pod(pod)
            .is_none_or(|pod| pod.finished() || (pod.terminating() && pod.placed.is_none()))
    }

    /// Like the real one, it deallocates only a claim whose last pod it has taken off the list itself.
    fn clean_up(&mut self, claim: &ResourceClaim) {
        let (name, status) = (claim.name_any(), claim.status.clone().unwrap_or_default());
        let (done, left): (Vec<_>, Vec<_>) = status
            .reserved_for
            .into_iter()
            .flatten()
            .partition(|own| self.is_done(&own.uid));
        let is_deleting = claim.metadata.deletion_timestamp.is_some();
        if left.is_empty() && !claim.finalizers().is_empty() && (is_deleting || !done.is_empty()) {
            self.change_claim_status(&name, StatusChange::Deallocate);
            self.change_resource_claim(&name, |claim| claim.metadata.finalizers = None);
        } else if !done.is_empty() {
            self.change_claim_status(&name, StatusChange::SetConsumers(left));
        } else if controller_uid(&claim.metadata).is_some_and(|pod| self.is_done(pod)) {
            self.delete_resource_claim(&name);
        }
    }

    fn make_a_claim(&mut self) {
        let awaited = self.pods().filter(|pod| pod.is_active()).find_map(|pod| {
            let [PodClaim::Awaited(template)] = &*pod.device_claims else {
                return None;
            };
            match self.get(Kind::Template, &template.name)? {
                Object::Template(spec) => Some((pod.key.name.clone(), spec.clone())),
                _ => None,
            }
        });
        let Some((pod, spec)) = awaited else { return };
        // The claim has its pod's name.
        if self.resource_claim(&pod).is_none() {
            let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": pod, "controller": true});
            let claim =
                json!({"metadata": {"name": pod, "ownerReferences": [owner]}, "spec": spec});
            return self.put_resource_claim(from_value(claim).unwrap());
        }
        let statuses = json!([{"name": ENTRY, "resourceClaimName": pod}]);
        self.change_pod(&pod, |pod| {
            pod.status.get_or_insert_default().resource_claim_statuses =
                from_value(statuses).unwrap();
        });
    }
}

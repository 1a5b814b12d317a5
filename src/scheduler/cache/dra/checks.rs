//! Why no node would do for a pod's resource claims yet.

use itertools::Itertools;

use super::PodClaim;
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::model::Signature;
use crate::model::dra::claim::{ClaimSpec, Request};
use crate::model::dra::device::Effect;
use crate::model::dra::selection::Verdicts;
use crate::model::dra::status::{Claim, Readiness};
use crate::model::node::Node;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::index::Preference;
use crate::scheduler::cache::pod::PodEntry;

/// A reason, and what the claim does.
type Objection = (Reason, String);

fn waiting(what: impl Into<String>) -> Objection {
    (Reason::WaitingForDevices, what.into())
}

impl Cache {
    pub fn check_device_claims(&self, pod: &PodEntry) -> Result<(), Cause> {
        let name = &pod.key.name;
        if !pod.device_claims.is_empty() && !self.dra.are_claims_listed {
            return Err(Reason::Unsupported.because(format!(
                "pod {name} has a DRA resource claim, but the cluster does not serve resource.k8s.io/v1, or Oarlock's role does not cover it"
            )));
        }
        let about = |kind: &str, key: &Key, (reason, what): Objection| {
            reason.because(format!("for pod {name}, the {kind} {} {what}", key.name))
        };
        for own in &pod.device_claims {
            match own {
                PodClaim::Named(key) | PodClaim::Made { claim: key, .. } => self
                    .check_claim(pod, key, own.template().is_some())
                    .map_err(|objection| about("ResourceClaim", key, objection))?,
                PodClaim::Awaited(key) | PodClaim::Imagined(key) => {
                    match self.dra.templates.get(key) {
                        None => Err(waiting("does not exist")),
                        Some(spec) if matches!(own, PodClaim::Imagined(_)) => {
                            self.check_spec(pod, spec)
                        }
                        Some(_) => Err(waiting("has not been made into a claim yet")),
                    }
                    .map_err(|objection| about("ResourceClaimTemplate", key, objection))?;
                }
            }
        }
        self.check_claimed_domains(pod)?;
        let Some((key, claim)) = self.extended_claim(pod) else {
            return Ok(());
        };
        match claim.allocation {
            Some(_) => self.check_claim(pod, key, true),
            None => Err(waiting("is left from an earlier try, and is being deleted")),
        }
        .map_err(|objection| about("ResourceClaim", key, objection))
    }

    fn check_claim(&self, pod: &PodEntry, key: &Key, is_made: bool) -> Result<(), Objection> {
        let claim = self
            .dra
            .claims
            .get(key)
            .ok_or_else(|| waiting("does not exist"))?;
        if claim.is_deleting {
            return Err(waiting("is being deleted"));
        }
        if is_made && claim.owner.as_ref() != Some(&pod.uid) {
            return Err(waiting("was not made for this pod"));
        }
        if claim.allocation.is_some() && claim.spec.unsupported.is_none() {
            self.check_allocation(key, claim)
        } else {
            self.check_spec(pod, &claim.spec)
        }
    }

    fn check_allocation(&self, key: &Key, claim: &Claim) -> Result<(), Objection> {
        if let Readiness::Failed(why) = &claim.readiness {
            return Err(waiting(format!("cannot be used, as {why}")));
        }
        let is_running = || {
            let mut pods = claim
                .consumers
                .iter()
                .filter_map(|own| self.consumer(key, own));
            pods.any(|pod| self[pod].bound().is_some())
        };
        for grant in claim.allocation.iter().flat_map(|own| &own.grants) {
            let device = &grant.device;
            if self.is_contested(grant) && !is_running() {
                return Err(waiting(format!(
                    "has the device {device}, which another claim has too"
                )));
            }
            let taints = self.device_of(grant).map(|own| &own.taints);
            let tolerations = claim
                .spec
                .request(&grant.request)
                .map_or(&[][..], |own| &own.tolerations);
            let mut evicting = taints
                .into_iter()
                .flatten()
                .filter(|own| own.effect == Effect::NoExecute);
            if let Some(taint) = evicting.find(|own| !own.is_tolerated(tolerations)) {
                return Err(waiting(format!(
                    "has the device {device}, which has the taint {}",
                    taint.key
                )));
            }
        }
        Ok(())
    }

    fn check_spec(&self, pod: &PodEntry, spec: &ClaimSpec) -> Result<(), Objection> {
        let unsupported = |what: &str| {
            (
                Reason::Unsupported,
                format!("{what}, which Oarlock's scheduler cannot honour yet"),
            )
        };
        if let Some(what) = spec.unsupported {
            return Err(unsupported(&format!("has {what}")));
        }
        // Asking is what has them evaluated, so all are asked for before the first can end the check.
        let all = spec
            .alternatives()
            .map(|own| (own, self.verdicts(&pod.key.namespace, own)));
        for (request, verdicts) in all.collect_vec() {
            let class = &request.class;
            match self.dra.classes.get(class).map(|own| &own.selectors) {
                None => {
                    return Err(waiting(format!(
                        "names the DeviceClass {class}, which does not exist"
                    )));
                }
                Some(None) => {
                    return Err(unsupported(&format!(
                        "has in its class {class} an unknown kind of selector"
                    )));
                }
                Some(Some(_)) => {}
            }
            let verdicts =
                verdicts.ok_or_else(|| waiting("has selectors that are being evaluated"))?;
            let failure = self
                .meets_a_failure(pod, request, verdicts)
                .then_some(&verdicts.failure);
            if let Some(why) = verdicts.broken.as_ref().or(failure) {
                let request = &request.name;
                return Err((
                    Reason::InvalidRequest,
                    format!(
                        "has a selector, in the request {request} or the class {class}, that {why}"
                    ),
                ));
            }
        }
        Ok(())
    }

    /// Kubernetes takes a selector that fails on one node for a mistake, and tries no other node.
    fn meets_a_failure(&self, pod: &PodEntry, request: &Request, verdicts: &Verdicts) -> bool {
        let Some(constraints) = pod.constraints().filter(|_| !verdicts.failures.is_empty()) else {
            return false;
        };
        let id = self.selection(request).map(|own| own.id());
        let fails = |node: &Node| {
            let mut devices = self.pools_of(node).flat_map(|pool| &pool.devices);
            devices.any(|own| {
                verdicts.failures.contains(own.serial) && own.device.reach.includes(node)
            })
        };
        let signature = Signature::of(&(id, verdicts.end, self.dra.supply_version));
        let (failing, _) = self.filter(
            signature,
            || None,
            |node| fails(node).then(Preference::default),
        );
        failing
            .nodes
            .intersects(&self.allowed_nodes(constraints).0.nodes)
    }
}

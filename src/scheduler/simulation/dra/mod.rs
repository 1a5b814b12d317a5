//! Resource claims in the simulation: their objects, what the core's writes do to them, and the controller manager's part.

mod cases;
pub mod checker;
mod controller;
pub mod objects;
mod queue_cases;
mod race_cases;
mod scene;

use itertools::Itertools;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use kube::core::FinalizerExt;

use super::world::{Kind, Object, World};
use super::{Delivery, Simulation};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::model::dra::extended;
use crate::model::dra::status::{self, Claim, FINALIZER, StatusChange};
use crate::scheduler::cache::dra::{ClaimOrigin, ClaimRelease, ClaimWrite};
use crate::scheduler::effect::Outcome;
use crate::scheduler::order::GangId;

impl World {
    pub fn resource_claim(&self, name: &str) -> Option<&ResourceClaim> {
        match self.get(Kind::ResourceClaim, name)? {
            Object::ResourceClaim(claim) => Some(claim),
            _ => None,
        }
    }

    pub fn resource_claims(&self) -> impl Iterator<Item = &ResourceClaim> {
        self.names(Kind::ResourceClaim)
            .filter_map(|name| self.resource_claim(name))
    }

    pub fn put_resource_claim(&mut self, mut claim: ResourceClaim) {
        let name = claim.name_any();
        if claim.metadata.deletion_timestamp.is_some() && claim.finalizers().is_empty() {
            return self.remove(Kind::ResourceClaim, &name);
        }
        claim.metadata.resource_version = Some(self.version.to_string());
        claim.metadata.uid.get_or_insert(self.version.to_string());
        self.put(&name, Object::ResourceClaim(claim.into()));
    }

    pub fn change_resource_claim(&mut self, name: &str, change: impl FnOnce(&mut ResourceClaim)) {
        if let Some(mut claim) = self.resource_claim(name).cloned() {
            change(&mut claim);
            if self.resource_claim(name) != Some(&claim) {
                self.put_resource_claim(claim);
            }
        }
    }

    fn delete_resource_claim(&mut self, name: &str) {
        let now = self.whole_second();
        self.change_resource_claim(name, |claim| {
            _ = claim.metadata.deletion_timestamp.get_or_insert(now);
        });
    }

    fn change_claim_status(&mut self, name: &str, change: StatusChange) {
        self.change_resource_claim(name, |claim| {
            let status = claim.status.get_or_insert_default();
            match change {
                StatusChange::Allocate(allocation, pods) => {
                    (status.allocation, status.reserved_for) = (Some(*allocation), Some(pods));
                }
                StatusChange::SetConsumers(pods) => status.reserved_for = Some(pods),
                StatusChange::Deallocate => claim.status = None,
            }
        });
    }
}

fn failure(why: &str) -> Cause {
    Reason::BindFailed.because(why)
}

impl Simulation {
    /// When a reply is lost, the executor's look at the claim fails too.
    pub(super) fn write_claim(
        &mut self,
        gang: GangId,
        write: &ClaimWrite,
        delivery: Delivery,
    ) -> Outcome {
        let result = if delivery == Delivery::Outage || self.refused.contains(&write.claim.name) {
            Err("refused")
        } else {
            self.reserve(write)
        };
        let is_answered = delivery == Delivery::Answered;
        Outcome::ClaimWritten {
            gang,
            claim: self.read_claim(&write.claim).filter(|_| is_answered),
            result: if is_answered { result } else { Err("lost") }.map_err(failure),
        }
    }

    fn read_claim(&self, key: &Key) -> Option<(Key, Box<Claim>)> {
        let claim = self.world.resource_claim(&key.name)?;
        Some((key.clone(), Claim::of(claim.clone()).into()))
    }

    fn reserve(&mut self, write: &ClaimWrite) -> Result<(), &'static str> {
        let (name, world) = (&write.claim.name, &mut self.world);
        let found = world.resource_claim(name);
        match &write.origin {
            ClaimOrigin::Extended(_) if found.is_none() && !write.is_allocated => {
                world.put_resource_claim(extended::claim(name, &write.spec, &write.pods));
            }
            ClaimOrigin::Extended(_) => {}
            ClaimOrigin::Existing { uid }
                if found.and_then(ResourceExt::uid).as_ref() != Some(uid) =>
            {
                return Err("it has gone");
            }
            ClaimOrigin::Existing { .. } if write.is_allocated => {}
            ClaimOrigin::Existing { .. } => {
                world.change_resource_claim(name, |claim| _ = claim.add_finalizer(FINALIZER));
            }
        }
        let wanted =
            write
                .allocation
                .result(&write.spec, write.config.clone(), world.now, String::new);
        let claim = world.resource_claim(name).ok_or("it has gone")?;
        let Some(change) = status::to_reserve(claim, &wanted, &write.pods)? else {
            return Ok(());
        };
        if let StatusChange::Allocate(..) = change {
            let devices = write
                .allocation
                .grants
                .iter()
                .map(|own| &own.device)
                .join("+");
            self.log.push(format!("allocate {name}={devices}"));
        }
        world.change_claim_status(name, change);
        Ok(())
    }

    pub(super) fn release_claims(
        &mut self,
        gang: GangId,
        releases: &[ClaimRelease],
        delivery: Delivery,
    ) -> Outcome {
        for release in releases.iter().filter(|_| delivery != Delivery::Outage) {
            let (name, world) = (&release.claim.name, &mut self.world);
            let mut pods = release.pods.clone();
            pods.retain(|own| world.pod(&own.name).is_none_or(|pod| pod.placed.is_none()));
            let claim = world.resource_claim(name);
            if let Some(change) = claim.and_then(|claim| status::to_release(claim, &pods)) {
                self.log.push(format!("release {name}"));
                world.change_claim_status(name, change);
            }
            if release.is_extended && !pods.is_empty() {
                world.delete_resource_claim(name);
            }
        }
        let is_answered = delivery == Delivery::Answered;
        let answered = releases.iter().filter(|_| is_answered);
        Outcome::ClaimsReleased {
            gang,
            claims: answered
                .filter_map(|own| self.read_claim(&own.claim))
                .collect(),
            result: is_answered.then_some(()).ok_or_else(|| failure("lost")),
        }
    }
}

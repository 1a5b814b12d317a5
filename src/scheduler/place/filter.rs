//! The one definition of "fits". Placement, preemption, reservations, the check before a Binding and the command line
//! all ask here.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::txn::{Assignment, Txn};
use crate::api::names::resource;
use crate::api::workload::DeviceAssignment;
use crate::model::fit::{self, FilterFailure};
use crate::model::node::Node;
use crate::model::on_demand::Candidates;
use crate::model::volumes::{self, ClaimNeed, Source, VolumeBinding, VolumeConflict};
use crate::scheduler::cache::index::NodeId;

impl<'a> Txn<'a> {
    /// Whether the member can be placed on the node next.
    pub fn check(&self, member: usize, id: NodeId) -> Result<Assignment, FilterFailure<'a>> {
        let (request, set) = (self.request, self.set_of(member));
        let node = request.cache[id].node().ok_or(FilterFailure::Selector)?;
        if !set.allowed.nodes.contains(id) {
            return Err(fit::allows(set.constraints, node)
                .err()
                .unwrap_or(FilterFailure::Selector));
        }
        let info = self.info(id);
        request
            .budget
            .spend(info.migs.len() * info.wanted_instances(&set.requests).len());
        let gpus = fit::assign_devices(&set.requests, node, info)?;
        let volumes = self.check_neighbours(member, id, node)?;
        if let Some(segments) = &request.topology.segments
            && let Some(segment) = segments.of_member[member]
        {
            let key = &segments.key.key;
            let domain = segments
                .key
                .level
                .domain_of(id)
                .ok_or(FilterFailure::Unlabelled(key))?;
            if self
                .segment_domain(segment)
                .is_some_and(|pinned| pinned != domain)
            {
                return Err(FilterFailure::Elsewhere(key));
            }
        }
        let claims = self
            .check_devices(member, id, &gpus)
            .map_err(FilterFailure::Devices)?;
        if !request.caps.is_empty()
            && self
                .exceeded_by(self.charges(member, id, &gpus, &claims))
                .is_some()
        {
            return Err(FilterFailure::Quota);
        }
        Ok(Assignment {
            member,
            node: id,
            gpus,
            volumes,
            claims,
        })
    }

    /// The best linked whole GPUs, where `check` has chosen some for the device plugin.
    pub(super) fn linked_gpus(&self, assignment: &Assignment) -> Option<String> {
        self.whole_gpus(assignment)
            .filter(|sets| sets.count() > 1 && self.request.budget.may_compare(sets.count()))?
            .closest(&self.info(assignment.node).positions)
    }

    /// The whole GPUs of an earlier plan, if they still will do.
    pub(super) fn kept_gpus(
        &self,
        assignment: &Assignment,
        planned: &DeviceAssignment,
    ) -> Option<String> {
        let gpus = planned.get(resource::GPU)?;
        self.whole_gpus(assignment)?
            .include(gpus)
            .then(|| gpus.clone())
    }

    fn whole_gpus(&self, assignment: &Assignment) -> Option<Candidates<'_>> {
        let (set, info) = (self.set_of(assignment.member), self.info(assignment.node));
        fit::whole_gpus(&set.requests, info, &assignment.gpus)
            .filter(|_| assignment.gpus.contains_key(resource::GPU))
    }

    /// The part of `check` that neither the node's labels nor its free state can answer.
    pub(super) fn check_neighbours(
        &self,
        member: usize,
        id: NodeId,
        node: &Node,
    ) -> Result<Vec<VolumeBinding>, FilterFailure<'a>> {
        let (request, set, info) = (self.request, self.set_of(member), self.info(id));
        request.budget.spend(1 + set.ties.checks.len() / 4);
        fit::conflicts(&set.requests, set.domain, info)?;
        if !self.may_double() && set.domain.is_some_and(|own| info.domains.contains(own)) {
            return Err(FilterFailure::Covered);
        }
        for check in &set.ties.checks {
            check.run(id, &request.counters, self.counts())?;
        }
        self.check_volumes(member, id, node)
            .map_err(FilterFailure::Volume)
    }

    fn needs_of(&self, member: usize) -> impl Iterator<Item = &'a ClaimNeed<'a>> {
        let request = self.request;
        request.members[member]
            .claims
            .iter()
            .map(|&claim| &request.claims[claim])
    }

    fn check_volumes(
        &self,
        member: usize,
        id: NodeId,
        node: &Node,
    ) -> Result<Vec<VolumeBinding>, VolumeConflict> {
        let (storage, needs) = (
            self.request.cache.storage(),
            self.needs_of(member).collect_vec(),
        );
        for need in &needs {
            let is_in_use = || {
                self.assumed_claims().contains(need.claim)
                    || storage.users(need.claim).any(|pod| !self.is_removed(pod))
            };
            if need.exclusive && is_in_use() {
                return Err(VolumeConflict::InUse);
            }
            if let Source::Unbound { volumes, .. } = &need.source {
                self.request.budget.spend(volumes.len() / 16);
            }
        }
        let bindings = volumes::choose(&needs, node, self.assumed_claims())?;

        let attachments = || needs.iter().filter_map(|need| need.attachment.as_ref());
        for driver in attachments().map(|(driver, _)| *driver).dedup() {
            if storage.is_missing(&node.name, driver) {
                return Err(VolumeConflict::NoDriver);
            }
            let Some(limit) = storage.attach_limit(&node.name, driver) else {
                continue;
            };
            let present = self.attached(id, driver);
            let new = attachments()
                .filter(|(own, volume)| *own == driver && !present.contains(volume))
                .count();
            if new > 0 && present.len() + new > limit {
                return Err(VolumeConflict::AttachLimit);
            }
        }
        Ok(bindings)
    }

    /// The driver's volumes that the node has, or is about to have.
    fn attached(&self, node: NodeId, driver: &str) -> BTreeSet<String> {
        let (cache, storage) = (self.request.cache, self.request.cache.storage());
        let pods = cache[node]
            .pods()
            .iter()
            .filter(|pod| !self.is_removed(**pod));
        let in_use = pods
            .flat_map(|pod| &cache[*pod].claims)
            .filter_map(|claim| storage.attachment(&claim.key));
        let of_members = self
            .members_on(node)
            .flat_map(|member| self.needs_of(member))
            .filter_map(|need| need.attachment.clone());
        let all = in_use
            .chain(of_members)
            .chain(storage.attached(cache[node].name()));
        all.filter(|(own, _)| *own == driver)
            .map(|(_, volume)| volume)
            .collect()
    }
}

//! Wishes that a gang starts without. Its owner is told of each.

use k8s_openapi::api::core::v1::Pod;

use super::members::GangView;
use crate::api::condition::{Cause, Reason};
use crate::api::names::annotation::TOPOLOGY_PREFERRED;
use crate::api::workload::foreign_queue;
use crate::client::events::{Event, Subject};
use crate::scheduler::source::Priority;

impl GangView<'_> {
    /// The fields of the group that it is derived from that have no effect.
    pub(super) fn not_honoured(&self) -> Option<Cause> {
        let group = self.composition.source?;
        let mut fields = group.ignored.clone();
        for unsupported in &group.unsupported {
            fields.extend(
                unsupported
                    .instead
                    .map(|key| format!("{}, for which {key} stands in", unsupported.field)),
            );
        }
        if let Some(queue) = foreign_queue(&group.queue).filter(|_| !self.cache.has_queues()) {
            fields.push(format!(
                "the queue {queue}, as the cluster has no Queue of Oarlock's"
            ));
        }
        if let Some(Priority::Class(name)) = &group.priority
            && self.cache.priority_of(group).is_none()
        {
            fields.push(format!("the priority class {name}, which does not exist"));
        }
        (!fields.is_empty()).then(|| {
            Reason::NotHonoured.because(format!(
                "its group has fields with no effect: {}",
                fields.join("; ")
            ))
        })
    }

    pub fn advice(&self) -> Vec<Event> {
        let topology = self
            .spec
            .as_ref()
            .ok()
            .and_then(|spec| spec.topology.as_ref());
        let mut notes = Vec::new();
        for key in topology.iter().flat_map(|topology| &topology.preferred) {
            if self.cache.level(key).domains().len() == 0 && !self.cache.existing_nodes().is_empty()
            {
                let note = format!(
                    "no node has the label {key}, so preferring it has no effect: check {TOPOLOGY_PREFERRED}"
                );
                notes.push(("UnknownTopologyKey".to_owned(), note));
            }
        }
        notes.extend(
            self.not_honoured()
                .map(|cause| (cause.reason.name(), cause.message)),
        );
        let Some(first) = self
            .pending
            .iter()
            .filter(|_| !notes.is_empty())
            .min_by_key(|member| &member.pod.key)
        else {
            return Vec::new();
        };
        let owner = first
            .unbound
            .as_ref()
            .and_then(|unbound| unbound.details.controller.clone());
        let subject = owner.unwrap_or_else(|| Subject::new::<Pod>(&first.key, &first.uid));
        notes
            .iter()
            .map(|(reason, note)| subject.clone().warning(reason, note).once())
            .collect()
    }
}

//! Lets pods share the parts in which they are equal.

use std::collections::VecDeque;
use std::sync::Arc;

use super::pod::{Details, PodEntry};
use crate::api::workload::{Membership, QueueWish};
use crate::model::Labels;
use crate::model::constraints::Constraints;
use crate::model::inter_pod_affinity::Term;
use crate::model::requests::PodRequests;

/// The parts of recent pods. A gang's members come together and mostly have equal ones, which they then share.
#[derive(Default)]
pub struct RecentParts {
    requests: VecDeque<Arc<PodRequests>>,
    labels: VecDeque<Arc<Labels>>,
    terms: VecDeque<Arc<[Arc<Term>]>>,
    memberships: VecDeque<Arc<Membership>>,
    constraints: VecDeque<Arc<Constraints>>,
    details: VecDeque<Arc<Details>>,
    wishes: VecDeque<Arc<QueueWish>>,
    roles: VecDeque<Arc<str>>,
}

impl RecentParts {
    pub fn share(&mut self, mut pod: PodEntry) -> PodEntry {
        share(&mut self.requests, &mut pod.requests);
        share(&mut self.labels, &mut pod.labels);
        share(&mut self.terms, &mut pod.required_anti_affinity);
        if let Some(membership) = &mut pod.membership {
            share(&mut self.memberships, membership);
        }
        if let Some(Ok(constraints)) = pod.unbound.as_mut().map(|unbound| &mut unbound.constraints)
        {
            share(&mut self.constraints, constraints);
        }
        if let Some(unbound) = &mut pod.unbound {
            share(&mut self.details, &mut unbound.details);
        }
        if let Some(constraints) = &mut pod.movable {
            share(&mut self.constraints, constraints);
        }
        if let Some(wish) = &mut pod.queue_wish {
            share(&mut self.wishes, wish);
        }
        if let Some(role) = &mut pod.role {
            share(&mut self.roles, role);
        }
        pod
    }
}

fn share<T: PartialEq + ?Sized>(recent: &mut VecDeque<Arc<T>>, part: &mut Arc<T>) {
    const KEPT: usize = 48;
    if let Some(equal) = recent.iter().find(|known| *known == part) {
        *part = Arc::clone(equal);
    } else {
        recent.push_front(Arc::clone(part));
        recent.truncate(KEPT);
    }
}

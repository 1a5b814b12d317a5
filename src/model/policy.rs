//! Which SharingPolicy applies to a node.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Labels;
use super::constraints::selector_matches;
use crate::api::sharing_policy::{SharingPolicySpec, SharingRule};

pub type Policies = BTreeMap<String, SharingPolicySpec>;

pub fn covers(spec: &SharingPolicySpec, labels: &Labels) -> bool {
    spec.node_selector
        .as_ref()
        .is_none_or(|selector| selector_matches(selector, labels))
}

pub fn winner<'a>(
    policies: &'a Policies,
    labels: &Labels,
) -> Option<(&'a String, &'a SharingPolicySpec)> {
    policies
        .iter()
        .filter(|(_, spec)| covers(spec, labels))
        .min_by_key(|(name, spec)| (Reverse(spec.priority), *name))
}

pub fn rules_for<'a>(policies: &'a Policies, labels: &Labels) -> &'a [SharingRule] {
    winner(policies, labels).map_or(&[], |(_, spec)| &spec.sharing)
}

//! What a pod's volume claims ask of its node.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::api::core::v1::{NodeSelector, PersistentVolumeClaimSpec, TopologySelectorTerm};
use kube::core::{Selector, SelectorExt};

use super::Labels;
use super::Signature;
use super::constraints::{label_keys, node_matches};
use super::node::Node;
use super::resources::Resources;
use crate::api::key::Key;

/// Each as its name and its older name.
const ZONE_LABELS: [[&str; 2]; 2] = [
    [
        "topology.kubernetes.io/zone",
        "failure-domain.beta.kubernetes.io/zone",
    ],
    [
        "topology.kubernetes.io/region",
        "failure-domain.beta.kubernetes.io/region",
    ],
];

/// In bytes.
pub fn requested_size(claim: &PersistentVolumeClaimSpec) -> u64 {
    let resources = claim.resources.as_ref();
    Resources::of(resources.and_then(|own| own.requests.as_ref())).get("storage")
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimNeed<'a> {
    pub claim: &'a Key,
    pub size: u64,
    /// `ReadWriteOncePod`.
    pub exclusive: bool,
    /// The CSI driver, and a name for the volume among those that it attaches.
    pub attachment: Option<(&'a str, String)>,
    pub source: Source<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source<'a> {
    Bound(Reach<'a>),
    /// It waits for its first consumer. The existing volumes that suit it come smallest first.
    Unbound {
        volumes: Vec<(&'a str, Reach<'a>)>,
        provision: Option<Provision<'a>>,
    },
}

/// The nodes from which a volume can be used.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach<'a> {
    pub affinity: Option<&'a NodeSelector>,
    pub labels: &'a Labels,
    /// Absent when every node is within reach.
    pub signature: Option<Signature>,
}

/// Where a new volume can be made.
#[derive(Clone, Debug, PartialEq)]
pub struct Provision<'a> {
    pub topologies: &'a [TopologySelectorTerm],
    /// The places with room for it, when the driver reports that.
    pub room: Option<Vec<&'a Selector>>,
    /// The node that it is being made for already.
    pub node: Option<&'a str>,
}

/// What must be done about a claim before its pod is bound: bind it to this volume, or else have one made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeBinding {
    pub claim: Key,
    pub volume: Option<String>,
}

/// The claims of the members that are placed so far.
#[derive(Default)]
pub struct AssumedClaims {
    /// With the existing volume that each was given.
    claims: HashMap<Key, Option<String>>,
    volumes: HashSet<String>,
}

impl AssumedClaims {
    pub fn contains(&self, claim: &Key) -> bool {
        self.claims.contains_key(claim)
    }

    pub fn insert(&mut self, claim: &Key, volume: Option<String>) {
        self.volumes.extend(volume.clone());
        self.claims.insert(claim.clone(), volume);
    }

    pub fn remove(&mut self, claim: &Key) {
        if let Some(Some(volume)) = self.claims.remove(claim) {
            self.volumes.remove(&volume);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum VolumeConflict {
    OutOfReach,
    NoVolume,
    NoDriver,
    InUse,
    AttachLimit,
}

impl ClaimNeed<'_> {
    /// The keys of the node labels that its volumes and its class go by. A driver's capacity can go by others.
    pub fn label_keys(&self) -> BTreeSet<&str> {
        match &self.source {
            Source::Bound(reach) => reach.label_keys().collect(),
            Source::Unbound { volumes, provision } => {
                let existing = volumes.iter().flat_map(|(_, reach)| reach.label_keys());
                let terms = provision.iter().flat_map(|provision| provision.topologies);
                let rules = terms.flat_map(|term| term.match_label_expressions.iter().flatten());
                existing
                    .chain(rules.map(|rule| rule.key.as_str()))
                    .collect()
            }
        }
    }
}

impl Reach<'_> {
    fn label_keys(&self) -> impl Iterator<Item = &str> {
        let zones = ZONE_LABELS.into_iter().flatten();
        let is_zoned = zones.clone().any(|key| self.labels.contains_key(key));
        let by_affinity = self.affinity.into_iter().flat_map(label_keys);
        by_affinity.chain(zones.filter(move |_| is_zoned).map(|key| -> &str { key }))
    }

    pub fn signature_of(affinity: Option<&NodeSelector>, labels: &Labels) -> Option<Signature> {
        let zones: Vec<_> = ZONE_LABELS
            .iter()
            .flatten()
            .map(|key| labels.get(*key))
            .collect();
        let limited = affinity.is_some() || zones.iter().any(Option::is_some);
        limited.then(|| Signature::of_debug(&(affinity, zones)))
    }

    pub fn includes(&self, node: &Node) -> bool {
        let zoned = ZONE_LABELS
            .iter()
            .flatten()
            .any(|key| node.labels.contains_key(*key));
        let in_zone = |key: &str, newer: &str| {
            let own = node.labels.get(key).or_else(|| node.labels.get(newer));
            self.labels.get(key).is_none_or(|zones| {
                own.is_some_and(|own| zones.split("__").any(|zone| zone.trim() == own))
            })
        };
        self.by_affinity(node)
            && (!zoned
                || ZONE_LABELS
                    .iter()
                    .all(|[new, old]| in_zone(new, new) && in_zone(old, new)))
    }

    fn by_affinity(&self, node: &Node) -> bool {
        self.affinity
            .is_none_or(|affinity| node_matches(affinity, node))
    }
}

impl Provision<'_> {
    fn includes(&self, node: &Node) -> bool {
        let within = |term: &TopologySelectorTerm| {
            let rules = term.match_label_expressions.as_deref().unwrap_or_default();
            !rules.is_empty()
                && rules.iter().all(|rule| {
                    node.labels
                        .get(&rule.key)
                        .is_some_and(|value| rule.values.contains(value))
                })
        };
        self.node.is_none_or(|chosen| chosen == node.name)
            && (self.topologies.is_empty() || self.topologies.iter().any(within))
            && self
                .room
                .as_ref()
                .is_none_or(|places| places.iter().any(|place| place.matches(&node.labels)))
    }
}

/// The choices for the claims that are unbound and that no earlier member has settled.
pub fn choose(
    needs: &[&ClaimNeed],
    node: &Node,
    assumed: &AssumedClaims,
) -> Result<Vec<VolumeBinding>, VolumeConflict> {
    let mut choices: Vec<VolumeBinding> = Vec::new();
    for need in needs {
        let (volumes, provision) = match &need.source {
            Source::Bound(reach) if reach.signature.is_none() || reach.includes(node) => continue,
            Source::Bound(_) => return Err(VolumeConflict::OutOfReach),
            Source::Unbound { volumes, provision } => (volumes, provision),
        };
        let earlier = assumed.claims.get(need.claim);
        let is_open = |name: &str| match earlier {
            Some(settled) => settled.as_deref() == Some(name),
            None => {
                !assumed.volumes.contains(name)
                    && choices
                        .iter()
                        .all(|choice| choice.volume.as_deref() != Some(name))
            }
        };
        let volume = volumes
            .iter()
            .find(|(name, reach)| reach.by_affinity(node) && is_open(name))
            .map(|(name, _)| (*name).to_owned());
        let can_provision = earlier.is_none_or(Option::is_none)
            && provision
                .as_ref()
                .is_some_and(|provision| provision.includes(node));
        if volume.is_none() && !can_provision {
            return Err(VolumeConflict::NoVolume);
        }
        if earlier.is_none() {
            choices.push(VolumeBinding {
                claim: need.claim.clone(),
                volume,
            });
        }
    }
    Ok(choices)
}

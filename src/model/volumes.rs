//! What a pod's volume claims ask of its node.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::core::v1::{NodeSelector, TopologySelectorTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::constraints::{Labels, node_matches, selector_matches};
use super::node::Node;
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

#[derive(Clone, Debug, PartialEq)]
pub struct Need<'a> {
    pub claim: &'a Key,
    /// `ReadWriteOncePod`, and whether a pod has it already.
    pub exclusive: Option<bool>,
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
}

/// Where a new volume can be made.
#[derive(Clone, Debug, PartialEq)]
pub struct Provision<'a> {
    pub topologies: &'a [TopologySelectorTerm],
    /// The places with room for it, when the driver reports that.
    pub room: Option<Vec<&'a LabelSelector>>,
    /// The node that it is being made for already.
    pub node: Option<&'a str>,
}

/// What must be done about a claim before its pod is bound: bind it to this volume, or else have one made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub claim: Key,
    pub volume: Option<String>,
}

/// The claims of the members that are seated so far, with the existing volume that each was given.
pub type Taken = HashMap<Key, Option<String>>;

/// For each CSI driver with a limit on a node: that limit, and the volumes that are there.
pub type Attached = BTreeMap<String, (usize, BTreeSet<String>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    OutOfReach,
    NoVolume,
    InUse,
    AttachLimit,
}

impl Reach<'_> {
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
            && self.room.as_ref().is_none_or(|places| {
                places
                    .iter()
                    .any(|place| selector_matches(place, &node.labels))
            })
    }
}

/// The choices for the claims that are unbound and that no earlier member has settled.
pub fn choose(
    needs: &[Need],
    node: &Node,
    attached: &Attached,
    taken: &Taken,
) -> Result<Vec<Choice>, Obstacle> {
    let mut choices: Vec<Choice> = Vec::new();
    for need in needs {
        let earlier = taken.get(need.claim);
        if need
            .exclusive
            .is_some_and(|in_use| in_use || earlier.is_some())
        {
            return Err(Obstacle::InUse);
        }
        let (volumes, provision) = match &need.source {
            Source::Bound(reach) if reach.includes(node) => continue,
            Source::Bound(_) => return Err(Obstacle::OutOfReach),
            Source::Unbound { volumes, provision } => (volumes, provision),
        };
        let is_open = |name: &str| match earlier {
            Some(settled) => settled.as_deref() == Some(name),
            None => !taken
                .values()
                .chain(choices.iter().map(|choice| &choice.volume))
                .any(|given| given.as_deref() == Some(name)),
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
            return Err(Obstacle::NoVolume);
        }
        choices.extend(earlier.is_none().then(|| Choice {
            claim: need.claim.clone(),
            volume,
        }));
    }
    for (driver, (limit, present)) in attached {
        let own = needs
            .iter()
            .filter_map(|need| need.attachment.as_ref())
            .filter(|(own, _)| own == driver);
        let new = own.filter(|(_, volume)| !present.contains(volume)).count();
        if new > 0 && present.len() + new > *limit {
            return Err(Obstacle::AttachLimit);
        }
    }
    Ok(choices)
}

pub fn attach(needs: &[Need], attached: &mut Attached) {
    for (driver, volume) in needs.iter().filter_map(|need| need.attachment.as_ref()) {
        if let Some((_, present)) = attached.get_mut(*driver) {
            present.insert(volume.clone());
        }
    }
}

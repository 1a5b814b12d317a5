//! Makes the stand-ins for a gang's later stages: from their templates, or from a bare quantity.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{
    Container, Pod, PodAffinityTerm, PodSpec, ResourceRequirements, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::ResourceExt;

use super::members::{GangView, Member};
use super::roles::{Later, Stages};
use crate::api::key::Key;
use crate::api::names::{jobset, leader_worker, resource};
use crate::api::workload::Link;
use crate::model::resources::Resources;
use crate::scheduler::cache::expected::{Expected, Kind};
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::source::Colocation;

/// A quantity is cut into pieces of one accelerator, or else of one CPU, but into no more than so many.
const MOST_ACCELERATOR_PIECES: u64 = 4096;
const MOST_CPU_PIECES: u64 = 256;

impl GangView<'_> {
    /// The stand-ins for the pods that are still to come.
    pub fn stand_ins(&self) -> Vec<PodEntry> {
        let present = self
            .all
            .iter()
            .filter(|member| member.is_active() || self.cache.has_succeeded(member));
        let Some(&model) = present.min_by_key(|member| (member.priority, &member.pod.key)) else {
            return Vec::new();
        };
        let mut pods = match &self.composition.stages {
            Some(stages) => likenesses(model, stages),
            None => self.pieces(model),
        };
        for pod in &mut pods {
            // No real object has a slash in its name or its UID.
            let name = format!(
                "{}/{}/{}/{}",
                self.id.key().name,
                pod.role(),
                pod.tier,
                pod.uid
            );
            (pod.key, pod.uid) = (Key::new(&model.key.namespace, &name), name);
            if let Some(link) = pod.domain.as_mut().filter(|link| link.derived) {
                *link = Link {
                    key: self.id.key().clone(),
                    derived: true,
                };
            }
            pod.domain = pod.domain.take().or_else(|| self.cache.claimed_link(pod));
        }
        pods
    }

    /// What its pods leave of a `minResources` that is to be held. Once it has begun, its waiting pods take from that.
    pub fn unclaimed(&self) -> Resources {
        let holds = self
            .composition
            .source
            .is_some_and(|group| group.holds_min_resources);
        let Some(spec) = self.spec.as_ref().ok().filter(|_| holds) else {
            return Resources::default();
        };
        let amounts = spec
            .min_resources
            .iter()
            .map(|(name, amount)| (name, &amount.0));
        let mut rest = Resources::parse(amounts).unwrap_or_default();
        let first = self.pending.iter().filter(|_| self.live.is_empty());
        let done = self
            .all
            .iter()
            .filter(|member| self.cache.has_succeeded(member));
        for member in self.live.iter().chain(first).chain(done) {
            rest.subtract(&member.requests.total);
        }
        rest
    }

    fn pieces(&self, model: Member) -> Vec<PodEntry> {
        let mut rest = self.unclaimed();
        if rest.is_empty() || (self.live.is_empty() && self.pending.is_empty()) {
            return Vec::new();
        }
        let number = match rest.accelerators() {
            0 => rest
                .get("cpu")
                .div_ceil(1000)
                .max(rest.get("memory") >> 34)
                .clamp(1, MOST_CPU_PIECES),
            accelerators => accelerators.min(MOST_ACCELERATOR_PIECES),
        };
        let (constraints, mut pieces) = (self.constraints_for(&rest), Vec::<PodEntry>::new());
        for index in 0..number {
            let mut share = Resources::default();
            for (name, amount) in rest.iter() {
                share.set(name, amount / (number - index));
            }
            rest.subtract(&share);
            let piece = match pieces.last().filter(|last| last.requests.total == share) {
                Some(last) => Some(last.clone()),
                None => piece(model, &share, &constraints),
            };
            pieces.extend(piece.map(|piece| PodEntry {
                uid: format!("{index:05}"),
                ..piece
            }));
        }
        pieces
    }

    /// The later pods are taken to keep to the first one's nodes, unless those could never hold them. A Spark driver
    /// often runs on other nodes than its executors.
    fn constraints_for(&self, quantity: &Resources) -> PodSpec {
        let cache = self.cache;
        let known = self
            .pending
            .iter()
            .chain(&self.live)
            .find_map(|member| member.pod.unbound.as_ref()?.constraints.as_ref().ok());
        let held = cache
            .expected(self.id)
            .filter_map(|pod| cache[pod].expected.as_ref())
            .find(|own| own.kind == Kind::Piece);
        // Once the first pod is bound, the stand-ins keep to what was chosen then.
        if let Some(expected) = held.filter(|_| !self.live.is_empty()) {
            return expected.spec.clone();
        }
        if let Some(constraints) = known {
            let mut room = Resources::default();
            for node in cache
                .allowed_nodes(constraints)
                .0
                .nodes
                .iter()
                .filter_map(|node| cache[node].node())
            {
                room.add(&node.allocatable);
            }
            if quantity.exceeds(&room).is_none() {
                return constraints.node_rules();
            }
        }
        let nodes = cache
            .existing_nodes()
            .iter()
            .filter_map(|node| cache[node].node());
        let keys = nodes.flat_map(|node| &node.taints).map(|taint| &taint.key);
        let tolerate = |key: &str| Toleration {
            key: Some(key.into()),
            operator: Some("Exists".into()),
            ..Toleration::default()
        };
        // A node group at zero shows no taint, and a GPU node's is mostly named as its resource.
        let accelerators = quantity
            .names()
            .filter(|name| resource::is_accelerator(name));
        let dedicated = keys
            .map(String::as_str)
            .filter(|key| !key.contains("kubernetes.io/"))
            .chain(accelerators);
        let mut tolerations = known
            .and_then(|own| own.node_rules().tolerations)
            .unwrap_or_default();
        tolerations.extend(dedicated.sorted().dedup().map(tolerate));
        PodSpec {
            tolerations: Some(tolerations),
            ..PodSpec::default()
        }
    }
}

fn stand_in(model: Member, mut pod: Pod, expected: Expected) -> Option<PodEntry> {
    pod.metadata.namespace = Some(model.key.namespace.clone());
    pod.metadata.uid = Some(String::new());
    pod.spec = Some(PodSpec {
        scheduler_name: Some(String::new()),
        ..expected.spec.clone()
    });
    Some(PodEntry {
        created: model.created,
        priority: model.priority,
        membership: model.membership.clone(),
        expected: Some(Arc::new(expected)),
        ..PodEntry::of(&pod, &[String::new()])?
    })
}

fn piece(model: Member, share: &Resources, constraints: &PodSpec) -> Option<PodEntry> {
    let quantity = |(name, amount): (&str, u64)| {
        (
            name.into(),
            Quantity(format!("{amount}{}", if name == "cpu" { "m" } else { "" })),
        )
    };
    let amounts: BTreeMap<String, Quantity> = share.iter().map(quantity).collect();
    let resources = ResourceRequirements {
        requests: Some(amounts.clone()),
        limits: Some(amounts),
        claims: None,
    };
    let container = Container {
        name: "piece".into(),
        resources: Some(resources),
        ..Container::default()
    };
    let spec = PodSpec {
        containers: vec![container],
        ..constraints.clone()
    };
    let mut piece = stand_in(
        model,
        Pod::default(),
        Expected {
            phases: 0..u32::MAX,
            replaces: Vec::new(),
            kind: Kind::Piece,
            spec,
        },
    )?;
    // Several pieces make one pod.
    Arc::make_mut(&mut piece.requests).total.set("pods", 0);
    Some(piece)
}

fn likenesses(model: Member, stages: &Stages) -> Vec<PodEntry> {
    let (mut pods, mut last) = (Vec::new(), None::<PodEntry>);
    for later in &stages.later {
        // A role's Jobs share one likeness, unless each has a domain of its own.
        let shared = last
            .take()
            .filter(|last| last.role() == later.role.name && later.role.colocation.is_none());
        last = shared.or_else(|| likeness(model, later, stages));
        if let Some(first) = &last {
            let ranked = |&rank: &u32| PodEntry {
                uid: format!("{rank:05}"),
                tier: later.tier,
                rank: Some(rank),
                ..first.clone()
            };
            pods.extend(later.ranks.iter().map(ranked));
        }
    }
    pods
}

fn likeness(model: Member, later: &Later, stages: &Stages) -> Option<PodEntry> {
    let mut pod = later.role.pod.as_deref()?.clone();
    if let Some(colocation) = &later.role.colocation {
        let (Colocation::EachJob(key) | Colocation::WithLeader(key)) = colocation;
        let label = match colocation {
            Colocation::EachJob(_) => jobset::JOB_KEY,
            Colocation::WithLeader(_) => leader_worker::GROUP,
        };
        let of_leader = later
            .leader
            .and_then(|leader| leader.labels.get(label).cloned());
        let value = of_leader.unwrap_or_else(|| format!("{}-{}", model.uid, later.tier));
        colocate(&mut pod, key, label, &value, later.leader.is_none());
    }
    let ended = stages
        .ends
        .iter()
        .filter(|(_, end)| **end <= later.phases.start);
    let expected = Expected {
        phases: later.phases.clone(),
        replaces: ended.map(|(role, _)| (*role).to_owned()).sorted().collect(),
        kind: Kind::Likeness,
        spec: pod.spec.take().unwrap_or_default(),
    };
    Some(PodEntry {
        role: Some(later.role.name.as_str().into()),
        ..stand_in(model, pod, expected)?
    })
}

/// Keeps the pods that have this label's `value` in one domain of `key`, as the frameworks' webhooks do. If it
/// `excludes`, no pod with another value may be there.
pub fn colocate(pod: &mut Pod, key: &str, label: &str, value: &str, excludes: bool) {
    let term = |rules: &[(&str, Option<&str>)]| {
        let rule = |(operator, value): &(&str, Option<&str>)| LabelSelectorRequirement {
            key: label.into(),
            operator: (*operator).into(),
            values: value.map(|value| vec![value.into()]),
        };
        PodAffinityTerm {
            topology_key: key.into(),
            label_selector: Some(LabelSelector {
                match_expressions: Some(rules.iter().map(rule).collect()),
                match_labels: None,
            }),
            ..PodAffinityTerm::default()
        }
    };
    pod.labels_mut().insert(label.into(), value.into());
    let affinity = pod
        .spec
        .get_or_insert_default()
        .affinity
        .get_or_insert_default();
    let near = &mut affinity
        .pod_affinity
        .get_or_insert_default()
        .required_during_scheduling_ignored_during_execution;
    near.get_or_insert_default()
        .push(term(&[("In", Some(value))]));
    if excludes {
        let apart = &mut affinity
            .pod_anti_affinity
            .get_or_insert_default()
            .required_during_scheduling_ignored_during_execution;
        apart
            .get_or_insert_default()
            .push(term(&[("Exists", None), ("NotIn", Some(value))]));
    }
}

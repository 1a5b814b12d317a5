//! One gang's waiting members, ready to be planned against the index, or against the index without some pods.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::{annotation, label};
use crate::api::pod_group::{Placement, PodGroupSpec, Topology};
use crate::cluster::gang::{Census, GangId, Pod};
use crate::cluster::index::Cache;
use crate::cluster::node::NodeEntry;
use crate::cluster::pod::PodEntry;
use crate::model::constraints::{Constraints, Labels};

use crate::model::inter_pod_affinity::{Identity, Neighbour, Newcomer, Rules, Tallies};
use crate::model::node::{Node, NodeInfo};
use crate::model::planner::ranking::Question;
use crate::model::planner::{self, Candidate, Gang, Member, Plan};
use crate::model::resources::Resources;

pub type Absent<'a> = HashSet<&'a Key>;
pub type Tolls<'a> = HashMap<&'a str, u64>;

/// Planning on all the nodes of such a cluster costs no more than keeping rankings of them.
const SMALL_CLUSTER: usize = 32;
const SHAPE_LIMIT: usize = 4;
static NO_LABELS: Labels = Labels::new();

pub struct Problem<'a> {
    pub index: &'a Cache,
    spec: &'a PodGroupSpec,
    topology: Topology,
    domain: Option<&'a Key>,
    min_resources: Resources,
    /// The members that can be planned, by rank.
    pub members: Vec<(Pod<'a>, &'a Constraints)>,
    pub need: usize,
    /// How many seats make the gang whole. A started gang takes fewer, but clears room only for all.
    pub missing: usize,
    /// Why some other member cannot be.
    pub blocked: Option<Cause>,
    /// The lowest among the members.
    pub priority: i32,
    uses_accelerators: bool,
    live: Vec<(&'a PodEntry, &'a Node)>,
    /// Pods that room is kept for, and that this gang need not make way for. Its own are among them.
    pub overruled: Absent<'a>,
    /// Whether plans should list the nodes that refuse.
    pub itemize: bool,
}

/// A pod whose domain is missing could not start, and would hold its GPUs meanwhile.
fn domain_exists(index: &Cache, pod: &PodEntry) -> Result<(), Cause> {
    let Some(link) = pod.domain.as_ref().filter(|link| !link.derived) else {
        return Ok(());
    };
    let state = match index.domains.get(&link.key) {
        None => "does not exist",
        Some(domain) if domain.deleting => "is being deleted",
        Some(_) => return Ok(()),
    };
    Err(Reason::ComputeDomainMissing.because(format!("ComputeDomain {} {state}", link.key)))
}

impl<'a> Problem<'a> {
    /// `behind` is a gang that comes later in the queue, whose reservation does not bind this one.
    pub fn new(
        index: &'a Cache,
        census: &Census<'a>,
        spec: &'a PodGroupSpec,
        behind: Option<&GangId>,
    ) -> Result<Self, Cause> {
        let (mut members, mut blocked) = (Vec::new(), None);
        for &(key, pod) in &census.pending {
            let Some(unbound) = pod
                .unbound
                .as_ref()
                .filter(|unbound| unbound.gates.is_empty())
            else {
                continue;
            };
            let volumes = index.storage.needs(pod, |_| false).map_err(|why| {
                Reason::WaitingForVolumes.because(format!("for pod {}, {why}", key.name))
            });
            let ready = volumes.and_then(|_| domain_exists(index, pod));
            match unbound
                .constraints
                .as_deref()
                .map_err(Cause::clone)
                .and_then(|constraints| ready.map(|()| constraints))
            {
                Ok(constraints) => members.push(((key, pod), constraints)),
                Err(cause) => blocked = blocked.or(Some(cause)),
            }
        }
        members.sort_by_key(|((key, pod), _)| (pod.rank, *key));
        // A gang that has started takes replacements one at a time.
        let need = if census.started.is_some() {
            0
        } else {
            census.missing(spec)
        };
        if members.len() < need {
            let (all, gated) = (
                spec.min_member as usize,
                census.pending.len() - members.len(),
            );
            let rest = match gated {
                0 => format!(
                    "; if the rest are created only once these run, set {} to fewer",
                    annotation::MIN_MEMBER
                ),
                _ => format!(", and {gated} more have scheduling gates"),
            };
            return Err(blocked.unwrap_or_else(|| {
                Reason::WaitingForMembers.because(format!(
                    "{} of {all} pods exist{rest}",
                    all - need + members.len()
                ))
            }));
        }
        let priority = members
            .iter()
            .map(|((_, pod), _)| pod.priority)
            .min()
            .unwrap_or(0);
        let short = !census.live.is_empty() && census.missing(spec) > 0;
        let yields = |pod: &PodEntry| {
            pod.priority < priority || (short && pod.reserved.is_some() && pod.priority == priority)
        };
        let is_behind = |key: &Key| {
            behind
                .and_then(|id| index.gangs.get(id))
                .is_some_and(|gang| gang.members.contains(key))
        };
        let others = index
            .expected
            .iter()
            .filter(|key| index.pods.get(key).is_some_and(yields) || is_behind(key));
        let own = census
            .pending
            .iter()
            .filter(|(_, pod)| pod.reserved.is_some())
            .map(|(key, _)| *key);
        let wanted = spec
            .min_resources
            .iter()
            .filter(|_| census.live.is_empty())
            .map(|(name, amount)| (name, &amount.0));
        let domain = members
            .iter()
            .find_map(|((_, pod), _)| Some(&pod.domain.as_ref()?.key));
        let mut topology = spec.topology.clone().unwrap_or_default();
        if domain.is_some() && !topology.preferred.iter().any(|key| key == label::CLIQUE) {
            let narrower = topology
                .preferred
                .iter()
                .position(|key| key == label::HOSTNAME);
            topology.preferred.insert(
                narrower.unwrap_or(topology.preferred.len()),
                label::CLIQUE.into(),
            );
        }
        Ok(Self {
            index,
            spec,
            topology,
            domain,
            min_resources: Resources::parse(wanted)
                .map_err(|error| Reason::InvalidGang.because(format!("minResources: {error}")))?,
            members,
            need,
            missing: census.missing(spec).max(1),
            blocked,
            priority,
            uses_accelerators: census
                .all
                .iter()
                .any(|(_, pod)| pod.requests.accelerators() > 0),
            live: census
                .live
                .iter()
                .filter_map(|(_, pod)| Some((*pod, index.nodes.get(pod.occupies()?)?.node()?)))
                .collect(),
            overruled: others.chain(own).collect(),
            itemize: false,
        })
    }

    fn is_exempt(&self, pod: &PodEntry) -> bool {
        self.uses_accelerators && pod.requests.accelerators() == 0
    }

    /// Whether what fits on one node depends on pods on others.
    pub fn is_entangled(&self) -> bool {
        let own = self.members.iter().any(|((_, pod), constraints)| {
            !pod.claims.is_empty() || !pod.repelling.is_empty() || constraints.rules.awaits_others()
        });
        own || !self.index.repelling.is_empty() || self.min_resources.iter().next().is_some()
    }

    /// Whether all that it wants from the cluster is room on single nodes.
    pub fn is_plain(&self) -> bool {
        let alone = |((_, pod), constraints): &(Pod, &Constraints)| {
            pod.claims.is_empty()
                && pod.repelling.is_empty()
                && constraints.rules == Rules::default()
        };
        self.members.iter().all(alone) && self.min_resources.iter().next().is_none()
    }

    /// Its distinct members, and how many there are of each. `None` when they are of more than a few kinds.
    pub fn shapes(&self) -> Option<Vec<(&'a PodEntry, &'a Constraints, u64)>> {
        let mut shapes: Vec<(&PodEntry, &Constraints, u64)> = Vec::new();
        for &((_, pod), constraints) in &self.members {
            let few = shapes.len() < SHAPE_LIMIT;
            match shapes
                .iter_mut()
                .find(|(other, own, _)| other.requests == pod.requests && *own == constraints)
            {
                Some((.., count)) => *count += 1,
                None if few => shapes.push((pod, constraints, 1)),
                None => return None,
            }
        }
        Some(shapes)
    }

    /// Plans against the cluster as it is. Most gangs can be planned on a few nodes, whatever its size.
    pub fn plan_now(&self) -> Plan {
        let tolls = Tolls::new();
        let quick = self
            .shortlist()
            .map(|names| self.plan_on(Some(&names), None, &tolls));
        quick
            .filter(|plan| plan.shortfall.is_none())
            .unwrap_or_else(|| self.plan_on(None, None, &tolls))
    }

    fn shortlist(&self) -> Option<BTreeSet<Arc<str>>> {
        let Topology {
            required,
            segment,
            preferred,
        } = &self.topology;
        let levels: BTreeSet<&String> = required.iter().chain(preferred).collect();
        let drawn = (!levels.is_empty() && !self.live.is_empty())
            || self.domain_nodes(&|_| true) != (Vec::new(), 0);
        let unusual =
            levels.len() > 1 || segment.is_some() || self.spec.placement != Placement::Pack;
        if drawn || unusual || !self.is_plain() || self.index.nodes.len() <= SMALL_CLUSTER {
            return None;
        }
        let shapes = self.shapes()?;
        if !levels.is_empty()
            && shapes
                .iter()
                .filter(|(pod, ..)| !self.is_exempt(pod))
                .count()
                > 1
        {
            return None;
        }
        // The rankings count the pods that room is kept for, which this gang may overrule.
        let overruled = self
            .overruled
            .iter()
            .filter_map(|key| self.index.pods.get(key)?.occupies());
        let mut names: BTreeSet<Arc<str>> = overruled.map(Arc::from).collect();
        for (pod, constraints, pods) in shapes {
            let level = levels
                .first()
                .filter(|_| !self.is_exempt(pod))
                .map(|&key| key.clone());
            names.extend(self.index.shortlist(Question {
                requests: Arc::clone(&pod.requests),
                constraints: constraints.clone(),
                pods,
                level,
            })?);
        }
        Some(names)
    }

    /// What must hold for the `count` members of one shape, even if all the others get a seat.
    pub fn least(&self, pod: &PodEntry, constraints: &Constraints, count: u64) -> Option<Question> {
        let others = (self.members.len() as u64).saturating_sub(count);
        let level = self
            .topology
            .required
            .clone()
            .filter(|_| !self.is_exempt(pod));
        let question = Question {
            requests: Arc::clone(&pod.requests),
            constraints: constraints.clone(),
            pods: (self.need.max(1) as u64)
                .checked_sub(others)
                .filter(|pods| *pods > 0)?,
            level,
        };
        // A ranking knows nothing of the nodes that a domain has already.
        pod.domain
            .as_ref()
            .is_none_or(|link| link.derived && self.live.is_empty())
            .then_some(question)
    }

    /// Plans for the time when the absent pods have gone.
    pub fn plan(&self, absent: &Absent, tolls: &Tolls) -> Plan {
        self.plan_on(None, Some(absent), tolls)
    }

    fn plan_on(
        &self,
        only: Option<&BTreeSet<Arc<str>>>,
        absent: Option<&Absent>,
        tolls: &Tolls,
    ) -> Plan {
        let index = self.index;
        let is_there = |key: &Key| {
            absent.is_none_or(|absent| !absent.contains(key)) && !self.overruled.contains(key)
        };
        let rooms = self.rooms(absent, &is_there);
        let candidate = |(name, entry): (&Arc<str>, &'a NodeEntry)| {
            let (room, toll) = (
                rooms.get(&**name).unwrap_or(&entry.room),
                tolls.get(&**name).copied().unwrap_or(0),
            );
            Some(Candidate {
                node: entry.node()?,
                room,
                toll,
            })
        };
        let candidates: Vec<_> = match only {
            Some(names) => names
                .iter()
                .filter_map(|name| index.nodes.get_key_value(name))
                .filter_map(candidate)
                .collect(),
            None => index.nodes.iter().filter_map(candidate).collect(),
        };

        let identity = |(key, pod): Pod<'a>| Identity {
            namespace: &key.namespace,
            namespace_labels: index
                .namespaces
                .get(&Key::new("", &key.namespace))
                .unwrap_or(&NO_LABELS),
            labels: &pod.labels,
        };
        let neighbour = |(key, pod): Pod<'a>| {
            let node = index
                .nodes
                .get(pod.occupies().filter(|_| is_there(key))?)?
                .node()?;
            Some(Neighbour {
                identity: identity((key, pod)),
                repelling: &pod.repelling,
                node,
                terminating: pod.terminating,
                expected: pod.placed.is_none(),
            })
        };
        let repellers: Vec<_> = index
            .repelling
            .iter()
            .filter_map(|key| neighbour(index.pods.get_key_value(key)?))
            .collect();
        let newcomer = |&(pod, constraints): &(Pod<'a>, _)| Newcomer {
            identity: identity(pod),
            repelling: &pod.1.repelling,
            constraints,
        };
        let newcomers: Vec<_> = self.members.iter().map(newcomer).collect();
        let nodes: Vec<_> = candidates.iter().map(|candidate| candidate.node).collect();
        let (tallies, ties) = Tallies::count(&newcomers, &nodes, &repellers, || {
            index.pods.iter().filter_map(neighbour)
        });

        let (segment_of, segments) = self.segments();
        let members = self.members.iter().zip(ties).zip(segment_of).map(
            |((&((_, pod), constraints), ties), segment)| Member {
                requests: &pod.requests,
                constraints,
                domain: pod.domain.as_ref().map(|link| &link.key),
                ties,
                volumes: index.storage.needs(pod, is_there).unwrap_or_default(),
                exempt: self.is_exempt(pod),
                segment,
            },
        );
        let (domain_nodes, cover) = self.domain_nodes(&is_there);
        let gang = Gang {
            members: members.collect(),
            domain_nodes,
            cover,
            need: self.need,
            topology: &self.topology,
            home: self
                .live
                .iter()
                .filter(|(pod, _)| !self.is_exempt(pod))
                .map(|(_, node)| *node)
                .collect(),
            segments,
            placement: self.spec.placement,
            min_resources: self.min_resources.clone(),
            tallies,
            mix: &index.mix,
            itemize: self.itemize,
        };
        planner::plan(&gang, &candidates)
    }

    /// The nodes that the gang's domain has pods on, and how many more its numNodes needs of this gang.
    fn domain_nodes(&self, is_there: &impl Fn(&Key) -> bool) -> (Vec<&'a Node>, usize) {
        let Some(domain) = self.domain else {
            return (Vec::new(), 0);
        };
        let placed = self.index.pods_of(domain).filter(|(key, _)| is_there(key));
        let names: BTreeSet<&str> = placed.filter_map(|(_, pod)| pod.occupies()).collect();
        let wanted = self
            .index
            .domains
            .get(domain)
            .map_or(0, |entry| entry.config.spec.num_nodes as usize);
        let joining = self
            .members
            .iter()
            .filter(|((_, pod), _)| pod.domain.is_some())
            .count();
        let cover = wanted.saturating_sub(names.len()).min(joining);
        (
            names
                .into_iter()
                .filter_map(|name| self.index.nodes.get(name)?.node())
                .collect(),
            cover,
        )
    }

    /// The rooms that differ from the index's: without the absent pods, and with attached volumes where those matter.
    fn rooms(
        &self,
        absent: Option<&Absent>,
        is_there: &impl Fn(&Key) -> bool,
    ) -> HashMap<&'a str, NodeInfo> {
        let (index, storage) = (self.index, &self.index.storage);
        let gone = absent
            .into_iter()
            .flatten()
            .chain(&self.overruled)
            .filter_map(|key| index.pods.get(key)?.occupies());
        let on_demand = absent
            .iter()
            .flat_map(|_| &index.nodes)
            .filter(|(_, entry)| entry.room.wholes.is_some());
        let changed: BTreeSet<&str> = gone.chain(on_demand.map(|(name, _)| &**name)).collect();
        let room = |node| {
            if absent.is_some() {
                index.eventual_room(node, is_there)
            } else {
                index.room(node, is_there)
            }
        };
        let mut rooms: HashMap<_, _> = changed.into_iter().map(|node| (node, room(node))).collect();
        if self
            .members
            .iter()
            .all(|((_, pod), _)| pod.claims.is_empty())
        {
            return rooms;
        }
        for (node, limits) in &storage.limits {
            let Some(entry) = index.nodes.get(node.name.as_str()) else {
                continue;
            };
            let room = rooms
                .entry(&node.name)
                .or_insert_with(|| entry.room.clone());
            room.attached = limits
                .iter()
                .map(|(driver, limit)| (driver.clone(), (*limit, BTreeSet::new())))
                .collect();
        }
        let in_use = storage.users.iter().flat_map(|(claim, users)| {
            users
                .iter()
                .filter(|user| is_there(user))
                .filter_map(move |user| {
                    Some((
                        index.pods.get(user)?.occupies()?,
                        storage.attachment(claim)?,
                    ))
                })
        });
        let lingering = storage.attachments.values().filter_map(|(node, volume)| {
            Some((node.as_str(), storage.attachment_of_volume(volume)?))
        });
        for (node, (driver, volume)) in in_use.chain(lingering) {
            if let Some((_, present)) = rooms
                .get_mut(node)
                .and_then(|room| room.attached.get_mut(driver))
            {
                present.insert(volume);
            }
        }
        rooms
    }

    /// Each member's segment, and for each segment the label value that its placed members have.
    fn segments(&self) -> (Vec<Option<usize>>, Vec<Option<&'a str>>) {
        let Some(rule) = &self.topology.segment else {
            return (vec![None; self.members.len()], Vec::new());
        };
        let size = (rule.size as usize).max(1);
        let placed = || {
            self.live
                .iter()
                .filter(|(pod, _)| !self.is_exempt(pod))
                .map(|(pod, node)| (*pod, node.labels.get(&rule.key).map(String::as_str)))
        };
        let waiting = || {
            self.members
                .iter()
                .map(|((_, pod), _)| Some(*pod).filter(|pod| !self.is_exempt(pod)))
        };
        let ranks: Vec<_> = placed()
            .map(|(pod, _)| pod)
            .chain(waiting().flatten())
            .map(|pod| pod.rank)
            .collect();
        let distinct: BTreeSet<_> = ranks.iter().flatten().collect();
        if distinct.len() == ranks.len() {
            // A LeaderWorkerSet whose leader is exempt starts at 1.
            let leader_is_exempt = self
                .members
                .iter()
                .map(|((_, pod), _)| *pod)
                .chain(self.live.iter().map(|(pod, _)| *pod))
                .any(|pod| pod.rank == Some(0) && self.is_exempt(pod));
            let first = u32::from(leader_is_exempt && !distinct.contains(&0));
            let run = |pod: &PodEntry| pod.rank.unwrap_or(0).saturating_sub(first) as usize / size;
            let mut runs: BTreeMap<usize, Option<&str>> =
                waiting().flatten().map(|pod| (run(pod), None)).collect();
            runs.extend(placed().map(|(pod, value)| (run(pod), value)));
            let numbers: Vec<usize> = runs.keys().copied().collect();
            return (
                waiting()
                    .map(|pod| numbers.binary_search(&run(pod?)).ok())
                    .collect(),
                runs.into_values().collect(),
            );
        }
        // With no ranks, members first complete the segments that lack some, and then form new ones.
        let mut counts: BTreeMap<Option<&str>, usize> = BTreeMap::new();
        placed().for_each(|(_, value)| *counts.entry(value).or_default() += 1);
        let (mut pins, gaps): (Vec<_>, Vec<_>) = counts
            .into_iter()
            .map(|(value, members)| (value, (size - members % size) % size))
            .unzip();
        let mut places = gaps
            .into_iter()
            .chain(std::iter::repeat(size))
            .enumerate()
            .flat_map(|(segment, room)| std::iter::repeat_n(segment, room));
        let segment_of = waiting()
            .map(|pod| pod.and_then(|_| places.next()))
            .collect();
        pins.resize(pins.len() + self.members.len(), None);
        (segment_of, pins)
    }
}

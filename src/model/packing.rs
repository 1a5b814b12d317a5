//! How much of a node's free GPU capacity the requests that this cluster sees could not use.
//!
//! Capacity is wasted in two ways: it is in pieces that a request does not fit, as in Weng et al., "Beware of
//! Fragmentation" (USENIX ATC 2023), or the node lacks the CPU or memory that usually goes with so much of it.

#![allow(clippy::cast_precision_loss, reason = "these are estimates")]

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::constraints::Constraints;
use super::node::{Node, NodeInfo};
use super::requests::PodRequests;
use super::shares::SharedDevice;
use crate::api::names::resource::{GPU, class_of, is_accelerator};

/// How many of the most frequent shapes count.
const TABLE: usize = 64;
/// How many shapes are tracked.
const TRACKED: usize = 2048;
/// The least number of requests after which the older ones count half.
const MEMORY: u64 = 8192;

/// Less is better: the waste that pods add to a node, and then the GPU capacity and the CPU that it has free.
pub type PackingScore = (i64, i64, u64);

/// What a pod asks for, as far as packing goes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    resource: String,
    units: u64,
    /// The most of them in one container, which must be on one GPU if they are shares.
    piece: u64,
    cpu: u64,
    memory: u64,
}

impl Shape {
    /// With an empty resource for a pod that uses no accelerator.
    fn of(requests: &PodRequests) -> Self {
        let request = requests
            .devices
            .iter()
            .filter(|request| is_accelerator(&request.resource))
            .max_by_key(|request| request.units);
        let (resource, piece) = request
            .map(|request| (request.resource.clone(), request.units))
            .unwrap_or_default();
        let amount = |name| requests.total.get(name);
        Self {
            units: amount(&resource),
            piece,
            cpu: amount("cpu"),
            memory: amount("memory"),
            resource,
        }
    }
}

/// The requests seen so far. Its table changes only as their number doubles, so that scores can be kept meanwhile.
#[derive(Default)]
pub struct WorkloadHistogram {
    /// By shape and by the text of the node selection, which has no order of its own.
    counts: BTreeMap<(Shape, String), (u64, Constraints)>,
    seen: u64,
    seen_at_refresh: u64,
    units_per_gpu: BTreeMap<String, u64>,
    table: Vec<Row>,
    selections: Vec<Constraints>,
    gpus_per_cpu: f64,
    gpus_per_byte: f64,
    pub epoch: u64,
}

struct Row {
    shape: Shape,
    weight: f64,
    selection: usize,
}

/// What is free on a node.
struct Free<'a> {
    cpu: u64,
    memory: u64,
    /// The whole devices of each resource, idle on-demand ones included.
    whole: Vec<(&'a str, u64)>,
    shared: Vec<Piece<'a>>,
}

struct Piece<'a> {
    resource: &'a str,
    free: u64,
    units: u64,
    idle: bool,
}

impl WorkloadHistogram {
    pub fn observe_sharing(&mut self, resource: &str, units: u64) {
        if self.units_per_gpu.get(resource) != Some(&units) {
            self.units_per_gpu.insert(resource.into(), units);
        }
    }

    /// A larger cluster remembers longer, as it takes more pods to fill.
    pub fn observe(
        &mut self,
        requests: &PodRequests,
        constraints: Option<&Constraints>,
        nodes: usize,
    ) {
        let (shape, selection) = (
            Shape::of(requests),
            constraints.map(Constraints::selection).unwrap_or_default(),
        );
        if shape.units == 0 {
            return;
        }
        let text = if selection == Constraints::default() {
            String::new()
        } else {
            format!("{selection:?}")
        };
        self.counts.entry((shape, text)).or_insert((0, selection)).0 += 1;
        self.seen += 1;
        if self.seen >= 2 * self.seen_at_refresh {
            self.refresh();
            if self.seen >= MEMORY.max(16 * nodes as u64) {
                self.forget_half();
            }
            self.seen_at_refresh = self.seen;
        } else if self.counts.len() > TRACKED {
            let rarest = self.counts.values().map(|(count, _)| *count).min();
            self.counts.retain(|_, (count, _)| Some(*count) > rarest);
        }
    }

    fn forget_half(&mut self) {
        self.seen /= 2;
        self.counts.retain(|_, (count, _)| {
            *count /= 2;
            *count > 0
        });
    }

    fn refresh(&mut self) {
        let mut all: Vec<_> = self
            .counts
            .iter()
            .map(|((shape, _), (count, selection))| (shape, *count as f64, selection))
            .collect();
        let total = |amount: &dyn Fn(&Shape) -> f64| {
            all.iter()
                .map(|(shape, count, _)| count * amount(shape))
                .sum::<f64>()
        };
        let gpus = total(&|shape| {
            shape.units as f64
                / self
                    .units_per_gpu
                    .get(&shape.resource)
                    .map_or(1.0, |units| *units as f64)
        });
        // Infinite for what no pod asks for, which then strands nothing.
        (self.gpus_per_cpu, self.gpus_per_byte) = (
            gpus / total(&|shape| shape.cpu as f64),
            gpus / total(&|shape| shape.memory as f64),
        );
        all.sort_by_key(|(_, count, _)| Reverse(count.to_bits()));
        all.truncate(TABLE);
        let (counted, mut selections): (f64, Vec<Constraints>) =
            (all.iter().map(|(_, count, _)| count).sum(), Vec::new());
        let row = |(shape, count, own): (&Shape, f64, &Constraints)| {
            let known = selections
                .iter()
                .position(|known| known == own)
                .unwrap_or(selections.len());
            selections.extend((known == selections.len()).then(|| own.clone()));
            Row {
                shape: shape.clone(),
                weight: count / counted,
                selection: known,
            }
        };
        self.table = all.into_iter().map(row).collect();
        (self.selections, self.epoch) = (selections, self.epoch + 1);
    }

    /// A bit for each node selection in the table that the node meets. Scores depend on nothing else of the Node.
    pub fn selections_met(&self, node: &Node) -> u64 {
        self.selections.iter().rev().fold(0, |bits, selection| {
            bits << 1 | u64::from(selection.selects(node))
        })
    }

    pub fn selections(&self) -> &[Constraints] {
        &self.selections
    }

    /// How good a place the node is for so many such pods. `allowed` is its `selections_met`.
    #[allow(
        clippy::cast_possible_truncation,
        reason = "millionths of a node's GPUs"
    )]
    pub fn score(
        &self,
        requests: &PodRequests,
        pods: u64,
        allowed: u64,
        room: &NodeInfo,
    ) -> PackingScore {
        let (mut free, millionths) = (Free::of(room), |gpus: f64| (gpus * 1e6).round() as i64);
        let (gpus, cpu) = (free.gpus(), free.cpu);
        if let Some((cost, worth)) = room.instance_cost(requests, pods) {
            return (cost.cast_signed(), worth.cast_signed(), cpu);
        }
        let classes = requests
            .total
            .names()
            .filter(|name| class_of(name).is_some());
        let claimable: f64 = classes.map(|name| room.free.get(name) as f64).sum();
        if claimable > 0.0 && requests.accelerators() == 0 {
            return (0, millionths(claimable), cpu);
        }
        if self.table.is_empty() || gpus <= 0.0 {
            return (0, millionths(gpus), cpu);
        }

        let (before, shape) = (self.waste(&free, allowed), Shape::of(requests));
        (0..pods.min(requests.total.times_in(&room.free))).for_each(|_| free.take(&shape));
        (
            millionths(self.waste(&free, allowed) - before),
            millionths(gpus),
            cpu,
        )
    }

    /// In GPUs. `allowed` has a bit for each selection that the node meets.
    fn waste(&self, free: &Free, allowed: u64) -> f64 {
        let rows = self
            .table
            .iter()
            .filter(|row| allowed >> row.selection & 1 == 1);
        let usable: f64 = rows
            .map(|row| row.weight * free.usable_by(&row.shape))
            .sum();
        // `min` passes over the NaN of zero times infinity.
        let served = free
            .gpus()
            .min(free.cpu as f64 * self.gpus_per_cpu)
            .min(free.memory as f64 * self.gpus_per_byte);
        (free.gpus() - usable) + (free.gpus() - served)
    }
}

impl<'a> Free<'a> {
    fn of(room: &'a NodeInfo) -> Self {
        let is_whole = |name: &str| {
            is_accelerator(name)
                && room.shares.iter().all(|shared| shared.resource != name)
                && !room.has_instances_of(name)
        };
        let piece = |shared: &'a SharedDevice| Piece {
            resource: &shared.resource,
            free: if shared.free_containers == 0 {
                0
            } else {
                shared.free_units
            },
            units: shared.units.max(1),
            idle: shared.idle,
        };
        Self {
            cpu: room.free.get("cpu"),
            memory: room.free.get("memory"),
            whole: room
                .free
                .iter()
                .filter(|(name, _)| is_whole(name))
                .collect(),
            shared: room.shares.iter().map(piece).collect(),
        }
    }

    fn gpus(&self) -> f64 {
        let pieces = self
            .shared
            .iter()
            .filter(|piece| !piece.idle)
            .map(Piece::gpus);
        pieces
            .chain(self.whole.iter().map(|(_, devices)| *devices as f64))
            .sum()
    }

    /// The capacity that pods of this shape could use, if one fits.
    fn usable_by(&self, shape: &Shape) -> f64 {
        if shape.cpu > self.cpu || shape.memory > self.memory {
            return 0.0;
        }
        match self.whole.iter().find(|(name, _)| *name == shape.resource) {
            Some((_, devices)) if *devices >= shape.units => *devices as f64,
            Some(_) => 0.0,
            None => self
                .shared
                .iter()
                .filter(|piece| piece.holds(shape))
                .map(Piece::gpus)
                .sum(),
        }
    }

    /// As the planner would: whole GPUs that are not on demand go first, and shares take the tightest GPU.
    fn take(&mut self, shape: &Shape) {
        (self.cpu, self.memory) = (
            self.cpu.saturating_sub(shape.cpu),
            self.memory.saturating_sub(shape.memory),
        );
        let mut taken_whole = (&*shape.resource, shape.units);
        for _ in 0..shape.units.checked_div(shape.piece).unwrap_or(0) {
            let Some(piece) = self
                .shared
                .iter_mut()
                .filter(|piece| piece.holds(shape))
                .min_by_key(|piece| (piece.idle, piece.free))
            else {
                break;
            };
            piece.free -= shape.piece;
            let earlier = if taken_whole.0 == shape.resource {
                0
            } else {
                taken_whole.1
            };
            taken_whole = (GPU, earlier + u64::from(std::mem::take(&mut piece.idle)));
        }
        if let Some((name, devices)) = self
            .whole
            .iter_mut()
            .find(|(name, _)| *name == taken_whole.0)
        {
            *devices = devices.saturating_sub(taken_whole.1);
            let left = if *name == GPU {
                usize::try_from(*devices).unwrap_or(usize::MAX)
            } else {
                usize::MAX
            };
            for piece in self.shared.iter_mut().filter(|piece| piece.idle).skip(left) {
                (piece.idle, piece.free) = (false, 0);
            }
        }
    }
}

impl Piece<'_> {
    fn holds(&self, shape: &Shape) -> bool {
        self.free >= shape.piece && self.resource == shape.resource
    }

    fn gpus(&self) -> f64 {
        self.free as f64 / self.units as f64
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::api::names::resource::GPU_SHARED;

    fn requests(resource: &str, units: u64, cpus: u64) -> PodRequests {
        let container =
            json!({"name": "c", "resources": {"requests": {resource: units, "cpu": cpus}}});
        PodRequests::of(&from_value(json!({"spec": {"containers": [container]}})).unwrap())
    }

    fn after(seen: &[(&PodRequests, usize)]) -> WorkloadHistogram {
        let mut histogram = WorkloadHistogram::default();
        histogram.observe_sharing(GPU_SHARED, 100);
        seen.iter()
            .flat_map(|(requests, times)| std::iter::repeat_n(requests, *times))
            .for_each(|requests| histogram.observe(requests, None, 1));
        histogram
    }

    fn best(
        histogram: &WorkloadHistogram,
        requests: &PodRequests,
        rooms: &[NodeInfo],
    ) -> Option<usize> {
        (0..rooms.len()).min_by_key(|&at| {
            histogram.score(
                requests,
                1,
                histogram.selections_met(&Node::default()),
                &rooms[at],
            )
        })
    }

    #[test]
    fn a_share_leaves_the_piece_that_the_usual_request_fits() {
        let room = |free_units| {
            let shared = SharedDevice {
                gpu: "g".into(),
                resource: GPU_SHARED.into(),
                units: 100,
                idle: false,
                free_units,
                free_containers: 9,
                max_per_container: 100,
            };
            NodeInfo {
                free: [(GPU_SHARED, free_units), ("pods", 9)].into(),
                shares: vec![shared],
                ..NodeInfo::default()
            }
        };
        let (small, rooms) = (requests(GPU_SHARED, 20, 0), [room(50), room(70)]);
        assert_eq!(best(&WorkloadHistogram::default(), &small, &rooms), Some(0));
        assert_eq!(
            best(&after(&[(&requests(GPU_SHARED, 50, 0), 8)]), &small, &rooms),
            Some(1)
        );
    }

    #[test]
    fn a_pod_that_is_hungry_for_cpu_strands_no_gpu() {
        let room = |gpus, cpus: u64| NodeInfo {
            free: [(GPU, gpus), ("cpu", cpus * 1000), ("pods", 9)].into(),
            ..NodeInfo::default()
        };
        let histogram = after(&[(&requests(GPU, 1, 8), 8)]);
        assert_eq!(
            best(
                &histogram,
                &requests(GPU, 1, 24),
                &[room(3, 24), room(4, 48)]
            ),
            Some(1)
        );
    }

    #[test]
    fn old_requests_fade_and_rare_shapes_are_not_kept_for_ever() {
        let mut histogram = after(&[(&requests(GPU, 1, 1), 9000), (&requests(GPU, 2, 1), 30_000)]);
        assert!(histogram.table[0].shape.units == 2 && histogram.table[0].weight > 0.95);
        (0..5000).for_each(|cpus| histogram.observe(&requests(GPU, 1, cpus), None, 1));
        assert!(histogram.counts.len() <= TRACKED + 1);
    }
}

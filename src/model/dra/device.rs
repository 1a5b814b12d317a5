//! The devices of a ResourceSlice.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1 as api;

use super::{Nanos, is_set, nanos};
use crate::api::names::annotation::REVISION;
use crate::api::workload;
use crate::model::constraints::node_matches;
use crate::model::node::Node;

const NODE_NAME: &str = "metadata.name";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolKey {
    pub driver: Arc<str>,
    pub name: Arc<str>,
}

#[derive(Debug, PartialEq)]
pub struct Slice {
    pub pool: PoolKey,
    pub generation: i64,
    /// How many slices the pool has in this generation.
    pub siblings: i64,
    /// Absent when each device has its own.
    pub reach: Option<Reach>,
    pub devices: Vec<Arc<Device>>,
    pub counter_sets: Vec<(String, BTreeMap<String, Nanos>)>,
    /// It is no object of the API, but [a list of what the pool can have](super::own_gpus::catalogue).
    pub is_catalogue: bool,
    /// Oarlock's own agent wrote it, and not another driver of the same name.
    pub is_from_agent: bool,
}

#[derive(Debug, PartialEq)]
pub struct Device {
    pub name: Arc<str>,
    pub reach: Reach,
    pub traits: Traits,
    pub taints: Vec<Taint>,
    /// What it takes of the pool's counters, by set and by counter.
    pub draws: Vec<(String, BTreeMap<String, Nanos>)>,
    pub binds_to_node: bool,
    pub conditions: Option<Arc<BindingConditions>>,
    /// A feature of it that Oarlock cannot honour.
    pub unsupported: Option<&'static str>,
}

/// All that a selector can see of a device, beside its driver.
#[derive(Debug, Default, PartialEq)]
pub struct Traits {
    pub attributes: Box<[(Box<str>, Attribute)]>,
    pub capacity: Box<[(Box<str>, Capacity)]>,
    /// `allowMultipleAllocations`.
    pub is_shareable: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Int(i64),
    Bool(bool),
    String(Box<str>),
    Version(Box<str>),
}

#[derive(Debug, PartialEq)]
pub struct Capacity {
    pub value: Nanos,
    policy: Option<Box<RequestPolicy>>,
}

#[derive(Debug, PartialEq)]
struct RequestPolicy {
    default: Option<Nanos>,
    valid: Valid,
}

#[derive(Debug, PartialEq)]
enum Valid {
    Any,
    /// In ascending order.
    Values(Vec<Nanos>),
    Range {
        min: Nanos,
        max: Option<Nanos>,
        step: Option<Nanos>,
    },
}

/// The types of the conditions that a device must have before its pod is bound, and of those that mean it never will.
#[derive(Debug, PartialEq)]
pub struct BindingConditions {
    pub ready: Vec<String>,
    pub failed: Vec<String>,
}

/// The nodes from which a device, or an allocation, can be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    Node(Arc<str>),
    Selector(Arc<NodeSelector>),
    All,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::AsRefStr)]
pub enum Effect {
    NoSchedule,
    NoExecute,
}

/// A DeviceTaintRule. A field that is absent selects every device.
#[derive(Debug, PartialEq)]
pub struct TaintRule {
    pub driver: Option<String>,
    pub pool: Option<String>,
    pub device: Option<String>,
    pub taint: Taint,
}

/// The domain and the rest of an attribute's or a capacity's name. A bare name is in its driver's domain.
pub fn qualify<'a>(driver: &'a str, name: &'a str) -> (&'a str, &'a str) {
    name.split_once('/').unwrap_or((driver, name))
}

fn counters(counters: BTreeMap<String, api::Counter>) -> BTreeMap<String, Nanos> {
    let each = counters.into_iter();
    each.map(|(name, own)| (name, nanos(&own.value))).collect()
}

impl Slice {
    pub fn of(api::ResourceSlice { metadata, spec }: api::ResourceSlice) -> Self {
        let reach = Reach::of(spec.node_name, spec.node_selector, spec.all_nodes);
        let unsupported =
            is_set(spec.skip_node_operations.as_ref()).then_some("skipNodeOperations");
        let devices = spec.devices.into_iter().flatten();
        let sets = spec.shared_counters.into_iter().flatten();
        Self {
            pool: PoolKey {
                driver: spec.driver.into(),
                name: spec.pool.name.into(),
            },
            generation: spec.pool.generation,
            siblings: spec.pool.resource_slice_count,
            devices: devices
                .map(|device| Arc::new(Device::of(device, reach.as_ref(), unsupported)))
                .collect(),
            counter_sets: sets.map(|set| (set.name, counters(set.counters))).collect(),
            reach,
            is_catalogue: false,
            is_from_agent: workload::annotation(&metadata, REVISION).is_some(),
        }
    }

    /// Whether every selector says of its devices what it says of the other's.
    pub fn looks_like(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|slice| slice.devices.iter().map(|own| &own.traits));
        self.pool.driver == other.pool.driver && own.eq(others)
    }
}

impl Device {
    fn of(
        device: api::Device,
        of_slice: Option<&Reach>,
        unsupported: Option<&'static str>,
    ) -> Self {
        let reach = Reach::of(device.node_name, device.node_selector, device.all_nodes)
            .or(of_slice.cloned());
        let listed = device.attributes.unwrap_or_default();
        let count = listed.len();
        let attributes: Box<[_]> = listed
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), Attribute::of(value)?)))
            .collect();
        let draws = device.consumes_counters.unwrap_or_default();
        let features = [
            (reach.is_none(), "an unknown kind of node selection"),
            (attributes.len() < count, "a list attribute"),
            (
                device
                    .node_allocatable_resources
                    .is_some_and(|own| !own.is_empty()),
                "nodeAllocatableResources",
            ),
            (
                draws
                    .iter()
                    .any(|own| is_set(own.compatibility_groups.as_ref())),
                "compatibilityGroups",
            ),
        ];
        let capacity = device.capacity.into_iter().flatten();
        let taints = device.taints.into_iter().flatten();
        Self {
            name: device.name.into(),
            reach: reach.unwrap_or(Reach::All),
            traits: Traits {
                attributes,
                capacity: capacity
                    .map(|(name, own)| (name.into(), Capacity::of(own)))
                    .collect(),
                is_shareable: device.allow_multiple_allocations == Some(true),
            },
            taints: taints
                .filter_map(|own| Taint::of(own.key, own.value, &own.effect))
                .collect(),
            draws: draws
                .into_iter()
                .map(|own| (own.counter_set, counters(own.counters)))
                .collect(),
            binds_to_node: device.binds_to_node == Some(true),
            conditions: BindingConditions::of(
                device.binding_conditions,
                device.binding_failure_conditions,
            ),
            unsupported: unsupported.or(features
                .into_iter()
                .find_map(|(has, what)| has.then_some(what))),
        }
    }
}

impl Traits {
    /// `name` has its domain.
    pub fn attribute(&self, driver: &str, name: &str) -> Option<&Attribute> {
        let wanted = name.split_once('/')?;
        let mut all = self.attributes.iter();
        Some(&all.find(|(own, _)| qualify(driver, own) == wanted)?.1)
    }

    /// Whether the device has at least so much of each capacity.
    pub fn offers(&self, asked: &BTreeMap<String, Nanos>) -> bool {
        asked.iter().all(|(name, amount)| {
            let mut all = self.capacity.iter();
            all.any(|(own, capacity)| **own == **name && capacity.value >= *amount)
        })
    }

    /// What one allocation of a shareable device takes of every capacity. `None` when a policy rules the request out.
    pub fn consumed_by(&self, asked: &BTreeMap<String, Nanos>) -> Option<BTreeMap<String, Nanos>> {
        let each = self.capacity.iter().map(|(name, capacity)| {
            Some((
                name.to_string(),
                capacity.consumed_by(asked.get(&**name).copied())?,
            ))
        });
        each.collect()
    }
}

impl Attribute {
    fn of(value: api::DeviceAttribute) -> Option<Self> {
        (value.int.map(Self::Int))
            .or(value.bool.map(Self::Bool))
            .or(value.string.map(|text| Self::String(text.into())))
            .or(value.version.map(|text| Self::Version(text.into())))
    }
}

impl Capacity {
    fn of(capacity: api::DeviceCapacity) -> Self {
        let policy = capacity.request_policy.map(|policy| {
            let valid = match (policy.valid_range, policy.valid_values) {
                (Some(range), _) => Valid::Range {
                    min: nanos(&range.min),
                    max: range.max.as_ref().map(nanos),
                    step: range.step.as_ref().map(nanos).filter(|step| *step > 0),
                },
                (None, Some(values)) if !values.is_empty() => {
                    Valid::Values(values.iter().map(nanos).collect())
                }
                (None, _) => Valid::Any,
            };
            let default = policy.default.as_ref().map(nanos);
            Box::new(RequestPolicy { default, valid })
        });
        Self {
            value: nanos(&capacity.value),
            policy,
        }
    }

    fn consumed_by(&self, asked: Option<Nanos>) -> Option<Nanos> {
        let Some(policy) = &self.policy else {
            return Some(asked.unwrap_or(self.value));
        };
        let Some(asked) = asked else {
            return Some(policy.default.unwrap_or(self.value));
        };
        match policy.valid {
            Valid::Any => Some(asked),
            Valid::Values(ref values) => values.iter().copied().find(|value| *value >= asked),
            Valid::Range { min, max, step } => {
                let above = asked.checked_sub(min)?.max(0);
                let to_next_step = step.map_or(0, |step| (step - above % step) % step);
                let rounded = min.checked_add(above)?.checked_add(to_next_step)?;
                max.is_none_or(|max| rounded <= max).then_some(rounded)
            }
        }
    }
}

impl BindingConditions {
    pub fn of(ready: Option<Vec<String>>, failed: Option<Vec<String>>) -> Option<Arc<Self>> {
        let ready = ready.filter(|ready| !ready.is_empty())?;
        let failed = failed.unwrap_or_default();
        Some(Arc::new(Self { ready, failed }))
    }
}

impl Reach {
    fn of(node: Option<String>, selector: Option<NodeSelector>, all: Option<bool>) -> Option<Self> {
        match (node.filter(|name| !name.is_empty()), selector) {
            (Some(name), _) => Some(Self::Node(name.into())),
            (None, Some(selector)) => Some(Self::Selector(selector.into())),
            (None, None) => (all == Some(true)).then_some(Self::All),
        }
    }

    /// An allocation names its one node through a selector.
    pub fn of_selector(selector: Option<NodeSelector>) -> Self {
        let Some(selector) = selector else {
            return Self::All;
        };
        let name = (selector.node_selector_terms.first()).and_then(|term| {
            term.match_fields
                .as_ref()?
                .first()?
                .values
                .as_ref()?
                .first()
        });
        let one = name.map(|name| Self::Node(name.as_str().into()));
        one.filter(|one| one.selector().as_ref() == Some(&selector))
            .unwrap_or_else(|| Self::Selector(selector.into()))
    }

    pub fn selector(&self) -> Option<NodeSelector> {
        let name = match self {
            Self::All => return None,
            Self::Selector(selector) => return Some(NodeSelector::clone(selector)),
            Self::Node(name) => name.to_string(),
        };
        let rule = NodeSelectorRequirement {
            key: NODE_NAME.into(),
            operator: "In".into(),
            values: Some(vec![name]),
        };
        Some(NodeSelector {
            node_selector_terms: vec![NodeSelectorTerm {
                match_fields: Some(vec![rule]),
                match_expressions: None,
            }],
        })
    }

    pub fn includes(&self, node: &Node) -> bool {
        match self {
            Self::Node(name) => **name == node.name,
            Self::Selector(selector) => node_matches(selector, node),
            Self::All => true,
        }
    }

    /// The nodes that both reach, given that they have one in common. A device's selector has a single term.
    pub fn and(self, other: &Self) -> Self {
        match (self, other) {
            (own, Self::All) | (own @ Self::Node(_), _) => own,
            (Self::All, _) | (_, Self::Node(_)) => other.clone(),
            (Self::Selector(mut own), Self::Selector(other)) => {
                let terms = Arc::make_mut(&mut own).node_selector_terms.iter_mut();
                for (term, more) in terms.zip(&other.node_selector_terms) {
                    add_missing(
                        &mut term.match_expressions,
                        more.match_expressions.as_deref(),
                    );
                    add_missing(&mut term.match_fields, more.match_fields.as_deref());
                }
                Self::Selector(own)
            }
        }
    }
}

fn add_missing(
    rules: &mut Option<Vec<NodeSelectorRequirement>>,
    more: Option<&[NodeSelectorRequirement]>,
) {
    for rule in more.unwrap_or_default() {
        let rules = rules.get_or_insert_default();
        if !rules.contains(rule) {
            rules.push(rule.clone());
        }
    }
}

impl Taint {
    /// `None` for an effect that keeps no pod away.
    pub fn of(key: String, value: Option<String>, effect: &str) -> Option<Self> {
        Some(Self {
            key,
            value: value.unwrap_or_default(),
            effect: effect.parse().ok()?,
        })
    }

    pub fn is_tolerated(&self, tolerations: &[api::DeviceToleration]) -> bool {
        let covers = |field: &Option<String>, actual: &str| {
            let field = field.as_deref().unwrap_or_default();
            field.is_empty() || field == actual
        };
        tolerations.iter().any(|own| {
            covers(&own.effect, self.effect.as_ref())
                && covers(&own.key, &self.key)
                && match own.operator.as_deref() {
                    Some("Exists") => true,
                    None | Some("" | "Equal") => {
                        own.value.as_deref().unwrap_or_default() == self.value
                    }
                    Some(_) => false,
                }
        })
    }
}

impl TaintRule {
    pub fn selects(&self, pool: &PoolKey, device: &str) -> bool {
        let is =
            |wanted: &Option<String>, actual: &str| wanted.as_ref().is_none_or(|own| own == actual);
        is(&self.driver, &pool.driver) && is(&self.pool, &pool.name) && is(&self.device, device)
    }
}

//! From a policy's rules to how each GPU is divided, and what a container's units come to.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::mig::layout::{Layout, MigConfig};
use super::{list_of, quantity};
use crate::api::names::resource;
use crate::api::quantity::Amount;
use crate::api::sharing_policy::{DeviceSelector, OfferAs, SharingRule, Strategy};

/// What the rules need to know about a GPU.
pub struct Gpu<'a> {
    pub id: &'a str,
    pub index: u32,
    pub product: &'a str,
    pub memory_mib: u64,
    pub compute_major: u32,
    pub mig: MigMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigMode {
    Unsupported,
    Off,
    /// Oarlock turned it on, and so may turn it off.
    Own,
    /// It stays on, whatever the rules say.
    Foreign,
}

/// How a GPU is divided among pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Division {
    /// Oarlock does nothing to it. If someone else has cut it into instances, those are offered.
    #[default]
    Whole,
    Shares(SharingConfig),
    Mig(MigConfig),
}

impl Division {
    pub fn strategy(&self) -> Strategy {
        match self {
            Self::Whole => Strategy::Exclusive,
            Self::Shares(SharingConfig { mps: Some(_), .. }) => Strategy::Mps,
            Self::Shares(_) => Strategy::TimeSlicing,
            Self::Mig(_) => Strategy::Mig,
        }
    }

    pub fn shares(&self) -> Option<&SharingConfig> {
        match self {
            Self::Shares(sharing) => Some(sharing),
            _ => None,
        }
    }

    pub fn mig(&self) -> Option<&MigConfig> {
        match self {
            Self::Mig(config) => Some(config),
            _ => None,
        }
    }
}

/// How one shared GPU is divided. The agent stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SharingConfig {
    pub resource: String,
    pub units: u32,
    pub max_per_container: u32,
    /// Absent under time slicing, which limits nothing.
    pub mps: Option<Mps>,
    /// The GPU can also be taken whole, and has a daemon only while shares are held.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_demand: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mps {
    pub unit_memory_mib: u64,
    /// Absent when the units divide 100% equally.
    pub unit_thread_percent: Option<u32>,
    pub max_clients: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub memory_mib: u64,
    pub thread_percent: u32,
}

impl SharingConfig {
    pub fn limits(&self, units: u32) -> Option<Limits> {
        let mps = self.mps.as_ref()?;
        let equal = || units.saturating_mul(100) / self.units.max(1);
        let thread_percent = mps
            .unit_thread_percent
            .map_or_else(equal, |percent| percent.saturating_mul(units));
        Some(Limits {
            memory_mib: mps.unit_memory_mib.saturating_mul(units.into()),
            thread_percent: thread_percent.clamp(1, 100),
        })
    }

    /// The daemon's own limit: no process gets more than the largest container may.
    pub fn daemon_limits(&self) -> Option<Limits> {
        self.limits(self.max_per_container)
    }
}

/// One GPU's outcome: its division, or why its rule cannot apply to it.
pub type Outcome = Result<Division, String>;

/// An outcome for each GPU, or why the rules as a whole do not suit this node. `present` is every NVIDIA
/// index, those that cannot be shared now included.
pub fn resolve(
    rules: &[SharingRule],
    gpus: &[Gpu],
    present: &[u32],
) -> Result<Vec<Outcome>, String> {
    for (position, rule) in rules.iter().enumerate() {
        let mut indices = rule.devices.iter().flat_map(|devices| &devices.indices);
        if let Some(index) = indices.find(|index| !present.contains(index)) {
            return Err(format!(
                "sharing[{position}] names GPU index {index}, but this node has {}",
                list_of(present)
            ));
        }
    }
    let outcome = |gpu: &Gpu| {
        let Some((position, rule)) = rule_for(rules, gpu) else {
            return Ok(Division::Whole);
        };
        divide(rule, gpu).map_err(|why| format!("sharing[{position}] on GPU {}: {why}", gpu.index))
    };
    let outcomes: Vec<Outcome> = gpus.iter().map(outcome).collect();
    check_names(gpus, &outcomes)?;
    Ok(outcomes)
}

/// A pod that asks for `nvidia.com/gpu` must get the same thing from every GPU of the node.
fn check_names(gpus: &[Gpu], outcomes: &[Outcome]) -> Result<(), String> {
    let divisions = || outcomes.iter().flatten();
    let has_shares = divisions()
        .filter_map(Division::shares)
        .any(|own| own.resource == resource::GPU);
    let has_instances = divisions().filter_map(Division::mig).any(|own| own.single);
    let is_whole = |(gpu, outcome): (&Gpu, &Outcome)| match outcome {
        Ok(Division::Shares(_) | Division::Mig(_)) => false,
        Ok(Division::Whole) => gpu.mig != MigMode::Foreign,
        Err(_) => !has_instances,
    };
    let (named, other) = match (has_shares, has_instances) {
        (false, false) => return Ok(()),
        (true, true) => ("shares", "MIG instances of that name"),
        _ if !gpus.iter().zip(outcomes).any(is_whole) => return Ok(()),
        (true, false) => ("shares", "whole GPUs"),
        (false, true) => ("MIG instances", "whole GPUs"),
    };
    Err(format!(
        "{} cannot name {named} on a node that also has {other}",
        resource::GPU
    ))
}

/// The first that matches, with its position.
pub fn rule_for<'a>(rules: &'a [SharingRule], gpu: &Gpu) -> Option<(usize, &'a SharingRule)> {
    let matches = |rule: &SharingRule| {
        rule.devices
            .as_ref()
            .is_none_or(|devices| selects(devices, gpu))
    };
    rules.iter().enumerate().find(|(_, rule)| matches(rule))
}

pub fn offer_as(rules: &[SharingRule], gpu: &Gpu) -> OfferAs {
    let rule = rule_for(rules, gpu);
    rule.and_then(|(_, rule)| rule.offer_as).unwrap_or_default()
}

fn selects(selector: &DeviceSelector, gpu: &Gpu) -> bool {
    (selector.indices.is_empty() || selector.indices.contains(&gpu.index))
        && (selector.ids.is_empty() || selector.ids.iter().any(|id| id == gpu.id))
        && (selector.products.is_empty()
            || selector
                .products
                .iter()
                .any(|pattern| WildMatch::new(pattern).matches(gpu.product)))
}

fn divide(rule: &SharingRule, gpu: &Gpu) -> Outcome {
    match rule.strategy {
        Strategy::Mig => cut(rule, gpu),
        Strategy::Mps | Strategy::TimeSlicing if gpu.mig != MigMode::Foreign => {
            split(rule, gpu).map(Division::Shares)
        }
        _ => Ok(Division::Whole),
    }
}

fn cut(rule: &SharingRule, gpu: &Gpu) -> Outcome {
    let config = MigConfig::of(rule)?;
    match (&config.layout, gpu.mig) {
        (Layout::AsFound, MigMode::Unsupported | MigMode::Off) => Ok(Division::Whole),
        (_, MigMode::Unsupported) => Err(format!("a {} has no MIG mode", gpu.product)),
        _ => Ok(Division::Mig(config)),
    }
}

fn split(rule: &SharingRule, gpu: &Gpu) -> Result<SharingConfig, String> {
    let on_demand = rule.on_demand == Some(true);
    if on_demand && rule.resource() == resource::GPU {
        return Err(format!(
            "with onDemand, {} is the whole GPU: give the shares another name",
            resource::GPU
        ));
    }
    let bytes = |field: &str, value: &Option<Amount>| {
        value
            .as_ref()
            .map(|value| quantity::units(&value.0.0))
            .transpose()
            .map_err(|error| format!("{field}: {error}"))
    };
    let reserved = bytes("reservedMemory", &rule.reserved_memory)?
        .unwrap_or(0)
        .div_ceil(1 << 20);
    let usable = gpu.memory_mib.saturating_sub(reserved);
    let by_memory = rule.by_memory == Some(true);
    let (units, unit_memory_mib) = match rule.shares {
        _ if by_memory => (u32::try_from(usable / 1024).unwrap_or(0), 1024),
        Some(shares @ 1..) => {
            let given = bytes("memoryPerShare", &rule.memory_per_share)?;
            (
                shares,
                given.map_or(usable / u64::from(shares), |bytes| bytes >> 20),
            )
        }
        _ => return Err("set either shares or byMemory".into()),
    };
    let has = format!(
        "the GPU has {} MiB, of which {reserved} are reserved",
        gpu.memory_mib
    );
    if units == 0 || unit_memory_mib == 0 {
        return Err(format!("a unit would have no memory: {has}"));
    }
    if unit_memory_mib.saturating_mul(units.into()) > usable {
        return Err(format!(
            "{units} shares of {unit_memory_mib} MiB do not fit: {has}"
        ));
    }
    let name = rule.resource();
    if resource::is_other_vendors(name)
        || name == resource::CHANNEL
        || name.contains("kubernetes.io/")
        || name.starts_with("requests.")
    {
        return Err(format!("the resource name {name} is taken"));
    }
    let max_clients = if gpu.compute_major >= 7 { 48 } else { 16 };
    let mps = Mps {
        unit_memory_mib,
        unit_thread_percent: rule.thread_percent_per_share,
        max_clients,
    };
    Ok(SharingConfig {
        resource: name.into(),
        units,
        max_per_container: rule.max_per_container.unwrap_or(1).clamp(1, units),
        mps: (rule.strategy == Strategy::Mps).then_some(mps),
        on_demand,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::{Division, Gpu, Limits, MigMode, Outcome, resolve};

    fn outcomes(rules: Value) -> Result<Vec<Outcome>, String> {
        let gpus = [
            Gpu {
                id: "GPU-a",
                index: 0,
                product: "NVIDIA H100 80GB HBM3",
                memory_mib: 81559,
                compute_major: 9,
                mig: MigMode::Off,
            },
            Gpu {
                id: "GPU-b",
                index: 1,
                product: "Tesla P100",
                memory_mib: 16384,
                compute_major: 6,
                mig: MigMode::Unsupported,
            },
        ];
        resolve(
            &serde_json::from_value::<Vec<_>>(rules).unwrap(),
            &gpus,
            &[0, 1],
        )
    }

    #[test]
    fn the_first_matching_rule_applies_to_each_gpu() {
        let rules = json!([
            {"devices": {"products": ["*H100*"]}, "strategy": "MPS", "shares": 3, "maxPerContainer": 3, "reservedMemory": "559Mi"},
            {"strategy": "MPS", "byMemory": true, "maxPerContainer": 40},
        ]);
        let splits: Vec<_> = outcomes(rules)
            .unwrap()
            .into_iter()
            .map(|outcome| outcome.unwrap().shares().unwrap().clone())
            .collect();
        assert_eq!(
            splits[0].limits(1),
            Some(Limits {
                memory_mib: 27000,
                thread_percent: 33
            })
        );
        assert_eq!(
            splits[0].daemon_limits(),
            Some(Limits {
                memory_mib: 81000,
                thread_percent: 100
            })
        );
        assert_eq!(
            (
                &*splits[1].resource,
                splits[1].units,
                splits[1].max_per_container
            ),
            ("nvidia.com/gpu.gib", 16, 16)
        );
        assert_eq!(
            splits[1].limits(4),
            Some(Limits {
                memory_mib: 4096,
                thread_percent: 25
            })
        );
        assert_eq!(
            splits
                .iter()
                .map(|split| split.mps.as_ref().unwrap().max_clients)
                .collect::<Vec<_>>(),
            [48, 16]
        );
    }

    #[test]
    fn a_rule_too_large_for_one_gpu_still_applies_to_the_other() {
        let outcomes =
            outcomes(json!([{"strategy": "MPS", "shares": 4, "memoryPerShare": "18Gi"}])).unwrap();
        assert!(outcomes[0].is_ok());
        assert!(
            outcomes[1]
                .as_ref()
                .unwrap_err()
                .contains("4 shares of 18432 MiB do not fit: the GPU has 16384 MiB")
        );
    }

    #[test]
    fn rules_that_do_not_suit_the_node_are_refused_whole() {
        let on = |index: u32, name: &str| {
            outcomes(
                json!([{"devices": {"indices": [index]}, "strategy": "TimeSlicing", "shares": 2, "resourceName": name}]),
            )
        };
        assert_eq!(
            on(2, "a.b/c").unwrap_err(),
            "sharing[0] names GPU index 2, but this node has 0 and 1"
        );
        assert!(
            on(0, "nvidia.com/gpu")
                .unwrap_err()
                .contains("also has whole GPUs")
        );
    }

    #[test]
    fn a_mig_rule_that_cannot_apply_says_why() {
        let refusals = |rule: Value| match outcomes(json!([rule])) {
            Ok(each) => each.into_iter().filter_map(Result::err).collect(),
            Err(why) => vec![why],
        };
        assert_eq!(
            refusals(json!({"strategy": "MIG", "mig": {"onDemand": true}})),
            ["sharing[0] on GPU 1: a Tesla P100 has no MIG mode"]
        );
        assert!(refusals(json!({"strategy": "MIG", "mig": {}})).is_empty());
        for (mig, cause) in [
            (json!({"profiles": {"1g.10gb": 7}}), "also has whole GPUs"),
            (
                json!({"profiles": {"1g.10gb": 1, "2g.20gb": 1}}),
                "one profile",
            ),
            (json!({"profiles": {"1g.10gb": 0}}), "no instance"),
            (json!({"onDemand": true}), "remove resourceName"),
        ] {
            let rule = json!({"devices": {"indices": [0]}, "strategy": "MIG", "mig": mig, "resourceName": "nvidia.com/gpu"});
            assert!(refusals(rule).concat().contains(cause), "{cause}");
        }
    }

    proptest! {
        #[test]
        fn memory_limits_never_add_up_to_more_than_the_gpu_has(shares in 1..=100_u32, reserved in 0..90_000_u64, each in prop::option::of(0..90_000_u64)) {
            let rule = json!({"strategy": "MPS", "shares": shares, "reservedMemory": format!("{reserved}Mi"), "memoryPerShare": each.map(|n| format!("{n}Mi"))});
            if let Ok(Division::Shares(split)) = &outcomes(json!([rule])).unwrap()[0] {
                prop_assert!(split.limits(1).unwrap().memory_mib * u64::from(shares) + reserved <= 81559);
            }
        }
    }
}

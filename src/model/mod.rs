//! The decisions that the scheduler, the controllers and the agent share. No I/O happens here.

pub mod charge;
pub mod choice;
pub mod constraints;
pub mod domain;
pub mod dra;
pub mod features;
pub mod fit;
pub mod inter_pod_affinity;
pub mod mig;
pub mod node;
pub mod on_demand;
pub mod packing;
pub mod policy;
pub mod quantity;
pub mod quota;
pub mod requests;
pub mod resources;
pub mod shares;
pub mod sharing;
pub mod topology;
pub mod volumes;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

pub type Labels = BTreeMap<String, String>;

/// Stands for a value as the key of a cache, so that equal values are found without comparing them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Signature(u64);

impl Signature {
    pub fn of(value: &impl Hash) -> Self {
        // With a secret key, no tenant can write a selector that passes for another's.
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(HASHER.hash_one(value))
    }

    /// For Kubernetes' types, which cannot be hashed.
    pub fn of_debug(value: &impl Debug) -> Self {
        Self::of(&format!("{value:?}"))
    }
}

/// A length as the API's 32-bit counts hold it.
pub fn count(n: usize) -> u32 {
    u32::try_from(n).unwrap_or(u32::MAX)
}

/// `a`, `a and b`, `a, b and c`; past six items, the first five and how many more.
pub fn list_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > 6 {
        let more = items.split_off(5).len();
        items.push(format!("{more} more"));
    }
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

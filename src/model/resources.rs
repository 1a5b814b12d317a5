//! Amounts of resources: what a pod asks for, and what a node has.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::charge::USUAL_SLICES;
use super::quantity::{self, BadQuantity};
use crate::api::names::resource::{
    AMD_GPU, CHANNEL, GAUDI, GPU, GPU_GIB, GPU_SHARED, class_of, compute_slices, is_accelerator,
    is_other_vendors,
};

const USUAL: [&str; 10] = [
    "cpu",
    "memory",
    "pods",
    "ephemeral-storage",
    GPU,
    GPU_SHARED,
    GPU_GIB,
    GAUDI,
    CHANNEL,
    AMD_GPU,
];

/// Amounts by resource name: CPU in thousandths, the rest in whole units. Zeros are left out. Every pod and
/// node has some, so they are a short sorted list in which the usual names take no memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources(Vec<Amount>);

/// So much of one resource.
pub type Amount = (Cow<'static, str>, u64);

impl Resources {
    pub fn parse<'a>(
        list: impl IntoIterator<Item = (&'a String, &'a Quantity)>,
    ) -> Result<Self, BadQuantity> {
        let mut resources = Self::default();
        for (name, Quantity(text)) in list {
            resources.set(
                name,
                if name == "cpu" {
                    quantity::millis(text)
                } else {
                    quantity::units(text)
                }?,
            );
        }
        Ok(resources)
    }

    /// For lists that the API server has validated, where nothing can fail to parse.
    pub fn of(list: Option<&BTreeMap<String, Quantity>>) -> Self {
        Self::parse(list.into_iter().flatten()).unwrap_or_default()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0
            .iter()
            .find(|(own, _)| own == name)
            .map_or(0, |(_, amount)| *amount)
    }

    pub fn set(&mut self, name: &str, amount: u64) {
        match (self.0.binary_search_by_key(&name, |(own, _)| own), amount) {
            (Ok(at), 0) => _ = self.0.remove(at),
            (Ok(at), _) => self.0[at].1 = amount,
            (Err(_), 0) => {}
            (Err(at), _) => {
                let usual = USUAL.into_iter().find(|usual| *usual == name);
                self.0.insert(
                    at,
                    (
                        usual.map_or_else(|| name.to_owned().into(), Cow::Borrowed),
                        amount,
                    ),
                );
            }
        }
    }

    /// Each resource by itself.
    pub fn amounts(&self) -> &[Amount] {
        &self.0
    }

    pub fn lower(&mut self, name: &str, most: u64) {
        self.set(name, self.get(name).min(most));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, amount)| (&**name, *amount))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many times `room` has all of this.
    pub fn times_in(&self, room: &Self) -> u64 {
        self.iter()
            .map(|(name, each)| room.get(name) / each)
            .min()
            .unwrap_or(u64::MAX)
    }

    fn sum_of(&self, is_counted: impl Fn(&str) -> bool) -> u64 {
        let amounts = self.iter().filter(|(name, _)| is_counted(name));
        amounts.fold(0, |sum, (_, amount)| sum.saturating_add(amount))
    }

    pub fn other_vendors_devices(&self) -> u64 {
        self.sum_of(is_other_vendors)
    }

    /// The units of every accelerator resource together.
    pub fn accelerators(&self) -> u64 {
        self.sum_of(is_accelerator)
    }

    /// The same in compute slices, to order by size: a MIG instance has its own, and anything else a whole GPU's.
    pub fn slices(&self) -> u64 {
        let each = self.iter().filter(|(name, _)| is_accelerator(name));
        each.map(|(name, units)| units.saturating_mul(compute_slices(name).unwrap_or(USUAL_SLICES)))
            .fold(0, u64::saturating_add)
    }

    /// The devices of every DeviceClass together.
    pub fn devices_by_class(&self) -> u64 {
        self.sum_of(|name| class_of(name).is_some())
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    /// Stops at zero: a node's allocatable can fall below what its pods hold.
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        for (name, amount) in other.iter() {
            match self.0.iter_mut().find(|(own, _)| own == name) {
                Some((_, own)) => *own = with(*own, amount),
                None => self.set(name, with(0, amount)),
            }
        }
        self.0.retain(|(_, amount)| *amount > 0);
    }

    /// The first resource of which this is more than `room` has.
    pub fn exceeds(&self, room: &Self) -> Option<&str> {
        self.iter()
            .find(|(name, amount)| *amount > room.get(name))
            .map(|(name, _)| name)
    }
}

#[cfg(test)]
impl<const N: usize> From<[(&str, u64); N]> for Resources {
    fn from(amounts: [(&str, u64); N]) -> Self {
        let mut resources = Self::default();
        for (name, amount) in amounts {
            resources.set(name, amount);
        }
        resources
    }
}

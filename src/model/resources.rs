use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity::{self, BadQuantity};
use crate::api::names::resource::is_accelerator;

/// Amounts by resource name: CPU in thousandths, the rest in whole units. Zeros are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources(BTreeMap<String, u64>);

impl Resources {
    pub fn parse<'a>(list: impl IntoIterator<Item = (&'a String, &'a Quantity)>) -> Result<Self, BadQuantity> {
        let mut resources = Self::default();
        for (name, Quantity(text)) in list {
            resources.set(name, if name == "cpu" { quantity::millis(text) } else { quantity::units(text) }?);
        }
        Ok(resources)
    }

    /// For lists that the API server has validated, where nothing can fail to parse.
    pub fn of(list: Option<&BTreeMap<String, Quantity>>) -> Self {
        Self::parse(list.into_iter().flatten()).unwrap_or_default()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn set(&mut self, name: &str, amount: u64) {
        if amount == 0 {
            self.0.remove(name);
        } else if let Some(slot) = self.0.get_mut(name) {
            *slot = amount;
        } else {
            self.0.insert(name.into(), amount);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    /// The units of every accelerator resource together.
    pub fn accelerators(&self) -> u64 {
        self.iter().filter(|(name, _)| is_accelerator(name)).fold(0, |sum, (_, units)| sum.saturating_add(units))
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
            self.set(name, with(self.get(name), amount));
        }
    }

    /// The first resource of which this is more than `room` has.
    pub fn exceeds(&self, room: &Self) -> Option<&str> {
        self.iter().find(|(name, amount)| *amount > room.get(name)).map(|(name, _)| name)
    }
}

#[cfg(test)]
impl<const N: usize> From<[(&str, u64); N]> for Resources {
    fn from(amounts: [(&str, u64); N]) -> Self {
        Self(
            amounts.into_iter().filter(|(_, amount)| *amount > 0).map(|(name, amount)| (name.into(), amount)).collect(),
        )
    }
}

//! Dynamic Resource Allocation: the devices that drivers publish, the claims that ask for them, and the allocator.

pub mod allocate;
pub mod allocation;
mod cel;
pub mod claim;
pub mod device;
pub mod extended;
pub mod own_gpus;
pub mod pool;
pub mod selection;
pub mod status;
pub mod supply;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity;

/// A quantity in billionths, the finest that Kubernetes keeps.
pub type Nanos = i128;

const UNIT: Nanos = 1_000_000_000;

/// For quantities that the API server has validated.
fn nanos(Quantity(text): &Quantity) -> Nanos {
    quantity::nanos(text).unwrap_or_default()
}

fn quantity(amount: Nanos) -> Quantity {
    Quantity(match amount % UNIT {
        0 => (amount / UNIT).to_string(),
        _ => format!("{amount}n"),
    })
}

fn is_set<T>(list: Option<&Vec<T>>) -> bool {
    list.is_some_and(|list| !list.is_empty())
}

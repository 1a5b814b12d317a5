//! How much a pod counts against a queue's quota.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::node::Node;
use super::quantity::{self, BadQuantity};
use super::resources::Resources;
use crate::api::names::resource::{GPU, compute_slices};
use crate::api::node_devices::{DeviceStatus, Health, NodeDevicesStatus, Vendor};
use crate::api::queue::Figure;
use crate::api::workload::{DeviceAssignment, noted_gpus};

/// GPUs are counted in millionths, so that the shares of one GPU never add up to more than it.
pub const WHOLE_GPU: u64 = 1_000_000;
/// No real pod takes more of anything, and sums of such charges cannot overflow.
const MOST: u64 = 1 << 44;

/// How many compute slices a GPU is taken to have where no agent says.
pub const USUAL_SLICES: u64 = 7;

/// How many of a quota's units make one of the resource.
pub fn scale(resource: &str) -> u64 {
    match resource {
        GPU => WHOLE_GPU,
        "cpu" => 1000,
        _ => 1,
    }
}

/// A quantity in a quota's units.
pub fn parse(resource: &str, Quantity(text): &Quantity) -> Result<u64, BadQuantity> {
    match scale(resource) {
        1 => quantity::units(text),
        scale => Ok(quantity::millis(text)?.saturating_mul(scale / 1000)),
    }
}

/// An amount in a quota's units as the API shows it, to the nearest thousandth.
pub fn figure(resource: &str, amount: u64) -> Figure {
    let step = scale(resource) / 1000;
    if step == 0 {
        return Figure::Whole(amount);
    }
    match amount.saturating_add(step / 2) / step {
        millis if millis % 1000 == 0 => Figure::Whole(millis / 1000),
        millis => Figure::Part(Quantity(format!("{millis}m"))),
    }
}

pub fn of_figure(resource: &str, figure: &Figure) -> u64 {
    match figure {
        Figure::Whole(whole) => whole.saturating_mul(scale(resource)),
        Figure::Part(part) => parse(resource, part).unwrap_or(0),
    }
}

/// In whole units of the resource.
#[allow(clippy::cast_precision_loss, reason = "it is only shown")]
pub fn number(resource: &str, amount: u64) -> f64 {
    amount as f64 / scale(resource) as f64
}

/// For a person: `2.5`, or `64Gi`.
pub fn show(resource: &str, amount: u64) -> String {
    let is_bytes = ["memory", "ephemeral-storage"].contains(&resource) && amount > 0;
    let unit = [("Ti", 40), ("Gi", 30), ("Mi", 20)]
        .into_iter()
        .find(|(_, bits)| is_bytes && amount.is_multiple_of(1 << bits));
    match unit {
        Some((suffix, bits)) => format!("{}{suffix}", amount >> bits),
        None => ((number(resource, amount) * 1000.0).round() / 1000.0).to_string(),
    }
}

fn gpus(agent: Option<&NodeDevicesStatus>) -> impl Iterator<Item = &DeviceStatus> + Clone {
    let devices = agent.into_iter().flat_map(|agent| &agent.devices);
    devices.filter(|device| device.vendor == Vendor::Nvidia)
}

/// Each resource in which the GPU is offered, with the units that make it up. Those of a MIG profile are compute slices.
fn divisions_of(gpu: &DeviceStatus) -> impl Iterator<Item = (&str, u64)> {
    let offers = gpu.offers.iter().chain(&gpu.dormant_offer);
    let offers = offers.filter(|_| gpu.mig.is_none());
    let instances = gpu.mig.iter().flat_map(|mig| {
        mig.profiles.iter().map(|own| match own.resource.as_str() {
            GPU => (GPU, own.count().into()),
            name => (name, mig.compute_slices.into()),
        })
    });
    offers
        .map(|offer| (offer.resource.as_str(), offer.units.into()))
        .chain(instances)
}

fn units_in(gpu: &DeviceStatus, resource: &str) -> Option<u64> {
    let (_, units) = divisions_of(gpu).find(|(name, units)| *name == resource && *units > 0)?;
    Some(units)
}

/// Each resource in which the node's GPUs are offered, with the units that make up one of them.
pub fn divisions(agent: Option<&NodeDevicesStatus>) -> impl Iterator<Item = (&str, u64)> {
    gpus(agent).flat_map(divisions_of)
}

/// The charge for these requests, where `division` says how many units of a resource make up one GPU.
pub fn with_division(
    resource: &str,
    requests: &Resources,
    division: impl Fn(&str) -> Option<u64>,
) -> u64 {
    if resource != GPU {
        return requests.get(resource).min(MOST);
    }
    let part = |units: u64, whole: u64| units.saturating_mul(WHOLE_GPU) / whole.max(1);
    let each = requests.iter().map(
        |(name, units)| match (division(name), compute_slices(name)) {
            (whole, Some(slices)) => {
                part(units.saturating_mul(slices), whole.unwrap_or(USUAL_SLICES))
            }
            (Some(whole), None) => part(units, whole),
            (None, None) if name == GPU => part(units, 1),
            // Another plugin's shares, or those of a GPU that is off offer. They are on one GPU at least.
            (None, None) if name.starts_with(GPU) => WHOLE_GPU,
            (None, None) => 0,
        },
    );
    each.fold(0, u64::saturating_add).min(MOST)
}

/// The charge for these requests on a node with this agent.
pub fn on_node(
    resource: &str,
    requests: &Resources,
    assignment: &DeviceAssignment,
    agent: Option<&NodeDevicesStatus>,
) -> u64 {
    with_division(resource, requests, |name| {
        let is_given = |gpu: &&DeviceStatus| noted_gpus(assignment).any(|id| id == gpu.id);
        let all = gpus(agent.filter(|_| name.contains('/')));
        let mut in_order = all.clone().filter(is_given).chain(all);
        in_order.find_map(|gpu| units_in(gpu, name))
    })
}

/// All that the node has of the resource.
pub fn capacity(resource: &str, node: &Node, agent: Option<&NodeDevicesStatus>) -> u64 {
    if resource == GPU && gpus(agent).next().is_some() {
        let healthy = gpus(agent).filter(|gpu| gpu.health == Health::Healthy);
        return healthy.count() as u64 * WHOLE_GPU;
    }
    with_division(resource, &node.allocatable, |_| None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::names::resource::GPU_SHARED;

    #[test]
    fn the_shares_of_a_gpu_add_up_to_that_gpu_and_no_more() {
        for shares in 1..=100 {
            let one = with_division(GPU, &[(GPU_SHARED, 1)].into(), |_| Some(shares));
            assert!(one * shares <= WHOLE_GPU && one * (shares + 1) > WHOLE_GPU);
            assert_eq!(figure(GPU, one * shares), Figure::Whole(1));
        }
    }

    #[test]
    fn an_instance_is_its_part_of_the_compute_slices() {
        let charge =
            |requests: Resources, slices| show(GPU, with_division(GPU, &requests, |_| slices));
        let full = [("nvidia.com/mig-1g.10gb", 3), ("nvidia.com/mig-4g.40gb", 1)];
        assert_eq!(charge(full.into(), Some(7)), "1");
        assert_eq!(
            charge([("nvidia.com/mig-2g.20gb", 1)].into(), None),
            "0.286"
        );
        assert_eq!(
            charge([("nvidia.com/mig-2g.12gb", 1)].into(), Some(4)),
            "0.5"
        );
    }

    #[test]
    fn an_amount_is_shown_as_people_write_it() {
        let amount = |resource, text: &str| parse(resource, &Quantity(text.into())).unwrap();
        for (resource, text) in [
            (GPU, "2.5"),
            ("cpu", "0.25"),
            ("memory", "64Gi"),
            (GPU, "0"),
        ] {
            assert_eq!(show(resource, amount(resource, text)), text);
            let stored = figure(resource, amount(resource, text));
            assert_eq!(of_figure(resource, &stored), amount(resource, text));
        }
    }
}

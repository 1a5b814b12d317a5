//! The agent's metrics. They are read from the state at each scrape, so that a device or a pod that has gone leaves
//! no series behind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::jiff::Timestamp;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;

use super::devices::vanished::Listed;
use super::ledger::device_of;
use super::state::{Shared, State};
use crate::api::metrics::{self as names, Metric};
use crate::telemetry::encode_series;

pub struct Devices(pub Shared);

impl fmt::Debug for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Devices")
    }
}

/// Series, each with the values of its metric's labels.
type Rows = Vec<(Vec<String>, f64)>;

#[allow(clippy::cast_precision_loss, reason = "exact up to 8 PiB")]
fn row(labels: &[&str], value: u64) -> (Vec<String>, f64) {
    (
        labels
            .iter()
            .map(|label| label.replace(['"', '\\', '\n'], "_"))
            .collect(),
        value as f64,
    )
}

/// What the driver said at the last measurement. No scrape calls it, so a hung driver holds none up.
fn measurements(state: &State) -> [(Metric, Rows); 7] {
    let [
        mut busy,
        mut memory,
        mut heat,
        mut power,
        mut throttled,
        mut ecc,
        mut links,
    ] = <[Rows; 7]>::default();
    for device in &state.hardware.devices {
        let (id, Some(usage)) = (&*device.id, state.usage.get(&(device.vendor, device.index)))
        else {
            continue;
        };
        let scaled = |value: Option<u32>, unit: f64| {
            value.map(|own| (vec![id.into()], f64::from(own) / unit))
        };
        let by_kind = |(kind, value): &(&str, u64)| row(&[id, kind], *value);
        busy.extend(scaled(usage.busy_percent, 100.0));
        memory.extend(usage.memory_bytes.map(|bytes| row(&[id], bytes)));
        heat.extend(scaled(usage.celsius, 1.0));
        power.extend(scaled(usage.milliwatts, 1000.0));
        throttled.extend(usage.throttles.iter().map(by_kind));
        ecc.extend(usage.ecc_errors.iter().map(by_kind));
        links.extend(usage.link_errors.iter().map(by_kind));
    }
    [
        (names::DEVICE_UTILIZATION, busy),
        (names::DEVICE_MEMORY_USED, memory),
        (names::DEVICE_TEMPERATURE, heat),
        (names::DEVICE_POWER, power),
        (names::DEVICE_THROTTLED, throttled),
        (names::DEVICE_ECC_ERRORS, ecc),
        (names::DEVICE_NVLINK_ERRORS, links),
    ]
}

fn series(state: &State) -> [(Metric, Rows); 7] {
    let [mut healthy, mut units, mut used, mut total, mut holders] = <[Rows; 5]>::default();
    for Listed { device, fault, .. } in &state.listed_devices() {
        let (id, vendor) = (device.id.as_str(), device.vendor.to_string().to_lowercase());
        healthy.push(row(
            &[
                id,
                &vendor,
                fault.as_ref().map_or("", |fault| &fault.reason),
            ],
            fault.is_none().into(),
        ));
        for (resource, ids) in state.forms(device) {
            let held = state
                .allocations
                .ledger
                .on(id)
                .filter(|holding| holding.resource == resource)
                .flat_map(|holding| &holding.ids);
            let held: BTreeSet<_> = held.filter(|unit| device_of(unit) == id).collect();
            units.push(row(&[id, resource], ids.len() as u64));
            used.push(row(&[id, resource], held.len() as u64));
        }
        total.push(row(&[id], device.memory_mib << 20));
        // A container with two claims on one GPU has one series.
        let mut held: BTreeMap<_, u64> = BTreeMap::new();
        for holding in state.allocations.ledger.on(id) {
            for holder in state.holders_of(holding) {
                *held
                    .entry((&holding.resource, holder.pod, holder.container))
                    .or_default() += holding.units_on(id) as u64;
            }
        }
        for ((resource, pod, container), units) in held {
            holders.push(row(
                &[id, resource, &pod.namespace, &pod.name, &container],
                units,
            ));
        }
    }
    let mps = state
        .shared
        .restarts
        .iter()
        .map(|(gpu, count)| row(&["mps", gpu], *count));
    let restarts = mps.chain(state.domain.restarts.map(|count| row(&["imex", ""], count)));
    let conditions = state.status(None, Timestamp::now()).conditions;
    let conditions = conditions.iter().map(|condition| {
        row(
            &[&condition.type_, &condition.reason],
            (condition.status == "True").into(),
        )
    });
    [
        (names::DEVICE_HEALTHY, healthy),
        (names::DEVICE_UNITS, units),
        (names::DEVICE_UNITS_USED, used),
        (names::DEVICE_MEMORY_TOTAL, total),
        (names::DEVICE_HOLDER, holders),
        (names::DAEMON_RESTARTS, restarts.collect()),
        (names::NODE_CONDITION, conditions.collect()),
    ]
}

impl Collector for Devices {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let all = {
            let state = self.0.read();
            series(&state).into_iter().chain(measurements(&state))
        };
        for (metric, rows) in all {
            encode_series(&mut encoder, metric, rows)?;
        }
        Ok(())
    }
}

//! What NVML measures of a GPU. A question that fails leaves its part out.

use nvml_wrapper::Device;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enum_wrappers::nv_link::ErrorCounter;
use nvml_wrapper_sys::bindings::NVML_NVLINK_MAX_LINKS;

use crate::vendors::Usage;

const THROTTLES: [(&str, ThrottleReasons); 4] = [
    ("power_cap", ThrottleReasons::SW_POWER_CAP),
    ("power_brake", ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN),
    (
        "thermal",
        ThrottleReasons::SW_THERMAL_SLOWDOWN.union(ThrottleReasons::HW_THERMAL_SLOWDOWN),
    ),
    ("hardware", ThrottleReasons::HW_SLOWDOWN),
];
const ECC_ERRORS: [(&str, MemoryError); 2] = [
    ("corrected", MemoryError::Corrected),
    ("uncorrected", MemoryError::Uncorrected),
];
const LINK_ERRORS: [(&str, &[ErrorCounter]); 3] = [
    ("replay", &[ErrorCounter::DlReplay]),
    ("recovery", &[ErrorCounter::DlRecovery]),
    ("crc", &[ErrorCounter::DlCrcFlit, ErrorCounter::DlCrcData]),
];

pub fn measure(gpu: &Device) -> Usage {
    let throttles = gpu
        .current_throttle_reasons()
        .into_iter()
        .flat_map(|now| THROTTLES.map(|(cause, reasons)| (cause, now.intersects(reasons).into())));
    let ecc_errors = ECC_ERRORS.into_iter().filter_map(|(kind, error)| {
        Some((
            kind,
            gpu.total_ecc_errors(error, EccCounter::Volatile).ok()?,
        ))
    });
    // A link that has gone down still counts, or the sum would fall.
    let links = (0..NVML_NVLINK_MAX_LINKS).map(|link| gpu.link_wrapper_for(link));
    let links: Vec<_> = links.filter(|link| link.is_active().is_ok()).collect();
    let link_errors = LINK_ERRORS.into_iter().filter_map(|(kind, counters)| {
        let each = itertools::iproduct!(&links, counters);
        let counts = each.filter_map(|(link, counter)| link.error_counter(*counter).ok());
        Some((kind, counts.reduce(u64::saturating_add)?))
    });
    Usage {
        busy_percent: gpu.utilization_rates().ok().map(|rates| rates.gpu),
        memory_bytes: gpu.memory_info().ok().map(|memory| memory.used),
        celsius: gpu.temperature(TemperatureSensor::Gpu).ok(),
        milliwatts: gpu.power_usage().ok(),
        throttles: throttles.collect(),
        ecc_errors: ecc_errors.collect(),
        link_errors: link_errors.collect(),
    }
}

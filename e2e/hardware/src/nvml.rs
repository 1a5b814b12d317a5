//! NVML's C ABI. A device handle is its index plus one.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::unit_arg,
    clippy::semicolon_if_nothing_returned
)]

use std::ffi::{CStr, c_char};

use crate::{Event, Fault, Gpu, NODE, Sim, Subscription, export, nvml_mig, write_text};

pub const INVALID_ARGUMENT: i32 = 2;
pub const NOT_SUPPORTED: i32 = 3;
pub const NO_PERMISSION: i32 = 4;
pub const NOT_FOUND: i32 = 6;
pub const INSUFFICIENT_SIZE: i32 = 7;
const DRIVER_NOT_LOADED: i32 = 9;
const TIMEOUT: i32 = 10;
const GPU_IS_LOST: i32 = 15;
const VERSION_MISMATCH: i32 = 25;
pub const UNKNOWN: i32 = 999;
const ECC_EVENT: u64 = 2;
const XID_EVENT: u64 = 8;
const RECOVERY_ACTION: u32 = 230;
const SOFTWARE_POWER_CAP: u64 = 4;
const UNSIGNED_INT: u32 = 1;

#[repr(C)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain_bus_device_ids: [u32; 5],
    bus_id: [u8; 32],
}

#[repr(C)]
struct Memory {
    version: u32,
    total_reserved_free_used: [u64; 4],
}

#[repr(C)]
struct Fabric {
    version: u32,
    cluster: [u8; 16],
    status: i32,
    clique: u32,
    state: u8,
    health: u32,
}

#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    timestamp_and_latency: [i64; 2],
    kind: u32,
    outcome: i32,
    value: u64,
}

#[repr(C)]
struct EventData {
    device: usize,
    kind: u64,
    data: u64,
    instances: [u32; 2],
}

pub fn sim() -> Result<&'static Sim, i32> {
    Sim::of_library()
        .filter(|sim| !sim.has(NODE, Fault::DriverNotLoaded))
        .ok_or(DRIVER_NOT_LOADED)
}

fn init() -> Result<(), i32> {
    sim()?.open_driver(NODE).map_err(|_| DRIVER_NOT_LOADED)
}

/// That of the library which this process has loaded.
fn version() -> Result<String, i32> {
    if sim()?.has(NODE, Fault::OldDriver) {
        return Ok("565.57.01".into());
    }
    let file = Sim::library_file(&["/libnvidia-ml"]).ok_or(UNKNOWN)?;
    let file = file.to_string_lossy();
    Ok(file.rsplit_once(".so.").ok_or(UNKNOWN)?.1.into())
}

fn gpus() -> Result<Vec<Gpu>, i32> {
    let sim = sim()?;
    let mut gpus = sim.hardware().map_err(|_| UNKNOWN)?.gpus;
    gpus.retain(|gpu| !sim.has(&gpu.uuid, Fault::Vanished));
    Ok(gpus)
}

pub fn gpu(handle: usize) -> Result<Gpu, i32> {
    let gpu = gpus()?
        .get(handle.wrapping_sub(1))
        .cloned()
        .ok_or(INVALID_ARGUMENT)?;
    sim()?.gate(&gpu.uuid, GPU_IS_LOST, UNKNOWN).map(|()| gpu)
}

pub fn has(handle: usize, fault: Fault) -> Result<bool, i32> {
    Ok(sim()?.has(&gpu(handle)?.uuid, fault))
}

fn link(handle: usize, link: u32) -> Result<u8, i32> {
    gpu(handle)?
        .links
        .get(link as usize)
        .copied()
        .ok_or(NOT_SUPPORTED)
}

fn pci_info(bus: u8) -> PciInfo {
    let (text, mut bus_id) = (format!("00000000:{bus:02X}:00.0"), [0; 32]);
    bus_id[..text.len()].copy_from_slice(text.as_bytes());
    PciInfo {
        legacy_bus_id: [0; 16],
        domain_bus_device_ids: [0, bus.into(), 0, 0x2330_10de, 0],
        bus_id,
    }
}

fn fits(written: bool) -> Result<(), i32> {
    written.then_some(()).ok_or(INSUFFICIENT_SIZE)
}

export! {
    fn nvmlInit_v2() { init() }
    fn nvmlShutdown() { Ok(()) }
    fn nvmlSystemGetDriverVersion(text: *mut u8, size: u32) { fits(write_text(&version()?, text, size)) }
    fn nvmlDeviceGetCount_v2(count: *mut u32) { Ok(count.write(gpus()?.len().try_into().map_err(|_| UNKNOWN)?)) }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: *mut usize) { gpu(index as usize + 1).map(|_| handle.write(index as usize + 1)) }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: *mut usize) {
        Ok(handle.write(gpus()?.iter().position(|gpu| gpu.uuid.as_bytes() == CStr::from_ptr(uuid).to_bytes()).ok_or(NOT_FOUND)? + 1))
    }
    fn nvmlDeviceGetUUID(handle: usize, text: *mut u8, size: u32) {
        fits(write_text(&nvml_mig::uuid(handle).unwrap_or_else(|| Ok(gpu(handle)?.uuid))?, text, size))
    }
    fn nvmlDeviceGetName(handle: usize, text: *mut u8, size: u32) { fits(write_text(&gpu(handle)?.product, text, size)) }
    fn nvmlDeviceGetBrand(handle: usize, brand: *mut u32) { gpu(handle).map(|_| brand.write(14)) }
    fn nvmlDeviceGetArchitecture(handle: usize, architecture: *mut u32) { gpu(handle).map(|_| architecture.write(9)) }
    fn nvmlDeviceGetAddressingMode(handle: usize, version_and_mode: *mut [u32; 2]) { gpu(handle).map(|_| (*version_and_mode)[1] = 1) }
    fn nvmlSystemGetCudaDriverVersion_v2(version: *mut i32) { Ok(version.write(13000)) }
    fn nvmlDeviceGetMinorNumber(handle: usize, minor: *mut u32) { Ok(minor.write(gpu(handle)?.minor)) }
    fn nvmlDeviceGetPciInfo_v3(handle: usize, info: *mut PciInfo) { Ok(info.write(pci_info(gpu(handle)?.bus))) }
    fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: *mut Memory) {
        gpu(handle).map(|gpu| (*memory).total_reserved_free_used = [gpu.memory_mib() << 20, 480 << 20, (gpu.memory_mib() - 483) << 20, 3 << 20])
    }
    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: *mut i32, minor: *mut i32) { gpu(handle).map(|_| (*major, *minor) = (9, 0)) }
    fn nvmlDeviceGetNvLinkState(handle: usize, index: u32, active: *mut u32) { link(handle, index).map(|_| active.write(1)) }
    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(handle: usize, index: u32, info: *mut PciInfo) { Ok(info.write(pci_info(link(handle, index)?))) }
    fn nvmlDeviceGetGpuFabricInfoV(handle: usize, info: *mut Fabric) {
        let (rack, version) = (gpu(handle)?.rack, (*info).version);
        if version != 0x0200_0024 {
            return Err(VERSION_MISMATCH);
        }
        if has(handle, Fault::FabricFails)? {
            return Ok(info.write(Fabric { version, cluster: [0; 16], status: UNKNOWN, clique: 0, state: 3, health: 0 }));
        }
        Ok(info.write(Fabric { version, cluster: [rack.unwrap_or(0); 16], status: 0, clique: 7, state: rack.map_or(0, |_| 3), health: 0 }))
    }
    fn nvmlDeviceGetRemappedRows(handle: usize, corrected: *mut u32, uncorrected: *mut u32, pending: *mut u32, failed: *mut u32) {
        // A row that was remapped long ago is no fault.
        Ok((*corrected, *uncorrected, *pending, *failed) = (0, 1, has(handle, Fault::RemapPending)?.into(), has(handle, Fault::RemapFailed)?.into()))
    }
    fn nvmlDeviceGetFieldValues(handle: usize, count: u32, fields: *mut Field) {
        let action = has(handle, Fault::AsksForReset)?.into();
        for field in std::slice::from_raw_parts_mut(fields, count as usize) {
            let is_known = field.id == RECOVERY_ACTION && !sim()?.has(NODE, Fault::OldDriver);
            (field.kind, field.outcome, field.value) = (UNSIGNED_INT, if is_known { 0 } else { NOT_SUPPORTED }, action);
        }
        Ok(())
    }
    fn nvmlDeviceGetComputeMode(handle: usize, mode: *mut u32) { Ok(mode.write(sim()?.compute_mode(&gpu(handle)?.uuid))) }
    fn nvmlDeviceSetComputeMode(handle: usize, mode: u32) {
        let uuid = gpu(handle)?.uuid;
        if sim()?.has(&uuid, Fault::ComputeModeFails) { Err(NO_PERMISSION) } else { sim()?.set_compute_mode(&uuid, mode).map_err(|_| UNKNOWN) }
    }
    fn nvmlDeviceGetSupportedEventTypes(handle: usize, kinds: *mut u64) { gpu(handle)?;
        Ok(kinds.write(if sim()?.has(NODE, Fault::NoEvents) { 0 } else { 1 | ECC_EVENT | XID_EVENT }))
    }
    fn nvmlDeviceGetUtilizationRates(handle: usize, cores_and_memory: *mut [u32; 2]) { Ok(cores_and_memory.write(if has(handle, Fault::Idle)? { [0, 0] } else { [37, 11] })) }
    fn nvmlDeviceGetTemperature(handle: usize, _sensor: u32, celsius: *mut u32) { gpu(handle).map(|_| celsius.write(61)) }
    fn nvmlDeviceGetPowerUsage(handle: usize, milliwatts: *mut u32) { gpu(handle).map(|_| milliwatts.write(312_500)) }
    fn nvmlDeviceGetCurrentClocksThrottleReasons(handle: usize, reasons: *mut u64) { gpu(handle).map(|_| reasons.write(SOFTWARE_POWER_CAP)) }
    fn nvmlDeviceGetTotalEccErrors(handle: usize, is_uncorrected: u32, is_aggregate: u32, count: *mut u64) {
        gpu(handle).map(|_| count.write(if is_uncorrected == 1 { 0 } else { 5 } + 100 * u64::from(is_aggregate)))
    }
    fn nvmlDeviceGetNvLinkErrorCounter(handle: usize, index: u32, counter: u32, count: *mut u64) {
        // Not every GPU has every counter.
        link(handle, index).and((counter < 3).then(|| count.write(counter.into())).ok_or(NOT_SUPPORTED))
    }
    fn nvmlEventSetCreate(set: *mut *mut Subscription) { Ok(set.write(Box::into_raw(Box::default()))) }
    fn nvmlEventSetFree(set: *mut Subscription) { Ok(drop(Box::from_raw(set))) }
    fn nvmlDeviceRegisterEvents(handle: usize, _kinds: u64, set: *mut Subscription) { Ok(*set = Subscription::new(sim()?, &gpu(handle)?.uuid)) }
    fn nvmlEventSetWait_v2(set: *mut Subscription, event: *mut EventData, millis: u32) {
        let (kind, data, instances) = match (*set).wait(sim()?, millis).ok_or(TIMEOUT)? {
            Event::Xid(xid) => (XID_EVENT, xid, [u32::MAX; 2]),
            Event::InstanceXid { instance, xid } => (XID_EVENT, xid, [instance, 0]),
            Event::Critical => (XID_EVENT, 999, [u32::MAX; 2]),
            Event::Ecc => (ECC_EVENT, 0, [u32::MAX; 2]),
        };
        let device = gpus()?.iter().position(|gpu| gpu.uuid == (*set).device).ok_or(GPU_IS_LOST)? + 1;
        Ok(event.write(EventData { device, kind, data, instances }))
    }
}

//! NVML's calls for MIG. The handle of an instance, or of its MIG device, has its GPU's handle and its IDs in it.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::unit_arg,
    clippy::semicolon_if_nothing_returned
)]

use crate::mig::{Compute, INSTANCE_IDS, Instance, Mig, PROFILES, Profile, Refusal};
use crate::nvml::{
    INSUFFICIENT_SIZE, INVALID_ARGUMENT, NO_PERMISSION, NOT_FOUND, NOT_SUPPORTED, UNKNOWN, gpu,
    has, sim,
};
use crate::{Fault, Gpu, NODE, export};

const IN_USE: i32 = 19;
const INSUFFICIENT_RESOURCES: i32 = 23;
const PROFILE_INDICES: u32 = 17;
/// The slices of each compute profile, by its index.
const COMPUTE_PROFILES: [u32; 8] = [1, 2, 3, 4, 7, 8, 6, 1];
const MOST_DEVICES: u32 = 7;

#[repr(C)]
struct ProfileInfo {
    id: u32,
    has_p2p: u32,
    slices: u32,
    most: u32,
    multiprocessors: u32,
    engines: [u32; 5],
    memory_mib: u64,
}

#[repr(C)]
struct InstanceInfo {
    device: usize,
    id: u32,
    profile: u32,
    start_and_size: [u32; 2],
}

impl From<Refusal> for i32 {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid => INVALID_ARGUMENT,
            Refusal::ModeIsOff => NOT_SUPPORTED,
            Refusal::NoRoom => INSUFFICIENT_RESOURCES,
        }
    }
}

fn handle_of(parent: usize, instance: u32, compute: u32) -> usize {
    1 << 24 | (compute as usize) << 16 | (instance as usize) << 8 | parent & 0xff
}

/// The IDs of the instance and of the compute instance.
fn ids(handle: usize) -> (u32, u32) {
    let [_, instance, compute, ..] = handle.to_le_bytes();
    (instance.into(), compute.into())
}

fn with<T>(handle: usize, act: impl FnOnce(&Gpu, &mut Mig) -> Result<T, i32>) -> Result<T, i32> {
    let gpu = gpu(handle & 0xff)?;
    if !gpu.has_mig() {
        return Err(NOT_SUPPORTED);
    }
    sim()?
        .with_mig(&gpu, |mig| act(&gpu, mig))
        .map_err(|_| UNKNOWN)?
}

fn instance(handle: usize) -> Result<Instance, i32> {
    with(handle, |_, mig| Ok(mig.instance(ids(handle).0)?.clone()))
}

fn compute(handle: usize) -> Result<Compute, i32> {
    let mut all = instance(handle)?.computes.into_iter();
    all.find(|own| own.id == ids(handle).1)
        .ok_or(INVALID_ARGUMENT)
}

/// `None` for a whole GPU's handle.
pub fn uuid(handle: usize) -> Option<Result<String, i32>> {
    (handle > 0xff).then(|| compute(handle).map(|own| own.uuid))
}

fn profile(id: u32) -> Result<&'static Profile, i32> {
    Profile::with_id(id).ok_or(INVALID_ARGUMENT)
}

/// The slices of a compute profile that the instance can have.
fn compute_slices(handle: usize, index: u32) -> Result<u32, i32> {
    let slices = *COMPUTE_PROFILES
        .get(index as usize)
        .ok_or(INVALID_ARGUMENT)?;
    let fits = index < 5 && slices <= profile(instance(handle)?.profile)?.slices;
    fits.then_some(slices).ok_or(NOT_SUPPORTED)
}

/// Returns the second status. Ampere needs a reset, which the caller's own open library prevents.
fn set_mode(handle: usize, is_enabled: bool) -> Result<i32, i32> {
    let sim = sim()?;
    with(handle, |gpu, mig| {
        if mig.is_enabled != is_enabled
            && (sim.ensure_unused(&gpu.uuid).is_err() || !mig.instances.is_empty())
        {
            return Ok(IN_USE);
        }
        mig.pending = is_enabled;
        if !gpu.is_ampere() {
            mig.is_enabled = is_enabled;
        }
        Ok(if mig.is_enabled == is_enabled {
            0
        } else {
            IN_USE
        })
    })
}

unsafe fn write_all<T>(items: Vec<T>, buffer: *mut T, count: *mut u32) {
    // SAFETY: the caller's buffer has room for the most that there can be, or is null to ask for the count.
    unsafe {
        count.write(items.len().try_into().unwrap_or(0));
        for (at, item) in items.into_iter().enumerate().filter(|_| !buffer.is_null()) {
            buffer.add(at).write(item);
        }
    }
}

export! {
    fn nvmlDeviceGetMigMode(handle: usize, current: *mut u32, pending: *mut u32) {
        with(handle, |_, mig| Ok((*current, *pending) = (mig.is_enabled.into(), mig.pending.into())))
    }
    fn nvmlDeviceSetMigMode(handle: usize, mode: u32, activation: *mut i32) { Ok(activation.write(set_mode(handle, mode != 0)?)) }
    fn nvmlDeviceGetGpuInstanceProfileInfo(handle: usize, index: u32, info: *mut ProfileInfo) {
        let is_old = sim()?.has(NODE, Fault::OldDriver);
        with(handle, |gpu, mig| {
            if index >= PROFILE_INDICES {
                return Err(INVALID_ARGUMENT);
            }
            let own = PROFILES.iter().find(|own| own.index == index && (mig.is_enabled || !is_old)).ok_or(NOT_SUPPORTED)?;
            let media = u32::from(own.most == 1 && own.slices != 4);
            let engines = [own.slices, own.slices, 0, own.slices, media];
            let multiprocessors = own.slices * if gpu.is_ampere() { 14 } else { 16 };
            Ok(info.write(ProfileInfo { id: own.id, has_p2p: 0, slices: own.slices, most: own.most, multiprocessors, engines, memory_mib: own.memory_mib(gpu) }))
        })
    }
    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(handle: usize, id: u32, places: *mut [u32; 2], count: *mut u32) {
        let own = profile(id)?;
        with(handle, |_, _| Ok(write_all(own.starts.iter().map(|start| [*start, own.size]).collect(), places, count)))
    }
    fn nvmlDeviceGetGpuInstances(handle: usize, id: u32, instances: *mut usize, count: *mut u32) {
        with(handle, |_, mig| {
            let own = mig.instances.iter().filter(|own| own.profile == id).map(|own| handle_of(handle, own.id, 0));
            mig.is_enabled.then(|| write_all(own.collect(), instances, count)).ok_or(NOT_SUPPORTED)
        })
    }
    fn nvmlDeviceGetGpuInstanceById(handle: usize, id: u32, found: *mut usize) {
        let own = handle_of(handle, id.min(INSTANCE_IDS), 0);
        instance(own).map(|_| found.write(own)).map_err(|_| NOT_FOUND)
    }
    fn nvmlGpuInstanceGetInfo(handle: usize, info: *mut InstanceInfo) {
        let own = instance(handle)?;
        Ok(info.write(InstanceInfo { device: handle & 0xff, id: own.id, profile: own.profile, start_and_size: [own.start, profile(own.profile)?.size] }))
    }
    fn nvmlDeviceCreateGpuInstanceWithPlacement(handle: usize, id: u32, place: *const [u32; 2], made: *mut usize) {
        let [start, size] = *place;
        if size != profile(id)?.size {
            return Err(INVALID_ARGUMENT);
        }
        with(handle, |_, mig| Ok(made.write(handle_of(handle, mig.create(id, start)?, 0))))
    }
    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(handle: usize, index: u32, _engines: u32, info: *mut [u32; 9]) {
        let slices = compute_slices(handle, index)?;
        Ok(info.write([index, slices, 1, slices * 14, 0, 0, 0, 0, 0]))
    }
    fn nvmlGpuInstanceGetComputeInstances(handle: usize, id: u32, computes: *mut usize, count: *mut u32) {
        let (slices, own) = (compute_slices(handle, id)?, instance(handle)?);
        let alike = own.computes.iter().filter(|own| own.slices == slices);
        Ok(write_all(alike.map(|compute| handle_of(handle, own.id, compute.id)).collect(), computes, count))
    }
    fn nvmlGpuInstanceCreateComputeInstance(handle: usize, id: u32, made: *mut usize) {
        let (slices, instance) = (compute_slices(handle, id)?, ids(handle).0);
        if has(handle & 0xff, Fault::CutFails(slices))? {
            return Err(NO_PERMISSION);
        }
        with(handle, |gpu, mig| Ok(made.write(handle_of(handle, instance, mig.create_compute(gpu, instance, slices)?))))
    }
    fn nvmlComputeInstanceDestroy(handle: usize) {
        let own = compute(handle)?;
        if sim()?.is_busy(&own) {
            return Err(IN_USE);
        }
        with(handle, |_, mig| Ok(mig.instance(ids(handle).0)?.computes.retain(|other| *other != own)))
    }
    fn nvmlGpuInstanceDestroy(handle: usize) {
        let own = instance(handle)?;
        with(handle, |_, mig| own.computes.is_empty().then(|| mig.instances.retain(|other| *other != own)).ok_or(IN_USE))
    }
    fn nvmlDeviceGetMaxMigDeviceCount(handle: usize, count: *mut u32) { with(handle, |_, _| Ok(count.write(MOST_DEVICES))) }
    fn nvmlDeviceGetMigDeviceHandleByIndex(handle: usize, index: u32, device: *mut usize) {
        with(handle, |_, mig| {
            // A device has the index of the memory slice that it begins at, which leaves gaps.
            let mut all = mig.instances.iter().flat_map(|own| own.computes.iter().map(move |compute| (own, compute)));
            let (own, compute) = all.find(|(own, compute)| own.start + compute.id == index).ok_or(NOT_FOUND)?;
            Ok(device.write(handle_of(handle, own.id, compute.id)))
        })
    }
    fn nvmlDeviceGetGpuInstanceId(handle: usize, id: *mut u32) { compute(handle).map(|_| id.write(ids(handle).0)) }
    fn nvmlDeviceGetComputeInstanceId(handle: usize, id: *mut u32) { compute(handle).map(|own| id.write(own.id)) }
    fn nvmlDeviceGetComputeRunningProcesses_v3(handle: usize, count: *mut u32, _processes: *mut u8) {
        let is_busy = sim()?.is_busy(&compute(handle)?);
        count.write(is_busy.into());
        if is_busy { Err(INSUFFICIENT_SIZE) } else { Ok(()) }
    }
}

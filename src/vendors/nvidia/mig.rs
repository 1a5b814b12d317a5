//! MIG through NVML. The wrapper has few of these calls. NVML reuses handles after a change, so none outlives a call here.

#![allow(unsafe_code)]

use std::mem::zeroed;
use std::path::Path;
use std::ptr::null_mut;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings as sys;

use super::driver::{Gpus, optional};
use crate::api::mig::{Engines, Profile, Slot};
use crate::api::names::resource;
use crate::vendors::device::checked_id;
use crate::vendors::mig::{Instance, Mig, MigDevice, Survey};
use crate::vendors::{Symptom, sysfs};

/// More profiles, places or instances than any GPU has. Each buffer that NVML fills has room for so many.
const MOST: u32 = 64;

/// The profile of a compute instance that has all of its GPU instance's engines.
const SHARED_ENGINES: u32 = 0;

struct Gpu<'a> {
    nvml: &'a Nvml,
    device: nvml_wrapper::Device<'a>,
}

/// Calls one of NVML's functions that the wrapper lacks.
macro_rules! call {
    ($gpu:expr, $name:ident($($argument:expr),*)) => {
        nvml_sym($gpu.nvml.lib().$name.as_ref()).and_then(|function| {
            // SAFETY: each use passes handles that NVML has just given, and pointers to as much memory as its header asks for.
            nvml_try(unsafe { function($($argument),*) })
        })
    };
}

/// A struct for NVML to fill in.
macro_rules! blank {
    ($kind:ty) => {
        // SAFETY: these structs hold only numbers and raw pointers, for which zero is a valid value.
        unsafe { zeroed::<$kind>() }
    };
}

/// Asks for each index in turn, until NVML knows no more.
fn by_index<T>(
    mut ask: impl FnMut(u32) -> Result<T, NvmlError>,
) -> Result<Vec<(u32, T)>, NvmlError> {
    let mut found = Vec::new();
    for index in 0..MOST {
        match ask(index) {
            Ok(answer) => found.push((index, answer)),
            Err(NvmlError::NotSupported) => {}
            Err(NvmlError::InvalidArg) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

/// As `nvidia-smi` has it: the memory is the profile's share of the GPU's, in eighths.
fn profile_name(index: u32, slices: u32, memory_mib: u64, total_mib: u64) -> String {
    let eighths = memory_mib.saturating_mul(8).div_ceil(total_mib.max(1));
    let gigabytes = eighths
        .saturating_mul(total_mib.div_ceil(1024))
        .saturating_add(4)
        / 8;
    let suffix = match index {
        7 | 8 => "+me",
        10..=12 => "+gfx",
        13 | 14 => "-me",
        15 | 16 => "+me.all",
        _ => "",
    };
    format!("{slices}g.{gigabytes}gb{suffix}")
}

/// The minor number on the line of `mig-minors` that has this name.
fn capability(minors: &str, name: &str) -> Result<u32, Symptom> {
    let number = |line: &str| line.strip_prefix(name)?.trim().parse().ok();
    let found = minors.lines().find_map(number);
    found.ok_or_else(|| Symptom::Failed(format!("the driver's mig-minors has no {name}")))
}

impl<'a> Gpu<'a> {
    fn new(nvml: &'a Nvml, id: &str) -> Result<Self, NvmlError> {
        let device = nvml.device_by_uuid(id)?;
        Ok(Self { nvml, device })
    }

    fn handle(&self) -> sys::nvmlDevice_t {
        // SAFETY: it is only passed back to the library that gave it.
        unsafe { self.device.handle() }
    }

    fn profiles(&self) -> Result<Vec<Profile>, NvmlError> {
        let (gpu, total_mib) = (self.handle(), self.device.memory_info()?.total >> 20);
        let infos = by_index(|index| {
            let mut info = blank!(sys::nvmlGpuInstanceProfileInfo_t);
            call!(
                self,
                nvmlDeviceGetGpuInstanceProfileInfo(gpu, index, &raw mut info)
            )
            .map(|()| info)
        })?;
        let mut profiles = Vec::<Profile>::new();
        for (index, info) in infos {
            let mut places = [blank!(sys::nvmlGpuInstancePlacement_t); MOST as usize];
            let (buffer, mut count) = (places.as_mut_ptr(), MOST);
            match call!(
                self,
                nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu, info.id, buffer, &raw mut count)
            ) {
                Err(NvmlError::NotSupported) => continue,
                result => result?,
            }
            let places = &places[..count.min(MOST) as usize];
            let name = profile_name(index, info.sliceCount, info.memorySizeMB, total_mib);
            // A later driver may have a kind of profile whose suffix is not known here.
            let Some(first) = places
                .first()
                .filter(|_| profiles.iter().all(|own| own.name != name))
            else {
                continue;
            };
            profiles.push(Profile {
                id: info.id,
                resource: resource::of_profile(&name),
                name,
                compute_slices: info.sliceCount,
                memory_slices: first.size,
                starts: places.iter().map(|own| own.start).collect(),
                most: info.instanceCount,
                memory_mib: info.memorySizeMB,
                multiprocessors: info.multiprocessorCount,
                engines: Engines {
                    copy: info.copyEngineCount,
                    decoder: info.decoderCount,
                    encoder: info.encoderCount,
                    jpeg: info.jpegCount,
                    ofa: info.ofaCount,
                },
            });
        }
        Ok(profiles)
    }

    /// Each of the profile's GPU instances, with its ID and its slot.
    fn instances(
        &self,
        profile: u32,
    ) -> Result<Vec<(sys::nvmlGpuInstance_t, u32, Slot)>, NvmlError> {
        let (gpu, mut handles, mut count) = (self.handle(), [null_mut(); MOST as usize], 0);
        let buffer = handles.as_mut_ptr();
        call!(
            self,
            nvmlDeviceGetGpuInstances(gpu, profile, buffer, &raw mut count)
        )?;
        let describe = |handle| self.identify(handle).map(|(id, slot)| (handle, id, slot));
        handles
            .into_iter()
            .take(count as usize)
            .map(describe)
            .collect()
    }

    fn identify(&self, instance: sys::nvmlGpuInstance_t) -> Result<(u32, Slot), NvmlError> {
        let mut info = blank!(sys::nvmlGpuInstanceInfo_t);
        call!(self, nvmlGpuInstanceGetInfo(instance, &raw mut info))?;
        let (profile, start) = (info.profileId, info.placement.start);
        Ok((info.id, Slot { profile, start }))
    }

    fn compute_profiles(
        &self,
        instance: sys::nvmlGpuInstance_t,
    ) -> Result<Vec<sys::nvmlComputeInstanceProfileInfo_t>, NvmlError> {
        let infos = by_index(|index| {
            let mut info = blank!(sys::nvmlComputeInstanceProfileInfo_t);
            call!(
                self,
                nvmlGpuInstanceGetComputeInstanceProfileInfo(
                    instance,
                    index,
                    SHARED_ENGINES,
                    &raw mut info
                )
            )
            .map(|()| info)
        })?;
        Ok(infos.into_iter().map(|(_, info)| info).collect())
    }

    /// Each of the GPU instance's compute instances, with its number of slices.
    fn compute_instances(
        &self,
        instance: sys::nvmlGpuInstance_t,
    ) -> Result<Vec<(sys::nvmlComputeInstance_t, u32)>, NvmlError> {
        let mut all = Vec::new();
        for profile in self.compute_profiles(instance)? {
            let (mut handles, mut count) = ([null_mut(); MOST as usize], 0);
            let buffer = handles.as_mut_ptr();
            call!(
                self,
                nvmlGpuInstanceGetComputeInstances(instance, profile.id, buffer, &raw mut count)
            )?;
            let own = handles.into_iter().take(count as usize);
            all.extend(own.map(|handle| (handle, profile.sliceCount)));
        }
        Ok(all)
    }

    /// Each MIG device, with the IDs of its GPU instance and its compute instance.
    fn devices(&self) -> Result<Vec<(nvml_wrapper::Device<'a>, u32, u32)>, NvmlError> {
        let mut devices = Vec::new();
        for index in 0..self.device.mig_device_count()?.min(MOST) {
            let device = match self.device.mig_device_by_index(index) {
                // The indices have gaps.
                Err(NvmlError::NotFound) => continue,
                device => Self {
                    nvml: self.nvml,
                    device: device?,
                },
            };
            let (handle, mut instance, mut compute) = (device.handle(), 0, 0);
            call!(self, nvmlDeviceGetGpuInstanceId(handle, &raw mut instance))?;
            call!(
                self,
                nvmlDeviceGetComputeInstanceId(handle, &raw mut compute)
            )?;
            devices.push((device.device, instance, compute));
        }
        Ok(devices)
    }

    fn survey_instances(
        &self,
        profiles: &[Profile],
        procfs: &Path,
    ) -> Result<Vec<Instance>, Symptom> {
        let (devices, minor) = (self.devices()?, self.device.minor_number()?);
        let minors = sysfs::read(&procfs.join("driver/nvidia-caps/mig-minors"))?;
        let mut instances = Vec::new();
        for profile in profiles {
            for (handle, id, slot) in self.instances(profile.id)? {
                let mut own = devices.iter().filter(|(_, instance, _)| *instance == id);
                let is_busy = own.clone().any(|(device, ..)| {
                    device
                        .running_compute_processes_count()
                        .is_ok_and(|count| count > 0)
                });
                let is_filled = matches!(self.compute_instances(handle)?[..], [(_, slices)] if slices == profile.compute_slices);
                let device = match own.next().filter(|_| is_filled) {
                    Some((device, _, compute)) => Some(MigDevice {
                        uuid: checked_id(device.uuid()?)?,
                        capabilities: [
                            capability(&minors, &format!("gpu{minor}/gi{id}/access"))?,
                            capability(&minors, &format!("gpu{minor}/gi{id}/ci{compute}/access"))?,
                        ],
                    }),
                    None => None,
                };
                instances.push(Instance {
                    slot,
                    device,
                    is_busy,
                });
            }
        }
        instances.sort_by_key(|own| own.slot);
        Ok(instances)
    }

    fn fill(&self, instance: sys::nvmlGpuInstance_t, slices: u32) -> Result<(), NvmlError> {
        let profiles = self.compute_profiles(instance)?.into_iter();
        let filling = profiles.filter(|own| own.sliceCount == slices);
        let largest = filling.max_by_key(|own| own.multiprocessorCount);
        let (profile, mut made) = (largest.ok_or(NvmlError::NotSupported)?.id, null_mut());
        call!(
            self,
            nvmlGpuInstanceCreateComputeInstance(instance, profile, &raw mut made)
        )
    }
}

/// The GPU instance that an event names by its ID.
pub fn slot_of(nvml: &Nvml, index: u32, id: u32) -> Result<Slot, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let (gpu, mut instance) = (Gpu { nvml, device }, null_mut());
    let handle = gpu.handle();
    call!(
        gpu,
        nvmlDeviceGetGpuInstanceById(handle, id, &raw mut instance)
    )?;
    Ok(gpu.identify(instance)?.1)
}

impl Mig for Gpus {
    fn survey(&self, id: &str) -> Result<Survey, Symptom> {
        let gpu = Gpu::new(&self.nvml, id)?;
        let Some(mode) = optional(gpu.device.mig_mode())? else {
            return Ok(Survey::default());
        };
        let mut survey = Survey {
            is_enabled: mode.current != 0,
            is_pending: mode.pending != mode.current,
            profiles: gpu.profiles()?,
            instances: Vec::new(),
        };
        if survey.is_enabled {
            survey.instances = gpu.survey_instances(&survey.profiles, &self.procfs)?;
        }
        Ok(survey)
    }

    fn set_mode(&self, id: &str, is_enabled: bool) -> Result<(), Symptom> {
        let activation = self.nvml.device_by_uuid(id)?.set_mig_mode(is_enabled)?;
        Ok(nvml_try(activation)?)
    }

    fn cut(&self, id: &str, slot: Slot) -> Result<(), Symptom> {
        let gpu = Gpu::new(&self.nvml, id)?;
        let profile = gpu
            .profiles()?
            .into_iter()
            .find(|own| own.id == slot.profile);
        let profile = profile.ok_or(NvmlError::NotSupported)?;
        let place = sys::nvmlGpuInstancePlacement_t {
            start: slot.start,
            size: profile.memory_slices,
        };
        let (handle, mut instance) = (gpu.handle(), null_mut());
        call!(
            gpu,
            nvmlDeviceCreateGpuInstanceWithPlacement(
                handle,
                profile.id,
                &raw const place,
                &raw mut instance
            )
        )?;
        let filled = gpu.fill(instance, profile.compute_slices);
        if filled.is_err() {
            _ = call!(gpu, nvmlGpuInstanceDestroy(instance));
        }
        Ok(filled?)
    }

    fn destroy(&self, id: &str, slot: Slot) -> Result<(), Symptom> {
        let gpu = Gpu::new(&self.nvml, id)?;
        let instances = gpu.instances(slot.profile)?.into_iter();
        for (instance, ..) in instances.filter(|(.., own)| *own == slot) {
            for (compute, _) in gpu.compute_instances(instance)? {
                call!(gpu, nvmlComputeInstanceDestroy(compute))?;
            }
            call!(gpu, nvmlGpuInstanceDestroy(instance))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_have_the_names_that_nvidia_smi_gives_them() {
        for (index, slices, memory, total, name) in [
            (0, 1, 4864, 40960, "1g.5gb"),
            (7, 1, 4864, 40960, "1g.5gb+me"),
            (9, 1, 20096, 81559, "1g.20gb"),
            (2, 3, 40448, 81559, "3g.40gb"),
            (0, 1, 16384, 143_771, "1g.18gb"),
            (2, 3, 71424, 143_771, "3g.71gb"),
            (4, 7, 143_360, 143_771, "7g.141gb"),
            (13, 1, 24192, 97887, "1g.24gb-me"),
        ] {
            assert_eq!(profile_name(index, slices, memory, total), name);
        }
    }

    #[test]
    fn a_capability_is_found_by_its_whole_name() {
        let minors =
            "config 1\ngpu1/gi11/access 237\ngpu1/gi1/access 147\ngpu1/gi1/ci0/access 148\n";
        assert_eq!(capability(minors, "gpu1/gi1/access"), Ok(147));
        assert!(capability(minors, "gpu2/gi1/access").is_err());
    }
}

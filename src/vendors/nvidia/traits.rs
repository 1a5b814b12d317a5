//! What claims can select a GPU by. Users' selectors compare these with the words of NVIDIA's DRA driver.

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::Brand;
use nvml_wrapper::enums::device::DeviceArchitecture;
use nvml_wrapper::error::nvml_try;
use nvml_wrapper_sys::bindings::nvmlDeviceAddressingMode_v1_t;

use crate::vendors::device::Traits;

pub fn of(nvml: &Nvml, gpu: &nvml_wrapper::Device) -> Traits {
    let cuda = nvml.sys_cuda_driver_version().ok().map(i32::unsigned_abs);
    Traits {
        brand: gpu.brand().ok().map(brand),
        architecture: gpu.architecture().ok().map(|own| match own {
            DeviceArchitecture::Ada => "Ada Lovelace".into(),
            other => other.to_string(),
        }),
        addressing_mode: addressing_mode(nvml, gpu).map(String::from),
        cuda_version: cuda.map(|number| (number / 1000, number % 1000 / 10)),
    }
}

fn brand(brand: Brand) -> String {
    match brand {
        Brand::GRID => "Grid".into(),
        Brand::CloudGaming | Brand::VGaming => "NvidiaCloudGaming".into(),
        Brand::VApps | Brand::VPC | Brand::VCS | Brand::VWS => format!("Nvidia{brand:?}"),
        other => format!("{other:?}"),
    }
}

#[allow(unsafe_code)]
fn addressing_mode(nvml: &Nvml, gpu: &nvml_wrapper::Device) -> Option<&'static str> {
    const VERSION_1: u32 = 8 | 1 << 24;
    const _: () = assert!(size_of::<nvmlDeviceAddressingMode_v1_t>() == 8);
    let call = nvml.lib().nvmlDeviceGetAddressingMode.as_ref().ok()?;
    let mut mode = nvmlDeviceAddressingMode_v1_t {
        version: VERSION_1,
        value: 0,
    };
    // SAFETY: the wrapper has no such call. The handle is live, and `version` tells NVML the struct's size.
    nvml_try(unsafe { call(gpu.handle(), &raw mut mode) }).ok()?;
    ["None", "HMM", "ATS"].get(mode.value as usize).copied()
}

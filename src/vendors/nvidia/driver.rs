//! NVIDIA's GPUs, through NVML.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::ComputeMode as NvmlMode;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{EventSet, Nvml};
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper_sys::bindings::{
    NVML_NVLINK_MAX_LINKS, nvmlEventData_t, nvmlGpuFabricInfo_t, nvmlGpuFabricInfo_v2_t,
};

use crate::api::node_devices::Vendor;
use crate::host::NVML;
use crate::vendors::device::checked_id;
use crate::vendors::mig::Mig;
use crate::vendors::options::NodeOptions;
use crate::vendors::{Clique, ComputeMode, Device, Driver, Events, Symptom, Usage, sysfs};

pub struct Gpus {
    pub(super) nvml: Nvml,
    sysfs: PathBuf,
    pub(super) procfs: PathBuf,
}

impl From<NvmlError> for Symptom {
    fn from(error: NvmlError) -> Self {
        match error {
            NvmlError::GpuLost => Self::Lost,
            other => Self::Failed(format!("NVML: {other}")),
        }
    }
}

/// `None` where the GPU, or its driver, is too old for the question.
pub(super) fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, Symptom> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(
            NvmlError::NotSupported
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound,
        ) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

impl Gpus {
    pub fn load(options: &NodeOptions) -> Result<Option<Self>, String> {
        let Some(path) = options
            .nvml_library
            .clone()
            .or_else(|| options.host.driver().library(NVML))
        else {
            return Ok(None);
        };
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init();
        let nvml =
            nvml.map_err(|error| format!("cannot start NVML from {}: {error}", path.display()))?;
        Ok(Some(Self {
            nvml,
            sysfs: options.sysfs_root.clone(),
            procfs: options.proc_root.clone(),
        }))
    }

    #[allow(unsafe_code)]
    fn next_event(
        &self,
        set: &EventSet,
        index: u32,
        wait: Duration,
    ) -> Result<Option<Symptom>, Symptom> {
        const UNKNOWN_XID: u64 = 999;
        const NO_INSTANCE: u32 = u32::MAX;
        let call = nvml_sym(self.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
        let mut event = nvmlEventData_t {
            device: std::ptr::null_mut(),
            eventType: 0,
            eventData: 0,
            gpuInstanceId: NO_INSTANCE,
            computeInstanceId: NO_INSTANCE,
        };
        let millis = wait.as_millis().try_into().unwrap_or(u32::MAX);
        // SAFETY: the wrapper's own wait drops the instance's ID. The set is live, and the pointer is to one event.
        match nvml_try(unsafe { call(set.handle(), &raw mut event, millis) }) {
            Err(NvmlError::Timeout) => return Ok(None),
            result => result?,
        }
        let kind = EventTypes::from_bits_truncate(event.eventType);
        let symptom = match (
            kind.contains(EventTypes::CRITICAL_XID_ERROR),
            event.eventData,
        ) {
            (true, UNKNOWN_XID) => Symptom::Critical,
            (true, xid) => Symptom::Event(xid),
            (false, _) if kind.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => Symptom::Ecc,
            (false, _) => return Ok(None),
        };
        // The whole GPU has the fault of an instance that cannot be found.
        let instance = Some(event.gpuInstanceId).filter(|id| *id != NO_INSTANCE);
        Ok(Some(
            match instance.and_then(|id| super::mig::slot_of(&self.nvml, index, id).ok()) {
                Some(slot) => Symptom::InInstance(slot, Box::new(symptom)),
                None => symptom,
            },
        ))
    }

    #[allow(unsafe_code)]
    fn clique(&self, gpu: &nvml_wrapper::Device) -> Result<Clique, Symptom> {
        const VERSION_2: u32 = 0x24 | 2 << 24;
        const _: () = assert!(size_of::<nvmlGpuFabricInfo_v2_t>() == 0x24);
        let (status, uuid, outcome, number, state) =
            if let Ok(call) = &self.nvml.lib().nvmlDeviceGetGpuFabricInfoV {
                let mut info = nvmlGpuFabricInfo_v2_t {
                    version: VERSION_2,
                    clusterUuid: [0; 16],
                    status: 0,
                    cliqueId: 0,
                    state: 0,
                    healthMask: 0,
                };
                // SAFETY: the wrapper has no such call. The handle is live, and `version` tells NVML the struct's size.
                let status = unsafe { call(gpu.handle(), (&raw mut info).cast()) };
                (
                    status,
                    info.clusterUuid,
                    info.status,
                    info.cliqueId,
                    info.state,
                )
            } else if let Ok(call) = &self.nvml.lib().nvmlDeviceGetGpuFabricInfo {
                let mut info = nvmlGpuFabricInfo_t {
                    clusterUuid: [0; 16],
                    status: 0,
                    cliqueId: 0,
                    state: 0,
                };
                // SAFETY: as above, with the struct that this older call takes.
                let status = unsafe { call(gpu.handle(), &raw mut info) };
                (
                    status,
                    info.clusterUuid,
                    info.status,
                    info.cliqueId,
                    info.state,
                )
            } else {
                return Ok(Clique::None);
            };
        Ok(match optional(nvml_try(status))?.map(|()| state) {
            Some(1 | 2) => Clique::Pending,
            Some(3) if outcome != 0 => Clique::Failed,
            Some(3) if uuid != [0; 16] => Clique::Member(clique_name(uuid, number)),
            _ => Clique::None,
        })
    }

    #[allow(unsafe_code)]
    fn remapped_rows(&self, gpu: &nvml_wrapper::Device) -> Option<Symptom> {
        let call = self.nvml.lib().nvmlDeviceGetRemappedRows.as_ref().ok()?;
        let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
        // SAFETY: the wrapper has no such call. The handle is live, and each pointer is to one number.
        let status = unsafe {
            call(
                gpu.handle(),
                &raw mut corrected,
                &raw mut uncorrected,
                &raw mut pending,
                &raw mut failed,
            )
        };
        nvml_try(status).ok()?;
        match (failed, pending) {
            (0, 0) => None,
            (0, _) => Some(Symptom::defect(
                "RowRemapPending",
                "a row of its memory waits to be remapped; run oarlock pause and reset the GPU",
            )),
            _ => Some(Symptom::defect(
                "RowRemapFailed",
                "a row of its memory could not be remapped; run oarlock pause and reset the GPU, and replace it if this stays",
            )),
        }
    }
}

/// XID 154 announces a change of this.
fn recovery_action(gpu: &nvml_wrapper::Device) -> Option<Symptom> {
    let fields = gpu.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]);
    let action = match fields.ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(action) => action.into(),
        SampleValue::U64(action) => action,
        _ => return None,
    };
    let action = match action {
        1 => "a reset of the GPU; run oarlock pause first",
        2 => "a reboot of the node",
        3 => "an end to its peer-to-peer traffic",
        4 => "a reset of the GPU, once its work has ended; run oarlock pause first",
        _ => return None,
    };
    Some(Symptom::defect(
        "NeedsRecovery",
        format!("the driver asks for {action}"),
    ))
}

fn clique_name(uuid: [u8; 16], number: u32) -> String {
    let mut name = String::new();
    for (at, byte) in uuid.iter().enumerate() {
        _ = write!(
            name,
            "{}{byte:02x}",
            if [4, 6, 8, 10].contains(&at) { "-" } else { "" }
        );
    }
    format!("{name}.{number}")
}

impl Driver for Gpus {
    fn version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    fn indices(&self) -> Result<Vec<u32>, Symptom> {
        Ok((0..self.nvml.device_count()?).collect())
    }

    fn describe(&self, index: u32) -> Result<Device, Symptom> {
        let gpu = self.nvml.device_by_index(index)?;
        let mut position =
            sysfs::position(&self.sysfs, sysfs::pci_address(&gpu.pci_info()?.bus_id));
        position.board = gpu
            .board_id()
            .ok()
            .filter(|_| gpu.is_multi_gpu_board().unwrap_or(false));
        let links = (0..NVML_NVLINK_MAX_LINKS)
            .map(|link| gpu.link_wrapper_for(link))
            .filter(|link| link.is_active().unwrap_or(false));
        // A switch outside the node has no PCI address, and counts as a switch all the same.
        position.nvlinks = links
            .map(|link| {
                link.remote_pci_info()
                    .map(|end| sysfs::pci_address(&end.bus_id))
                    .unwrap_or_default()
            })
            .collect();
        let capability = optional(gpu.cuda_compute_capability())?;
        let mig_mode = optional(gpu.mig_mode())?;
        Ok(Device {
            id: checked_id(gpu.uuid()?)?,
            index,
            vendor: Vendor::Nvidia,
            product: Some(gpu.name()?)
                .filter(|name| !name.is_empty())
                .unwrap_or_else(|| "NVIDIA GPU".into()),
            memory_mib: optional(gpu.memory_info())?.map_or(0, |memory| memory.total >> 20),
            minor: gpu.minor_number()?,
            compute_capability: capability
                .map(|c| (c.major.unsigned_abs(), c.minor.unsigned_abs())),
            position,
            mig_capable: mig_mode.is_some(),
            mig: mig_mode.is_some_and(|mode| mode.current != 0),
            clique: self.clique(&gpu)?,
            traits: super::traits::of(&self.nvml, &gpu),
            ..Device::default()
        })
    }

    fn check(&self, index: u32) -> Result<(), Symptom> {
        optional(self.nvml.device_by_index(index)?.memory_info()).map(drop)
    }

    /// A question that fails says nothing: many GPUs and drivers have no answer, and `check` finds one that is lost.
    fn defect(&self, index: u32) -> Option<Symptom> {
        let gpu = self.nvml.device_by_index(index).ok()?;
        let refused =
            "it has failed to register with the NVLink fabric; see the fabric manager's log";
        let fabric = || {
            (self.clique(&gpu) == Ok(Clique::Failed))
                .then(|| Symptom::defect("FabricFailed", refused))
        };
        self.remapped_rows(&gpu)
            .or_else(|| recovery_action(&gpu))
            .or_else(fabric)
    }

    fn usage(&self, index: u32) -> Usage {
        let gpu = self.nvml.device_by_index(index);
        gpu.map(|gpu| super::usage::measure(&gpu))
            .unwrap_or_default()
    }

    fn events(&self, index: u32) -> Result<Option<Events<'_>>, Symptom> {
        let gpu = self.nvml.device_by_index(index)?;
        let supported = optional(gpu.supported_event_types())?.unwrap_or(EventTypes::empty());
        let wanted =
            supported & (EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR);
        if wanted.is_empty() {
            return Ok(None);
        }
        // One set for each GPU: the wrapper frees the whole set when a registration fails.
        let Some(set) = optional(
            gpu.register_events(wanted, self.nvml.create_event_set()?)
                .map_err(|failure| failure.error),
        )?
        else {
            return Ok(None);
        };
        Ok(Some(Box::new(move |wait| {
            self.next_event(&set, index, wait)
        })))
    }

    fn is_in_mig_mode(&self, index: u32) -> bool {
        let mode = self
            .nvml
            .device_by_index(index)
            .and_then(|gpu| gpu.mig_mode());
        mode.is_ok_and(|mode| mode.current != 0)
    }

    fn mig(&self) -> Option<&dyn Mig> {
        Some(self)
    }

    fn compute_mode(&self, id: &str, mode: Option<ComputeMode>) -> Result<ComputeMode, Symptom> {
        let mut gpu = self.nvml.device_by_uuid(id)?;
        let before = match gpu.compute_mode()? {
            NvmlMode::Default => ComputeMode::Default,
            NvmlMode::ExclusiveProcess | NvmlMode::ExclusiveThread => ComputeMode::ExclusiveProcess,
            NvmlMode::Prohibited => ComputeMode::Prohibited,
        };
        match mode.filter(|mode| *mode != before) {
            Some(ComputeMode::Default) => gpu.set_compute_mode(NvmlMode::Default)?,
            Some(ComputeMode::ExclusiveProcess) => {
                gpu.set_compute_mode(NvmlMode::ExclusiveProcess)?;
            }
            Some(ComputeMode::Prohibited) => gpu.set_compute_mode(NvmlMode::Prohibited)?,
            None => {}
        }
        Ok(before)
    }
}

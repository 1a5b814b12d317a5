//! What a claim's allocation asks of one driver on this node. Its author may have written any of it.

use itertools::Itertools;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};

use crate::agent::ledger::{ClaimId, Driver};
use crate::api::nvidia_config::{ChannelConfig, Config, GpuSharing};
use crate::model::dra::claim::covers;
use crate::model::dra::own_gpus::{DeviceName, Part};

pub struct Allocated {
    pub devices: Vec<Given>,
    /// The driver's configurations, the classes' before the claim's own.
    configs: Vec<Config>,
}

pub struct Given {
    /// As containers name it, so without the alternative that was chosen.
    pub request: String,
    pub name: String,
    /// Absent for a channel.
    pub gpu: Option<DeviceName>,
    pub is_admin: bool,
    /// An index into the configurations. Devices that have the same one share its MPS daemon.
    pub config: Option<usize>,
}

impl Allocated {
    pub fn read(claim: ResourceClaim, id: &ClaimId, node: &str) -> Result<Self, String> {
        if claim.metadata.uid.and_then(|uid| uid.parse().ok()) != Some(id.uid) {
            return Err("it has been replaced by another claim of the same name".into());
        }
        let allocation = claim.status.and_then(|status| status.allocation?.devices);
        let allocation = allocation.ok_or("it is not allocated")?;
        let entries = allocation.config.into_iter().flatten();
        let (mut requests, mut configs) = (Vec::new(), Vec::new());
        for entry in entries.sorted_by_key(|entry| entry.source != "FromClass") {
            if let Some(opaque) = entry.opaque.filter(|own| own.driver == id.driver.name()) {
                configs.push(
                    Config::parse(&opaque.parameters.0)
                        .map_err(|why| format!("its configuration is invalid: {why}"))?,
                );
                requests.push(entry.requests.unwrap_or_default());
            }
        }
        let mut devices = Vec::new();
        for result in allocation
            .results
            .into_iter()
            .flatten()
            .filter(|own| own.driver == id.driver.name())
        {
            let gpu = result
                .device
                .parse()
                .ok()
                .filter(|_| id.driver == Driver::Gpu);
            let is_known =
                gpu.is_some() || (id.driver == Driver::Channel && is_channel(&result.device));
            if result.pool != node || !is_known {
                return Err(format!(
                    "this node has no device {} in a pool {}",
                    result.device, result.pool
                ));
            }
            devices.push(Given {
                config: config_for(&result, gpu, &requests, &configs)?,
                request: result.request.split('/').next().unwrap_or_default().into(),
                is_admin: result.admin_access == Some(true),
                name: result.device,
                gpu,
            });
        }
        let held = devices
            .iter()
            .filter(|own| !own.is_admin)
            .filter_map(|own| own.gpu);
        if !held
            .filter(|name| name.is_share())
            .map(|name| name.minor)
            .all_equal()
        {
            return Err(
                "its shares are on several GPUs, and must be on one: add a constraint with matchAttribute: gpu.nvidia.com/parentUUID".into(),
            );
        }
        Ok(Self { devices, configs })
    }

    pub fn sharing(&self, config: Option<usize>) -> Option<&GpuSharing> {
        match self.configs.get(config?)? {
            Config::Gpu(config) | Config::Mig(config) => config.sharing.as_ref(),
            _ => None,
        }
    }

    /// All its channels are of one domain, since a node is in one only.
    pub fn channel(&self) -> Result<ChannelConfig, String> {
        let each = self.devices.iter().map(|device| {
            match device.config.and_then(|at| self.configs.get(at)) {
                Some(Config::Channel(config)) => Some(*config),
                _ => None,
            }
        });
        each.dedup().exactly_one().ok().flatten().ok_or_else(|| {
            "its channels need one ComputeDomainChannelConfig: name the ResourceClaimTemplate that a ComputeDomain makes".into()
        })
    }
}

fn is_channel(name: &str) -> bool {
    name.strip_prefix("channel-")
        .is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The last that applies wins. One that names no request applies only to the devices that it suits.
fn config_for(
    result: &DeviceRequestAllocationResult,
    gpu: Option<DeviceName>,
    requests: &[Vec<String>],
    configs: &[Config],
) -> Result<Option<usize>, String> {
    let suits = |config: &Config| match (config, gpu) {
        (Config::Gpu(_), Some(name)) => name.part == Part::Whole,
        (Config::Mig(_), Some(name)) => name.instance().is_some(),
        (Config::Channel(_), None) => true,
        _ => false,
    };
    for (at, (listed, config)) in requests.iter().zip(configs).enumerate().rev() {
        if covers(listed, &result.request) && suits(config) {
            return Ok(Some(at));
        }
        if !listed.is_empty() && covers(listed, &result.request) {
            return Err(format!(
                "a {} cannot apply to {}, of the request {}",
                config.kind(),
                result.device,
                result.request
            ));
        }
    }
    Ok(None)
}

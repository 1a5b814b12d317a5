//! A claim's CDI spec, which is all that a driver can put into a container.

use std::path::PathBuf;

use serde::Serialize;

use super::allocated::Given;
use super::grant::Handout;
use crate::agent::fabric::CHANNEL_PREFIX;
use crate::agent::injection::instances;
use crate::agent::injection::spec::{DeviceNode, Edits, SpecDevice, mount};
use crate::agent::kubelet::proto::dra::Device as Prepared;
use crate::agent::ledger::ClaimId;
use crate::agent::sharing::mps::{self, Folders};
use crate::agent::store::{self, write_atomically};
use crate::api::nvidia_domain::ChannelMode;
use crate::vendors;
use crate::vendors::injection::{CDI_VERSION, Method};
use crate::vendors::options::NodeOptions;

const KIND: &str = "oarlock.dev/claim";
/// Where NVIDIA's driver has it, and workloads look for it.
const PIPES_IN_CONTAINER: &str = "/tmp/nvidia-mps";
const ALL_CHANNELS: u32 = 2048;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    cdi_version: &'static str,
    kind: &'static str,
    devices: &'a [SpecDevice],
}

impl Edits {
    pub fn of_gpu(handout: &Handout, options: &NodeOptions) -> Self {
        let (gpu, backend) = (&handout.gpu, vendors::of(handout.gpu.vendor));
        let mut own = backend.edits(options, handout.method, std::slice::from_ref(gpu), false);
        let mut mounts = Vec::new();
        if let Some(daemon) = &handout.daemon {
            let folders = Folders::of(&options.host.state_dir, daemon);
            own.variables
                .extend(mps::client_variables(PIPES_IN_CONTAINER, handout.limits));
            mounts.extend([
                mount(&folders.pipes, PIPES_IN_CONTAINER, "rw"),
                mount(&folders.shm, "/dev/shm", "rw"),
            ]);
        }
        let name = match handout.instance {
            Some(slot) => instances::name(&gpu.id, slot),
            None => format!("{}={}", backend.cdi_kind(options), gpu.id),
        };
        let mut edits = Self::from(own);
        edits.mounts.extend(mounts);
        edits
            .names
            .extend((handout.method == Method::Cdi).then_some(name));
        edits
    }

    pub fn of_channels(mode: ChannelMode, major: u32) -> Self {
        let count = match mode {
            ChannelMode::Single => 1,
            ChannelMode::All => ALL_CHANNELS,
        };
        let node = |minor| DeviceNode::numbered(CHANNEL_PREFIX, major, minor);
        Self {
            device_nodes: (0..count).map(node).collect(),
            ..Self::default()
        }
    }
}

fn file(options: &NodeOptions, claim: &ClaimId) -> PathBuf {
    options.cdi_dir.join(format!(
        "oarlock-claim-{}-{}.json",
        claim.driver.name(),
        claim.uid
    ))
}

/// Returns the answer for the kubelet. A runtime caches names, so each has the claim's UID in it.
pub fn write<'a>(
    options: &NodeOptions,
    claim: &ClaimId,
    pool: &str,
    devices: impl Iterator<Item = (&'a Given, Edits)>,
) -> anyhow::Result<Vec<Prepared>> {
    let (mut prepared, mut specified) = (Vec::<Prepared>::new(), Vec::<SpecDevice>::new());
    let mut last_request = None;
    for (given, edits) in devices {
        // A request's further shares add nothing to its first.
        let is_repeated = last_request.replace(&given.request) == Some(&given.request)
            && specified
                .last()
                .is_some_and(|last| last.container_edits == edits);
        let mut names = Vec::new();
        if edits != Edits::default() && !is_repeated {
            let name = format!("{}-{}", claim.uid, given.name);
            names.extend(
                edits
                    .names
                    .iter()
                    .cloned()
                    .chain([format!("{KIND}={name}")]),
            );
            specified.push(SpecDevice {
                name,
                container_edits: edits,
            });
        }
        prepared.push(Prepared {
            request_names: vec![given.request.clone()],
            pool_name: pool.into(),
            device_name: given.name.clone(),
            cdi_device_ids: names,
        });
    }
    if !specified.is_empty() {
        let spec = Spec {
            cdi_version: CDI_VERSION,
            kind: KIND,
            devices: &specified,
        };
        write_atomically(&file(options, claim), &serde_json::to_vec(&spec)?)?;
    }
    Ok(prepared)
}

pub fn remove(options: &NodeOptions, claim: &ClaimId) {
    if let Err(error) = store::remove(&file(options, claim)) {
        tracing::warn!("{error:#}");
    }
}

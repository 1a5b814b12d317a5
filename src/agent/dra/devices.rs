//! The devices that each driver publishes, with NVIDIA's attributes.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1 as api;

use crate::agent::ledger::{Driver, unit_id};
use crate::agent::state::State;
use crate::api::mig::{MigStatus, Profile, Slot};
use crate::api::names::resource;
use crate::api::node_devices::DraForm;
use crate::model::dra::own_gpus::{DeviceName, Part, devices_in};
use crate::model::sharing::SharingConfig;
use crate::model::topology;
use crate::vendors::{Clique, Device, node_clique};

/// How many claims on a channel one node can have at once. Each stands for channel 0.
const CHANNELS: u32 = 32;
/// The API server refuses a longer value, and with it the whole slice.
const LONGEST_VALUE: usize = 64;

#[derive(Default)]
struct Attributes(BTreeMap<String, api::DeviceAttribute>);

impl Attributes {
    fn text(&mut self, name: &str, value: Option<&str>) {
        let string = value
            .filter(|text| !text.is_empty())
            .map(|text| text[..text.floor_char_boundary(LONGEST_VALUE)].into());
        self.0.extend(string.map(|text| {
            (
                name.into(),
                api::DeviceAttribute {
                    string: Some(text),
                    ..Default::default()
                },
            )
        }));
    }

    fn number(&mut self, name: &str, value: Option<u32>) {
        self.0.extend(value.map(|own| {
            (
                name.into(),
                api::DeviceAttribute {
                    int: Some(own.into()),
                    ..Default::default()
                },
            )
        }));
    }

    /// A semantic version has three numbers with no leading zeros, so `580.65.06` becomes `580.65.6`.
    fn version(&mut self, name: &str, parts: Option<Vec<u32>>) {
        let text = parts.map(|parts| {
            let part = |at: usize| parts.get(at).copied().unwrap_or(0);
            format!("{}.{}.{}", part(0), part(1), part(2))
        });
        self.0.extend(text.map(|own| {
            (
                name.into(),
                api::DeviceAttribute {
                    version: Some(own),
                    ..Default::default()
                },
            )
        }));
    }
}

impl State {
    /// The GPU behind a device's name, with the resource and the ID that the device plugin has for the same thing.
    pub fn unit_named(&self, name: DeviceName) -> Option<(&Device, &str, String)> {
        let mut gpus = self.hardware.devices.iter();
        let gpu = gpus.find(|own| own.is_shareable() && own.minor == name.minor)?;
        Some(match name.part {
            Part::Whole => (gpu, resource::GPU, gpu.id.clone()),
            Part::Instance(slot) => (
                gpu,
                self.instance_resource(&gpu.id, slot)?,
                slot.id_on(&gpu.id),
            ),
            Part::Share(unit) => {
                let sharing = self.sharing(&gpu.id);
                (
                    gpu,
                    sharing.map_or(resource::GPU_SHARED, |own| &own.resource),
                    unit_id(&gpu.id, unit),
                )
            }
        })
    }

    /// `None` when the driver is only there for the claims that it has prepared.
    pub(super) fn published(&self, driver: Driver) -> Option<Vec<api::Device>> {
        if !self.wants(driver) {
            return None;
        }
        Some(match driver {
            Driver::Gpu => self
                .hardware
                .devices
                .iter()
                .flat_map(|gpu| self.devices_of(gpu))
                .collect(),
            Driver::Channel => self.channels(),
        })
    }

    fn channels(&self) -> Vec<api::Device> {
        let is_open =
            self.cdi.is_possible == Some(true) && node_clique(&self.hardware.devices).is_settled();
        let mut attributes = Attributes::default();
        attributes.text("type", Some("channel"));
        attributes.number("id", Some(0));
        let numbers = (0..CHANNELS).filter(|_| is_open);
        numbers
            .map(|number| api::Device {
                name: format!("channel-{number}"),
                attributes: Some(attributes.0.clone()),
                ..api::Device::default()
            })
            .collect()
    }

    fn devices_of(&self, gpu: &Device) -> Vec<api::Device> {
        let (id, ledger) = (&gpu.id, &self.allocations.ledger);
        if ledger.is_held_by_plugin(id) || self.is_awaited_by_a_pod(id) {
            return Vec::new();
        }
        let has_room = self.free_clients(id) != Some(0);
        let mig = self.mig_status(gpu).unwrap_or_default();
        let is_open = |name: DeviceName| {
            if let Some(slot) = name.instance() {
                return !mig.withdrawn.contains(&slot);
            }
            self.unit_named(name).is_some_and(|(_, resource, unit)| {
                let is_held = || ledger.on(id).any(|held| held.ids.contains(&unit));
                !self.is_spoken_for(id, resource) && (!name.is_share() || has_room || is_held())
            })
        };
        let forms = self.dra_forms(gpu);
        let all = forms
            .iter()
            .flat_map(|form| devices_in(form, gpu.minor, &mig.profiles));
        all.filter(|(name, _)| is_open(*name))
            .map(|(_, device)| device)
            .collect()
    }

    /// What claims can have of the GPU while it is idle.
    pub fn dra_forms(&self, gpu: &Device) -> Vec<DraForm> {
        let is_open = self.offer_as(gpu).has_claims()
            && self.cdi.methods.get(&gpu.id).is_some_and(Result::is_ok)
            && self.off_offer(gpu).is_none();
        if !is_open {
            return Vec::new();
        }
        if let Some(mig) = self.mig_status(gpu) {
            return mig
                .profiles
                .iter()
                .flat_map(|profile| self.instances(gpu, &mig, profile))
                .collect();
        }
        let sharing = self.sharing(&gpu.id);
        let whole = sharing
            .is_none_or(|own| own.on_demand)
            .then(|| self.whole(gpu));
        whole
            .into_iter()
            .chain(sharing.map(|own| self.shares(gpu, own)))
            .collect()
    }

    fn whole(&self, gpu: &Device) -> DraForm {
        let mut attributes = self.attributes(gpu, "gpu");
        attributes.text("uuid", Some(&gpu.id));
        DraForm {
            attributes: attributes.0,
            memory_mib: Some(gpu.memory_mib),
            ..DraForm::default()
        }
    }

    /// An instance that is cut on demand has no UUID yet, so all the places of its profile are alike.
    fn instances(&self, gpu: &Device, mig: &MigStatus, profile: &Profile) -> Vec<DraForm> {
        let form = |slots: Vec<Slot>, uuid: Option<&str>| {
            let mut attributes = self.attributes(gpu, "mig");
            attributes.text("uuid", uuid);
            attributes.text("parentUUID", Some(&gpu.id));
            attributes.text("profile", Some(&profile.name));
            DraForm {
                shares: None,
                instances: slots,
                attributes: attributes.0,
                memory_mib: Some(profile.memory_mib),
            }
        };
        let open: Vec<Slot> = profile
            .slots()
            .filter(|slot| !mig.closed.contains(slot))
            .collect();
        if mig.on_demand && !open.is_empty() {
            return vec![form(open, None)];
        }
        let existing = mig.instances.iter().filter(|own| open.contains(&own.slot));
        existing
            .map(|own| form(vec![own.slot], Some(&own.uuid)))
            .collect()
    }

    fn shares(&self, gpu: &Device, sharing: &SharingConfig) -> DraForm {
        let (mut attributes, limits) = (self.attributes(gpu, "share"), sharing.limits(1));
        attributes.text("parentUUID", Some(&gpu.id));
        attributes.text("oarlock.dev/resource", Some(&sharing.resource));
        attributes.number(
            "oarlock.dev/threadPercent",
            limits.map(|own| own.thread_percent),
        );
        DraForm {
            shares: Some(sharing.units),
            instances: Vec::new(),
            attributes: attributes.0,
            memory_mib: limits.map(|own| own.memory_mib),
        }
    }

    /// What a GPU, its shares and its instances have in common.
    fn attributes(&self, gpu: &Device, kind: &str) -> Attributes {
        let (mut all, traits, position) = (Attributes::default(), &gpu.traits, &gpu.position);
        let pair = |(major, minor)| vec![major, minor];
        let driver = self.hardware.nvidia_version.as_ref();
        all.text("type", Some(kind));
        all.number("index", Some(gpu.index));
        all.text("productName", Some(&gpu.product));
        all.text("brand", traits.brand.as_deref());
        all.text("architecture", traits.architecture.as_deref());
        all.text("addressingMode", traits.addressing_mode.as_deref());
        all.version("cudaComputeCapability", gpu.compute_capability.map(pair));
        all.version("cudaDriverVersion", traits.cuda_version.map(pair));
        all.version(
            "driverVersion",
            driver.and_then(|text| text.split('.').map(|part| part.parse().ok()).collect()),
        );
        all.text("resource.kubernetes.io/pciBusID", Some(&position.pci));
        all.text(
            "resource.kubernetes.io/pcieRoot",
            position.bridges.first().map(String::as_str),
        );
        all.number("resource.kubernetes.io/numaNode", position.numa);
        if let Clique::Member(clique) = &gpu.clique {
            all.text("oarlock.dev/clique", Some(clique));
        }
        all.number("oarlock.dev/nvlinkGroup", self.nvlink_group(gpu));
        all
    }

    /// The lowest index among the GPUs that NVLinks join this one to.
    fn nvlink_group(&self, gpu: &Device) -> Option<u32> {
        let gpus: Vec<&Device> = self
            .hardware
            .devices
            .iter()
            .filter(|own| own.vendor == gpu.vendor)
            .collect();
        let positions: Vec<_> = gpus.iter().map(|own| &own.position).collect();
        let group =
            topology::linked_with(&positions, gpus.iter().position(|own| own.id == gpu.id)?);
        group.into_iter().map(|at| gpus[at].index).min()
    }
}

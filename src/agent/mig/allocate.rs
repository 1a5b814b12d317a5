//! Which instances to prefer for a container, and whether it may have those that the kubelet has chosen.

use itertools::Itertools;

use super::ids::slots_on;
use crate::agent::allocate::{ADVICE, AllocationRequest};
use crate::agent::ledger::{Holder, Holding};
use crate::agent::state::State;
use crate::api::mig::{Slot, describe};
use crate::api::workload::noted_instances;
use crate::model::mig::{self, MigGpu, Room};
use crate::model::requests::peak;
use crate::vendors::Device;
use crate::vendors::mig::MigDevice;

#[derive(Debug, PartialEq)]
pub struct GivenInstance {
    pub gpu: Device,
    pub slot: Slot,
    /// Absent until it is cut.
    pub device: Option<MigDevice>,
}

impl State {
    /// What is left of each GPU that the device plugin may give instances of.
    fn open_gpus(&self, wanted: &AllocationRequest) -> Vec<MigGpu> {
        let available = wanted
            .available
            .iter()
            .filter_map(|id| Slot::in_id(id))
            .collect_vec();
        let open = |gpu: &Device| {
            let mig = self.mig_status(gpu)?;
            if self.off_offer(gpu).is_some() || !self.is_open_to_plugin(gpu, wanted.resource) {
                return None;
            }
            let is_open = |slot: Slot| {
                let is_asked_for = self.instance_resource(&gpu.id, slot) == Some(wanted.resource);
                !mig.closed.contains(&slot)
                    && (!is_asked_for || available.contains(&(&gpu.id, slot)))
            };
            let mut room = Room::new(&mig.profiles, is_open);
            for slot in self.held_slots(&gpu.id) {
                room.take(slot);
            }
            let id = gpu.id.clone();
            Some(MigGpu { id, room })
        };
        self.hardware.devices.iter().filter_map(open).collect()
    }

    /// The further instances that the holder's pod will ask for, of other profiles too.
    fn instances_to_come<'a>(&'a self, holder: &Holder, gpus: &[MigGpu]) -> Vec<(&'a str, u64)> {
        let requests = self
            .pods
            .all
            .get(&holder.pod)
            .map_or(&[][..], |pod| &pod.requests);
        let resources = requests.iter().map(|own| own.resource.as_str()).unique();
        let left = |resource: &'a str| {
            let needed = peak(
                requests.iter().filter(|own| own.resource == resource),
                |own| own.units,
            );
            let is_own = |held: &&Holding| {
                held.resource == resource
                    && held
                        .holder
                        .as_ref()
                        .is_some_and(|own| own.uid == holder.uid)
            };
            let holdings = self.allocations.ledger.holdings().iter().filter(is_own);
            let held = holdings.flat_map(|held| &held.ids).unique().count();
            (resource, needed.saturating_sub(held as u64))
        };
        let known = resources.filter(|name| gpus.iter().any(|gpu| gpu.room.named(name).is_some()));
        known.map(left).collect()
    }

    /// Follows the scheduler's note. Without one, the places that are promised to pods on their way are the last to be used.
    pub fn prefer_instances(
        &self,
        wanted: &AllocationRequest,
        holder: Option<&Holder>,
    ) -> Option<Vec<String>> {
        let (gpus, more) = (
            self.open_gpus(wanted),
            wanted.size.checked_sub(wanted.must_include.len())?,
        );
        let own = holder.and_then(|holder| self.pods.all.get(&holder.pod));
        let mut left = gpus.clone();
        let mut noted = Vec::new();
        for (resource, id, slot) in own
            .into_iter()
            .flat_map(|pod| noted_instances(&pod.assignment))
        {
            let gpu = left
                .iter_mut()
                .find(|gpu| gpu.id == id && resource == wanted.resource);
            if gpu.is_some_and(|gpu| gpu.room.try_take(slot)) {
                noted.push((id, slot));
            }
        }
        let offered_as = |place: (&str, Slot)| {
            wanted
                .available
                .iter()
                .find(|id| Slot::in_id(id) == Some(place))
                .cloned()
        };
        if noted.len() >= more {
            return noted.into_iter().take(more).map(offered_as).collect();
        }

        let mut unpromised = gpus.clone();
        for (_, id, slot) in self
            .nominated(holder)
            .flat_map(|(_, pod)| noted_instances(&pod.assignment))
        {
            if let Some(gpu) = unpromised.iter_mut().find(|gpu| gpu.id == id) {
                gpu.room.take(slot);
            }
        }
        let now = vec![(wanted.resource, more as u64)];
        let all = holder.map_or_else(
            || now.clone(),
            |holder| self.instances_to_come(holder, &gpus),
        );
        let tiers = [(&all, &unpromised), (&all, &gpus), (&now, &gpus)];
        tiers.into_iter().find_map(|(asked, among)| {
            let picks = mig::place(asked, &mut among.clone())?.into_iter();
            let own = picks.filter(|(resource, ..)| *resource == wanted.resource);
            let ids = own.filter_map(|(_, at, slot)| offered_as((&among[at].id, slot)));
            Some(ids.take(more).collect_vec()).filter(|ids| ids.len() == more)
        })
    }

    /// Why the GPU cannot have these instances beside those that others hold. `is_own` tells the IDs that are no obstacle.
    pub fn check_instances(
        &self,
        gpu: &Device,
        slots: &[Slot],
        is_own: impl Fn(&Holding, &String) -> bool,
    ) -> Result<(), String> {
        let mig = self.mig_status(gpu).unwrap_or_default();
        let mut room = Room::new(&mig.profiles, |_| true);
        for held in self.allocations.ledger.on(&gpu.id) {
            let others = held.ids.iter().filter(|id| !is_own(held, id));
            for slot in slots_on(&gpu.id, others) {
                room.take(slot);
            }
        }
        for &slot in slots {
            let name = format!(
                "the instance {} of GPU {}",
                describe(&mig.profiles, slot),
                gpu.index
            );
            if mig.closed.contains(&slot) {
                return Err(format!(
                    "{name} cannot be given out: there is a fault in its place, a process that is in no pod, or a divided instance"
                ));
            }
            if !room.try_take(slot) {
                return Err(format!(
                    "another instance has just taken the room of {name}: {ADVICE}"
                ));
            }
        }
        Ok(())
    }

    /// For IDs whose GPUs are fit for use.
    pub fn grant_instances(
        &self,
        gpus: &[Device],
        ids: &[String],
    ) -> Result<Vec<GivenInstance>, String> {
        let mut given = Vec::new();
        for gpu in gpus {
            let slots = slots_on(&gpu.id, ids);
            // The kubelet hands out an ID again only once its holder is done with it.
            self.check_instances(gpu, &slots, |_, id| ids.contains(id))?;
            let survey = self.findings(&gpu.id).map(|own| &own.survey);
            given.extend(slots.into_iter().map(|slot| GivenInstance {
                gpu: gpu.clone(),
                slot,
                device: survey.and_then(|own| own.device(slot)).cloned(),
            }));
        }
        Ok(given)
    }
}

//! The IDs of instances, in the ledger and at the kubelet.

use crate::agent::ledger::device_of;
use crate::agent::state::State;
use crate::api::mig::Slot;

/// The ID under which the kubelet knows one of the ledger's.
pub fn listed_id(id: &str) -> &str {
    id.split_once('@').map_or(id, |(_, uuid)| uuid)
}

/// The slots of those IDs that are instances of this GPU.
pub fn slots_on<'a>(gpu: &str, ids: impl IntoIterator<Item = &'a String>) -> Vec<Slot> {
    let instances = ids.into_iter().filter_map(|id| Slot::in_id(id));
    let own = instances.filter(|(own, _)| *own == gpu);
    own.map(|(_, slot)| slot).collect()
}

impl State {
    /// The ledger's form of an ID. NVIDIA's plugin names an instance by its UUID, and the kubelet goes on doing so for
    /// the pods that it gave one to, with a number after it if it time-sliced the instance. Such an ID comes after that of
    /// the instance's slot.
    pub fn own_id(&self, id: &str) -> String {
        let recorded = || {
            let holdings = self.allocations.ledger.holdings().iter();
            let mut ids = holdings.flat_map(|held| &held.ids);
            ids.find(|own| listed_id(own) == id && *own != id).cloned()
        };
        let surveyed = || {
            self.shared.findings.iter().find_map(|(gpu, own)| {
                let (slot, _) = own
                    .survey
                    .devices()
                    .find(|(_, own)| own.uuid == device_of(id))?;
                Some(format!("{}@{id}", slot.id_on(gpu)))
            })
        };
        let found = id.starts_with("MIG-").then(|| recorded().or_else(surveyed));
        found.flatten().unwrap_or_else(|| id.into())
    }
}

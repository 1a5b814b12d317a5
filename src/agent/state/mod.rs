//! All that the agent knows, in parts. Each part's type is in the module that owns it.

mod shared;

use k8s_openapi::jiff::Timestamp;

use self::shared::Signal;
pub use self::shared::{Owner, Part, Shared};
use super::allocations::Allocations;
use super::audit::Audit;
use super::devices::health::HealthRecord;
use super::devices::inventory::{Hardware, Usages};
use super::dra::Drivers;
use super::fabric::Membership;
use super::injection::{ClaimInjection, Injections};
use super::kubelet::rival::Rivals;
use super::ledger::{Holder, Holding};
use super::orders::{Mode, Orders};
use super::plugin::registration::Links;
use super::pods::LocalPods;
use super::sharing::SharedGpus;
use super::store::Store;
use crate::api::node_devices::Vendor;
use crate::vendors::Device;
use crate::vendors::options::NodeOptions;

#[derive(Default)]
pub struct State {
    pub orders: Part<Orders>,
    pub pods: Part<LocalPods>,
    pub hardware: Part<Hardware>,
    pub usage: Part<Usages>,
    pub injection: Part<Injections>,
    pub cdi: Part<ClaimInjection>,
    pub drivers: Part<Drivers>,
    pub allocations: Part<Allocations>,
    pub links: Part<Links>,
    /// Absent until the first look.
    pub rivals: Part<Option<Rivals>>,
    pub shared: Part<SharedGpus>,
    pub domain: Part<Membership>,
    pub audit: Part<Audit>,
}

/// Each goes to one task.
pub struct Owners {
    pub orders: Owner<Orders>,
    pub pods: Owner<LocalPods>,
    pub hardware: Owner<Hardware>,
    pub usage: Owner<Usages>,
    pub injection: Owner<Injections>,
    pub cdi: Owner<ClaimInjection>,
    pub drivers: Owner<Drivers>,
    pub allocations: Owner<Allocations>,
    pub links: Owner<Links>,
    pub rivals: Owner<Option<Rivals>>,
    pub shared: Owner<SharedGpus>,
    pub domain: Owner<Membership>,
    pub audit: Owner<Audit>,
}

/// How one of the node's daemons is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Readiness {
    #[default]
    Starting,
    Ready,
    Failing(String),
}

pub fn boot_id(options: &NodeOptions) -> String {
    std::fs::read_to_string(options.proc_root.join("sys/kernel/random/boot_id"))
        .unwrap_or_default()
        .trim()
        .into()
}

impl State {
    pub fn load(store: &Store, options: &NodeOptions) -> Self {
        let mut losses = Vec::new();
        let mut health: HealthRecord = store.load("health.json", &mut losses);
        let mut awaited: Vec<Device> = store.load("paused.json", &mut losses);
        if health.booted(boot_id(options)) {
            awaited.clear();
        }
        let orders = Orders::stored(store.load("spec.json", &mut losses), Timestamp::now());
        let hardware = Hardware {
            health,
            awaited,
            ..Hardware::default()
        };
        let allocations = Allocations {
            ledger: store.load("ledger.json", &mut losses),
            ..Allocations::default()
        };
        let shared = SharedGpus {
            records: store.load("gpus.json", &mut losses),
            ..SharedGpus::default()
        };
        let domain = Membership {
            fabric: store.load("fabric.json", &mut losses),
            ..Membership::default()
        };
        Self {
            orders: orders.into(),
            hardware: hardware.into(),
            allocations: allocations.into(),
            shared: shared.into(),
            domain: domain.into(),
            audit: Audit {
                losses,
                ..Audit::default()
            }
            .into(),
            ..Self::default()
        }
    }

    pub fn share(self) -> (Shared, Owners) {
        let shared = Shared::new(self);
        let owners = Owners {
            orders: shared.owner(|s| &mut s.orders),
            pods: shared.owner(|s| &mut s.pods),
            hardware: shared.owner(|s| &mut s.hardware),
            usage: shared.owner(|s| &mut s.usage),
            injection: shared.owner(|s| &mut s.injection),
            cdi: shared.owner(|s| &mut s.cdi),
            drivers: shared.owner(|s| &mut s.drivers),
            allocations: shared.owner(|s| &mut s.allocations),
            links: shared.owner(|s| &mut s.links),
            rivals: shared.owner(|s| &mut s.rivals),
            shared: shared.owner(|s| &mut s.shared),
            domain: shared.owner(|s| &mut s.domain),
            audit: shared.owner(|s| &mut s.audit),
        };
        (shared, owners)
    }

    fn signals(&self) -> [&Signal; 13] {
        // Taken apart, so that a new part cannot be forgotten here.
        let Self {
            orders,
            pods,
            hardware,
            usage,
            injection,
            cdi,
            drivers,
            allocations,
            links,
            rivals,
            shared,
            domain,
            audit,
        } = self;
        [
            &orders.signal,
            &pods.signal,
            &hardware.signal,
            &usage.signal,
            &injection.signal,
            &cdi.signal,
            &drivers.signal,
            &allocations.signal,
            &links.signal,
            &rivals.signal,
            &shared.signal,
            &domain.signal,
            &audit.signal,
        ]
    }

    pub fn save(&self, store: &Store) -> anyhow::Result<()> {
        let paused = if self.must_restart() {
            &self.hardware.devices
        } else {
            &self.hardware.awaited
        };
        let results = [
            // Before the spec, so that an agent which finds itself paused still knows its devices.
            store.save("paused.json", paused),
            // A node that has left must join afresh, and not under rules that may be long out of date.
            store.save(
                "spec.json",
                &self
                    .orders
                    .spec
                    .as_ref()
                    .filter(|_| self.orders.mode != Mode::Leaving),
            ),
            store.save("health.json", &self.hardware.health),
            store.save("ledger.json", &self.allocations.ledger),
            store.save("gpus.json", &self.shared.records),
            store.save("fabric.json", &self.domain.fabric),
        ];
        results.into_iter().collect()
    }

    pub fn device(&self, id: &str) -> Option<&Device> {
        self.hardware.devices.iter().find(|device| device.id == id)
    }

    /// Reads the pods only for a claim, so that no other holding makes a task wake for them.
    pub fn holders_of(&self, holding: &Holding) -> Vec<Holder> {
        match holding.claim {
            Some(_) => holding.users(&self.pods.all),
            None => holding.holder.iter().cloned().collect(),
        }
    }

    pub fn rival(&self, vendor: Vendor) -> Option<&String> {
        self.rivals.as_ref()?.get(&vendor)
    }
}

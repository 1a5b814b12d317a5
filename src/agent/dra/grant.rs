//! Whether a claim may have its GPUs, and what it then holds. The API server accepts one device in many claims, and
//! knows nothing of the device plugin, so every rule is checked here.

use std::collections::BTreeSet;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::allocated::{Allocated, Given};
use crate::agent::allocate::ADVICE;
use crate::agent::ledger::{ClaimId, Holding, Setup, device_of};
use crate::agent::sharing::mps::{DaemonLimits, GpuLimit};
use crate::agent::state::State;
use crate::api::mig::Slot;
use crate::api::names::resource;
use crate::api::nvidia_config::{GpuSharing, GpuStrategy, Interval, MpsConfig};
use crate::model::dra::own_gpus::DeviceName;
use crate::model::sharing::Limits;
use crate::model::{count, quantity};
use crate::vendors::Device;
use crate::vendors::injection::Method;

pub struct ClaimGrant {
    pub holdings: Vec<Holding>,
    /// One for each of the claim's devices.
    pub handouts: Vec<Handout>,
}

/// What a container is given for one device.
#[derive(Debug, PartialEq)]
pub struct Handout {
    pub gpu: Device,
    pub instance: Option<Slot>,
    pub method: Method,
    /// The GPU whose folders its MPS daemon has.
    pub daemon: Option<String>,
    /// Those of its request's shares together.
    pub limits: Option<Limits>,
}

struct Unit<'a> {
    given: &'a Given,
    gpu: &'a Device,
    resource: &'a str,
    id: String,
}

impl Unit<'_> {
    fn is_share(&self) -> bool {
        self.given.gpu.is_some_and(DeviceName::is_share)
    }

    fn instance(&self) -> Option<Slot> {
        self.given.gpu?.instance()
    }
}

impl State {
    pub(super) fn grant_claim(
        &self,
        claim: &ClaimId,
        allocated: &Allocated,
    ) -> Result<ClaimGrant, String> {
        let units: Vec<Unit> = allocated
            .devices
            .iter()
            .map(|given| self.unit(given))
            .try_collect()?;
        let held = units.iter().filter(|unit| !unit.given.is_admin);
        let (instances, others): (Vec<&Unit>, Vec<_>) =
            held.clone().partition(|unit| unit.instance().is_some());
        let (shares, wholes): (Vec<&Unit>, Vec<_>) =
            others.into_iter().partition(|unit| unit.is_share());
        for unit in held {
            self.check_free(claim, unit)?;
        }
        let mut holdings = self.hold_instances(claim, allocated, &instances)?;
        if let Some(first) = shares.first() {
            self.check_shares(claim, first.gpu, shares.len(), &wholes)?;
            holdings.push(claim.holding(first.resource, ids(&shares), None));
        }
        for config in wholes.iter().map(|unit| unit.given.config).unique() {
            let alike = wholes
                .iter()
                .copied()
                .filter(|unit| unit.given.config == config)
                .collect_vec();
            let setup = allocated
                .sharing(config)
                .map(|sharing| setup(sharing, &alike))
                .transpose();
            let setup = setup.map_err(|why| format!("its GpuConfig is invalid: {why}"))?;
            holdings.push(claim.holding(resource::GPU, ids(&alike), setup.flatten()));
        }
        let handouts: Vec<Handout> = units
            .iter()
            .map(|unit| self.handout(unit, &shares, &holdings))
            .try_collect()?;
        for holding in &mut holdings {
            holding.cdi = handouts.iter().any(|own| own.method == Method::Cdi);
        }
        if holdings.is_empty() {
            holdings.push(claim.empty_holding());
        }
        Ok(ClaimGrant { holdings, handouts })
    }

    fn hold_instances(
        &self,
        claim: &ClaimId,
        allocated: &Allocated,
        units: &[&Unit],
    ) -> Result<Vec<Holding>, String> {
        let mut configs = units
            .iter()
            .filter_map(|unit| allocated.sharing(unit.given.config));
        if configs.any(|own| own.strategy == GpuStrategy::Mps) {
            return Err("its MigDeviceConfig asks for MPS, which Oarlock does not run inside a MIG instance".into());
        }
        let has_already = |unit: &Unit| self.allocations.ledger.claim_holds(claim, &unit.id);
        for gpu in units.iter().map(|unit| unit.gpu).unique_by(|gpu| &gpu.id) {
            let new = units
                .iter()
                .filter(|unit| unit.gpu.id == gpu.id && !has_already(unit));
            let slots = new.filter_map(|unit| unit.instance()).collect_vec();
            self.check_instances(gpu, &slots, |_, _| false)?;
        }
        let holding = |resource: &str| {
            let alike = units.iter().filter(|unit| unit.resource == resource);
            claim.holding(resource, alike.map(|unit| unit.id.clone()).collect(), None)
        };
        Ok(units
            .iter()
            .map(|unit| unit.resource)
            .unique()
            .map(holding)
            .collect())
    }

    /// Whether the claim holds a GPU that no longer has one of its devices' names. A reboot with a GPU missing moves the
    /// others' minor numbers, and the claims would then wait for each other.
    pub(super) fn has_renumbered(&self, claim: &ClaimId, allocated: &Allocated) -> bool {
        let ids = self
            .allocations
            .ledger
            .of_claim(claim)
            .flat_map(|own| &own.ids);
        let mut held = ids.filter_map(|id| self.device(device_of(id)));
        held.any(|gpu| {
            allocated
                .devices
                .iter()
                .filter_map(|own| own.gpu)
                .all(|name| name.minor != gpu.minor)
        })
    }

    fn unit<'a>(&'a self, given: &'a Given) -> Result<Unit<'a>, String> {
        let found = given.gpu.and_then(|name| self.unit_named(name));
        let (gpu, resource, id) =
            found.ok_or_else(|| format!("this node has no GPU {}", given.name))?;
        Ok(Unit {
            given,
            gpu,
            resource,
            id,
        })
    }

    fn check_free(&self, claim: &ClaimId, unit: &Unit) -> Result<(), String> {
        let (gpu, ledger) = (unit.gpu, &self.allocations.ledger);
        // The kubelet asks again after a restart, and a pod keeps what it has, whatever has happened since.
        if ledger.claim_holds(claim, &unit.id) {
            return Ok(());
        }
        let index = gpu.index;
        if !self.has_unit(gpu, unit.resource, &unit.id) {
            return Err(format!(
                "the sharing of GPU {index} has changed, and {} is gone: create the pod again",
                unit.given.name
            ));
        }
        if ledger.is_held_by_plugin(&gpu.id) || self.is_awaited_by_a_pod(&gpu.id) {
            return Err(format!(
                "another pod took GPU {index} from the device plugin first, and this one waits for it to end: create it again, or {ADVICE}"
            ));
        }
        let collides = |other: &&Holding| {
            !other.is_of(claim)
                && (unit.id == gpu.id
                    || other.ids.contains(&unit.id)
                    || other.ids.contains(&gpu.id))
        };
        if ledger.on(&gpu.id).any(|other| collides(&other)) {
            return Err(format!(
                "another claim took GPU {index} first, and this pod waits for it to end: create it again, or {ADVICE}"
            ));
        }
        self.check_fit_for_use(gpu)?;
        if !unit.is_share() && self.is_touched(&gpu.id) {
            return Err(format!("waiting for the MPS daemon of GPU {index} to stop"));
        }
        Ok(())
    }

    fn check_shares(
        &self,
        claim: &ClaimId,
        gpu: &Device,
        shares: usize,
        wholes: &[&Unit],
    ) -> Result<(), String> {
        let (ledger, index) = (&self.allocations.ledger, gpu.index);
        if wholes.iter().any(|unit| unit.gpu.id == gpu.id) {
            return Err(format!(
                "it has GPU {index} both whole and in shares: {ADVICE}"
            ));
        }
        if ledger.of_claim(claim).any(|own| own.units_on(&gpu.id) > 0) {
            return Ok(());
        }
        let most = self.sharing(&gpu.id).map_or(0, |own| own.max_per_container);
        if count(shares) > most {
            return Err(format!(
                "a claim may have at most {most} of the shares of GPU {index}, and this one has {shares}"
            ));
        }
        if self.free_clients(&gpu.id) == Some(0) {
            return Err(format!(
                "GPU {index} has as many claims as MPS allows clients: {ADVICE}"
            ));
        }
        let users = claim.empty_holding().users(&self.pods.all);
        let is_elsewhere = |other: &&Holding| {
            let mut shares = other
                .ids
                .iter()
                .filter(|id| device_of(id) != *id && Slot::in_id(id).is_none());
            shares.any(|id| device_of(id) != gpu.id)
        };
        let mut others = ledger
            .holdings()
            .iter()
            .filter(is_elsewhere)
            .flat_map(|other| self.holders_of(other));
        match others.find(|other| !other.container.is_empty() && users.contains(other)) {
            Some(user) => Err(format!(
                "container {} has shares of another GPU too, and can reach one MPS daemon only: ask for them in one claim",
                user.container
            )),
            None => Ok(()),
        }
    }

    fn handout(
        &self,
        unit: &Unit,
        shares: &[&Unit],
        holdings: &[Holding],
    ) -> Result<Handout, String> {
        let gpu = unit.gpu;
        let method = self.cdi.methods.get(&gpu.id).cloned();
        let method =
            method.unwrap_or_else(|| Err(format!("GPU {} is not offered to claims", gpu.index)))?;
        let is_cut = |slot| {
            self.findings(&gpu.id)
                .is_some_and(|own| own.survey.device(slot).is_some())
        };
        if unit.given.is_admin && unit.instance().is_some_and(|slot| !is_cut(slot)) {
            return Err(format!(
                "{} is not cut, and administrative access does not cut it",
                unit.given.name
            ));
        }
        let (mut daemon, mut limits) = (None, None);
        if unit.is_share() && !unit.given.is_admin {
            let of_request = shares
                .iter()
                .filter(|own| own.given.request == unit.given.request);
            limits = self
                .sharing(&gpu.id)
                .and_then(|own| own.limits(count(of_request.count())));
            daemon = limits.map(|_| gpu.id.clone());
        } else if let Some(Setup::Mps(own)) = holdings
            .iter()
            .filter(|own| own.ids.contains(&gpu.id))
            .find_map(Holding::setup)
        {
            daemon = Some(own.first_gpu().into());
        }
        Ok(Handout {
            gpu: gpu.clone(),
            instance: unit.instance(),
            method,
            daemon,
            limits,
        })
    }
}

fn ids(units: &[&Unit]) -> BTreeSet<String> {
    units.iter().map(|unit| unit.id.clone()).collect()
}

/// `None` when it asks for what a GPU does anyway.
fn setup(sharing: &GpuSharing, gpus: &[&Unit]) -> Result<Option<Setup>, String> {
    match (
        sharing.strategy,
        &sharing.time_slicing_config,
        &sharing.mps_config,
    ) {
        (GpuStrategy::TimeSlicing, config, None) => {
            let interval = config.as_ref().and_then(|own| own.interval);
            Ok(interval
                .filter(|own| *own != Interval::Default)
                .map(Setup::TimeSlice))
        }
        (GpuStrategy::Mps, None, config) => {
            daemon_limits(config.as_ref().unwrap_or(&MpsConfig::default()), gpus)
                .map(|own| Some(Setup::Mps(own)))
        }
        (GpuStrategy::TimeSlicing, ..) => Err("mpsConfig needs the strategy MPS".into()),
        (GpuStrategy::Mps, ..) => Err("timeSlicingConfig needs the strategy TimeSlicing".into()),
    }
}

fn daemon_limits(config: &MpsConfig, units: &[&Unit]) -> Result<DaemonLimits, String> {
    let mebibytes = |Quantity(text): &Quantity| match quantity::units(text)
        .map_err(|error| error.to_string())?
        >> 20
    {
        0 => Err(format!("the memory limit {text:.40} is less than 1Mi")),
        mib => Ok(mib),
    };
    let usual = config
        .default_pinned_device_memory_limit
        .as_ref()
        .map(mebibytes)
        .transpose()?;
    let mut gpus = units
        .iter()
        .map(|unit| GpuLimit {
            id: unit.id.clone(),
            memory_mib: usual,
        })
        .collect_vec();
    for (key, limit) in config
        .default_per_device_pinned_memory_limit
        .iter()
        .flatten()
    {
        let at = gpus
            .iter()
            .position(|gpu| gpu.id == *key)
            .or_else(|| key.parse().ok());
        let gpu = at.and_then(|at| gpus.get_mut(at));
        let gpu = gpu.ok_or_else(|| {
            format!(
                "{key:.64} is neither the UUID nor the position of one of its {} GPUs",
                units.len()
            )
        })?;
        gpu.memory_mib = Some(mebibytes(limit)?);
    }
    let thread_percent = match config.default_active_thread_percentage {
        None | Some(0) => 100,
        Some(percent @ 1..=100) => percent,
        Some(percent) => {
            return Err(format!(
                "defaultActiveThreadPercentage is {percent}, and at most 100 is possible"
            ));
        }
    };
    Ok(DaemonLimits {
        gpus,
        thread_percent,
    })
}

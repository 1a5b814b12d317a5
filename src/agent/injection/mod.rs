//! Finds out how each device can get into a container. A device is offered only while it can.

pub mod cdi;
pub mod instances;
pub mod reply;
pub mod runtime;
pub mod spec;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::cdi::OwnSpec;
use self::instances::{InstanceNames, InstanceSpec, Instances};
use super::Agent;
use super::ledger::Driver;
use super::state::{Owner, State};
use crate::api::condition::{Cause, Reason};
use crate::api::node_devices::Vendor;
use crate::keeper::protocol::Absent;
use crate::timers;
use crate::vendors::injection::{ContainerRuntime, Method};
use crate::vendors::options::{Injection, NodeOptions};
use crate::vendors::{self, Device};

/// The methods that work for each device, best first. One that has not been looked at yet has no entry.
pub type Injections = BTreeMap<String, Result<Vec<Method>, Cause>>;

/// CDI is a claim's only way into a container, whichever method the device plugin uses.
#[derive(Clone, Default, PartialEq)]
pub struct ClaimInjection {
    /// Whether the container runtime reads the agent's specs. Absent until that has been asked.
    pub is_possible: Option<bool>,
    /// For each GPU that is offered to claims: by its CDI name, or with the driver's folder mounted.
    pub methods: BTreeMap<String, Result<Method, String>>,
    /// MIG instances have names too, for both paths.
    pub instances: InstanceNames,
}

/// The methods to try, best first, or why there is none.
pub fn methods(
    options: &NodeOptions,
    vendor: Vendor,
    runtime: Option<&ContainerRuntime>,
) -> Result<Vec<Method>, String> {
    match options.injection {
        Injection::Auto => vendors::of(vendor).methods(options, runtime),
        Injection::Env => Ok(vec![Method::Env]),
        Injection::Cdi => Ok(vec![Method::Cdi]),
    }
}

#[derive(PartialEq)]
struct Candidate {
    device: Device,
    /// A container has its CDI name, and needs that again whenever it restarts.
    is_held_by_name: bool,
    is_for_claims: bool,
    mig: Option<Instances>,
}

/// A vendor's tool would open the driver of a suspended device.
fn candidates(state: &State) -> Vec<Candidate> {
    let candidate = |device: &Device| Candidate {
        device: device.clone(),
        is_held_by_name: state.allocations.ledger.on(&device.id).any(|held| held.cdi),
        is_for_claims: state.offer_as(device).has_claims()
            || state.allocations.ledger.is_claimed(&device.id),
        mig: state.is_mig(device).then(|| {
            let surveyed = state
                .findings(&device.id)
                .into_iter()
                .flat_map(|own| own.survey.devices());
            Instances {
                all: surveyed.map(|(slot, own)| (slot, own.clone())).collect(),
                is_on_demand: state.is_cut_on_demand(&device.id),
                is_surveyed: state
                    .findings(&device.id)
                    .is_some_and(|own| own.problem.is_none() || own.survey.is_enabled),
            }
        }),
    };
    let devices = state.hardware.devices.iter();
    devices
        .filter(|device| device.is_identified() && !state.is_suspended(device))
        .map(candidate)
        .collect()
}

impl State {
    pub fn are_injections_known(&self) -> bool {
        let is_known = |candidate: &Candidate| self.injection.contains_key(&candidate.device.id);
        candidates(self).iter().all(is_known)
    }
}

pub async fn run(agent: Arc<Agent>, own: Owner<Injections>, for_claims: Owner<ClaimInjection>) {
    let options = &agent.options.node;
    agent.state.until(|state| state.hardware.discovered).await;
    let (mut specs, mut runtime) = (BTreeMap::<Vendor, OwnSpec>::new(), None);
    let mut instance_spec = InstanceSpec::default();
    loop {
        let look = |state: &State| (candidates(state), state.wants(Driver::Channel));
        let seen = look(&agent.state.read());
        let (all, has_channels) = &seen;
        let needs_cdi =
            *has_channels || all.iter().any(|one| one.is_for_claims || one.mig.is_some());
        let mut claims = ClaimInjection::default();
        if (options.injection == Injection::Auto || needs_cdi) && !all.is_empty() {
            // A toolkit's installer restarts the runtime with a new configuration. Meanwhile the last answer holds.
            runtime = runtime::ask(options).await.or(runtime);
            claims.is_possible = Some(runtime.as_ref().is_none_or(|runtime| runtime.has_cdi));
        }
        let mut injections = Injections::new();
        for vendor in Vendor::ALL {
            let own = all.iter().filter(|one| one.device.vendor == vendor);
            let (cut, whole): (Vec<_>, Vec<_>) = own.partition(|one| one.mig.is_some());
            if cut.is_empty() && whole.is_empty() {
                continue;
            }
            let methods = methods(options, vendor, runtime.as_ref());
            if vendor == Vendor::Nvidia {
                injections.extend(
                    instance_spec
                        .settle(&agent, &methods, runtime.as_ref(), &cut, &mut claims)
                        .await,
                );
            }
            let spec = specs.entry(vendor).or_default();
            injections.extend(settle(&agent, vendor, methods, &whole, spec, &mut claims).await);
        }
        let pause = if injections.values().any(Result::is_err)
            || claims.methods.values().any(Result::is_err)
            || claims.instances.problem.is_some()
        {
            timers::INJECTION_RETRY
        } else {
            timers::INJECTION_RECHECK
        };
        // In this order, since the second tells for which mode of each GPU the first holds.
        own.edit(|own| *own = injections);
        for_claims.edit(|own| *own = claims);
        let changed = agent.state.until(|state| look(state) != seen);
        _ = tokio::time::timeout(pause.get(), changed).await;
    }
}

/// Makes the CDI names resolve where they are needed, and finds the methods that work for each device.
async fn settle(
    agent: &Agent,
    vendor: Vendor,
    methods: Result<Vec<Method>, String>,
    candidates: &[&Candidate],
    spec: &mut OwnSpec,
    claims: &mut ClaimInjection,
) -> Injections {
    let backend = vendors::of(vendor);
    let prefers_cdi = methods
        .as_ref()
        .is_ok_and(|all| all.first() == Some(&Method::Cdi));
    // A node with a bare driver folder has no toolkit to write a spec.
    let mounts = methods
        .as_ref()
        .is_ok_and(|all| all.first() == Some(&Method::Mounts));
    let has_cdi = claims.is_possible == Some(true);
    let needs_name =
        |one: &Candidate| one.is_held_by_name || (one.is_for_claims && has_cdi && !mounts);
    let named: Vec<&Device> = candidates
        .iter()
        .filter(|candidate| prefers_cdi || needs_name(candidate))
        .map(|candidate| &candidate.device)
        .collect();
    let (mut names, mut is_early) = (cdi::Names::new(), false);
    if !named.is_empty() {
        names = cdi::foreign_names(&agent.options.node, backend);
        let unnamed: Vec<&Device> = named
            .iter()
            .copied()
            .filter(|device| !names.contains_key(&device.id))
            .collect();
        let written = spec.keep(agent, backend, &unnamed).await;
        // A keeper that has yet to start is no reason to settle for less.
        is_early = written.as_ref().is_err_and(anyhow::Error::is::<Absent>);
        let written = written.map_err(|error| format!("{error:#}"));
        names.extend(
            unnamed
                .iter()
                .map(|device| (device.id.clone(), written.clone())),
        );
    }
    for Candidate { device, .. } in candidates.iter().filter(|one| one.is_for_claims && has_cdi) {
        let by_name = names
            .get(&device.id)
            .cloned()
            .map(|state| state.map(|()| Method::Cdi));
        claims
            .methods
            .insert(device.id.clone(), by_name.unwrap_or(Ok(Method::Mounts)));
    }
    let choose = |device: &Device| {
        let methods = methods
            .as_ref()
            .map_err(|why| Reason::NoInjection.because(why))?;
        let problem = names.get(&device.id).and_then(|state| state.as_ref().err());
        let works = |method: &&Method| match (method, problem) {
            (_, None) => true,
            (Method::Cdi, Some(_)) => false,
            (_, Some(_)) => !is_early,
        };
        let working: Vec<Method> = methods.iter().filter(works).copied().collect();
        match problem {
            Some(problem) if working.is_empty() => {
                return Err(Reason::CdiUnresolved.because(problem));
            }
            Some(problem)
                if prefers_cdi
                    && agent.state.read().injection.get(&device.id)
                        != Some(&Ok(working.clone())) =>
            {
                tracing::warn!(
                    "{}: only pods that name the vendor's runtime class get all that they need, since CDI fails: {problem}",
                    device.id
                );
            }
            _ => {}
        }
        Ok(working)
    };
    let devices = candidates.iter().map(|candidate| &candidate.device);
    devices
        .map(|device| (device.id.clone(), choose(device)))
        .collect()
}

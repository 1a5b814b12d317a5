//! The agent as a DRA driver, under NVIDIA's two names. Until one is asked for, none of this runs.

mod allocated;
mod cdi;
mod devices;
mod grant;
pub mod lookup;
mod prepare;
pub mod rival;
mod service;
mod slices;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use tokio::time::{Instant, sleep};

use self::prepare::Turns;
use super::ledger::Driver;
use super::orders::Mode;
use super::plugin::registration::{Link, warm_up};
use super::pods::Stage;
use super::state::{Owner, State};
use super::{Agent, kubelet};
use crate::api::condition::{Cause, Reason};
use crate::api::node_devices::Vendor;
use crate::timers;
use crate::vendors::Device;

/// A driver has no entry until the agent has looked for NVIDIA's own.
pub type Drivers = BTreeMap<Driver, Standing>;

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// NVIDIA's own driver has the name. With where it was seen.
    Rival(String),
    Own {
        link: Link,
        /// Absent until they are first written.
        slices: Option<Result<(), String>>,
    },
}

impl State {
    /// Whether the cluster asks this node for the driver's devices.
    pub fn wants(&self, driver: Driver) -> bool {
        let spec = self.orders.spec_in_force();
        let any = |such: &dyn Fn(&Device) -> bool| self.hardware.devices.iter().any(such);
        match driver {
            Driver::Gpu => any(&|device| self.offer_as(device).has_claims()),
            Driver::Channel => {
                spec.is_some_and(|spec| spec.channel_claims)
                    && any(&|device| device.vendor == Vendor::Nvidia)
            }
        }
    }

    /// A pod cannot end until all its claims' drivers have answered in one go. So a driver that is there stays for any
    /// pod with a claim, and one that has prepared a claim comes back for it.
    fn needs(&self, driver: Driver) -> bool {
        let mut holdings = self.allocations.ledger.holdings().iter();
        let is_wanted = self.wants(driver) && self.cdi.is_possible != Some(false);
        let lingers = || {
            self.has_no_rival(driver)
                && self
                    .pods
                    .all
                    .values()
                    .any(|pod| pod.stage != Stage::Finished && !pod.claims.is_empty())
        };
        self.orders.mode != Mode::Leaving
            && (is_wanted || holdings.any(|held| held.is_for(driver)) || lingers())
    }

    pub fn has_no_rival(&self, driver: Driver) -> bool {
        matches!(self.drivers.get(&driver), Some(Standing::Own { .. }))
    }

    /// Whether a device that the driver offers can really be had.
    pub fn is_publishing(&self, driver: Driver) -> bool {
        matches!(
            self.drivers.get(&driver),
            Some(Standing::Own {
                link: Link::Serving,
                slices: Some(Ok(()))
            })
        )
    }

    /// What the last agent said holds until this one has looked.
    pub fn served_drivers(&self, before: &[String]) -> Vec<String> {
        let is_served = |driver: &Driver| match self.drivers.get(driver) {
            Some(standing) => matches!(standing, Standing::Own { .. }),
            None => before.iter().any(|name| name == driver.name()),
        };
        let needed = Driver::ALL.into_iter().filter(|driver| self.needs(*driver));
        needed
            .filter(is_served)
            .map(|driver| driver.name().into())
            .collect()
    }

    pub fn why_not_serving(&self, driver: Driver) -> Option<Cause> {
        let name = driver.name();
        if self.cdi.is_possible == Some(false) {
            return Some(Reason::NoCdi.because(
                "claims reach a container only through CDI: set enable_cdi in containerd, with the agent's CDI folder among its cdi_spec_dirs",
            ));
        }
        match self.drivers.get(&driver) {
            Some(Standing::Rival(place)) => Some(Reason::RivalDriver.because(format!(
                "NVIDIA's own driver serves {name} here, from {place}; Oarlock takes over once it has gone"
            ))),
            Some(Standing::Own { slices: Some(Err(why)), .. }) => Some(Reason::SlicesRefused.because(format!("{name}: {why}"))),
            Some(Standing::Own { link: Link::Down(why), .. }) => Some(Reason::NotRegistered.because(format!("{name}: {why}"))),
            None | Some(Standing::Own { link: Link::Registering, .. } | Standing::Own { slices: None, .. }) => {
                Some(Reason::Starting.because(format!("starting as the DRA driver {name}")))
            }
            Some(Standing::Own { .. }) => {
                let mut methods = self.cdi.methods.values().filter(|_| driver == Driver::Gpu);
                methods.find_map(|method| Some(Reason::CdiUnresolved.because(method.as_ref().err()?)))
            }
        }
    }
}

/// What one driver's tasks share.
struct Serving {
    agent: Arc<Agent>,
    driver: Driver,
    own: Arc<Owner<Drivers>>,
    turns: Turns,
}

/// The kubelet would go on dialling a socket that is left behind.
struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}

/// The kubelet sends a socket's escaped path as the authority of its first calls. HTTP/2 allows `%` there only before
/// an `@`.
fn socket_name(driver: Driver) -> String {
    format!("{}@oarlock.sock", driver.name())
}

pub async fn run(agent: Arc<Agent>, own: Owner<Drivers>) {
    let own = Arc::new(own);
    let each = Driver::ALL.map(async |driver| {
        agent.state.until(|state| state.needs(driver)).await;
        let serving = Arc::new(Serving {
            agent: Arc::clone(&agent),
            driver,
            own: Arc::clone(&own),
            turns: Turns::default(),
        });
        // Boxed, so that a node without DRA keeps no room for them.
        tokio::join!(
            Box::pin(serving.keep_registered()),
            Box::pin(serving.sweep()),
            Box::pin(lookup::release_admin_claims(&agent, driver)),
        );
    });
    futures::future::join_all(each).await;
}

impl Serving {
    fn set(&self, standing: Option<Standing>) {
        self.own.edit(|own| match standing {
            Some(standing) => own.insert(self.driver, standing),
            None => own.remove(&self.driver),
        });
    }

    fn edit(&self, edit: impl FnOnce(&mut Link, &mut Option<Result<(), String>>)) {
        self.own.edit(|own| {
            if let Some(Standing::Own { link, slices }) = own.get_mut(&self.driver) {
                edit(link, slices);
            }
        });
    }

    async fn keep_registered(self: &Arc<Self>) {
        let (agent, driver) = (&self.agent, self.driver);
        warm_up(agent).await;
        let mut rival_seen: Option<Instant> = None;
        // A killed agent leaves its slices. A rival would adopt them, with the annotation that marks them as ours.
        let mut may_have_slices = true;
        loop {
            if !agent.state.read().needs(driver) {
                self.set(None);
                agent.state.until(|state| state.needs(driver)).await;
            }
            if let Some(place) = rival::find(agent, driver).await {
                self.set(Some(Standing::Rival(place)));
                may_have_slices = may_have_slices && self.withdraw_slices().await.is_err();
                rival_seen = Some(Instant::now());
            }
            if rival_seen.is_some_and(|at| at.elapsed() < timers::RIVAL_LINGER.get()) {
                sleep(timers::RIVAL_POLL.get()).await;
                continue;
            }
            may_have_slices = true;
            if let Err(error) = self.serve().await {
                let link = Link::Down(format!("{error:#}"));
                self.set(Some(Standing::Own { link, slices: None }));
                sleep(timers::SOCKET_POLL.get()).await;
            }
        }
    }

    /// Returns once the driver must withdraw, or listen again.
    async fn serve(self: &Arc<Self>) -> anyhow::Result<()> {
        let (agent, driver) = (&self.agent, self.driver);
        let socket = Socket(kubelet::registry_dir(&agent.options.node).join(socket_name(driver)));
        let listener = kubelet::listen(&socket.0)?;
        self.set(Some(Standing::Own {
            link: Link::Registering,
            slices: None,
        }));
        let unanswered = async {
            sleep(timers::REGISTRATION_DEADLINE.get()).await;
            self.edit(|link, _| {
                if *link == Link::Registering {
                    *link =
                        Link::Down("the kubelet has not registered it, and may lack DRA".into());
                }
            });
            std::future::pending::<()>().await;
        };
        let rival_came = async {
            while rival::find(agent, driver).await.is_none() {
                sleep(timers::RIVAL_POLL.get()).await;
            }
        };
        tokio::select! {
            ended = service::serve(Arc::clone(self), listener) => return ended.context("the server failed"),
            () = self.publish() => {}
            () = unanswered => {}
            () = kubelet::wiped(&socket.0) => return Ok(()),
            () = rival_came => {}
            () = agent.state.until(|state| !state.needs(driver)) => {}
        }
        drop(socket);
        tracing::info!("{}: withdrawn", driver.name());
        // One try is enough: the kubelet deletes them a little later, and a rival's coming brings more tries.
        _ = self.withdraw_slices().await;
        Ok(())
    }
}

//! Sets the node up for its ComputeDomain, and holds containers back until it is.

mod daemon;
mod imex;
mod links;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::anyhow;
use tokio::time::timeout;

use self::daemon::DaemonWatch;
pub use self::imex::{Files, capability_major, channel_major};
use super::ledger::{Driver, Holding};
use super::pods::Stage;
use super::state::{Owner, Readiness, State};
use super::{Agent, allocations};
use crate::api::key::Key;
use crate::api::names::resource::CHANNEL;
use crate::api::node_devices::{FabricSpec, Peer};
use crate::timers;
use crate::vendors::{Clique, node_clique};

pub const CHANNEL_PREFIX: &str = "/dev/nvidia-caps-imex-channels/channel";
pub const CHANNEL_DEVICE: &str = "/dev/nvidia-caps-imex-channels/channel0";
pub const DAEMON: &str = "imex";

#[derive(Clone, Default, PartialEq)]
pub struct Membership {
    /// The domain that the node is set up for, which trails the spec's.
    pub fabric: Option<FabricSpec>,
    pub imex: Readiness,
    /// Why the last IMEX daemon failed, unless one has been ready since.
    pub imex_failure: Option<String>,
    pub unreachable: Vec<u32>,
    /// Absent until the node has had a daemon.
    pub restarts: Option<u64>,
}

fn domain_key(fabric: &FabricSpec) -> Key {
    Key::new(&fabric.namespace, &fabric.name)
}

/// This node among its clique's members. It is not listed while it has no address.
pub fn own_peer(fabric: &FabricSpec) -> Option<&Peer> {
    fabric.peers.iter().find(|peer| peer.index == fabric.index)
}

fn same_seat(a: &FabricSpec, b: &FabricSpec) -> bool {
    (&a.domain_uid, &a.clique_id, a.index) == (&b.domain_uid, &b.clique_id, b.index)
}

impl State {
    /// One GPU that drops out of the fabric must not take the daemon from the containers on the others.
    pub fn lost_clique(&self) -> Option<&String> {
        let current = self
            .domain
            .fabric
            .as_ref()
            .map(|fabric| &fabric.clique_id)
            .filter(|clique| !clique.is_empty());
        current
            .filter(|_| node_clique(&self.hardware.devices) == Clique::None && self.fabric_in_use())
    }

    /// What is wrong with the fabric itself, whatever the daemon says.
    fn fabric_fault(&self) -> Option<&'static str> {
        if node_clique(&self.hardware.devices) == Clique::Failed {
            return Some("a GPU of the node has failed to register with the NVLink fabric");
        }
        self.lost_clique()
            .map(|_| "the node's GPUs are no longer all in its clique")
    }

    pub fn own_clique(&self) -> Option<String> {
        match node_clique(&self.hardware.devices) {
            Clique::Member(clique) => Some(clique),
            Clique::None => Some(self.lost_clique().cloned().unwrap_or_default()),
            Clique::Pending | Clique::Failed => None,
        }
    }

    /// Whether a container has been started in the domain that the node is set up for.
    pub fn fabric_in_use(&self) -> bool {
        let Some(fabric) = &self.domain.fabric else {
            return false;
        };
        let key = domain_key(fabric);
        self.allocations
            .ledger
            .holdings()
            .iter()
            .filter(|holding| holding.resource == CHANNEL)
            .any(|holding| match &holding.domain {
                Some(domain) => *domain == fabric.domain_uid,
                None => holding.live_pod(&self.pods.all).is_some_and(|pod| {
                    pod.stage == Stage::Running && pod.domain.as_ref() == Some(&key)
                }),
            })
    }

    /// Whether a container keeps the node in a domain that it is asked to leave, or that another pod here is not in.
    pub fn fabric_is_held(&self) -> bool {
        let Some(current) = &self.domain.fabric else {
            return false;
        };
        let own = domain_key(current);
        let mut domains = self
            .pods
            .all
            .values()
            .filter(|pod| pod.stage != Stage::Finished)
            .filter_map(|pod| pod.domain.as_ref());
        let stays = self
            .assigned_fabric()
            .is_some_and(|assigned| same_seat(current, assigned));
        // Only its claim says which domain a pod is in. One that has not been let in may well be another's.
        let is_kept_waiting =
            |held: &Holding| held.is_for(Driver::Channel) && held.domain.is_none();
        let has_rival = domains.any(|domain| *domain != own)
            || self
                .allocations
                .ledger
                .holdings()
                .iter()
                .any(is_kept_waiting);
        (!stays || has_rival) && self.fabric_in_use()
    }

    /// The node is about to have news of its domain, which its status should wait for.
    pub fn is_joining(&self) -> bool {
        let due = self.due_fabric();
        due != self.domain.fabric
            || due.is_some_and(|due| !due.incomplete && self.domain.imex == Readiness::Starting)
    }

    fn assigned_fabric(&self) -> Option<&FabricSpec> {
        // An idle daemon would keep the driver open.
        if self.are_gpus_suspended() && !self.fabric_in_use() {
            return None;
        }
        let assigned = self.orders.spec_in_force()?.fabric.as_ref()?;
        self.own_clique()
            .is_none_or(|own| own == assigned.clique_id)
            .then_some(assigned)
    }

    /// What the node should be set up for now. A daemon is never stopped under a container.
    fn due_fabric(&self) -> Option<FabricSpec> {
        match (&self.domain.fabric, self.assigned_fabric()) {
            (Some(current), Some(assigned)) if same_seat(current, assigned) => Some(FabricSpec {
                slots: current.slots,
                ..assigned.clone()
            }),
            // After a move to another clique the old daemon serves no one.
            (Some(current), _)
                if self.fabric_in_use()
                    && self.own_clique().is_none_or(|own| own == current.clique_id) =>
            {
                Some(current.clone())
            }
            (_, assigned) => assigned.cloned(),
        }
    }

    /// The domain's UID when the holder of these channel IDs may start, or else what it waits for.
    fn admission(&self, ids: &BTreeSet<String>) -> Result<String, String> {
        let holders = self
            .allocations
            .ledger
            .holdings()
            .iter()
            .filter(|holding| holding.resource == CHANNEL && holding.ids == *ids);
        let domains: Vec<_> = holders
            .map(|holding| {
                holding
                    .live_pod(&self.pods.all)
                    .and_then(|pod| pod.domain.as_ref())
            })
            .collect();
        let unanimous = domains
            .first()
            .copied()
            .flatten()
            .filter(|first| domains.iter().all(|other| *other == Some(first)));
        let domain = unanimous.ok_or("the pod that holds this channel is not known yet")?;
        self.admission_to(domain)
    }

    /// The domain's UID when a container may start in it, or else what that waits for.
    pub fn admission_to(&self, domain: &Key) -> Result<String, String> {
        let is_its = |fabric: &&FabricSpec| domain_key(fabric) == *domain;
        let due = self.due_fabric();
        let Some(fabric) = self
            .domain
            .fabric
            .as_ref()
            .filter(is_its)
            .filter(|fabric| due.as_ref().is_some_and(|due| same_seat(due, fabric)))
        else {
            return Err(
                match self.domain.fabric.as_ref().filter(|fabric| !is_its(fabric)) {
                    Some(_) => format!(
                        "this node belongs to another ComputeDomain, so it cannot join {domain} yet"
                    ),
                    None => format!(
                        "this node has not joined ComputeDomain {domain}: check that it exists, and see its conditions"
                    ),
                },
            );
        };
        match &self.domain.imex {
            Readiness::Failing(why) => Err(format!(
                "this node's IMEX daemon for ComputeDomain {domain} is failing: {why}"
            )),
            Readiness::Starting if fabric.incomplete => Err(format!(
                "ComputeDomain {domain} is waiting for numNodes nodes to join"
            )),
            Readiness::Starting => Err(format!(
                "this node's IMEX daemon for ComputeDomain {domain} is starting"
            )),
            Readiness::Ready if fabric.hold => Err(format!(
                "ComputeDomain {domain} is waiting for numNodes nodes to be ready"
            )),
            Readiness::Ready => Ok(fabric.domain_uid.clone()),
        }
    }
}

/// Lets a container with these channel IDs start.
pub async fn admit(agent: &Agent, ids: &BTreeSet<String>) -> anyhow::Result<()> {
    // The kubelet's own record of the holder counts, not the guess made during Allocate.
    allocations::sync(agent).await?;
    _ = timeout(
        timers::CHANNEL_ADMIT_DEADLINE.get(),
        agent.state.until(|state| state.admission(ids).is_ok()),
    )
    .await;
    let admitted = agent.bookkeeper.change(|state, ledger| {
        state
            .admission(ids)
            .map(|domain| ledger.join_domain(ids, &domain))
    });
    agent.save_or_warn();
    admitted.map_err(|why| anyhow!(why))
}

pub async fn run(agent: Arc<Agent>, own: Owner<Membership>) {
    let record_lost = !agent.state.read().audit.losses.is_empty();
    agent
        .state
        .until(|state| {
            state.hardware.discovered && state.orders.spec.is_some() && state.allocations.synced
        })
        .await;
    // With no record of a daemon, only the pods can show that one is in use.
    if record_lost {
        agent.state.until(|state| state.pods.synced).await;
    }
    let files = Files::new(&agent.options.node.host.state_dir);
    let mut daemon = DaemonWatch::new(&own);
    // A daemon that is running with no record is kept for the assigned domain, and otherwise stopped.
    own.update(|state, own| {
        own.fabric = own
            .fabric
            .take()
            .or_else(|| state.assigned_fabric().filter(|_| record_lost).cloned());
    });
    let mut stray = agent.state.read().domain.fabric.is_none();
    loop {
        // In one step with the decision, so that no container is admitted to a daemon that is about to stop.
        let (leaving, due) = own.update(|state, own| {
            let due = state.due_fabric();
            let leaving = state
                .domain
                .fabric
                .as_ref()
                .is_some_and(|current| due.as_ref().is_none_or(|due| !same_seat(current, due)));
            let relisted = state
                .domain
                .fabric
                .as_ref()
                .zip(due.as_ref())
                .is_some_and(|(current, due)| imex::needs_restart(current, due));
            if leaving || relisted {
                own.imex = Readiness::Starting;
                own.unreachable.clear();
            }
            (leaving, due)
        });
        if leaving || stray {
            if let Err(error) = agent.keeper.stop(DAEMON).await {
                own.edit(|own| own.imex = Readiness::Failing(format!("cannot stop it: {error:#}")));
                tokio::time::sleep(timers::IMEX_POLL.get()).await;
                continue;
            }
            files.remove();
            stray = false;
            daemon = DaemonWatch::new(&own);
        }
        own.edit(|own| own.fabric.clone_from(&due));
        agent.save_or_warn();
        let changed = || agent.state.until(|state| state.due_fabric() != due);
        let Some(fabric) = &due else {
            changed().await;
            continue;
        };
        loop {
            let health = if fabric.clique_id.is_empty() {
                Readiness::Ready
            } else {
                daemon
                    .tend(&agent, &files, fabric)
                    .await
                    .unwrap_or_else(|error| Readiness::Failing(format!("{error:#}")))
            };
            let health = agent
                .state
                .read()
                .fabric_fault()
                .map_or(health, |why| Readiness::Failing(why.into()));
            let pause = if health == Readiness::Starting && !fabric.incomplete {
                timers::IMEX_START_POLL.get()
            } else {
                timers::IMEX_POLL.get()
            };
            own.edit(|own| {
                match &health {
                    Readiness::Starting => {}
                    Readiness::Ready => own.imex_failure = None,
                    Readiness::Failing(why) => own.imex_failure = Some(why.clone()),
                }
                own.imex = health;
            });
            if timeout(pause, changed()).await.is_ok() {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::ledger::Holder;
    use crate::agent::pods::LocalPod;
    use crate::api::node_devices::NodeDevicesSpec;

    fn domain(namespace: &str, uid: &str) -> FabricSpec {
        FabricSpec {
            namespace: namespace.into(),
            name: "d".into(),
            domain_uid: uid.into(),
            ..FabricSpec::default()
        }
    }

    /// A node that is ready for `ours/d`, with one channel held by a pod of `namespace` that names `d`.
    fn node(namespace: &str) -> (State, BTreeSet<String>) {
        let spec = Some(NodeDevicesSpec {
            fabric: Some(domain("ours", "1")),
            ..NodeDevicesSpec::default()
        });
        let mut state = State::default();
        state.orders.spec = spec;
        state.domain.fabric = Some(domain("ours", "1"));
        state.domain.imex = Readiness::Ready;
        let (pod, ids) = (
            Key::new(namespace, "p"),
            BTreeSet::from(["channel-0".to_owned()]),
        );
        state.pods.all.insert(
            pod.clone(),
            LocalPod {
                domain: Some(Key::new(namespace, "d")),
                ..LocalPod::default()
            },
        );
        let holder = Some(Holder {
            pod,
            uid: None,
            container: "c".into(),
        });
        state.allocations.ledger.record(Holding {
            resource: CHANNEL.into(),
            ids: ids.clone(),
            holder,
            ..Holding::default()
        });
        (state, ids)
    }

    #[test]
    fn a_channel_goes_only_to_a_known_pod_of_the_domains_namespace() {
        let (mut state, ids) = node("ours");
        assert_eq!(state.admission(&ids), Ok("1".into()));
        state.pods.all.clear();
        assert!(state.admission(&ids).unwrap_err().contains("not known"));
        assert!(
            node("theirs")
                .0
                .admission(&ids)
                .unwrap_err()
                .contains("another ComputeDomain")
        );
    }

    #[test]
    fn the_daemon_stays_while_a_container_of_its_domain_runs() {
        let (mut state, ids) = node("ours");
        state.orders.spec.as_mut().unwrap().fabric = Some(domain("next", "2"));
        assert_eq!(state.due_fabric(), Some(domain("next", "2")));
        state.allocations.ledger.join_domain(&ids, "1");
        assert_eq!(state.due_fabric(), Some(domain("ours", "1")));
    }
}

//! The device plugin service of one resource.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::api::key::Key;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::{Request, Response, Status};

use super::pod_resources;
use super::proto::plugin::device_plugin_server::DevicePlugin;
use super::proto::plugin::{
    AllocateReply, Empty, IdList, IdLists, NumaNode, Options, PreferredRequest, Topology, Unit,
    UnitList,
};
use crate::agent::allocate::Wish;
use crate::agent::ledger::{Holder, Holding};
use crate::agent::{Agent, fabric, inject, offers, sharing};
use crate::api::names::resource;

/// The kubelet admits no other pod while it waits for an answer.
const IDENTIFY_DEADLINE: Duration = Duration::from_secs(2);
/// While the kubelet lists a pod that the watch has not brought yet.
const WATCH_PATIENCE: Duration = Duration::from_secs(8);
const IDENTIFY_RETRY: Duration = Duration::from_millis(25);

/// One registration's life, shared between its service and whoever registered it.
#[derive(Default)]
pub struct Session {
    pub streams: usize,
    pub ended: bool,
}

pub struct Plugin {
    pub agent: Arc<Agent>,
    pub resource: String,
    pub options: Options,
    pub session: watch::Sender<Session>,
}

struct OpenStream(watch::Sender<Session>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|session| session.streams -= 1);
    }
}

type Reply<T> = Result<Response<T>, Status>;

impl Plugin {
    /// The kubelet's watch can be ahead of the agent's, so this may have to wait for the pod.
    async fn identify(&self, size: usize) -> Option<Holder> {
        let began = Instant::now();
        loop {
            let mut deadline = IDENTIFY_DEADLINE;
            if let Ok(listing) = &pod_resources::sync(&self.agent).await {
                let state = self.agent.state.borrow();
                if let Some(holder) =
                    state
                        .ledger
                        .admitting(listing, &state.pods, &self.resource, size)
                {
                    return Some(holder);
                }
                let has_devices = |key: &Key| {
                    listing.holdings.iter().any(|held| {
                        held.holder
                            .as_ref()
                            .is_some_and(|holder| holder.pod == *key)
                    })
                };
                if state.pods_synced
                    && listing
                        .pods
                        .iter()
                        .any(|key| !state.pods.contains_key(key) && !has_devices(key))
                {
                    deadline = WATCH_PATIENCE;
                }
            }
            if began.elapsed() >= deadline {
                return None;
            }
            sleep(IDENTIFY_RETRY).await;
        }
    }

    fn refuse(&self, why: impl Into<String>) -> Status {
        let why = why.into();
        tracing::warn!("{}: {why}", self.resource);
        Status::failed_precondition(why)
    }
}

fn encode(units: &[offers::Unit]) -> UnitList {
    let unit = |unit: &offers::Unit| Unit {
        id: unit.id.clone(),
        health: if unit.healthy { "Healthy" } else { "Unhealthy" }.into(),
        topology: unit.numa.map(|id| Topology {
            nodes: vec![NumaNode { id: id.into() }],
        }),
    };
    UnitList {
        units: units.iter().map(unit).collect(),
    }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<UnitList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Reply<Options> {
        Ok(Response::new(self.options))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Reply<Self::ListAndWatchStream> {
        self.session.send_modify(|session| session.streams += 1);
        let start = (
            Arc::clone(&self.agent),
            self.resource.clone(),
            None,
            OpenStream(self.session.clone()),
        );
        let lists = futures::stream::unfold(start, async |(agent, resource, sent, open)| {
            let news = agent.next(|state| {
                Some(state.units(&resource))
                    .filter(|units| !state.is_contested(&resource) && sent.as_ref() != Some(units))
            });
            let units = news.await;
            Some((Ok(encode(&units)), (agent, resource, Some(units), open)))
        });
        let mut session = self.session.subscribe();
        Ok(Response::new(
            lists
                .take_until(async move { _ = session.wait_for(|session| session.ended).await })
                .boxed(),
        ))
    }

    async fn get_preferred_allocation(&self, request: Request<PreferredRequest>) -> Reply<IdLists> {
        let mut containers = Vec::new();
        for wish in request.into_inner().containers {
            let size = usize::try_from(wish.size).ok().filter(|size| *size > 0);
            let size = size.ok_or_else(|| {
                self.refuse(format!(
                    "a request needs a size of at least 1, not {}",
                    wish.size
                ))
            })?;
            let shared = wish
                .available
                .first()
                .is_some_and(|id| crate::agent::ledger::device_of(id) != id);
            let on_demand = wish
                .available
                .iter()
                .any(|id| self.agent.state.borrow().is_on_demand(id));
            let holder = if shared || on_demand {
                self.identify(size).await
            } else {
                None
            };
            let wish = Wish {
                resource: &self.resource,
                available: &wish.available,
                must: &wish.must_include,
                size,
            };
            containers.push(IdList {
                ids: self.agent.state.borrow().prefer(&wish, holder.as_ref()),
            });
        }
        Ok(Response::new(IdLists { containers }))
    }

    async fn allocate(&self, request: Request<IdLists>) -> Reply<AllocateReply> {
        let mut containers = Vec::new();
        for IdList { ids } in request.into_inner().containers {
            self.agent
                .state
                .borrow()
                .grant(&self.resource, &ids)
                .map_err(|why| self.refuse(why))?;
            let holder = self.identify(ids.len()).await;
            // Checked again and recorded in one step, so that no change to the GPU can begin in between.
            let reply = self.agent.update(|state| {
                if let Some(mistake) = holder
                    .as_ref()
                    .and_then(|holder| state.pods.get(&holder.pod)?.mistake.clone())
                {
                    return Err(mistake);
                }
                let reply = inject::reply(
                    &state.grant(&self.resource, &ids)?,
                    &self.agent.options.node,
                );
                let (resource, cdi) = (self.resource.clone(), !reply.cdi_devices.is_empty());
                state.ledger.record(Holding {
                    resource,
                    ids: ids.into_iter().collect(),
                    holder,
                    cdi,
                    ..Holding::default()
                });
                Ok::<_, String>(reply)
            });
            containers.push(reply.map_err(|why| self.refuse(why))?);
            // Failing the pod for good over a full disk would be worse than a record that a crash could lose.
            self.agent.save_or_warn();
            self.agent.ledger_due.notify_one();
        }
        Ok(Response::new(AllocateReply { containers }))
    }

    async fn pre_start_container(&self, request: Request<IdList>) -> Reply<Empty> {
        let ids: BTreeSet<String> = request.into_inner().ids.into_iter().collect();
        let ready = match self.resource.as_str() {
            resource::CHANNEL => fabric::admit(&self.agent, &ids).await,
            _ => sharing::admit(&self.agent, &ids).await,
        };
        ready
            .map(|()| Response::new(Empty {}))
            .map_err(|error| self.refuse(format!("{error:#}")))
    }
}

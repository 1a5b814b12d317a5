//! The device plugin service of one resource.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::{Request, Response, Status};

use crate::agent::allocate::{AllocationRequest, Grant};

use crate::agent::injection::reply;
use crate::agent::kubelet::proto::plugin::device_plugin_server::DevicePlugin;
use crate::agent::kubelet::proto::plugin::{
    AllocateRequest, AllocateResponse, ContainerAllocateResponse,
    ContainerPreferredAllocationRequest, ContainerPreferredAllocationResponse, Device,
    DevicePluginOptions, Empty, ListAndWatchResponse, NumaNode, PreStartContainerRequest,
    PreStartContainerResponse, PreferredAllocationRequest, PreferredAllocationResponse,
    TopologyInfo,
};
use crate::agent::ledger::{Holder, Holding, Listing, device_of};
use crate::agent::{Agent, allocations, dra, fabric, mig, offers, sharing, taken};
use crate::api::key::Key;
use crate::api::names::resource;
use crate::model::list_of;
use crate::timers;

/// One registration's life, shared between its service and whoever registered it.
#[derive(Default)]
pub struct Session {
    pub streams: usize,
    pub ended: bool,
}

pub struct Plugin {
    pub agent: Arc<Agent>,
    pub resource: String,
    pub options: DevicePluginOptions,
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
    /// The kubelet's watch can be ahead of the agent's, so this may have to wait for the pod. It also returns the
    /// kubelet's last answer, which is empty if there was none.
    async fn identify(&self, size: usize) -> (Option<Holder>, Listing) {
        let (began, mut listing) = (Instant::now(), Listing::default());
        loop {
            let mut deadline = timers::IDENTIFY_DEADLINE.get();
            if let Ok(answer) = allocations::sync(&self.agent).await {
                listing = answer;
                let state = self.agent.state.read();
                if let Some(holder) = state.allocations.ledger.admitting(
                    &listing,
                    &state.pods.all,
                    &self.resource,
                    size,
                ) {
                    return (Some(holder), listing);
                }
                let has_devices = |key: &Key| {
                    listing.holdings.iter().any(|held| {
                        held.holder
                            .as_ref()
                            .is_some_and(|holder| holder.pod == *key)
                    })
                };
                if state.pods.synced
                    && listing
                        .pods
                        .iter()
                        .any(|key| !state.pods.all.contains_key(key) && !has_devices(key))
                {
                    deadline = timers::POD_WATCH_PATIENCE.get();
                }
            }
            if began.elapsed() >= deadline {
                return (None, listing);
            }
            sleep(timers::IDENTIFY_RETRY.get()).await;
        }
    }

    async fn prefer(
        &self,
        container: &ContainerPreferredAllocationRequest,
    ) -> Result<Vec<String>, Status> {
        let asked = container.allocation_size;
        let Ok(size @ 1..) = usize::try_from(asked) else {
            return Err(self.refuse(format!("a request needs a size of at least 1, not {asked}")));
        };
        let (available, must_include) = (
            &self.own_ids(&container.available_device_ids),
            &self.own_ids(&container.must_include_device_ids),
        );
        let shared = available.first().is_some_and(|id| device_of(id) != id);
        let is_noted = available
            .iter()
            .any(|id| self.agent.state.read().has_other_uses(id));
        let seems_held = |id: &String| {
            let state = self.agent.state.read();
            state.allocations.ledger.is_held(id)
        };
        let is_in_doubt = self.resource != resource::CHANNEL && available.iter().any(seems_held);
        let (holder, listing) = if shared || is_noted || is_in_doubt {
            self.identify(size).await
        } else {
            (None, Listing::default())
        };

        let claimed = dra::lookup::allocated_gpus(&self.agent).await;

        let state = self.agent.state.read();
        let held = taken::ids(
            &state.allocations.ledger,
            &listing,
            &state.pods.all,
            &self.resource,
        );
        let mut offered_twice = available.clone();
        offered_twice.retain(|id| held.contains(id) && !must_include.contains(id));
        if !offered_twice.is_empty() {
            tracing::warn!(
                "{}: the kubelet takes IDs for free that are held: {}",
                self.resource,
                list_of(&offered_twice)
            );
        }
        let mut avoided = offered_twice;
        let is_claimed =
            |id: &&String| claimed.contains(device_of(id)) && !must_include.contains(id);
        avoided.extend(available.iter().filter(is_claimed).cloned());
        let wanted = AllocationRequest {
            resource: &self.resource,
            available,
            must_include,
            size,
        };
        let ids = state.prefer_unheld(&wanted, holder.as_ref(), &avoided);
        Ok(ids.iter().map(|id| mig::listed_id(id).into()).collect())
    }

    fn own_ids(&self, listed: &[String]) -> Vec<String> {
        let state = self.agent.state.read();
        listed.iter().map(|id| state.own_id(id)).collect()
    }

    async fn allocate_container(
        &self,
        ids: Vec<String>,
    ) -> Result<ContainerAllocateResponse, String> {
        self.agent.state.read().grant(&self.resource, &ids)?;
        let (holder, listing) = self.identify(ids.len()).await;
        let response = self.agent.bookkeeper.record(|state| {
            let pod = holder
                .as_ref()
                .and_then(|holder| state.pods.all.get(&holder.pod));
            if let Some(mistake) = pod.and_then(|pod| pod.mistake.clone()) {
                return Err(mistake);
            }
            taken::check(&listing, &state.pods.all, &self.resource, &ids)?;
            let grant = state.grant(&self.resource, &ids)?;
            let class = pod.and_then(|pod| pod.runtime_class.as_deref());
            let response = reply::to(&grant, class, &state.injection, &self.agent.options.node);
            let cdi = !response.cdi_devices.is_empty();
            let instances = match &grant {
                Grant::Instances(given) if !cdi => given
                    .iter()
                    .filter_map(|own| Some(own.device.as_ref()?.uuid.clone()))
                    .collect(),
                _ => Vec::new(),
            };
            let holding = Holding {
                resource: self.resource.clone(),
                ids: ids.into_iter().collect(),
                holder,
                cdi,
                instances,
                ..Holding::default()
            };
            Ok((holding, response))
        })?;
        // Failing the pod for good over a full disk would be worse than a record that a crash could lose.
        self.agent.save_or_warn();
        self.agent.bookkeeper.recheck();
        Ok(response)
    }

    fn refuse(&self, why: impl Into<String>) -> Status {
        let why = why.into();
        tracing::warn!("{}: {why}", self.resource);
        Status::failed_precondition(why)
    }
}

fn encode(units: &[offers::Unit]) -> ListAndWatchResponse {
    let device = |unit: &offers::Unit| Device {
        id: unit.id.clone(),
        health: if unit.healthy { "Healthy" } else { "Unhealthy" }.into(),
        topology: unit.numa.map(|id| TopologyInfo {
            nodes: vec![NumaNode { id: id.into() }],
        }),
    };
    ListAndWatchResponse {
        devices: units.iter().map(device).collect(),
    }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Reply<DevicePluginOptions> {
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
            let news = agent.state.next(|state| {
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

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Reply<PreferredAllocationResponse> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let device_ids = self.prefer(&container).await?;
            container_responses.push(ContainerPreferredAllocationResponse { device_ids });
        }
        Ok(Response::new(PreferredAllocationResponse {
            container_responses,
        }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Reply<AllocateResponse> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let response = self
                .allocate_container(self.own_ids(&container.devices_ids))
                .await;
            container_responses.push(response.map_err(|why| self.refuse(why))?);
        }
        Ok(Response::new(AllocateResponse {
            container_responses,
        }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Reply<PreStartContainerResponse> {
        let ids: BTreeSet<String> = self
            .own_ids(&request.into_inner().devices_ids)
            .into_iter()
            .collect();
        let ready = match self.resource.as_str() {
            resource::CHANNEL => fabric::admit(&self.agent, &ids).await,
            _ => sharing::admit(&self.agent, &ids).await,
        };
        ready
            .map(|()| Response::new(PreStartContainerResponse {}))
            .map_err(|error| self.refuse(format!("{error:#}")))
    }
}

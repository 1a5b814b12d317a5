//! Who holds which units. The kubelet's list is the authority, but it leaves out init containers and is
//! empty for a moment after a restart, so the ledger is a stored record that the list corrects.

mod claims;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::claims::{ClaimId, ClaimUse, Driver, Setup};
use super::pods::{LocalPod, Pods, Stage};
use crate::api::key::Key;
use crate::api::names::resource::CHANNEL;
use crate::model::dra::own_gpus::DeviceName;
use crate::model::requests::DeviceRequest;

/// How long the kubelet, the API server and the agent may take to agree about a pod.
const GRACE_SECONDS: i64 = 10;

/// A share's ID. It has the form of NVIDIA's plugin, so the kubelet counts both plugins' pods together.
pub fn unit_id(gpu: &str, unit: u32) -> String {
    format!("{gpu}::{unit}")
}

/// The device that an ID is, or is a unit of.
pub fn device_of(id: &str) -> &str {
    id.split_once("::").map_or(id, |(device, _)| device)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pod: Key,
    pub uid: Option<String>,
    pub container: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Holding {
    pub resource: String,
    pub ids: BTreeSet<String>,
    pub holder: Option<Holder>,
    /// The reply named CDI devices, which must resolve for as long as the container can restart.
    pub cdi: bool,
    /// The UUIDs of the MIG instances in a reply that had no CDI names. It leads to no instance that is cut later.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<String>,
    /// The UID of the domain that a container with a channel was started in.
    pub domain: Option<String>,
    /// Since when, in Unix seconds, no pod in the API has accounted for it.
    pub unexplained_since: Option<i64>,
    /// Set when a resource claim has the IDs. There is no `holder` then, since any number of pods may name the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<Box<ClaimUse>>,
}

/// What the kubelet says that it runs.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub pods: BTreeSet<Key>,
    pub holdings: Vec<Holding>,
    /// The GPUs and shares of each prepared claim.
    pub claimed: Vec<(Key, DeviceName)>,
    /// The prepared claims on channels.
    pub channel_claims: Vec<Key>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger(Vec<Holding>);

impl Holding {
    pub fn units_on(&self, device: &str) -> usize {
        self.ids.iter().filter(|id| device_of(id) == device).count()
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.resource == other.resource && !self.ids.is_disjoint(&other.ids)
    }

    fn pod(&self) -> Option<&Key> {
        self.holder.as_ref().map(|holder| &holder.pod)
    }

    fn same_container(&self, other: &Self) -> bool {
        let both = self.holder.as_ref().zip(other.holder.as_ref());
        self.resource == other.resource
            && both.is_some_and(|(a, b)| a.pod == b.pod && a.container == b.container)
    }

    /// Its pod, unless that has finished or been replaced.
    pub fn live_pod<'a>(&self, pods: &'a Pods) -> Option<&'a LocalPod> {
        let holder = self.holder.as_ref()?;
        pods.get(&holder.pod).filter(|pod| {
            pod.stage != Stage::Finished && holder.uid.as_ref().is_none_or(|uid| *uid == pod.uid)
        })
    }

    pub fn is_overdue(&self, now: i64) -> bool {
        self.unexplained_since
            .is_some_and(|since| now.saturating_sub(since) >= GRACE_SECONDS)
    }
}

impl Ledger {
    pub fn holdings(&self) -> &[Holding] {
        &self.0
    }

    pub fn on<'a>(&'a self, device: &'a str) -> impl Iterator<Item = &'a Holding> + Clone {
        self.0
            .iter()
            .filter(move |holding| holding.units_on(device) > 0)
    }

    pub fn is_held(&self, device: &str) -> bool {
        self.on(device).next().is_some()
    }

    /// Records an Allocate call. The kubelet gives out only free IDs, so other pods that had them are gone.
    pub fn record(&mut self, new: Holding) {
        let superseded = |old: &Holding| {
            old.overlaps(&new) && old.pod().zip(new.pod()).is_some_and(|(a, b)| a != b)
        };
        self.0
            .retain(|old| !old.same_container(&new) && !superseded(old));
        self.0.push(new);
    }

    /// Notes the domain that the holder of these channel IDs starts in.
    pub fn join_domain(&mut self, ids: &BTreeSet<String>, domain: &str) {
        let holdings = self
            .0
            .iter_mut()
            .filter(|holding| holding.resource == CHANNEL && holding.ids == *ids);
        holdings.for_each(|holding| holding.domain = Some(domain.into()));
    }

    /// A pod's requests on a resource that hold nothing yet, in the kubelet's order.
    pub fn open_requests<'a>(
        &self,
        key: &Key,
        pod: &'a LocalPod,
        resource: &str,
    ) -> Vec<&'a DeviceRequest> {
        let is_held = |request: &DeviceRequest| {
            let mut holders = self
                .0
                .iter()
                .filter(|holding| holding.resource == resource)
                .filter_map(|holding| holding.holder.as_ref());
            holders.any(|h| {
                h.pod == *key
                    && h.container == request.container
                    && h.uid.as_ref().is_none_or(|uid| *uid == pod.uid)
            })
        };
        pod.requests
            .iter()
            .filter(|request| request.resource == resource && !is_held(request))
            .collect()
    }

    /// The container that the kubelet is admitting now. No call names it, but the kubelet admits one
    /// pod at a time and lists that pod already.
    pub fn admitting(
        &self,
        listing: &Listing,
        pods: &Pods,
        resource: &str,
        size: usize,
    ) -> Option<Holder> {
        only(
            pods.iter()
                .filter(|(key, pod)| pod.stage == Stage::Bound && listing.pods.contains(key))
                .filter_map(|(key, pod)| {
                    let next = self
                        .open_requests(key, pod, resource)
                        .into_iter()
                        .next()
                        .filter(|request| request.units == size as u64)?;
                    Some(Holder {
                        pod: key.clone(),
                        uid: Some(pod.uid.clone()),
                        container: next.container.clone(),
                    })
                }),
        )
    }

    /// Brings the ledger in line with the kubelet and the API. `pods` is absent until the API has answered.
    /// A holding ends only when neither of the two vouches for it.
    pub fn reconcile(&mut self, listing: &Listing, pods: Option<&Pods>, now: i64) {
        let pod_of = |holding: &Holding| pods?.get(holding.pod()?);
        let (claims, mut earlier): (Vec<_>, Vec<_>) = std::mem::take(&mut self.0)
            .into_iter()
            .partition(|old| old.claim.is_some());
        // Kubelets before 1.34 go on listing a finished pod.
        for listed in listing
            .holdings
            .iter()
            .filter(|listed| pod_of(listed).is_none_or(|pod| pod.stage != Stage::Finished))
        {
            let same = |old: &Holding| {
                old.same_container(listed)
                    || (old.holder.is_none() && old.overlaps(listed) && old.ids == listed.ids)
            };
            let known = earlier
                .extract_if(.., |old| same(old))
                .filter(|old| old.ids == listed.ids)
                .last();
            // A pod that was made again under its name does not inherit what it never asked for.
            let asks = |pod: &&LocalPod| {
                pod.requests.iter().any(|request| {
                    request.resource == listed.resource && request.units == listed.ids.len() as u64
                })
            };
            let uid = pod_of(listed)
                .filter(|pod| known.is_none() || asks(pod))
                .map(|pod| pod.uid.clone())
                .or_else(|| known.as_ref()?.holder.as_ref()?.uid.clone());
            let holder = listed.holder.clone().map(|holder| Holder { uid, ..holder });
            self.0.push(Holding {
                holder,
                ..known.unwrap_or_else(|| listed.clone())
            });
        }
        let listed = self.0.len();
        let (named, unnamed): (Vec<_>, Vec<_>) =
            earlier.into_iter().partition(|old| old.holder.is_some());
        for old in named {
            let taken = self.0[..listed]
                .iter()
                .any(|new| new.overlaps(&old) && new.pod() != old.pod() && pod_of(new).is_some());
            let admitted = pod_of(&old).is_none_or(|pod| pod.stage != Stage::Bound);
            if pods.is_none_or(|pods| old.live_pod(pods).is_some()) && !(taken && admitted) {
                self.0.push(old);
            }
        }
        for mut old in unnamed {
            let suspects = pods.map(|pods| {
                self.unrecorded_init_containers(pods, |request| {
                    request.resource == old.resource && request.units == old.ids.len() as u64
                })
            });
            old.holder = suspects
                .clone()
                .and_then(|suspects| only(suspects.into_iter()));
            if !old.is_overdue(now) || suspects.is_none_or(|suspects| !suspects.is_empty()) {
                self.0.push(old);
            }
        }
        self.0.extend(claims);
        // A claim's wait is long, and a restart does not begin it again.
        for holding in self
            .0
            .iter_mut()
            .filter(|own| own.claim.is_none() || pods.is_some())
        {
            let explained = pods.is_none_or(|pods| {
                holding.live_pod(pods).is_some() || !holding.users(pods).is_empty()
            });
            holding.unexplained_since = holding
                .unexplained_since
                .or(Some(now))
                .filter(|_| !explained);
        }
        self.0.sort_by(|a, b| {
            (&a.resource, &a.ids, a.holder.as_ref().map(|h| &h.container)).cmp(&(
                &b.resource,
                &b.ids,
                b.holder.as_ref().map(|h| &h.container),
            ))
        });
    }

    /// Init containers of admitted pods that have such a request, and hold nothing for it here.
    pub fn unrecorded_init_containers(
        &self,
        pods: &Pods,
        such: impl Fn(&DeviceRequest) -> bool,
    ) -> Vec<Holder> {
        let admitted = pods
            .iter()
            .filter(|(_, pod)| matches!(pod.stage, Stage::Admitted | Stage::Running));
        let mut holders = Vec::new();
        for (key, pod) in admitted {
            for request in &pod.requests {
                if request.init
                    && such(request)
                    && self
                        .open_requests(key, pod, &request.resource)
                        .contains(&request)
                {
                    holders.push(Holder {
                        pod: key.clone(),
                        uid: Some(pod.uid.clone()),
                        container: request.container.clone(),
                    });
                }
            }
        }
        holders
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests;

//! Registers DRA drivers, has them prepare each pod's claims, and reads their CDI specs as a runtime would.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;
use tonic::transport::{Channel, Endpoint};

use super::proto::dra::dra_plugin_client::DraPluginClient;
use super::proto::dra::{
    Claim, Device, NodePrepareResourcesRequest, NodeUnprepareResourcesRequest,
};
use super::proto::registry::registration_client::RegistrationClient;
use super::proto::registry::{InfoRequest, RegistrationStatus};
use super::proto::{
    CdiDevice, ClaimResource, ContainerAllocateResponse, ContainerResources, DeviceSpec,
    DynamicResource, Mount,
};
use super::services::{dial, dial_as};
use super::{Allocation, Kubelet, lock};
use crate::rig::kube::{items, text};

#[derive(Default)]
pub struct Claims {
    drivers: Mutex<BTreeMap<String, DraPluginClient<Channel>>>,
    /// By the claim's UID and the driver's name. It outlasts a restart, as the real one's checkpoint does.
    known: Mutex<BTreeMap<(String, String), Known>>,
}

#[derive(Default)]
struct Known {
    claim: Claim,
    /// Each with its UID.
    pods: BTreeSet<(String, String)>,
    devices: Vec<Device>,
}

/// Each claim's name, with what each container takes of it: one request, or with an empty name all.
fn claims_of(pod: &Pod) -> Vec<(String, Vec<(String, String)>)> {
    let pod = json!(pod);
    let mut claims = Vec::new();
    for entry in items(&pod["spec"]["resourceClaims"]) {
        let mut statuses = items(&pod["status"]["resourceClaimStatuses"]).iter();
        let made = statuses
            .find(|own| own["name"] == entry["name"])
            .unwrap_or(entry);
        let takers = items(&pod["spec"]["containers"])
            .iter()
            .flat_map(|container| {
                let taken = items(&container["resources"]["claims"])
                    .iter()
                    .filter(|own| own["name"] == entry["name"]);
                taken.map(|own| {
                    (
                        text(&container["name"]).into(),
                        text(&own["request"]).into(),
                    )
                })
            });
        claims.push((text(&made["resourceClaimName"]).into(), takers.collect()));
    }
    let extended = &pod["status"]["extendedResourceClaimStatus"];
    if let Some(name) = extended["resourceClaimName"].as_str() {
        let takers = items(&extended["requestMappings"]).iter();
        claims.push((
            name.into(),
            takers
                .map(|own| {
                    (
                        text(&own["containerName"]).into(),
                        text(&own["requestName"]).into(),
                    )
                })
                .collect(),
        ));
    }
    claims
}

pub fn has_any(pod: &Pod) -> bool {
    !claims_of(pod).is_empty()
}

/// Whether the scheduler has made a claim for this request.
pub fn stands_for(pod: &Pod, container: &str, resource: &str) -> bool {
    let claim = pod
        .status
        .as_ref()
        .and_then(|own| own.extended_resource_claim_status.as_ref());
    let mut mappings = claim.into_iter().flat_map(|own| &own.request_mappings);
    mappings.any(|own| own.container_name == container && own.resource_name == resource)
}

impl Kubelet {
    /// One life of the kubelet's. Like the real one, it begins by deleting its drivers' slices.
    pub(super) async fn register_drivers(self: Arc<Self>) {
        if !std::mem::take(&mut *lock(&self.claims.drivers)).is_empty() {
            let own = ListParams::default().fields(&format!("spec.nodeName={}", self.name));
            _ = Api::<ResourceSlice>::all(self.client.clone())
                .delete_collection(&DeleteParams::default(), &own)
                .await;
        }
        let mut seen = BTreeMap::new();
        loop {
            for entry in std::fs::read_dir(self.registry())
                .into_iter()
                .flatten()
                .flatten()
            {
                let made = entry
                    .metadata()
                    .ok()
                    .map(|own| (own.ino(), own.ctime(), own.ctime_nsec()));
                if seen.get(&entry.path()) != Some(&made)
                    && self.register_driver(&entry.path()).await.is_ok()
                {
                    seen.insert(entry.path(), made);
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn register_driver(&self, socket: &Path) -> Result<()> {
        // Go's gRPC sends the socket's escaped path as the authority of these two calls.
        let authority = socket.display().to_string().replace('/', "%2F");
        let endpoint =
            Endpoint::from_shared(format!("http://{authority}"))?.timeout(Duration::from_secs(1));
        let mut registration = RegistrationClient::new(dial_as(&endpoint, socket.into()));
        let info = registration.get_info(InfoRequest {}).await?.into_inner();
        ensure!(
            info.r#type == "DRAPlugin"
                && info
                    .supported_versions
                    .iter()
                    .any(|own| own == "v1.DRAPlugin")
        );
        lock(&self.claims.drivers).insert(info.name, DraPluginClient::new(dial(socket.into())));
        let status = RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        };
        Ok(registration
            .notify_registration_status(status)
            .await
            .map(drop)?)
    }

    fn driver(&self, name: &str) -> Result<DraPluginClient<Channel>> {
        let driver = lock(&self.claims.drivers).get(name).cloned();
        driver.with_context(|| format!("DRA driver {name} is not registered"))
    }

    /// What the pod's containers get from its claims. A claim is prepared again for each pod, as after a restart.
    pub(super) async fn prepare_claims(&self, pod: &Pod) -> Result<Vec<Allocation>> {
        let (namespace, mut given) = (pod.namespace().unwrap_or_default(), Vec::new());
        for (name, takers) in claims_of(pod) {
            let object = json!(
                Api::<ResourceClaim>::namespaced(self.client.clone(), &namespace)
                    .get(&name)
                    .await?
            );
            let mut consumers = items(&object["status"]["reservedFor"]).iter();
            ensure!(
                consumers.any(|own| own["uid"].as_str() == pod.uid().as_deref()),
                "the claim {name} is not reserved for the pod"
            );
            let claim = Claim {
                namespace: namespace.clone(),
                uid: text(&object["metadata"]["uid"]).into(),
                name,
            };
            let results = items(&object["status"]["allocation"]["devices"]["results"]).iter();
            for driver in results
                .map(|own| text(&own["driver"]))
                .collect::<BTreeSet<_>>()
            {
                let devices = self.prepare(pod, &claim, driver).await?;
                for (container, request) in &takers {
                    let own = devices
                        .iter()
                        .filter(|own| request.is_empty() || own.request_names.contains(request));
                    given.push(Allocation {
                        container: container.clone(),
                        init: false,
                        resource: driver.into(),
                        ids: own
                            .clone()
                            .map(|device| device.device_name.clone())
                            .collect(),
                        reply: self.resolve(own.flat_map(|device| &device.cdi_device_ids))?,
                    });
                }
            }
        }
        Ok(given)
    }

    async fn prepare(&self, pod: &Pod, claim: &Claim, driver: &str) -> Result<Vec<Device>> {
        let (mut client, key) = (self.driver(driver)?, (claim.uid.clone(), driver.to_owned()));
        let new = || Known {
            claim: claim.clone(),
            ..Known::default()
        };
        lock(&self.claims.known)
            .entry(key.clone())
            .or_insert_with(new)
            .pods
            .insert((pod.name_any(), pod.uid().unwrap_or_default()));
        let mut reply = client
            .node_prepare_resources(NodePrepareResourcesRequest {
                claims: vec![claim.clone()],
            })
            .await?
            .into_inner();
        let answer = reply
            .claims
            .remove(&claim.uid)
            .context("the driver skipped the claim")?;
        ensure!(answer.error.is_empty(), "{}", answer.error);
        lock(&self.claims.known)
            .entry(key)
            .and_modify(|known| known.devices.clone_from(&answer.devices));
        Ok(answer.devices)
    }

    /// Returns once each claim that the pod was the last to have is unprepared.
    pub(super) async fn unprepare_claims(&self, pod: &Pod) {
        let own = (pod.name_any(), pod.uid().unwrap_or_default());
        let mut last = Vec::new();
        for (key, known) in lock(&self.claims.known).iter_mut() {
            if known.pods.len() > 1 {
                known.pods.remove(&own);
            } else if known.pods.contains(&own) {
                last.push((key.clone(), known.claim.clone()));
            }
        }
        for (key, claim) in last {
            while self.unprepare(&claim, &key.1).await.is_err() {
                sleep(Duration::from_millis(200)).await;
            }
            lock(&self.claims.known).remove(&key);
        }
    }

    async fn unprepare(&self, claim: &Claim, driver: &str) -> Result<()> {
        let request = NodeUnprepareResourcesRequest {
            claims: vec![claim.clone()],
        };
        let reply = self
            .driver(driver)?
            .node_unprepare_resources(request)
            .await?
            .into_inner();
        ensure!(
            reply
                .claims
                .get(&claim.uid)
                .is_some_and(|answer| answer.error.is_empty())
        );
        Ok(())
    }

    /// As if its checkpoint were lost. It will unprepare none of them.
    pub fn forget_claims(&self) {
        lock(&self.claims.known).clear();
    }

    pub(super) fn listed_claims(&self, namespace: &str, pod: &str) -> Option<ContainerResources> {
        let known = lock(&self.claims.known);
        let own = known.iter().filter(|(_, own)| {
            own.claim.namespace == namespace && own.pods.iter().any(|(name, _)| name == pod)
        });
        let each = own.map(|((_, driver), own)| DynamicResource {
            claim_name: own.claim.name.clone(),
            claim_namespace: namespace.into(),
            claim_resources: own
                .devices
                .iter()
                .map(|device| ClaimResource {
                    driver_name: driver.clone(),
                    pool_name: device.pool_name.clone(),
                    device_name: device.device_name.clone(),
                })
                .collect(),
        });
        let dynamic_resources: Vec<_> = each.collect();
        (!dynamic_resources.is_empty()).then(|| ContainerResources {
            name: "main".into(),
            devices: Vec::new(),
            dynamic_resources,
        })
    }

    /// A name must be in exactly one spec.
    fn resolve<'a>(
        &self,
        names: impl Iterator<Item = &'a String>,
    ) -> Result<ContainerAllocateResponse> {
        let files = std::fs::read_dir(self.dir.with_file_name("cdi"))
            .into_iter()
            .flatten()
            .flatten();
        let files = files.filter(|file| file.path().extension() == Some("json".as_ref()));
        let specs: Vec<Value> = files
            .filter_map(|file| serde_json::from_slice(&std::fs::read(file.path()).ok()?).ok())
            .collect();
        let mut reply = ContainerAllocateResponse::default();
        for name in names {
            let found = specs.iter().flat_map(|spec| {
                let devices = items(&spec["devices"]).iter();
                devices.filter(|device| {
                    format!("{}={}", text(&spec["kind"]), text(&device["name"])) == *name
                })
            });
            let [device] = found.collect::<Vec<_>>()[..] else {
                anyhow::bail!("unresolvable CDI device {name}")
            };
            let edits = &device["containerEdits"];
            let variables = items(&edits["env"])
                .iter()
                .filter_map(|own| text(own).split_once('='));
            reply
                .envs
                .extend(variables.map(|(name, value)| (name.into(), value.into())));
            reply
                .devices
                .extend(items(&edits["deviceNodes"]).iter().map(|own| DeviceSpec {
                    container_path: text(&own["path"]).into(),
                    ..DeviceSpec::default()
                }));
            reply
                .mounts
                .extend(items(&edits["mounts"]).iter().map(|own| Mount {
                    container_path: text(&own["containerPath"]).into(),
                    host_path: text(&own["hostPath"]).into(),
                    read_only: false,
                }));
            reply.cdi_devices.push(CdiDevice { name: name.clone() });
        }
        Ok(reply)
    }
}

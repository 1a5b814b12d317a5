//! Keeps a driver's ResourceSlices equal to its devices. A kubelet deletes them whenever it starts.

use std::collections::BTreeMap;

use anyhow::Context;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use super::{Serving, Standing};
use crate::agent::ledger::Driver;
use crate::agent::plugin::registration::Link;
use crate::api::key::digest;
use crate::api::names::annotation::REVISION;
use crate::client::watch::{self, Change};
use crate::client::{self, request, write};
use crate::timers;

/// The API server's limit.
const DEVICES_IN_A_SLICE: usize = 128;

/// The node's slices of the driver, whoever wrote them, by name.
type Existing = BTreeMap<String, ResourceSlice>;

/// The pool's slices. The API server rewrites quantities, so a digest of the devices tells whether they are the same.
pub(super) fn pool(
    driver: Driver,
    node: &Node,
    devices: &[Device],
    existing: &Existing,
) -> Vec<ResourceSlice> {
    let (name, revision) = (node.name_any(), digest(&json!(devices).to_string()));
    let latest = existing
        .values()
        .map(|own| own.spec.pool.generation)
        .max()
        .unwrap_or(0);
    let mut newest = existing
        .values()
        .filter(|own| own.spec.pool.generation == latest);
    let is_current =
        latest > 0 && newest.all(|own| own.annotations().get(REVISION) == Some(&revision));
    // An empty pool still says that the driver is there.
    let mut parts: Vec<&[Device]> = devices.chunks(DEVICES_IN_A_SLICE).collect();
    parts.extend(parts.is_empty().then_some(devices));
    let stem = name[..name.floor_char_boundary(180)].trim_end_matches(['.', '-']);
    let slice = |(number, part): (usize, &&[Device])| ResourceSlice {
        metadata: ObjectMeta {
            name: Some(format!(
                "{stem}-{}-{}-{number}",
                driver.name(),
                digest(&name)
            )),
            annotations: Some([(REVISION.into(), revision.clone())].into()),
            owner_references: node.owner_ref(&()).map(|owner| vec![owner]),
            ..ObjectMeta::default()
        },
        spec: ResourceSliceSpec {
            driver: driver.name().into(),
            node_name: Some(name.clone()),
            pool: ResourcePool {
                name: name.clone(),
                generation: if is_current {
                    latest
                } else {
                    latest.saturating_add(1)
                },
                resource_slice_count: parts.len().try_into().unwrap_or(i64::MAX),
            },
            devices: Some(part.to_vec()),
            ..ResourceSliceSpec::default()
        },
    };
    parts.iter().enumerate().map(slice).collect()
}

fn is_same(old: &ResourceSlice, new: &ResourceSlice) -> bool {
    let [before, after] =
        [old, new].map(|slice| slice.spec.devices.iter().flatten().map(|own| &own.name));
    old.spec.pool == new.spec.pool
        && old.annotations().get(REVISION) == new.annotations().get(REVISION)
        && before.eq(after)
}

impl Serving {
    fn api(&self) -> Api<ResourceSlice> {
        Api::all(self.agent.client.clone())
    }

    fn selector(&self) -> String {
        format!(
            "spec.nodeName={},spec.driver={}",
            self.agent.options.node_name,
            self.driver.name()
        )
    }

    /// Never returns.
    pub(super) async fn publish(&self) {
        while let Err(error) = request::probe(&self.api()).await {
            let why = format!(
                "cannot list ResourceSlices, which need resource.k8s.io/v1 and this release's role for the agent: {error}"
            );
            self.edit(|_, slices| *slices = Some(Err(why)));
            sleep(
                if error.is_transient() {
                    timers::STATUS_RETRY
                } else {
                    timers::SLICE_PROBE
                }
                .get(),
            )
            .await;
        }
        self.edit(|_, slices| *slices = None);
        // A pod that came sooner would find no driver, and wait more than a minute for its next try.
        let state = &self.agent.state;
        state
            .until(|state| {
                matches!(
                    state.drivers.get(&self.driver),
                    Some(Standing::Own {
                        link: Link::Serving,
                        ..
                    })
                )
            })
            .await;

        let mut changes = watch::changes::<ResourceSlice>(
            Api::all(self.agent.client.clone()),
            Some(&self.selector()),
        )
        .boxed();
        let (mut existing, mut is_synced, mut node) = (Existing::new(), false, None);
        loop {
            let (devices, sources) = state.observe(|state| state.published(self.driver));
            let mut has_failed = false;
            if is_synced {
                let written = self
                    .write(devices.as_deref(), &mut existing, &mut node)
                    .await;
                has_failed = written.is_err();
                let is_passing = |error: &client::Error| {
                    error.is_conflict() || error.is_not_found() || error.is_transient()
                };
                if !written
                    .as_ref()
                    .is_err_and(|error| error.downcast_ref().is_some_and(is_passing))
                {
                    self.edit(|_, slices| {
                        *slices = Some(written.map_err(|error| format!("{error:#}")));
                    });
                }
            }
            let mut next = tokio::select! {
                change = changes.next() => change,
                () = sources.changed() => None,
                () = sleep(timers::STATUS_RETRY.get()), if has_failed => None,
            };
            while let Some(change) = next {
                match change {
                    Change::Apply(slice) => _ = existing.insert(slice.name_any(), slice),
                    Change::Delete(key) => {
                        existing.remove(&key.name);
                        // The garbage collector does this when the Node has been replaced.
                        node = None;
                    }
                    Change::Synced => is_synced = true,
                }
                next = changes.next().now_or_never().flatten();
            }
        }
    }

    async fn write(
        &self,
        devices: Option<&[Device]>,
        existing: &mut Existing,
        node: &mut Option<Node>,
    ) -> anyhow::Result<()> {
        let (api, name) = (self.api(), &self.agent.options.node_name);
        let owner = if let Some(known) = node {
            known
        } else {
            let read = request::get(&Api::<Node>::all(self.agent.client.clone()), name)
                .await
                .context("cannot read the Node")?;
            let metadata = ObjectMeta {
                name: read.metadata.name,
                uid: read.metadata.uid,
                ..ObjectMeta::default()
            };
            node.insert(Node {
                metadata,
                ..Node::default()
            })
        };
        let wanted = devices
            .map(|devices| pool(self.driver, owner, devices, existing))
            .unwrap_or_default();
        for slice in &wanted {
            let written = match existing.get(&slice.name_any()) {
                Some(old) if is_same(old, slice) => continue,
                Some(old) => {
                    let mut new = slice.clone();
                    new.metadata.resource_version = old.resource_version();
                    request::replace(&api, &new).await
                }
                None => request::create_and_read(&api, slice).await,
            };
            existing.insert(
                slice.name_any(),
                written.context("cannot write a ResourceSlice")?,
            );
        }
        // Among these are what NVIDIA's driver left. The kubelet keeps those once the name is registered again.
        let spare = existing.values().filter(|old| {
            wanted
                .iter()
                .all(|new| new.metadata.name != old.metadata.name)
        });
        for old in spare.cloned().collect::<Vec<_>>() {
            write::delete(&api, &old)
                .await
                .context("cannot delete a ResourceSlice")?;
            existing.remove(&old.name_any());
        }
        Ok(())
    }

    /// Deletes those that an agent wrote.
    pub(super) async fn withdraw_slices(&self) -> anyhow::Result<()> {
        let (mut own, params) = (Vec::new(), ListParams::default().fields(&self.selector()));
        watch::list(
            Api::all(self.agent.client.clone()),
            params,
            |slice: ResourceSlice| own.push(slice),
        )
        .await?;
        for slice in own
            .iter()
            .filter(|slice| slice.annotations().contains_key(REVISION))
        {
            write::delete(&self.api(), slice).await?;
        }
        Ok(())
    }
}

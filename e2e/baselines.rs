//! The two programs that the benchmarks compare Oarlock with. Each runs until it is killed.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, future};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::watch;

const CLIQUE: usize = 18;

fn main() -> Result<()> {
    // The same key exchange as Oarlock's.
    #[expect(deprecated, reason = "kube takes this provider in any case")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider
        .kx_groups
        .sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    _ = provider.install_default();
    let args: Vec<String> = std::env::args().skip(1).collect();
    tokio::runtime::Runtime::new()?.block_on(async {
        match &args[..] {
            [verb, nodes] if verb == "bind" => {
                bind(Client::try_default().await?, nodes.parse()?).await
            }
            [verb, nodes] if verb == "rows" => {
                let (all, mut tasks) = (nodes.parse()?, Vec::new());
                for node in 0..all {
                    tasks.push(tokio::spawn(own_row(
                        Client::try_default().await?,
                        node,
                        all,
                    )));
                }
                future::select_all(tasks).await.0?
            }
            _ => bail!("usage: baselines bind|rows NODES"),
        }
    })
}

/// All that the loop keeps of a pod.
struct Waiting {
    name: String,
    uid: Option<String>,
    claims: Vec<String>,
}

impl Waiting {
    fn of(pod: Pod) -> Self {
        let (name, uid) = (pod.name_any(), pod.uid());
        let made = pod.status.and_then(|status| status.resource_claim_statuses);
        let claims = made
            .into_iter()
            .flatten()
            .filter_map(|own| own.resource_claim_name);
        Self {
            name,
            uid,
            claims: claims.collect(),
        }
    }
}

/// Watches pods and posts a Binding for each that has no node, 32 at a time, with no thought at all. A pod's claim is
/// allocated first.
async fn bind(client: Client, nodes: usize) -> Result<()> {
    let pods = Api::<Pod>::namespaced(client.clone(), "default");
    let claims = Api::<ResourceClaim>::namespaced(client, "default");
    let (waiting, queue) = futures::channel::mpsc::unbounded();
    let follow = watcher(pods.clone(), watcher::Config::default())
        .default_backoff()
        .applied_objects()
        .for_each(|pod| {
            if let Some(pod) = pod.ok().filter(|pod| {
                pod.spec
                    .as_ref()
                    .is_some_and(|spec| spec.node_name.is_none())
            }) {
                _ = waiting.unbounded_send(Waiting::of(pod));
            }
            future::ready(())
        });
    let post = queue.enumerate().for_each_concurrent(32, async |(number, pod): (usize, Waiting)| {
        let (name, node) = (&pod.name, format!("n{}", number % nodes));
        if let Err(error) = allocate(&claims, &pod, &node, number / nodes).await {
            return eprintln!("{name}: {error}");
        }
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": node}});
        _ = pods.create_subresource::<_, IgnoredAny>("binding", name, &PostParams::default(), &binding).await;
    });
    tokio::join!(follow, post);
    Ok(())
}

/// The two writes that a scheduler makes to a claim.
async fn allocate(
    claims: &Api<ResourceClaim>,
    pod: &Waiting,
    node: &str,
    device: usize,
) -> Result<()> {
    for name in &pod.claims {
        let finalizer =
            json!({"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}});
        let claim = claims
            .patch(name, &PatchParams::default(), &Patch::Strategic(finalizer))
            .await?;
        let result = json!({"request": "r", "driver": "gpu.example.com", "pool": node, "device": format!("d{device}")});
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let status = json!({
            "allocation": {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}},
            "reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}],
        });
        let patch =
            json!({"metadata": {"resourceVersion": claim.resource_version()}, "status": status});
        claims
            .patch_status(name, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
    }
    Ok(())
}

/// One node of the protocol in which each watches the ComputeDomain and writes its own row: first to take an index,
/// and then, its daemon being instant, to say that it is ready.
async fn own_row(client: Client, node: usize, all: usize) -> Result<()> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "oarlock.dev",
        "v1alpha1",
        "ComputeDomain",
    ));
    let api = Api::<DynamicObject>::namespaced_with(client, "default", &kind);
    // It acts on the latest object that it has, as an informer's handler does.
    let (latest, mut news) = watch::channel(None);
    let follow = watcher(api.clone(), watcher::Config::default())
        .default_backoff()
        .applied_objects()
        .map_ok(|domain| latest.send_replace(Some(domain)));
    let write = async {
        let (name, clique) = (
            format!("n{node}"),
            format!("0b5c3d1e-8f4a-4c6b-9d2e-{:012x}.7", node / CLIQUE),
        );
        loop {
            news.changed().await?;
            let mut domain = news.borrow_and_update().clone().context("no domain")?;
            let mut rows = domain.data["status"]["nodes"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            let taken: BTreeSet<_> = rows
                .iter()
                .filter(|row| row["cliqueID"] == *clique)
                .filter_map(|row| row["index"].as_u64())
                .collect();
            match rows.iter_mut().find(|row| row["name"] == *name) {
                Some(row) if row["status"] == "Ready" => continue,
                Some(row) => row["status"] = json!("Ready"),
                None => {
                    let (index, address) = (
                        (0..=u64::MAX).find(|index| !taken.contains(index)),
                        format!("10.0.{}.{}", node / 250, node % 250),
                    );
                    rows.push(json!({"name": name, "cliqueID": clique, "index": index, "ipAddress": address, "status": "NotReady"}));
                }
            }
            let ready = rows
                .iter()
                .filter(|row: &&Value| row["status"] == "Ready")
                .count();
            domain.data["status"] = json!({"nodes": rows, "readyNodes": ready, "status": if ready == all { "Ready" } else { "NotReady" }});
            // After a conflict, the write that won is on its way through the watch.
            if api
                .replace_status("d", &PostParams::default(), &domain)
                .await
                .is_err_and(
                    |error| !matches!(error, kube::Error::Api(status) if status.code == 409),
                )
            {
                news.mark_changed();
            }
        }
    };
    tokio::select! {
        () = follow.for_each(async |_| ()) => Ok(()),
        ended = write => ended,
    }
}

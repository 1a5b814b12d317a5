//! `oarlock drain`, which clears a node or one device of the gangs that use it.

mod plan;

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::plan::{Hit, Outlook, Promise};
use super::connection::{Connection, Schedulers};
use super::device::{self, Action};
use super::output::{Output, Page, counted, line};
use crate::api::node_devices::DeviceStatus;
use crate::api::recovery::OnDeviceFault;
use crate::api::workload;
use crate::client::{request, watch};
use crate::model::{count, list_of};
use crate::scheduler::Settings;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::pod::PodRef;
use crate::scheduler::ingest::{self, Extent};
use crate::timers;

/// A plan reads the whole cluster, so between two of them only the node's pods are polled, so many times at most.
const POLLS_BETWEEN_PLANS: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Options {
    node: String,
    /// A device's index, or its UUID or serial number. Without it the whole node is drained.
    device: Option<String>,
    /// Say which gangs it would hit and where they would go, and change nothing.
    #[arg(long, env = "OARLOCK_DRY_RUN")]
    dry_run: bool,
    /// Evict nothing, and wait for the gangs to end by themselves.
    #[arg(long, env = "OARLOCK_WAIT", conflicts_with = "force")]
    wait: bool,
    /// Also evict the gangs that have no room elsewhere or tolerate the cordon, and the pods that have no controller.
    #[arg(long, env = "OARLOCK_FORCE")]
    force: bool,
    /// How long to wait for the last pod to go.
    #[arg(long, env = "OARLOCK_TIMEOUT_SECONDS", default_value_t = 86_400)]
    timeout_seconds: u32,
    /// The cluster's default for gangs that state none, if the operator's setting of this name is changed.
    #[arg(long, env = "OARLOCK_ON_DEVICE_FAULT", default_value_t)]
    on_device_fault: OnDeviceFault,
    #[command(flatten)]
    schedulers: Schedulers,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    node: String,
    device: Option<String>,
    dry_run: bool,
    /// As they were at the start.
    gangs: Vec<Hit>,
    /// The pods that are still there, as namespace/name.
    remaining: Vec<String>,
}

struct Drain {
    options: Options,
    client: Client,
    device: Option<String>,
    /// So that no line of the progress comes twice.
    said: HashSet<String>,
    /// Each with the time at which its replacements are given up on.
    promises: Vec<(Promise, Instant)>,
    /// The pods whose eviction was refused after that of another member of their gang.
    owed: Vec<PodRef>,
    /// The gangs that it has evicted.
    evicted: HashSet<String>,
}

/// False when pods are left at the deadline.
pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let deadline = Instant::now() + Duration::from_secs(options.timeout_seconds.into());
    let mut drain = Drain {
        options,
        client: connection.client,
        device: None,
        said: HashSet::new(),
        promises: Vec::new(),
        owed: Vec::new(),
        evicted: HashSet::new(),
    };
    let mut cache = drain.snapshot().await?;
    drain.device = find_target(&cache, &drain.options)?;
    let mut report = Report {
        node: drain.options.node.clone(),
        device: drain.device.clone(),
        dry_run: drain.options.dry_run,
        gangs: drain.plan(&mut cache).await?,
        remaining: Vec::new(),
    };
    report.remaining = pods_of(&report.gangs);
    if !report.dry_run {
        drain.cordon().await?;
        report.remaining = drain.clear(deadline).await?;
    }
    drain.options.output.print(&report, describe)?;
    Ok(report.dry_run || report.remaining.is_empty())
}

/// The device's ID, if one is named.
fn find_target(cache: &Cache, options: &Options) -> anyhow::Result<Option<String>> {
    let name = &options.node;
    let node = cache.node(name).and_then(|own| Some((own, own.object()?)));
    let (node, object) = node.with_context(|| format!("there is no node {name}"))?;
    let resolve = |given: &str| {
        let status = node.agent();
        let status = status.with_context(|| format!("node {name} has no Oarlock agent"))?;
        device::resolve(status, &object.cordoned_devices, given)
            .with_context(|| format!("on node {name}"))
    };
    options.device.as_deref().map(resolve).transpose()
}

fn pods_of(hits: &[Hit]) -> Vec<String> {
    let each = hits
        .iter()
        .flat_map(|hit| hit.pods.iter().map(|pod| (&hit.namespace, pod)));
    each.map(|(namespace, pod)| format!("{namespace}/{pod}"))
        .collect()
}

impl Drain {
    async fn snapshot(&self) -> anyhow::Result<Cache> {
        let names = self.options.schedulers.names.clone();
        Ok(ingest::snapshot(&self.client, names, Extent::Everything)
            .await?
            .0)
    }

    /// Those that have not finished.
    async fn pods_on_the_node(&self) -> anyhow::Result<Vec<Pod>> {
        let node = &self.options.node;
        let fields = format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed");
        let params = ListParams::default().fields(&fields);
        watch::list_all(Api::all(self.client.clone()), params).await
    }

    async fn plan(&self, cache: &mut Cache) -> anyhow::Result<Vec<Hit>> {
        let pods = self.pods_on_the_node().await?.into_iter();
        let controlled = pods.filter(|pod| workload::controller(&pod.metadata).is_some());
        let uids = controlled.filter_map(|pod| pod.uid()).collect();
        let mut come = HashSet::new();
        let promises = self
            .promises
            .iter()
            .filter(|(_, end)| Instant::now() < *end);
        let promised: Vec<_> = promises
            .flat_map(|(own, _)| own.open_places(cache, &mut come))
            .collect();
        for pod in promised {
            cache.observe_pod(&pod.key.clone(), Some(pod));
        }
        let settings = Settings {
            on_device_fault: self.options.on_device_fault,
            ..Settings::default()
        };
        let (node, device) = (&self.options.node, self.device.as_deref());
        Ok(plan::plan(cache, node, device, &uids, &settings))
    }

    /// The progress goes to the standard error, so that the result can be JSON.
    fn say(&mut self, text: &str) {
        if self.said.insert(text.into()) {
            eprintln!("{}", line(text));
        }
    }

    async fn cordon(&mut self) -> anyhow::Result<()> {
        let node = self.options.node.clone();
        if let Some(id) = self.device.clone() {
            device::apply(&self.client, &node, &id, Action::Cordon).await?;
            self.say(&format!(
                "Cordoned {id}. `oarlock uncordon {node} {id}` undoes that."
            ));
        } else {
            let patch = Patch::Merge(json!({"spec": {"unschedulable": true}}));
            request::patch(&Api::<Node>::all(self.client.clone()), &node, &patch)
                .await
                .map_err(|error| error.about::<Node>("patch"))?;
            self.say(&format!(
                "Cordoned {node}. `kubectl uncordon {node}` undoes that."
            ));
        }
        Ok(())
    }

    /// `None` when the whole node is drained.
    async fn device_status(&self) -> anyhow::Result<Option<DeviceStatus>> {
        let Some(id) = &self.device else {
            return Ok(None);
        };
        let status = device::agent_status(&self.client, &self.options.node).await?;
        let all = status.unwrap_or_default().devices;
        Ok(all.into_iter().find(|own| own.id == *id))
    }

    /// Returns the pods that are left at the deadline.
    async fn clear(&mut self, deadline: Instant) -> anyhow::Result<Vec<String>> {
        loop {
            let is_late = Instant::now() >= deadline;
            match self.clear_some(is_late, deadline).await {
                Ok(left) if is_late || left.is_empty() => return Ok(left),
                Ok(_) => {}
                Err(error) if is_late => return Err(error),
                Err(error) => {
                    self.say(&format!("Waiting, since {error:#}."));
                    sleep(timers::DRAIN_POLL.get()).await;
                }
            }
        }
    }

    /// Plans once, and returns the pods that were there.
    async fn clear_some(
        &mut self,
        is_late: bool,
        deadline: Instant,
    ) -> anyhow::Result<Vec<String>> {
        let device = self.device_status().await?;
        // A replacement could get it again.
        anyhow::ensure!(
            is_late || device.as_ref().is_none_or(|own| own.offers.is_empty()),
            "the node's agent has not taken the device off offer"
        );
        let hits = self.plan(&mut self.snapshot().await?).await?;
        let owed = std::mem::take(&mut self.owed);
        self.owed = self.evict_pods(&owed, false).await;
        let mut left = pods_of(&hits);
        left.extend(self.owed.iter().map(|pod| pod.key.to_string()));
        if left.is_empty() {
            // A DaemonSet's pod is not evicted, but the device is not free while it holds it.
            left.extend(
                device
                    .iter()
                    .flat_map(DeviceStatus::holders)
                    .map(String::from),
            );
        }
        if is_late || left.is_empty() {
            return Ok(left);
        }
        let number = counted(count(left.len()), "pod", "pods");
        self.say(&format!("{number} to go: {}.", list_of(&left)));
        if !self.options.wait {
            for hit in &hits {
                self.evict(hit).await;
            }
        }
        self.await_an_end(&left, deadline).await?;
        Ok(left)
    }

    async fn await_an_end(&self, pods: &[String], deadline: Instant) -> anyhow::Result<()> {
        for _ in 0..POLLS_BETWEEN_PLANS {
            sleep(timers::DRAIN_POLL.get()).await;
            let there = self.pods_on_the_node().await?.into_iter();
            let name =
                |pod: Pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
            let there: HashSet<String> = there.map(name).collect();
            if Instant::now() >= deadline || pods.iter().any(|pod| !there.contains(pod)) {
                break;
            }
        }
        Ok(())
    }

    /// A refusal is said, and tried again with the next plan.
    async fn evict(&mut self, hit: &Hit) {
        let (name, what) = (format!("{}/{}", hit.namespace, hit.name), what_happens(hit));
        match hit.outlook {
            Outlook::Ending => return,
            Outlook::MayReturn if self.evicted.contains(&name) => return,
            Outlook::NoRoom | Outlook::NoController | Outlook::MayReturn if !self.options.force => {
                return self.say(&format!("Waiting for {name}: {what}. --force evicts it."));
            }
            _ => {}
        }
        if let Some(budget) = &hit.budget {
            return self.say(&format!(
                "Waiting for {name}: the PodDisruptionBudget {budget} does not let it restart whole."
            ));
        }
        // No member goes unless each of them could.
        if !self.evict_pods(&hit.victims, true).await.is_empty() {
            return;
        }
        let refused = self.evict_pods(&hit.victims, false).await;
        if refused.len() == hit.victims.len() {
            return;
        }
        let number = counted(count(hit.victims.len() - refused.len()), "pod", "pods");
        self.owed.extend(refused);
        self.evicted.insert(name.clone());
        let end = Instant::now() + timers::REPLACEMENT_PATIENCE.get();
        self.promises.push((hit.promise.clone(), end));
        self.say(&format!("Evicted {number} of {name}: {what}."));
    }

    /// Stops at a refusal, and returns the pods from that one on.
    async fn evict_pods(&mut self, pods: &[PodRef], dry_run: bool) -> Vec<PodRef> {
        for (at, pod) in pods.iter().enumerate() {
            let api = Api::<Pod>::namespaced(self.client.clone(), &pod.key.namespace);
            match request::evict(&api, &pod.key.name, &pod.uid, dry_run).await {
                // A conflict means that another pod has its name by now.
                Err(error) if !error.is_not_found() && !error.is_conflict() => {
                    self.say(&format!("Cannot evict {} yet: {error}", pod.key));
                    return pods[at..].to_vec();
                }
                _ => {}
            }
        }
        Vec::new()
    }
}

fn what_happens(hit: &Hit) -> String {
    let nodes = list_of(hit.destinations.values().collect::<BTreeSet<_>>());
    match hit.outlook {
        Outlook::Moves if hit.restarts_whole => format!("it restarts whole, and moves to {nodes}"),
        Outlook::Moves => format!("it moves to {nodes}"),
        Outlook::NoRoom => "there is no room for it elsewhere".into(),
        Outlook::NoController => "it has no controller, and would not come back".into(),
        Outlook::MayReturn => "it tolerates the cordon, and may come back to this node".into(),
        Outlook::OtherScheduler => "its own scheduler decides where it goes".into(),
        Outlook::Ending => "it is ending already".into(),
    }
}

fn describe(report: &Report, page: &mut Page) {
    let target = match &report.device {
        Some(device) => format!("{device} on {}", report.node),
        None => report.node.clone(),
    };
    if !report.dry_run && report.remaining.is_empty() {
        page.say(format!("{target} is drained."));
    } else if !report.dry_run {
        let pods = page.list(&report.remaining);
        page.say(format!("{target} stays cordoned, and still has {pods}."));
    } else if report.gangs.is_empty() {
        page.say(format!("Draining {target} would hit no gang."));
    } else {
        let row = |hit: &Hit| {
            let name = format!("{}/{}", hit.namespace, hit.name);
            [name, page.list(&hit.pods), what_happens(hit)]
        };
        let rows: Vec<_> = report.gangs.iter().map(row).collect();
        page.say(format!("Draining {target} would hit these:"));
        page.table(["GANG", "PODS", "WHAT WOULD HAPPEN"], rows);
    }
}

//! `oarlock status`.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::Serialize;

use super::connection::{Connection, Schedulers};
use super::output::{Output, Page, counted};
use super::usage;
use crate::api::condition::{self, DEGRADED, SCHEDULED};
use crate::api::key::Key;
use crate::api::mig::{self, MigStatus, Slot};
use crate::api::names::label;
use crate::api::node_devices::{DeviceStatus, Health, Vendor};
use crate::model::{count, list_of};
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::node::NodeEntry;
use crate::scheduler::gang::GangView;
use crate::scheduler::ingest::{self, Extent, Stores, reference};
use crate::scheduler::order::GangId;

const BAR: u64 = 4;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Exit with 1 when a gang waits, or a gang, a node or a domain has a problem.
    #[arg(long, env = "OARLOCK_EXIT_CODE")]
    exit_code: bool,
    #[command(flatten)]
    schedulers: Schedulers,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Fleet {
    cliques: Vec<Clique>,
    waiting: Vec<Trouble>,
    degraded_gangs: Vec<Trouble>,
    degraded_domains: Vec<Trouble>,
}

#[derive(Serialize)]
struct Clique {
    /// Empty for the nodes that are in none.
    id: String,
    nodes: Vec<Node>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    name: String,
    has_agent: bool,
    cordoned: bool,
    devices: Vec<Device>,
    domain: Option<String>,
    problems: Vec<String>,
    keeper_upgrade_pending: bool,
}

#[derive(Serialize)]
struct Device {
    /// Absent on a node with no agent, where only the counts are known.
    id: Option<String>,
    index: Option<u32>,
    product: String,
    resource: String,
    used: u64,
    units: u64,
    healthy: bool,
    /// Why it takes no new pods.
    reason: Option<String>,
    /// For a GPU in MIG mode, whose units are its compute slices.
    #[serde(skip_serializing_if = "Option::is_none")]
    instances: Option<Vec<Instance>>,
}

#[derive(Serialize)]
struct Instance {
    profile: String,
    start: u32,
    held: bool,
    healthy: bool,
}

#[derive(Serialize)]
struct Trouble {
    kind: &'static str,
    namespace: String,
    name: String,
    pods: usize,
    reason: String,
    message: String,
}

pub async fn run(options: Options, connection: Connection) -> anyhow::Result<bool> {
    let (cache, stores) =
        ingest::snapshot(&connection.client, options.schedulers.names, Extent::Fleet).await?;
    let mut cliques: BTreeMap<(bool, String), Vec<Node>> = BTreeMap::new();
    for (clique, node) in cache
        .nodes_by_name()
        .filter_map(|entry| node(&cache, entry))
    {
        cliques
            .entry((clique.is_empty(), clique))
            .or_default()
            .push(node);
    }
    let mut fleet = Fleet {
        cliques: cliques
            .into_iter()
            .map(|((_, id), nodes)| Clique { id, nodes })
            .collect(),
        waiting: cache.gangs().filter_map(|id| waiting(&cache, id)).collect(),
        degraded_gangs: cache
            .groups()
            .filter_map(|(key, _)| degraded_gang(&cache, key))
            .collect(),
        degraded_domains: cache
            .domains()
            .filter_map(|(key, _)| degraded(&cache, &stores, key))
            .collect(),
    };
    for list in [
        &mut fleet.waiting,
        &mut fleet.degraded_gangs,
        &mut fleet.degraded_domains,
    ] {
        list.retain(|trouble| connection.covers(&trouble.namespace));
        list.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    }
    options.output.print(&fleet, describe)?;
    let sound = fleet
        .cliques
        .iter()
        .flat_map(|clique| &clique.nodes)
        .all(|node| node.problems.is_empty());
    Ok(!options.exit_code
        || (sound
            && fleet.waiting.is_empty()
            && fleet.degraded_gangs.is_empty()
            && fleet.degraded_domains.is_empty()))
}

/// With its clique. A node with no accelerator is left out.
fn node(cache: &Cache, entry: &NodeEntry) -> Option<(String, Node)> {
    let node = entry.node()?;
    let conditions = entry
        .agent()
        .into_iter()
        .flat_map(|agent| &agent.conditions);
    let mut problems: Vec<_> = conditions
        .filter(|c| c.status != "True")
        .map(|c| c.reason.clone())
        .collect();
    problems.extend(entry.object()?.is_lost().then(|| "NodeNotReady".into()));
    let devices: Vec<Device> = if let Some(agent) = entry.agent() {
        let unhealthy = agent
            .devices
            .iter()
            .filter(|device| device.health == Health::Unhealthy);
        problems.extend(unhealthy.map(|device| {
            format!(
                "{} on {}",
                device.reason.as_deref().unwrap_or("a fault"),
                device.index
            )
        }));
        for gpu in &agent.devices {
            problems.extend(gpu.instance_faults().iter().map(|fault| {
                let instance = mig::describe(gpu.profiles(), fault.slot);
                format!("{} in {instance} on {}", fault.reason, gpu.index)
            }));
        }
        agent.devices.iter().map(device).collect()
    } else {
        let requested = &usage::requested(cache, entry);
        let alike = |name| {
            (0..node.allocatable.get(name).min(64)).map(move |at| Device {
                id: None,
                index: None,
                product: node
                    .labels
                    .get(&format!("{name}.product"))
                    .cloned()
                    .unwrap_or_default(),
                resource: String::from(name),
                used: (at < requested.get(name)).into(),
                units: 1,
                healthy: true,
                reason: None,
                instances: None,
            })
        };
        node.allocatable
            .names()
            .filter(|name| Vendor::of_whole(name).is_some())
            .flat_map(alike)
            .collect()
    };
    let has_agent = entry.devices().is_some();
    let clique = entry
        .fabric()
        .map(|fabric| &fabric.clique_id)
        .or(node.labels.get(label::CLIQUE))
        .cloned()
        .unwrap_or_default();
    let keeper_upgrade_pending = cache.pods_on(entry).any(|pod| pod.upgrade_pending);
    let domain = cache.domain_of(&node.name).map(|(key, _)| key.to_string());
    (has_agent || !devices.is_empty()).then(|| {
        (
            clique,
            Node {
                name: node.name.clone(),
                has_agent,
                cordoned: node.cordoned,
                devices,
                domain,
                problems,
                keeper_upgrade_pending,
            },
        )
    })
}

fn device(device: &DeviceStatus) -> Device {
    let mut claims = BTreeSet::new();
    let distinct = device.allocations.iter().filter(|held| {
        let namespace = held.pod.split('/').next();
        held.claim
            .as_ref()
            .is_none_or(|claim| claims.insert((namespace, claim)))
    });
    let held = distinct.fold(0, |sum, held| sum + u64::from(held.units));
    let offer = device.offers.first();
    // An init container's units are counted twice where its pod uses them again.
    let units = offer.map_or(held, |offer| offer.units.into()).max(1);
    let resource = offer
        .map(|offer| &offer.resource)
        .or(device.allocations.first().map(|held| &held.resource));
    let whole = Device {
        id: Some(device.id.clone()),
        index: Some(device.index),
        product: device.product.clone(),
        resource: resource
            .map_or(device.vendor.whole_resource(), String::as_str)
            .into(),
        used: held.min(units),
        units,
        healthy: device.health == Health::Healthy,
        reason: device.reason.clone(),
        instances: None,
    };
    match &device.mig {
        Some(mig) => with_instances(whole, device, mig),
        None => whole,
    }
}

fn with_instances(whole: Device, gpu: &DeviceStatus, mig: &MigStatus) -> Device {
    let held: BTreeSet<Slot> = gpu
        .allocations
        .iter()
        .flat_map(|own| &own.instances)
        .copied()
        .collect();
    let slots: BTreeSet<Slot> = mig
        .instances
        .iter()
        .map(|own| own.slot)
        .chain(held.clone())
        .collect();
    let (mut instances, mut used) = (Vec::new(), 0);
    for slot in slots {
        let Some(profile) = mig::profile_of(&mig.profiles, slot) else {
            continue;
        };
        used += if held.contains(&slot) {
            u64::from(profile.compute_slices)
        } else {
            0
        };
        instances.push(Instance {
            profile: profile.name.clone(),
            start: slot.start,
            held: held.contains(&slot),
            healthy: mig.faults.iter().all(|own| own.slot != slot),
        });
    }
    instances.sort_by_key(|own| own.start);
    let units = u64::from(mig.compute_slices).max(1);
    Device {
        used: used.min(units),
        units,
        instances: Some(instances),
        ..whole
    }
}

fn trouble(kind: &'static str, key: &Key, pods: usize, why: Option<(String, String)>) -> Trouble {
    let (reason, message) =
        why.unwrap_or_else(|| ("Queued".into(), "waiting for the scheduler".into()));
    Trouble {
        kind,
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        pods,
        reason,
        message,
    }
}

fn waiting(cache: &Cache, id: &GangId) -> Option<Trouble> {
    let pending = Some(GangView::of(cache, id).pending).filter(|pods| !pods.is_empty())?;
    let mut reports = pending
        .iter()
        .filter_map(|member| Some(&member.pod.unbound.as_ref()?.report));
    let of_pods = reports.find_map(|report| report.reason.clone().zip(report.message.clone()));
    Some(match id {
        GangId::Pod(key) => trouble("Pod", key, 1, of_pods),
        GangId::Group(key) => {
            let status = cache
                .group(id)
                .and_then(|group| group.status.clone())
                .unwrap_or_default();
            let own = condition::find(&status.conditions, SCHEDULED)
                .filter(|scheduled| scheduled.status != "True");
            trouble(
                "PodGroup",
                key,
                pending.len(),
                own.map(|own| (own.reason.clone(), own.message.clone()))
                    .or(of_pods),
            )
        }
    })
}

fn degraded_gang(cache: &Cache, key: &Key) -> Option<Trouble> {
    let id = GangId::Group(key.clone());
    let own = cache.degradation(&id)?;
    let why = (own.reason.clone(), own.message.clone());
    Some(trouble(
        "PodGroup",
        key,
        GangView::of(cache, &id).live.len(),
        Some(why),
    ))
}

fn degraded(cache: &Cache, stores: &Stores, key: &Key) -> Option<Trouble> {
    let domain = stores.domains.get(&reference(key))?;
    let fault = condition::find(&domain.status.as_ref()?.conditions, DEGRADED)
        .filter(|degraded| degraded.status == "True")?;
    Some(trouble(
        "ComputeDomain",
        key,
        cache.pods_of(key).count(),
        Some((fault.reason.clone(), fault.message.clone())),
    ))
}

fn bar(device: &Device) -> String {
    // Neither a little use nor a little room rounds to none.
    let filled = (device.used * BAR)
        .div_ceil(device.units)
        .min(BAR - u64::from(device.used < device.units));
    let cell = |at| match () {
        () if !device.healthy => 'x',
        () if at < filled => '█',
        () if device.reason.is_some() => '-',
        () => '░',
    };
    (0..BAR).map(cell).collect()
}

fn notes(node: &Node) -> Vec<String> {
    let remarks = [
        (node.cordoned, "cordoned"),
        (!node.has_agent, "no agent"),
        (node.keeper_upgrade_pending, "keeper upgrade pending"),
    ];
    let mut notes = node.problems.clone();
    notes.extend(
        remarks
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, text)| text.into()),
    );
    for reason in ["Cordoned", "Draining"] {
        let own = node
            .devices
            .iter()
            .filter(|own| own.reason.as_deref() == Some(reason));
        let indices = list_of(own.filter_map(|own| own.index));
        notes.extend(
            (!indices.is_empty()).then(|| format!("device {indices} {}", reason.to_lowercase())),
        );
    }
    let instances = node
        .devices
        .iter()
        .flat_map(|own| own.instances.iter().flatten());
    let by_profile = instances.into_group_map_by(|own| &own.profile).into_iter();
    for (profile, alike) in by_profile.sorted_by_key(|(profile, _)| *profile) {
        let held = alike.iter().filter(|own| own.held).count();
        notes.push(format!("{held} of {} {profile} in use", alike.len()));
    }
    notes
}

fn describe(fleet: &Fleet, page: &mut Page) {
    for clique in &fleet.cliques {
        let devices = || clique.nodes.iter().flat_map(|node| &node.devices);
        let open = clique.nodes.iter().filter(|node| !node.cordoned);
        let idle = open
            .flat_map(|node| &node.devices)
            .filter(|device| device.used == 0 && device.reason.is_none())
            .count();
        let title = if clique.id.is_empty() {
            "No clique".into()
        } else {
            format!("Clique {}", clique.id)
        };
        page.gap();
        page.say(format!(
            "{title}: {}, {idle} of {} devices idle",
            counted(count(clique.nodes.len()), "node", "nodes"),
            devices().count()
        ));
        let rows = clique.nodes.iter().map(|node| {
            [
                node.name.clone(),
                node.devices.iter().map(bar).collect::<Vec<_>>().join(" "),
                node.devices
                    .first()
                    .map(|device| device.product.clone())
                    .unwrap_or_default(),
                node.domain.clone().unwrap_or_default(),
                notes(node).join(", "),
            ]
        });
        page.table(["NODE", "DEVICES", "PRODUCT", "DOMAIN", "NOTES"], rows);
    }
    page.say(if fleet.cliques.is_empty() {
        "No node has accelerators."
    } else {
        "(█ in use, ░ free, - off offer, x unhealthy)"
    });
    let row = |t: &Trouble| {
        [
            format!("{}/{}", t.namespace, t.name),
            t.pods.to_string(),
            t.reason.clone(),
            t.message.clone(),
        ]
    };
    page.gap();
    if fleet.waiting.is_empty() {
        page.say("No gang is waiting.");
    } else {
        page.table(
            ["WAITING", "PODS", "REASON", "MESSAGE"],
            fleet.waiting.iter().map(row),
        );
    }
    for (title, troubles) in [
        ("DEGRADED GANG", &fleet.degraded_gangs),
        ("DEGRADED DOMAIN", &fleet.degraded_domains),
    ] {
        if !troubles.is_empty() {
            page.gap();
            page.table(
                [title, "PODS", "REASON", "MESSAGE"],
                troubles.iter().map(row),
            );
        }
    }
}

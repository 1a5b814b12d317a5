//! The queues as the operator has published them, for those who cannot or need not work them out from all the pods.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::{Gang, Overview, Queue, Quota};
use crate::api::condition::{self, READY};
use crate::api::queue::{self as api, QuotaEntry, QuotaStatus};
use crate::cli::view::View;
use crate::client::watch;
use crate::model::charge;
use crate::scheduler::cache::pod::PodEntry;
use crate::scheduler::cache::queues::Pool;
use crate::scheduler::gang::GangView;
use crate::scheduler::order::GangId;

pub const QUEUES: &str = "the Queues";

pub async fn list(client: &Client) -> anyhow::Result<Vec<api::Queue>> {
    watch::list_all(Api::all(client.clone()), ListParams::default()).await
}

fn quota(entry: &QuotaEntry, status: &QuotaStatus) -> Quota {
    let resource = &entry.resource;
    let figure = |own| charge::of_figure(resource, own);
    let [guaranteed, limit] =
        [&entry.guaranteed, &entry.limit].map(|own| charge::parse(resource, &own.as_ref()?.0).ok());
    let pool = Pool {
        resource: resource.clone(),
        selector: entry.node_selector.clone(),
    };
    Quota::of(
        &pool,
        figure(&status.used),
        guaranteed,
        limit,
        figure(&status.borrowed),
        figure(&status.waiting),
    )
}

/// Each before those below it. With `top`, only that one and those below it.
pub fn tree(objects: &[api::Queue], top: Option<&str>) -> Vec<Queue> {
    let by_name = objects
        .iter()
        .map(|own| (own.name_any(), own))
        .collect::<std::collections::BTreeMap<_, _>>();
    // From the top down to the queue itself. A cycle ends where it closes.
    let path = |name: &String| {
        let mut path = vec![name.clone()];
        while let Some(parent) = by_name
            .get(&path[0])
            .and_then(|own| own.spec.parent.as_ref())
            .filter(|own| !path.contains(own))
        {
            path.insert(0, parent.clone());
        }
        path
    };
    let paths = by_name.iter().map(|(name, own)| (path(name), *own));
    let shown = paths.filter(|(path, _)| top.is_none_or(|top| path.iter().any(|own| own == top)));
    let queue = |(path, own): (Vec<String>, &api::Queue)| {
        let status = own.status.clone().unwrap_or_default();
        let problem = condition::find_unmet(&status.conditions, READY);
        let used = status
            .quota
            .iter()
            .cloned()
            .chain(std::iter::repeat(QuotaStatus::default()));
        Queue {
            name: own.name_any(),
            parent: own.spec.parent.clone(),
            depth: path.len() - 1,
            weight: Some(own.spec.weight),
            problem: problem.map(|own| format!("{}: {}", own.reason, own.message)),
            quota: own
                .spec
                .quota
                .iter()
                .zip(used)
                .map(|(entry, used)| quota(entry, &used))
                .collect(),
            ..Queue::default()
        }
    };
    shown.sorted_by(|a, b| a.0.cmp(&b.0)).map(queue).collect()
}

/// `objects` are absent where the user may not read them. Only a PodGroup's status says which queue it is in.
pub(super) fn overview(
    view: &View,
    objects: Option<&[api::Queue]>,
    top: Option<&str>,
    now: Timestamp,
) -> Overview {
    let (cache, mut queues) = (&view.cache, tree(objects.unwrap_or_default(), top));
    let groups = cache
        .groups()
        .filter_map(|(key, group)| Some((key, group.status.as_ref()?)));
    let in_order = groups.sorted_by_key(|(key, own)| {
        (
            own.position.is_none(),
            own.position,
            own.queued_at.as_ref().map(|own| own.0),
            *key,
        )
    });
    for (key, status) in in_order {
        let (id, Some(name)) = (GangId::Group(key.clone()), &status.queue) else {
            continue;
        };
        let gang = GangView::of(cache, &id);
        let is_shown = objects.is_none()
            && top.is_none_or(|top| top == name)
            && !(gang.pending.is_empty() && gang.live.is_empty());
        if is_shown && queues.iter().all(|own| own.name != *name) {
            queues.push(Queue {
                name: name.clone(),
                ..Queue::default()
            });
        }
        let Some(queue) = queues.iter_mut().find(|own| own.name == *name) else {
            continue;
        };
        if !gang.pending.is_empty() {
            let since = status.queued_at.as_ref().map_or(now, |own| own.0);
            queue.waiting.push(Gang::waiting(cache, &id, since));
        }
        if let Some(since) = gang
            .live
            .iter()
            .map(|own| own.bound_at.unwrap_or(now))
            .min()
        {
            queue.running.push(Gang::of(
                cache,
                &id,
                &gang.live.iter().map(|own| own.id).collect_vec(),
                since,
            ));
        }
    }
    let mut unseen = view.unseen.clone();
    unseen.extend(objects.is_none().then(|| QUEUES.into()));
    let is_active = |id: &GangId| matches!(id, GangId::Pod(key) if cache.pod(key).is_some_and(PodEntry::is_active));
    let has_lone_pods = cache.gangs().any(is_active);
    unseen.extend(has_lone_pods.then(|| "the pods that are in no gang".into()));
    Overview {
        queues,
        refused: Vec::new(),
        unseen,
    }
}

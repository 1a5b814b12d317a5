//! The gangs and domains that are in trouble, in the operator's own words.

use serde::Serialize;

use crate::api::compute_domain::ComputeDomain;
use crate::api::condition::{self, DEGRADED, SCHEDULED};
use crate::api::key::Key;
use crate::scheduler::cache::Cache;
use crate::scheduler::gang::GangView;
use crate::scheduler::order::GangId;

#[derive(Serialize)]
pub struct Trouble {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub pods: usize,
    pub reason: String,
    pub message: String,
}

impl Trouble {
    pub fn cells(&self) -> [String; 4] {
        [
            format!("{}/{}", self.namespace, self.name),
            self.pods.to_string(),
            self.reason.clone(),
            self.message.clone(),
        ]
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

pub fn waiting(cache: &Cache, id: &GangId) -> Option<Trouble> {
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
            let own = condition::find_unmet(&status.conditions, SCHEDULED);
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

pub fn degraded_gang(cache: &Cache, key: &Key) -> Option<Trouble> {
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

pub fn degraded_domain(cache: &Cache, domain: &ComputeDomain) -> Option<Trouble> {
    let fault = condition::find_true(&domain.status.as_ref()?.conditions, DEGRADED)?;
    let (key, why) = (
        Key::of(&domain.metadata),
        (fault.reason.clone(), fault.message.clone()),
    );
    Some(trouble(
        "ComputeDomain",
        &key,
        cache.pods_of(&key).count(),
        Some(why),
    ))
}

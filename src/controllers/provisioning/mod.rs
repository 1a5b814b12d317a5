//! Asks the cluster's autoscaler for all of a waiting gang's room at once, and withdraws the request afterwards.
//!
//! A request has its gang's name. Its spec cannot change, so one that is out of date is deleted and made again.

mod request;
mod wanted;

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, ResourceExt};
use tokio::time::{Instant, MissedTickBehavior};

use self::request::ProvisioningRequest;
use self::wanted::Wanted;
use super::Context;
use crate::api::key::Key;
use crate::api::pod_group::PodGroup;
use crate::client::events::Subject;
use crate::client::request::probe;
use crate::client::watch::{self, Change};
use crate::client::{Error, write};
use crate::timers;

struct Provisioner {
    context: Arc<Context>,
    class: String,
    /// Others' too, whose names are then taken.
    requests: HashMap<Key, ProvisioningRequest>,
    /// The gangs whose request could not be made, and when it is tried again.
    refused: HashMap<Key, Instant>,
}

pub async fn run(context: Arc<Context>, class: String) {
    let (client, mut has_warned) = (context.client.clone(), false);
    while let Err(error) = probe(&Api::<ProvisioningRequest>::all(client.clone())).await {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "no room is asked for until ProvisioningRequests can be listed: {error}"
            );
        }
        tokio::time::sleep(timers::OPTIONAL_KIND_POLL.get()).await;
    }
    let mut changes = watch::changes::<ProvisioningRequest>(Api::all(client), None).boxed();
    let mut provisioner = Provisioner {
        context,
        class,
        requests: HashMap::new(),
        refused: HashMap::new(),
    };
    let (mut rounds, mut is_synced) = (
        tokio::time::interval(timers::PROVISIONING_POLL.get()),
        false,
    );
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(change) = changes.next() => match change {
                Change::Apply(request) => provisioner.observe(request),
                Change::Delete(key) => _ = provisioner.requests.remove(&key),
                Change::Synced => is_synced = true,
            },
            _ = rounds.tick(), if is_synced => Box::pin(provisioner.reconcile()).await,
        }
    }
}

impl Provisioner {
    fn observe(&mut self, request: ProvisioningRequest) {
        let key = Key::of(&request.metadata);
        let gang = request
            .owner_references()
            .first()
            .filter(|_| write::is_derived(&request));
        if let Some((setback, gang)) = request.setback().zip(gang) {
            let note = format!(
                "the autoscaler's answer is {}={}: {}",
                setback.type_, setback.status, setback.message
            );
            self.warn(&key, &gang.uid, &note);
        }
        self.requests.insert(key, request);
    }

    fn warn(&self, gang: &Key, uid: &str, note: &str) {
        let event = Subject::new::<PodGroup>(gang, uid).warning("ProvisioningFailed", note);
        self.context.scheduler.announce(event.once());
    }

    fn count(&self, key: &Key, result: &Result<(), Error>) {
        let metrics = &self.context.scheduler.metrics;
        metrics.count_reconcile("ProvisioningRequest", key, result.as_ref().err());
    }

    async fn reconcile(&mut self) {
        let wanted = self.context.scheduler.read(wanted::all).await;
        let wanted: HashMap<&Key, &Wanted> = wanted.iter().map(|own| (&own.gang, own)).collect();
        for (key, request) in self
            .requests
            .iter()
            .filter(|(_, request)| write::is_derived(*request))
        {
            if !wanted
                .get(key)
                .is_some_and(|wanted| request.serves(wanted, &self.class, Timestamp::now()))
            {
                self.count(key, &request::withdraw(&self.context.client, request).await);
            }
        }
        self.refused.retain(|_, until| *until > Instant::now());
        for (key, wanted) in wanted {
            if self.refused.contains_key(key) {
                continue;
            }
            let refusal = match self.requests.get(key) {
                Some(request) if write::is_derived(request) => None,
                Some(_) => Some("another's has its name".into()),
                None => self.ask(wanted).await,
            };
            if let Some(refusal) = refusal {
                self.warn(
                    key,
                    &wanted.gang_uid,
                    &format!("cannot make its ProvisioningRequest: {refusal}"),
                );
                self.refused.insert(
                    key.clone(),
                    Instant::now() + timers::PROVISIONING_RETRY.get(),
                );
            }
        }
    }

    /// Returns why the request is refused, if it would be again.
    async fn ask(&self, wanted: &Wanted) -> Option<String> {
        let (client, key) = (&self.context.client, &wanted.gang);
        let result = request::ask(client, wanted, &self.class).await;
        self.count(key, &result);
        match result {
            Ok(()) => {
                let pods: usize = wanted.sets.iter().map(|set| set.count).sum();
                let note = format!("asked the autoscaler for room for {pods} pods");
                let event = Subject::new::<PodGroup>(key, &wanted.gang_uid)
                    .normal("ProvisioningRequested", &note);
                self.context.scheduler.announce(event.once());
                None
            }
            Err(error) if error.is_conflict() || error.is_transient() => None,
            Err(error) => {
                self.count(
                    key,
                    &request::delete_templates(
                        client,
                        &key.namespace,
                        &wanted.revision(),
                        wanted.sets.len(),
                    )
                    .await,
                );
                Some(error.to_string())
            }
        }
    }
}

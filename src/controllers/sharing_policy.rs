use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use kube::{Api, ResourceExt};

use super::{Context, Outcome, draining};
use crate::api::condition::{self, CONFIGURED, Conditions, READY, Reason};
use crate::api::sharing_policy::{SharingPolicy, SharingPolicyStatus};
use crate::client::request;

use crate::model::list_of;
use crate::model::policy::{covers, winner};
use crate::scheduler::cache::Cache;

pub async fn reconcile(policy: Arc<SharingPolicy>, context: Arc<Context>) -> Outcome {
    let own = Arc::clone(&policy);
    let status = Some(
        context
            .scheduler
            .read(move |cache| status(&own, cache, Timestamp::now()))
            .await,
    );
    if status != policy.status {
        request::replace_status(
            &Api::all(context.client.clone()),
            &SharingPolicy {
                status,
                ..SharingPolicy::clone(&policy)
            },
        )
        .await?;
    }
    Ok(Action::await_change())
}

fn status(policy: &SharingPolicy, cache: &Cache, now: Timestamp) -> SharingPolicyStatus {
    let (mut matched_nodes, mut applied_nodes) = (0, 0);
    let (mut pending, mut failure) = (Vec::new(), None);
    let mut own_nodes = Vec::new();
    for entry in cache.nodes_by_name() {
        let Some((node, devices)) = entry.node().zip(entry.devices()) else {
            continue;
        };
        if !covers(&policy.spec, &node.labels) {
            continue;
        }
        matched_nodes += 1;
        if winner(cache.policies(), &node.labels).is_none_or(|(name, _)| *name != policy.name_any())
        {
            continue;
        }
        own_nodes.push(entry);
        let configured = devices
            .status
            .as_ref()
            .and_then(|status| condition::find(&status.conditions, CONFIGURED));
        let current = configured.filter(|c| {
            devices.spec.sharing == policy.spec.sharing
                && c.observed_generation == devices.metadata.generation
        });
        let failed = |reason: &str| {
            [
                Reason::InvalidRule,
                Reason::ApplyFailed,
                Reason::ResetRequired,
            ]
            .into_iter()
            .find(|known| known.name() == reason)
        };
        match current.map(|c| (c, failed(&c.reason))) {
            Some((condition, _)) if condition.status == "True" => applied_nodes += 1,
            Some((condition, Some(reason))) => {
                failure = failure.or(Some(
                    reason.because(format!("{}: {}", node.name, condition.message)),
                ));
            }
            _ => pending.push(&node.name),
        }
    }
    let obstacle = failure.or_else(|| {
        let mut clauses = vec![format!("waiting for {}", list_of(&pending))];
        clauses.extend(draining::describe(&own_nodes));
        (!pending.is_empty()).then(|| Reason::Draining.because(clauses.join("; ")))
    });
    let previous = policy
        .status
        .as_ref()
        .map(|status| status.conditions.as_slice())
        .unwrap_or_default();
    let conditions = Conditions {
        previous,
        generation: policy.metadata.generation,
        now,
    };
    let was_draining = policy.status.as_ref().map_or(&[][..], |own| &own.draining);
    let applied = || Reason::Applied.because("in force on every node where it wins");
    SharingPolicyStatus {
        observed_generation: policy.metadata.generation,
        matched_nodes,
        applied_nodes,
        draining: draining::choose(&own_nodes, policy.spec.max_draining.as_ref(), was_draining),
        conditions: vec![conditions.make(
            READY,
            obstacle.is_none(),
            obstacle.unwrap_or_else(applied),
        )],
    }
}

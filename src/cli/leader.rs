//! Whether an operator leads. Without one nothing is scheduled, and all that it has published grows stale.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client};

use super::view::if_allowed;
use crate::api::names::object::LEASE;
use crate::client::watch;
use crate::timers;

pub const NO_LEADER: &str = "No operator leads, so no gang is scheduled. See `kubectl get pods -A -l app.kubernetes.io/name=oarlock`.";

pub const UNSEEN: &str = "the operator's Lease";

/// `None` where the user may not read the Lease. It is looked for in every namespace, since `-n` names the user's own.
pub async fn is_there(client: &Client) -> anyhow::Result<Option<bool>> {
    let (params, mut is_held) = (
        ListParams::default().fields(&format!("metadata.name={LEASE}")),
        false,
    );
    let take = |lease: Lease| is_held |= is_held_at(&lease, Timestamp::now());
    let listed = watch::list(Api::all(client.clone()), params, take).await;
    Ok(if_allowed(listed)?.map(|()| is_held))
}

/// The time in it is by the operator's clock, which may be behind the user's.
fn is_held_at(lease: &Lease, now: Timestamp) -> bool {
    let spec = lease.spec.clone().unwrap_or_default();
    let patience = i64::from(spec.lease_duration_seconds.unwrap_or(0))
        + timers::CLOCK_SKEW.get().as_secs().cast_signed();
    spec.holder_identity
        .is_some_and(|holder| !holder.is_empty())
        && spec
            .renew_time
            .is_some_and(|time| now.duration_since(time.0).as_secs() <= patience)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_lease_that_is_given_up_or_long_unrenewed_has_no_leader() {
        let is_held = |holder: Option<&str>, now: &str| {
            let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": "2026-01-01T00:00:00.000000Z"});
            super::is_held_at(
                &serde_json::from_value(json!({"spec": spec})).unwrap(),
                now.parse().unwrap(),
            )
        };
        assert!(is_held(Some("a"), "2026-01-01T00:00:40Z"));
        assert!(!is_held(Some("a"), "2026-01-01T00:00:46Z"));
        assert!(!is_held(None, "2026-01-01T00:00:01Z"));
    }
}

//! What Queues charge for resource claims.

use serde_json::json;

use super::objects::claim_spec;
use crate::api::names::label;
use crate::api::names::resource::GPU;
use crate::scheduler::simulation::objects::{NewPod, pod};
use crate::scheduler::simulation::scene::{NOTHING, Scene};

/// In the queue that its name's first letter names.
fn queued(name: &str) -> NewPod {
    pod(name).label(label::QUEUE, &name[..1])
}

#[test]
fn a_limit_covers_claims_and_extended_resources_under_either_name() {
    for resource in [GPU, "deviceclass.resource.kubernetes.io/gpu"] {
        let mut scene = Scene::with_driver(&[8])
            .queue("a", &json!({"resource": resource, "limit": 3}))
            .running([queued("a1").claims(2), queued("a2").asks(GPU, 1)])
            .with([queued("a3").claims(1), queued("a4").asks(GPU, 1)]);
        assert_eq!(scene.pass(3), NOTHING, "{resource}");
        assert!(
            scene.reason("a3").contains("limit"),
            "{}",
            scene.reason("a3")
        );
        assert_eq!(scene.without("a1").pass(3).matches("bind").count(), 2);
    }
}

#[test]
fn a_shared_claim_is_charged_once_for_as_long_as_any_pod_has_it() {
    let mut scene = Scene::with_driver(&[8])
        .queue("a", &json!({"resource": GPU, "limit": 2}))
        .claim("shared", &claim_spec(2, None))
        .running(["a1", "a2"].map(|name| queued(name).names_claim("shared")))
        .with([queued("a3").claims(1)])
        .without("a1");
    assert_eq!(scene.pass(3), NOTHING);
    assert_eq!(scene.without("a2").pass(3), "allocate a3=g0, bind a3@n0");
}

#[test]
fn a_queue_takes_its_guarantee_back_from_a_borrowers_claims() {
    let mut scene = Scene::with_driver(&[4])
        .queue("a", &json!({"resource": GPU, "guaranteed": 2}))
        .queue("b", &json!({"resource": GPU, "guaranteed": 2}))
        .running([queued("a1").claims(2), queued("a2").claims(2)])
        .with([queued("b1").claims(2)]);
    assert_eq!(scene.pass(3), "preempt a2");
    let mut scene = scene.without("a2").with([queued("b2").claims(2)]);
    assert_eq!(scene.pass(9), "allocate b1=g2+g3, bind b1@n0");
}

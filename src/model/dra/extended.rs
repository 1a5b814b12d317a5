//! Extended resources that a DeviceClass serves. The scheduler makes one claim for all that a pod asks of them.

use k8s_openapi::api::core::v1::{
    ContainerExtendedResourceRequest, PodExtendedResourceClaimStatus,
};
use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::claim::ClaimSpec;
use super::status::{Consumer, FINALIZER};
use crate::model::requests::DeviceRequest;

/// Marks such a claim.
pub const ANNOTATION: &str = "resource.kubernetes.io/extended-resource-claim";
/// A request is named after its place among the pod's.
const REQUEST: &str = "request-";

/// A resource that a node has only through DRA.
#[derive(Clone, Debug, PartialEq)]
pub struct Backed {
    pub resource: String,
    pub class: String,
}

/// It is known before the claim is made, so a repeated try makes no second one.
pub fn claim_name(pod: &str, uid: &str) -> String {
    let pod = pod[..pod.floor_char_boundary(190)].trim_end_matches(['.', '-']);
    format!("{pod}-extended-resources-{uid}")
}

/// How many devices a container needs beyond those that it can reuse.
fn own_units(asked: &[DeviceRequest], index: usize) -> u64 {
    let reused = reused_by(asked, index).map(|later| asked[later].units);
    asked[index]
        .units
        .saturating_sub(reused.fold(0, u64::saturating_add))
}

/// The containers that start after this init container has ended, and ask for its resource.
fn reused_by(asked: &[DeviceRequest], index: usize) -> impl Iterator<Item = usize> {
    let own = &asked[index];
    (index + 1..asked.len()).filter(move |&later| {
        own.init && !asked[later].init && asked[later].resource == own.resource
    })
}

/// The init container whose request holds what all the init containers need beyond the others' devices.
fn neediest_init(asked: &[DeviceRequest], resource: &str) -> Option<usize> {
    let inits = (0..asked.len()).filter(|&own| asked[own].init && asked[own].resource == resource);
    inits
        .max_by_key(|&own| own_units(asked, own))
        .filter(|&own| own_units(asked, own) > 0)
}

/// `None` when the pod asks for none of these resources.
pub fn spec(asked: &[DeviceRequest], backed: &[Backed]) -> Option<ClaimSpec> {
    let mut requests = Vec::new();
    for (index, own) in asked.iter().enumerate() {
        let Some(Backed { class, .. }) =
            backed.iter().find(|backed| backed.resource == own.resource)
        else {
            continue;
        };
        if !own.init || neediest_init(asked, &own.resource) == Some(index) {
            requests.push(request(
                format!("{REQUEST}{index}"),
                class,
                own_units(asked, index),
            ));
        }
    }
    (!requests.is_empty()).then(|| ClaimSpec::of(Some(with_requests(requests))))
}

fn request(name: String, class: &str, count: u64) -> api::DeviceRequest {
    api::DeviceRequest {
        name,
        exactly: Some(api::ExactDeviceRequest {
            device_class_name: class.into(),
            allocation_mode: Some("ExactCount".into()),
            count: Some(count.try_into().unwrap_or(i64::MAX)),
            ..api::ExactDeviceRequest::default()
        }),
        first_available: None,
    }
}

fn with_requests(requests: Vec<api::DeviceRequest>) -> api::ResourceClaimSpec {
    api::ResourceClaimSpec {
        devices: Some(api::DeviceClaim {
            requests: Some(requests),
            ..api::DeviceClaim::default()
        }),
    }
}

/// The claim to create for the pod.
pub fn claim(name: &str, spec: &ClaimSpec, pod: &[Consumer]) -> api::ResourceClaim {
    let owner = |pod: &Consumer| OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: pod.name.clone(),
        uid: pod.uid.clone(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    api::ResourceClaim {
        metadata: ObjectMeta {
            name: Some(name.into()),
            annotations: Some([(ANNOTATION.into(), "true".into())].into()),
            finalizers: Some(vec![FINALIZER.into()]),
            owner_references: Some(pod.iter().map(owner).collect()),
            ..ObjectMeta::default()
        },
        spec: Some(api_spec(spec)),
        status: None,
    }
}

/// A spec that `spec` has made, as it is written.
pub fn api_spec(spec: &ClaimSpec) -> api::ResourceClaimSpec {
    let each = spec.alternatives();
    with_requests(
        each.map(|own| request(own.name.clone(), &own.class, own.count.least() as u64))
            .collect(),
    )
}

/// The pod's resources that this claim stands for.
pub fn resources<'a>(
    asked: &'a [DeviceRequest],
    spec: &'a ClaimSpec,
) -> impl Iterator<Item = &'a str> {
    spec.alternatives().filter_map(|own| {
        let index: usize = own.name.strip_prefix(REQUEST)?.parse().ok()?;
        Some(&*asked.get(index)?.resource)
    })
}

/// Tells the kubelet which devices go into which container, and that the device plugin has no part in them.
pub fn pod_status(
    asked: &[DeviceRequest],
    claim: &str,
    spec: &ClaimSpec,
) -> PodExtendedResourceClaimStatus {
    let mut request_mappings = Vec::new();
    for (index, own) in asked.iter().enumerate() {
        if !resources(asked, spec).any(|resource| resource == own.resource) {
            continue;
        }
        let last = if own.init {
            neediest_init(asked, &own.resource)
        } else {
            Some(index)
        };
        let mut left = own.units;
        for source in reused_by(asked, index).chain(last) {
            if left > 0 {
                request_mappings.push(ContainerExtendedResourceRequest {
                    container_name: own.container.clone(),
                    resource_name: own.resource.clone(),
                    request_name: format!("{REQUEST}{source}"),
                });
            }
            left = left.saturating_sub(own_units(asked, source));
        }
    }
    PodExtendedResourceClaimStatus {
        resource_claim_name: claim.into(),
        request_mappings,
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    /// The claim's requests, and the requests of each container.
    fn served(containers: &[(&str, u64, bool)]) -> (String, String) {
        let asked = containers.iter().map(|&(name, units, init)| DeviceRequest {
            container: name.into(),
            resource: "x/r".into(),
            units,
            init,
        });
        let (asked, backed) = (
            asked.collect_vec(),
            Backed {
                resource: "x/r".into(),
                class: "c".into(),
            },
        );
        let spec = spec(&asked, &[backed]).unwrap();
        assert_eq!(ClaimSpec::of(Some(api_spec(&spec))), spec);
        let mappings = pod_status(&asked, "claim", &spec).request_mappings;
        (
            spec.alternatives()
                .map(|own| format!("{}={}", own.name, own.count.least()))
                .join(" "),
            mappings
                .iter()
                .map(|own| format!("{}:{}", own.container_name, own.request_name))
                .join(" "),
        )
    }

    #[test]
    fn init_containers_reuse_the_devices_of_later_containers_and_of_each_other() {
        let (requests, mappings) = served(&[("i", 1, true), ("a", 1, false), ("b", 2, false)]);
        assert_eq!(requests, "request-1=1 request-2=2");
        assert_eq!(mappings, "i:request-1 a:request-1 b:request-2");

        let (requests, mappings) = served(&[
            ("sidecar", 1, false),
            ("i", 3, true),
            ("j", 2, true),
            ("a", 1, false),
        ]);
        assert_eq!(requests, "request-0=1 request-1=2 request-3=1");
        assert_eq!(
            mappings,
            "sidecar:request-0 i:request-3 i:request-1 j:request-3 j:request-1 a:request-3"
        );
    }
}

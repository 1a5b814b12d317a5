//! The objects in a file that make no pods, and that count as if they had been applied.

use std::hash::BuildHasher;

use k8s_openapi::api::resource::v1::ResourceClaim;
use rustc_hash::FxBuildHasher;
use uuid::Uuid;

use super::template::path;
use crate::api::compute_domain::{ComputeDomain, ComputeDomainSpec};
use crate::api::key::Key;
use crate::api::nvidia_domain::{NvidiaDomain, backing_key};
use crate::api::pod_group::PodGroup;
use crate::cli::manifest::Document;
use crate::controllers::nvidia_domains;
use crate::model::dra::claim::Class;
use crate::model::dra::status::Claim;
use crate::model::quota::{Quota, Usage};
use crate::model::resources::Resources;
use crate::scheduler::cache::domain::DomainEntry;
use crate::scheduler::cache::dra::DraUpdate;
use crate::scheduler::cache::{Cache, Update};
use crate::scheduler::ingest::dra::spec_of_template;
use crate::scheduler::source::{self, GangSource, Object, SourceVisitor};

/// False when the document is no such object.
pub fn add(cache: &mut Cache, key: &Key, document: &Document) -> anyhow::Result<bool> {
    let spec = path(&[], "spec");
    match (document.group(), document.kind()) {
        (Some("oarlock.dev"), "PodGroup") => {
            cache.set_group(key, Some(PodGroup::new("", document.typed(&spec)?).into()));
        }
        (Some("oarlock.dev"), "ComputeDomain") => {
            let domain = ComputeDomain::new("", document.optional(&spec)?.unwrap_or_default());
            if cache.domain(key).is_none() {
                cache.set_domain(key, Some(DomainEntry::of(&domain)));
            }
        }
        (Some("resource.nvidia.com"), "ComputeDomain") => {
            add_nvidia_domain(
                cache,
                key,
                NvidiaDomain::new(&key.name, document.typed(&spec)?),
            );
        }
        (Some(""), "ResourceQuota") => {
            let before = cache
                .quotas(&key.namespace)
                .find(|(name, _)| **name == key.name);
            let mut requests = Resources::default();
            for (_, pod) in cache
                .pods()
                .filter(|(_, pod)| pod.key.namespace == key.namespace && !pod.finished())
            {
                requests.add(&pod.requests.total);
            }
            let pods = Usage::default().with_requests(requests);
            let quota =
                Quota::after_applying(document.typed(&[])?, before.map(|(_, quota)| quota), &pods);
            cache.apply(key, Update::Quota(Some(quota)));
        }
        (
            Some("resource.k8s.io"),
            kind @ ("DeviceClass" | "ResourceClaim" | "ResourceClaimTemplate"),
        ) => {
            let update = match kind {
                "DeviceClass" => DraUpdate::Class(Some(Class::of(document.typed(&[])?))),
                "ResourceClaimTemplate" => {
                    DraUpdate::Template(Some(spec_of_template(document.typed(&[])?)))
                }
                // A claim's spec cannot be changed.
                _ if cache.resource_claim(key).is_some() => return Ok(true),
                _ => {
                    let spec = document.optional(&spec)?;
                    DraUpdate::Claim(Some(
                        Claim::of(ResourceClaim {
                            spec,
                            ..ResourceClaim::default()
                        })
                        .into(),
                    ))
                }
            };
            cache.apply(key, Update::Dra(update));
        }
        (Some("trainer.kubeflow.org"), "TrainingRuntime" | "ClusterTrainingRuntime") => {}
        _ => {
            let mut reader = GroupReader {
                document,
                update: None,
            };
            source::visit_all(&mut reader);
            let Some(update) = reader.update else {
                return Ok(false);
            };
            cache.apply(key, update?);
        }
    }
    Ok(true)
}

/// With what the operator would make for it. One that exists has all that.
fn add_nvidia_domain(cache: &mut Cache, key: &Key, mut domain: NvidiaDomain) {
    let id = Uuid::from_u64_pair(0, FxBuildHasher.hash_one(key));
    domain.metadata.namespace = Some(key.namespace.clone());
    domain.metadata.uid = Some(id.to_string());
    let template = domain.template_key();
    if cache.claim_template(&template).is_none() {
        let spec = spec_of_template(nvidia_domains::template_of(&domain, id));
        let backing = DomainEntry::of(&ComputeDomain::new("", ComputeDomainSpec::default()));
        cache.set_domain(&backing_key(&key.namespace, id), Some(backing));
        cache.apply(
            key,
            Update::Dra(DraUpdate::NvidiaDomain(Some(domain.into()))),
        );
        cache.apply(&template, Update::Dra(DraUpdate::Template(Some(spec))));
    }
}

struct GroupReader<'a> {
    document: &'a Document,
    update: Option<anyhow::Result<Update>>,
}

impl SourceVisitor for GroupReader<'_> {
    fn visit<S: GangSource>(&mut self) {
        let (document, version) = (
            self.document,
            format!("{}/{}", S::API.group, S::API.version),
        );
        let is_a_group = ["PodGroup", "Workload"].contains(&S::API.kind);
        if is_a_group && document.kind() == S::API.kind && document.value["apiVersion"] == version {
            let object = document.typed::<Object<S>>(&[]);
            self.update =
                Some(object.map(|object| Update::Source(S::KIND, Some(S::describe(object)))));
        }
    }
}

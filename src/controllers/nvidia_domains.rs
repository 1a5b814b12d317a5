//! Gives each of NVIDIA's ComputeDomains a domain of Oarlock's behind it, its claim template and its status.
//! It owns the other two, so the garbage collector removes them with it.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::apimachinery::pkg::runtime::RawExtension;
use kube::api::ObjectMeta;
use kube::core::FinalizerExt;
use kube::runtime::reflector::Store;
use kube::{Api, Resource};
use uuid::Uuid;

use super::Context;
use crate::api::compute_domain::{ComputeDomain, ComputeDomainSpec, Member, Readiness};
use crate::api::key::Key;
use crate::api::names::dra::{CHANNEL_CLASS, CHANNEL_DRIVER};
use crate::api::names::finalizer;
use crate::api::nvidia_config::ChannelConfig;
use crate::api::nvidia_domain::{self, NvidiaDomain, NvidiaDomainStatus, NvidiaMember};
use crate::client::events::Subject;
use crate::client::{Error, request};
use crate::scheduler::cache::Cache;
use crate::scheduler::ingest::reference;
use crate::timers;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// From the first such domain on, unless NVIDIA's own DRA driver is installed.
    Auto,
    /// Also while it is, on the nodes where it does not run.
    Always,
    Never,
}

impl Mode {
    pub fn is_on(self, cache: &Cache) -> bool {
        cache.can_have_nvidia_domains()
            && match self {
                Self::Auto => cache.has_had_nvidia_domains() && !cache.has_nvidias_driver(),
                Self::Always => true,
                Self::Never => false,
            }
    }
}

#[derive(PartialEq)]
enum Template {
    Missing,
    Own,
    /// Its name is taken, perhaps by a deleted domain's that is about to go.
    Foreign,
}

pub async fn run(context: Arc<Context>, domains: Store<ComputeDomain>) {
    let queue = &context.scheduler.queues.backing_domains;
    let each = async |key: Key| {
        if let Err(error) = reconcile(&context, &domains, key.clone()).await {
            if !error.is_conflict() && !error.is_not_found() && !error.is_namespace_terminating() {
                tracing::warn!("cannot serve NVIDIA's ComputeDomain behind {key}: {error}");
            }
            queue.push_after(timers::RECONCILE_RETRY.get(), key);
        }
    };
    queue.stream().for_each_concurrent(8, each).await;
}

async fn reconcile(
    context: &Context,
    domains: &Store<ComputeDomain>,
    key: Key,
) -> Result<(), Error> {
    let (mode, own) = (context.nvidia_domains, key.clone());
    let found = context
        .scheduler
        .read(move |cache| observe(cache, &own).filter(|_| mode.is_on(cache)));
    let Some((domain, id, template)) = found.await else {
        return Ok(());
    };
    let client = || context.client.clone();
    let Some(backing) = domains.get(&reference(&key)) else {
        // Its watch brings this here again. So no pod has a claim before the cache has the domain.
        return request::create(
            &Api::namespaced(client(), &key.namespace),
            &backing_of(&domain, &key),
        )
        .await;
    };
    // Two writers would never agree.
    if domain.has_finalizer(nvidia_domain::FINALIZER) {
        return Ok(());
    }
    let warn = |why: &str| {
        let note = format!(
            "its ResourceClaimTemplate {} {why}",
            domain.template_key().name
        );
        context.scheduler.announce(
            Subject::of(&*domain)
                .warning("TemplateNotMade", &note)
                .once(),
        );
    };
    match template {
        Template::Own => {}
        Template::Foreign => {
            warn("exists already, and is not for this domain: delete that, or name another");
        }
        Template::Missing => match request::create(
            &Api::namespaced(client(), &key.namespace),
            &template_of(&domain, id),
        )
        .await
        {
            // The spec cannot be changed, so another try would be in vain.
            Err(error @ Error::Refused { code: 422, .. }) => warn(&format!("is refused: {error}")),
            made => made?,
        },
    }
    let members = backing.status.as_ref().map_or(&[][..], |own| &own.nodes);
    let status = Some(status_of(domain.spec.num_nodes, members, &template));
    if status != domain.status {
        let updated = NvidiaDomain {
            status,
            ..NvidiaDomain::clone(&domain)
        };
        request::replace_status(&Api::namespaced(client(), &key.namespace), &updated).await?;
    }
    Ok(())
}

fn observe(cache: &Cache, backing: &Key) -> Option<(Arc<NvidiaDomain>, Uuid, Template)> {
    let domain = cache.nvidia_domain(backing)?;
    let id = domain
        .id()
        .filter(|_| domain.metadata.deletion_timestamp.is_none())?;
    let template = match cache.claim_template(&domain.template_key()) {
        None => Template::Missing,
        Some(spec) if spec.domain == Some(id) => Template::Own,
        Some(_) => Template::Foreign,
    };
    Some((Arc::clone(domain), id, template))
}

fn owned_by(domain: &NvidiaDomain, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        owner_references: domain.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    }
}

/// NVIDIA's `numNodes` holds no pod back, and Oarlock's would.
fn backing_of(domain: &NvidiaDomain, key: &Key) -> ComputeDomain {
    ComputeDomain {
        metadata: ObjectMeta {
            finalizers: Some(vec![finalizer::DOMAIN.into()]),
            ..owned_by(domain, key.name.clone())
        },
        spec: ComputeDomainSpec::default(),
        status: None,
    }
}

pub fn template_of(domain: &NvidiaDomain, id: Uuid) -> api::ResourceClaimTemplate {
    const REQUEST: &str = "channel";
    let config = ChannelConfig {
        domain_id: id,
        allocation_mode: domain.spec.channel.allocation_mode,
    };
    let devices = api::DeviceClaim {
        requests: Some(vec![api::DeviceRequest {
            name: REQUEST.into(),
            exactly: Some(api::ExactDeviceRequest {
                device_class_name: CHANNEL_CLASS.into(),
                ..api::ExactDeviceRequest::default()
            }),
            first_available: None,
        }]),
        config: Some(vec![api::DeviceClaimConfiguration {
            requests: Some(vec![REQUEST.into()]),
            opaque: Some(api::OpaqueDeviceConfiguration {
                driver: CHANNEL_DRIVER.into(),
                parameters: RawExtension(config.parameters()),
            }),
        }]),
        constraints: None,
    };
    let labels = [
        (nvidia_domain::DOMAIN_LABEL.into(), id.to_string()),
        (nvidia_domain::TARGET_LABEL.into(), "Workload".into()),
    ];
    api::ResourceClaimTemplate {
        metadata: ObjectMeta {
            labels: Some(labels.into()),
            ..owned_by(domain, domain.template_key().name)
        },
        spec: Some(api::ResourceClaimTemplateSpec {
            metadata: None,
            spec: Some(api::ResourceClaimSpec {
                devices: Some(devices),
            }),
        }),
    }
}

/// As with NVIDIA's controller, a domain that asks for no nodes is ready with none.
fn status_of(wanted: u64, members: &[Member], template: &Template) -> NvidiaDomainStatus {
    let member = |own: &Member| NvidiaMember {
        name: own.name.clone(),
        ip_address: own
            .ip_address
            .map(|own| own.to_string())
            .unwrap_or_default(),
        clique_id: own.clique_id.clone(),
        index: own.index.into(),
        status: own.status,
    };
    let nodes: Vec<_> = members
        .iter()
        .filter(|own| own.is_active())
        .map(member)
        .collect();
    let is_ready = *template == Template::Own
        && nodes.len() as u64 >= wanted
        && nodes.iter().all(|own| own.status == Readiness::Ready);
    NvidiaDomainStatus {
        status: is_ready.into(),
        nodes,
    }
}

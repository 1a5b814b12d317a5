//! What a ResourceClaim asks for, and the DeviceClasses that it names.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::api::resource::v1 as api;
use k8s_openapi::jiff::Timestamp;
use uuid::Uuid;

use super::selection::{Selection, Selectors};
use super::{Nanos, is_set, nanos};
use crate::api::names::dra::CHANNEL_DRIVER;
use crate::api::nvidia_config::Config;
use crate::model::Signature;

/// The API server's limits on one claim.
pub const MOST_DEVICES: usize = 32;
pub const MOST_CONSUMERS: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub struct ClaimSpec {
    /// Each request as its alternatives, in the order in which they are tried.
    pub requests: Vec<Vec<Request>>,
    pub constraints: Vec<Constraint>,
    pub config: Vec<api::DeviceClaimConfiguration>,
    /// The UID of NVIDIA's ComputeDomain, for a claim on one of its channels.
    pub domain: Option<Uuid>,
    /// A feature of it that Oarlock cannot honour.
    pub unsupported: Option<&'static str>,
    pub signature: Signature,
}

#[derive(Debug, PartialEq)]
pub struct Request {
    /// An alternative's is `request/alternative`.
    pub name: String,
    pub class: String,
    pub selectors: Option<Arc<Selectors>>,
    pub count: Count,
    pub is_admin: bool,
    pub tolerations: Vec<api::DeviceToleration>,
    pub capacity: BTreeMap<String, Nanos>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Exactly(usize),
    All,
}

#[derive(Debug, PartialEq)]
pub struct Constraint {
    /// An empty list stands for all.
    pub requests: Vec<String>,
    pub attribute: String,
    /// The devices must all differ in it, and not all agree.
    pub is_distinct: bool,
}

#[derive(Debug, PartialEq)]
pub struct Class {
    /// `None` when one of them is of an unknown kind.
    pub selectors: Option<Arc<Selectors>>,
    pub config: Vec<api::OpaqueDeviceConfiguration>,
    pub extended_resource: Option<String>,
    pub created: Timestamp,
}

impl ClaimSpec {
    pub fn of(spec: Option<api::ResourceClaimSpec>) -> Self {
        let devices = spec.and_then(|spec| spec.devices).unwrap_or_default();
        let signature = Signature::of_debug(&devices);
        let read = || {
            let requests = devices.requests.into_iter().flatten();
            let constraints = devices.constraints.into_iter().flatten();
            Ok(Self {
                requests: requests.map(alternatives).try_collect()?,
                constraints: constraints.map(Constraint::of).try_collect()?,
                domain: devices
                    .config
                    .iter()
                    .flatten()
                    .filter_map(domain_of)
                    .next_back(),
                config: devices.config.unwrap_or_default(),
                unsupported: None,
                signature,
            })
        };
        read().unwrap_or_else(|what| Self {
            unsupported: Some(what),
            signature,
            ..Self::default()
        })
    }

    pub fn alternatives(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().flatten()
    }

    pub fn request(&self, name: &str) -> Option<&Request> {
        self.alternatives().find(|own| own.name == name)
    }

    /// The classes of which it takes devices whichever alternatives are chosen, each with the fewest.
    pub fn least(&self) -> impl Iterator<Item = (&str, u64)> {
        self.requests.iter().filter_map(|alternatives| {
            let class = alternatives
                .iter()
                .map(|own| &*own.class)
                .all_equal_value()
                .ok()?;
            let held = |own: &Request| if own.is_admin { 0 } else { own.count.least() };
            Some((class, alternatives.iter().map(held).min()? as u64))
        })
    }
}

fn domain_of(entry: &api::DeviceClaimConfiguration) -> Option<Uuid> {
    let opaque = entry
        .opaque
        .as_ref()
        .filter(|own| own.driver == CHANNEL_DRIVER)?;
    match Config::parse(&opaque.parameters.0) {
        Ok(Config::Channel(channel)) => Some(channel.domain_id),
        _ => None,
    }
}

fn alternatives(request: api::DeviceRequest) -> Result<Vec<Request>, &'static str> {
    if let Some(exact) = request.exactly {
        return Ok(vec![Request::of(request.name, exact)?]);
    }
    let listed = request.first_available.filter(|listed| !listed.is_empty());
    let each = listed
        .ok_or("an unknown kind of request")?
        .into_iter()
        .map(|own| {
            let exact = api::ExactDeviceRequest {
                admin_access: None,
                allocation_mode: own.allocation_mode,
                capacity: own.capacity,
                count: own.count,
                derived_attributes: own.derived_attributes,
                device_class_name: own.device_class_name,
                selectors: own.selectors,
                tolerations: own.tolerations,
            };
            Request::of(format!("{}/{}", request.name, own.name), exact)
        });
    each.collect()
}

impl Request {
    fn of(name: String, request: api::ExactDeviceRequest) -> Result<Self, &'static str> {
        if is_set(request.derived_attributes.as_ref()) {
            return Err("derivedAttributes");
        }
        let count = match request.allocation_mode.as_deref() {
            Some("All") => Count::All,
            None | Some("" | "ExactCount") => Count::Exactly(
                usize::try_from(request.count.unwrap_or(1))
                    .unwrap_or(1)
                    .max(1),
            ),
            Some(_) => return Err("an unknown allocationMode"),
        };
        let selectors = Selectors::of(request.selectors).ok_or("an unknown kind of selector")?;
        let capacity = request
            .capacity
            .and_then(|own| own.requests)
            .into_iter()
            .flatten();
        Ok(Self {
            name,
            class: request.device_class_name,
            selectors: (!selectors.is_empty()).then(|| selectors.into()),
            count,
            is_admin: request.admin_access == Some(true),
            tolerations: request.tolerations.unwrap_or_default(),
            capacity: capacity
                .map(|(name, amount)| (name, nanos(&amount)))
                .collect(),
        })
    }
}

/// Whether a constraint's or a configuration's list of requests covers this one. A parent covers its alternatives.
pub fn covers(listed: &[String], request: &str) -> bool {
    let parent = request
        .split_once('/')
        .map_or(request, |(parent, _)| parent);
    listed.is_empty() || listed.iter().any(|name| name == request || name == parent)
}

impl Count {
    pub fn least(self) -> usize {
        match self {
            Self::Exactly(count) => count,
            Self::All => 1,
        }
    }
}

impl Constraint {
    fn of(constraint: api::DeviceConstraint) -> Result<Self, &'static str> {
        let is_distinct = constraint.match_attribute.is_none();
        let attribute = constraint.match_attribute.or(constraint.distinct_attribute);
        Ok(Self {
            requests: constraint.requests.unwrap_or_default(),
            attribute: attribute.ok_or("an unknown kind of constraint")?,
            is_distinct,
        })
    }
}

impl Class {
    pub fn of(class: api::DeviceClass) -> Self {
        let (spec, created) = (
            class.spec.unwrap_or_default(),
            class.metadata.creation_timestamp,
        );
        Self {
            selectors: Selectors::of(spec.selectors).map(Arc::new),
            config: spec
                .config
                .into_iter()
                .flatten()
                .filter_map(|own| own.opaque)
                .collect(),
            extended_resource: spec.extended_resource_name.filter(|name| !name.is_empty()),
            created: created.map(|time| time.0).unwrap_or_default(),
        }
    }

    /// Its own selectors, followed by the request's.
    pub fn selection(&self, request: Option<&Request>) -> Option<Selection> {
        Some(Selection {
            class: self.selectors.clone()?,
            own: request.and_then(|request| request.selectors.clone()),
        })
    }
}

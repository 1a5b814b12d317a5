//! Other projects' APIs that describe a gang. Each is a `GangSource`, and keeps only the fields that Oarlock needs.

mod blueprint;
mod coscheduling;
mod group;
pub mod jobset;
pub mod kubeflow;
pub mod kubernetes;
pub mod leader_worker;
pub mod ray;
pub mod volcano;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::blueprint::{Blueprint, Colocation, Role, fill_in_requests};
pub use self::group::{Priority, Progress, SourceGroup, StatusPatch};
use crate::api::workload::SourceKind;

/// Where the API server serves a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApiName {
    pub group: &'static str,
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

/// Implemented by the kind's spec.
pub trait GangSource: Clone + Debug + Default + DeserializeOwned + Send + Sync + 'static {
    const API: ApiName;
    const KIND: SourceKind;
    type Status: Clone + Debug + Default + DeserializeOwned + Send + Sync;

    fn describe(object: Object<Self>) -> Description;
}

#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "")]
pub struct Object<S: GangSource> {
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: S,
    #[serde(default)]
    pub status: S::Status,
}

/// For a kind whose status says nothing that Oarlock needs.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct NoStatus {}

#[derive(Clone, Debug, PartialEq)]
pub enum Description {
    Group(Box<SourceGroup>),
    /// A Kubernetes 1.35 Workload's groups, by name.
    Groups(BTreeMap<String, SourceGroup>),
    Workload(Blueprint),
}

impl<S: GangSource> kube::Resource for Object<S> {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        S::API.kind.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        S::API.group.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        S::API.version.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        S::API.plural.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Does one thing for each `GangSource`.
pub trait SourceVisitor {
    fn visit<S: GangSource>(&mut self);
}

/// Of two versions of one kind, the preferred comes first.
pub fn visit_all(visitor: &mut impl SourceVisitor) {
    visitor.visit::<crate::api::coscheduling::ForeignSpec>();
    visitor.visit::<volcano::PodGroup>();
    visitor.visit::<kubernetes::PodGroup<kubernetes::V1Beta1>>();
    visitor.visit::<kubernetes::PodGroup<kubernetes::V1Alpha3>>();
    visitor.visit::<kubernetes::PodGroup<kubernetes::V1Alpha2>>();
    visitor.visit::<kubernetes::Workload>();
    visitor.visit::<jobset::JobSet>();
    visitor.visit::<leader_worker::LeaderWorkerSet>();
    visitor.visit::<kubeflow::PyTorchJob>();
    visitor.visit::<kubeflow::MpiJob>();
    visitor.visit::<ray::RayCluster>();
}

/// The schemas allow negative counts.
fn amount(number: Option<i32>, default: u32) -> u32 {
    number.map_or(default, |number| number.try_into().unwrap_or(0))
}

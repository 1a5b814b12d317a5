//! A pod of any Kubernetes release. Only 1.35 has `spec.workloadRef`, which k8s-openapi's `PodSpec` would drop.

use std::borrow::Cow;
use std::fmt;

use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};
use kube::api::ObjectMeta;
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
pub struct AnyPod {
    #[serde(default)]
    metadata: ObjectMeta,
    spec: Option<Spec>,
    status: Option<PodStatus>,
}

impl From<AnyPod> for Pod {
    fn from(
        AnyPod {
            metadata,
            spec,
            status,
        }: AnyPod,
    ) -> Self {
        Self {
            metadata,
            spec: spec.map(|spec| spec.0),
            status,
        }
    }
}

/// It has a `workloadRef` as its `schedulingGroup`, with the name `workload/group/replica key`.
#[derive(Clone, Debug)]
struct Spec(PodSpec);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadRef {
    name: String,
    pod_group: String,
    pod_group_replica_key: String,
}

impl<'de> Deserialize<'de> for Spec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SpecVisitor)
    }
}

/// serde's `flatten` would do the same, but builds each spec as a tree first.
struct SpecVisitor;

impl<'de> Visitor<'de> for SpecVisitor {
    type Value = Spec;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a pod's spec")
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Spec, M::Error> {
        let mut fields = Fields {
            map,
            workload: None,
        };
        let mut spec = PodSpec::deserialize(MapAccessDeserializer::new(&mut fields))?;
        if let Some(WorkloadRef {
            name,
            pod_group,
            pod_group_replica_key,
        }) = fields.workload
        {
            spec.scheduling_group.get_or_insert_default().pod_group_name =
                Some(format!("{name}/{pod_group}/{pod_group_replica_key}"));
        }
        Ok(Spec(spec))
    }
}

struct Fields<M> {
    map: M,
    workload: Option<WorkloadRef>,
}

#[derive(Deserialize)]
struct FieldName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de, M: MapAccess<'de>> MapAccess<'de> for Fields<M> {
    type Error = M::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, M::Error> {
        while let Some(FieldName(name)) = self.map.next_key()? {
            if name != "workloadRef" {
                return seed.deserialize(StrDeserializer::new(&name)).map(Some);
            }
            self.workload = self.map.next_value()?;
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, M::Error> {
        self.map.next_value_seed(seed)
    }
}

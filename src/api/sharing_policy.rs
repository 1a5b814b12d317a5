use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::mig::MigRule;
use super::names::resource;
use super::quantity::Amount;

/// Which nodes the policy covers, and how their GPUs are shared.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "oarlock.dev",
    version = "v1alpha1",
    kind = "SharingPolicy",
    status = "SharingPolicyStatus"
)]
#[kube(plural = "sharingpolicies", category = "oarlock")]
#[kube(doc = "How the GPUs of a set of nodes are shared. One policy applies to a node.")]
#[kube(printcolumn(name = "Priority", type_ = "integer", json_path = ".spec.priority"))]
#[kube(printcolumn(
    name = "Matched",
    type_ = "integer",
    json_path = ".status.matchedNodes"
))]
#[kube(printcolumn(
    name = "Applied",
    type_ = "integer",
    json_path = ".status.appliedNodes"
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
))]
#[kube(printcolumn(
    name = "Age",
    type_ = "date",
    json_path = ".metadata.creationTimestamp"
))]
#[serde(rename_all = "camelCase")]
pub struct SharingPolicySpec {
    /// The nodes that it covers. Absent means every node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// Among the policies that cover a node the highest priority wins, then the first name.
    #[serde(default)]
    pub priority: i32,
    /// For each GPU the first matching rule applies. A GPU that none matches is offered whole.
    #[serde(default)]
    #[schemars(length(max = 64))]
    pub sharing: Vec<SharingRule>,
    /// How many GPUs in use may be off offer at once while their sharing changes: a number, or a percentage of the GPUs that are shared or await a change, on the nodes where the policy wins. The default is 10%. A percentage above 0 allows one GPU at least, and with 0 a GPU changes only when it happens to be idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_draining: Option<MaxDraining>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaxDraining(IntOrString);

impl MaxDraining {
    /// A Deployment's rollout may lack a quarter of its pods, and the draining GPUs' shares must stay below that.
    pub fn usual() -> Self {
        Self(IntOrString::String("10%".into()))
    }

    /// How many of so many GPUs.
    pub fn of(&self, gpus: usize) -> usize {
        match &self.0 {
            IntOrString::Int(number) => usize::try_from(*number).unwrap_or(0),
            IntOrString::String(text) => match text.strip_suffix('%').map(str::parse::<usize>) {
                Some(Ok(0) | Err(_)) => 0,
                Some(Ok(percent)) => (gpus.saturating_mul(percent) / 100).max(1),
                None => text.parse().unwrap_or(0),
            },
        }
    }
}

impl JsonSchema for MaxDraining {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "MaxDraining".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": "^((100|[1-9]?[0-9])%|[0-9]{1,9})$",
            "minimum": 0,
            "maximum": i32::MAX,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.strategy) || has(self.offerAs)").message("set strategy, offerAs or both"))]
#[x_kube(validation = Rule::new("!has(self.strategy) || self.strategy in ['Exclusive', 'MIG'] || has(self.shares) != (has(self.byMemory) && self.byMemory)").message("set either shares or byMemory"))]
#[x_kube(validation = Rule::new("!(has(self.byMemory) && self.byMemory) || has(self.maxPerContainer)").message("byMemory needs maxPerContainer"))]
#[x_kube(validation = Rule::new("!(has(self.byMemory) && self.byMemory && has(self.memoryPerShare))").message("with byMemory a unit is 1Gi: remove memoryPerShare"))]
#[x_kube(validation = Rule::new("!has(self.shares) || !has(self.maxPerContainer) || self.maxPerContainer <= self.shares").message("maxPerContainer cannot exceed shares"))]
#[x_kube(validation = Rule::new("(has(self.strategy) && self.strategy == 'MPS') || !(has(self.memoryPerShare) || has(self.threadPercentPerShare))").message("only MPS enforces memoryPerShare and threadPercentPerShare"))]
#[x_kube(validation = Rule::new("(has(self.strategy) && self.strategy != 'Exclusive') || !(has(self.shares) || (has(self.byMemory) && self.byMemory) || has(self.resourceName) || has(self.maxPerContainer) || has(self.reservedMemory))").message("an Exclusive rule takes only devices"))]
#[x_kube(validation = Rule::new("!has(self.mig) || (has(self.strategy) && self.strategy == 'MIG')").message("mig needs the strategy MIG"))]
#[x_kube(validation = Rule::new("!has(self.strategy) || self.strategy != 'MIG' || !(has(self.shares) || has(self.byMemory) || has(self.maxPerContainer) || has(self.reservedMemory) || has(self.onDemand))").message("a MIG rule takes only devices, offerAs, resourceName and mig, which has its own onDemand"))]
#[x_kube(validation = Rule::new("!has(self.strategy) || self.strategy != 'MIG' || !has(self.resourceName) || self.resourceName == 'nvidia.com/gpu'").message("a MIG rule's resourceName can only be nvidia.com/gpu"))]
pub struct SharingRule {
    /// The GPUs that the rule matches. Absent means every NVIDIA GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices: Option<DeviceSelector>,
    /// MPS shares with limits, TimeSlicing shares with none, MIG cuts the GPU into instances, and Exclusive offers the GPU whole. A rule with offerAs may leave it out, for Exclusive.
    #[serde(default)]
    #[schemars(transform = without_default)]
    pub strategy: Strategy,
    /// How pods get the GPU or its shares: as a resource of the DevicePlugin, which is the default, through the resource claims of DRA, or Both. With Both, the first holder decides until the GPU is idle again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offer_as: Option<OfferAs>,
    /// With the strategy MIG, how the GPU is cut. With neither profiles nor onDemand, the instances that exist are offered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<MigRule>,
    /// How many equal shares the GPU has.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub shares: Option<u32>,
    /// Offer the GPU in units of 1 GiB of its memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_memory: Option<bool>,
    /// What pods ask for. The default is nvidia.com/gpu.shared, or nvidia.com/gpu.gib with byMemory. MIG instances are named by their profile, unless this is nvidia.com/gpu.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 317),
        regex(
            pattern = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"
        )
    )]
    pub resource_name: Option<String>,
    /// The most units that one container may take, and the MPS daemon's own limit. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_per_container: Option<u32>,
    /// Memory kept out of the units. The default is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_memory: Option<Amount>,
    /// The memory limit of one share. The default divides the GPU's memory equally.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_share: Option<Amount>,
    /// The thread limit of one unit, in percent. The default divides 100 equally.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub thread_percent_per_share: Option<u32>,
    /// Also offer an idle GPU whole. Its first use decides, until it is idle again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<bool>,
}

/// OLM refuses an upgrade that gives a field a default.
fn without_default(schema: &mut Schema) {
    schema.remove("default");
}

impl SharingRule {
    /// What pods ask for to get a GPU under this rule. The names of MIG instances depend on the GPU.
    pub fn resource(&self) -> &str {
        match (self.strategy, self.by_memory) {
            (Strategy::Exclusive | Strategy::Mig, _) => resource::GPU,
            (_, Some(true)) => self.resource_name.as_deref().unwrap_or(resource::GPU_GIB),
            _ => self
                .resource_name
                .as_deref()
                .unwrap_or(resource::GPU_SHARED),
        }
    }

    pub fn offers_to_claims(&self) -> bool {
        self.offer_as.is_some_and(OfferAs::has_claims)
    }
}

/// A GPU matches when it is in every list that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceSelector {
    /// GPU indices, as nvidia-smi shows them. Each must exist on the node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indices: Vec<u32>,
    /// Product names, where * stands for any text and ? for one character.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub products: Vec<String>,
    /// GPU UUIDs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ids: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    #[serde(rename = "MPS")]
    Mps,
    TimeSlicing,
    #[default]
    Exclusive,
    #[serde(rename = "MIG")]
    Mig,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OfferAs {
    #[default]
    DevicePlugin,
    #[serde(rename = "DRA")]
    Dra,
    Both,
}

impl OfferAs {
    pub fn has_plugin(self) -> bool {
        self != Self::Dra
    }

    pub fn has_claims(self) -> bool {
        self != Self::DevicePlugin
    }
}

/// How far the policy has spread. Only the operator writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharingPolicyStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Nodes with an agent that the selector matches, whether or not this policy wins there.
    #[serde(default)]
    pub matched_nodes: u32,
    /// Nodes where it wins and is fully in force.
    #[serde(default)]
    pub applied_nodes: u32,
    /// The GPUs in use that take no new pods until their sharing has changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<DrainingGpu>,
    /// Ready: it is in force on every node where it wins, or what holds it up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DrainingGpu {
    /// Its node.
    pub node: String,
    /// Its UUID.
    pub id: String,
    /// Its index.
    pub index: u32,
    /// The first 5 of the pods that hold it, as namespace/name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
}

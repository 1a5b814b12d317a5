//! The random workloads.

use std::collections::BTreeSet;

use clap::ValueEnum;
use rand::RngExt;
use rand::seq::IndexedRandom;
use serde_json::{from_value, json};

use super::{QUEUES, Run};
use crate::api::names::resource::GPU;
use crate::api::names::{annotation, label};
use crate::api::pod_group::PodGroup;
use crate::api::recovery::OnDeviceFault;
use crate::scheduler::simulation::checker::{Rule, Tenant};
use crate::scheduler::simulation::objects::{SHARE, pod};
use crate::scheduler::simulation::workloads::{Controller, Workload};

impl Run {
    /// Each fits the empty cluster, with a surge pod.
    pub(super) fn add_tenant(&mut self) {
        let (random, name) = (&mut self.random, format!("w{}", self.checker.tenants.len()));
        let (resource, amount) = *[(GPU, 1), (GPU, 2), (GPU, 2), (SHARE, 1), (SHARE, 2)]
            .choose(random)
            .unwrap();
        let (size, evicts_on_loss) = (random.random_range(1..=3), random.random_bool(0.3));
        let min = if random.random_bool(0.2) {
            random.random_range(1..=size)
        } else {
            size
        };
        let rules = [
            Rule::None,
            Rule::OneRack,
            Rule::NearEachOther,
            Rule::Volume,
            Rule::OneForEachHost,
        ];
        let rule = *rules[..if resource == GPU { 5 } else { 4 }]
            .choose(random)
            .unwrap();
        let asking = if self.has_claims && resource == GPU && random.random_bool(0.7) {
            pod(&name).claims(amount)
        } else {
            pod(&name).asks(resource, amount)
        };
        let mut template = asking.priority(*[0, 0, 0, 5, 9].choose(random).unwrap());
        template = match rule {
            Rule::None => template,
            Rule::OneRack => template.annotate(annotation::TOPOLOGY_REQUIRED, "rack"),
            Rule::NearEachOther => template.requires("podAffinity", &name, "rack"),
            Rule::OneForEachHost => template.requires("podAntiAffinity", &name, "host"),
            Rule::Volume => template.mounts("data"),
        };
        if self.simulation.world.queue(QUEUES[0].0).is_some() {
            template = template.label(label::QUEUE, QUEUES.choose(random).unwrap().0);
        }
        let mut on_device_fault = OnDeviceFault::Report;
        if self.has_device_faults {
            on_device_fault = *OnDeviceFault::value_variants().choose(random).unwrap();
            template = template.annotate(annotation::ON_DEVICE_FAULT, &on_device_fault.to_string());
        }
        let controller = match random.random_range(0..4) {
            0 => Controller::Deployment(vec![size]),
            1 => Controller::Other,
            _ => Controller::Job {
                completions: size * random.random_range(1..=2),
                indexed: random.random(),
                succeeded: BTreeSet::new(),
            },
        };
        let loss = if evicts_on_loss { "Evict" } else { "Wait" };
        if matches!(controller, Controller::Other) {
            let spec = json!({"minMember": min, "onMemberLoss": loss, "topology": {"required": (rule == Rule::OneRack).then_some("rack")}});
            self.simulation
                .world
                .put_group(PodGroup::new(&name, from_value(spec).unwrap()));
            template = template.in_group(&name);
        } else {
            let text = if min == size && random.random() {
                "all".into()
            } else {
                min.to_string()
            };
            template = template
                .annotate(annotation::MIN_MEMBER, &text)
                .annotate(annotation::ON_MEMBER_LOSS, loss);
        }
        let workload = Workload {
            name,
            template,
            size,
            min,
            controller,
            made: 0,
        };
        self.checker.tenants.push(Tenant {
            workload,
            rule,
            evicts_on_loss,
            on_device_fault,
        });
    }
}

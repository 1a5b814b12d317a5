//! The pods that a manifest's object would make.

use std::cmp::Reverse;

use itertools::Itertools;
use kube::api::ObjectMeta;

use super::template::{Template, path};
use crate::api::names::{self, annotation};
use crate::api::workload;
use crate::cli::manifest::Document;
use crate::model::resources::Resources;
use crate::scheduler::GANG_LIMIT;
use crate::scheduler::gang::phases_of;
use crate::scheduler::source::{
    Blueprint, Colocation, Description, GangSource, Object, Role, jobset, kubeflow, leader_worker,
    ray,
};

pub const KINDS: &str = "JobSet, LeaderWorkerSet, PyTorchJob, TrainJob, MPIJob, RayCluster, RayJob, SparkApplication, Pod, Job, CronJob, Deployment, StatefulSet or ReplicaSet";

/// The labels in which a Job's controller gives its pods the Job's name.
const JOB_NAME_LABELS: [&str; 2] = ["job-name", "batch.kubernetes.io/job-name"];

pub struct Workload<'a> {
    pub document: &'a Document,
    pub templates: Vec<Template<'a>>,
    pub parts: Vec<Part>,
    pub notes: Vec<String>,
}

/// Pods from one template that run at once.
#[derive(Clone, Default)]
pub struct Part {
    /// An index into the workload's templates.
    pub template: usize,
    pub count: u32,
    /// Parts with the same one are one gang, if they ask for one and name no group.
    pub owner: String,
    pub exclusive: Option<Exclusive>,
}

/// Pods that have one domain to themselves.
#[derive(Clone, PartialEq)]
pub struct Exclusive {
    /// The node label.
    pub key: String,
    /// The framework's pod label that tells them from others, and what stands for their value of it.
    pub label: &'static str,
    pub value: String,
}

/// Which of a framework's pods make one gang.
#[derive(Clone, Copy, PartialEq)]
enum Grouping {
    Whole,
    ByRole,
    ByJob,
}

/// Takes off a `group-by` that names a label which the controller adds, and returns what that comes to.
fn take_grouping(metadata: &mut ObjectMeta, by_default: Grouping) -> Grouping {
    let Some(key) = workload::annotation(metadata, annotation::GROUP_BY) else {
        return by_default;
    };
    let prefixes = [
        "jobset.sigs.k8s.io/",
        "leaderworkerset.sigs.k8s.io/",
        "training.kubeflow.org/",
        "ray.io/",
    ];
    let grouping = if workload::is_role_label(key) {
        Grouping::ByRole
    } else if [names::jobset::JOB_KEY, names::jobset::JOB_INDEX].contains(&key)
        || JOB_NAME_LABELS.contains(&key)
    {
        Grouping::ByJob
    } else if prefixes.iter().any(|prefix| key.starts_with(prefix)) {
        Grouping::Whole
    } else {
        return by_default;
    };
    metadata
        .annotations
        .get_or_insert_default()
        .remove(annotation::GROUP_BY);
    grouping
}

impl<'a> Workload<'a> {
    /// `None` for a kind that makes no pods that Oarlock can count.
    pub fn of(document: &'a Document) -> anyhow::Result<Option<Self>> {
        let is = |group: &str| document.group().is_none_or(|own| own == group);
        let job = ["parallelism", "completions"];
        let workload = match document.kind() {
            "Pod" if is("") => Self::plain(document, "", &[]),
            "Job" if is("batch") => Self::plain(document, "spec", &job),
            "CronJob" if is("batch") => Self::plain(document, "spec.jobTemplate.spec", &job),
            "Deployment" | "StatefulSet" | "ReplicaSet" if is("apps") => {
                Self::plain(document, "spec", &["replicas"])
            }
            // By now the other two have a JobSet's spec.
            "JobSet" | "TrainJob" | "SparkApplication" => {
                Self::framework::<jobset::JobSet>(document, "spec", 1)
            }
            "LeaderWorkerSet" => {
                let groups = document.optional(&path(&[], "spec.replicas"))?.unwrap_or(1);
                Self::framework::<leader_worker::LeaderWorkerSet>(document, "spec", groups)
            }
            "PyTorchJob" => Self::framework::<kubeflow::PyTorchJob>(document, "spec", 1),
            "MPIJob" => Self::framework::<kubeflow::MpiJob>(document, "spec", 1),
            "RayCluster" => Self::ray(document, "spec"),
            "RayJob" if !document.value["spec"]["rayClusterSpec"].is_null() => {
                Self::ray(document, "spec.rayClusterSpec")
            }
            _ => return Ok(None),
        }?;
        Ok(Some(workload).filter(|workload| !workload.parts.is_empty()))
    }

    /// The first of the `sizes` gives the number of pods, and the others cap it.
    fn plain(document: &'a Document, spec: &str, sizes: &[&str]) -> anyhow::Result<Self> {
        let (spec, mut count) = (path(&[], spec), 1);
        for (index, field) in sizes.iter().enumerate() {
            if let Some(given) = document.optional::<u32>(&path(&spec, field))? {
                count = if index == 0 { given } else { count.min(given) };
            }
        }
        let mut template = Template::at(
            document,
            if spec.is_empty() {
                spec
            } else {
                path(&spec, "template")
            },
        )?;
        if document.kind() == "Job" {
            let labels = JOB_NAME_LABELS.map(|key| (key.into(), document.name().into()));
            template
                .metadata
                .labels
                .get_or_insert_default()
                .extend(labels);
        }
        template.claims = document
            .optional(&path(&[], "spec.volumeClaimTemplates"))?
            .unwrap_or_default();
        Ok(Self {
            document,
            templates: vec![template],
            parts: vec![Part {
                count: count.max(1),
                ..Part::default()
            }],
            notes: Vec::new(),
        })
    }

    fn ray(document: &'a Document, spec: &str) -> anyhow::Result<Self> {
        let mut workload = Self::framework::<ray::RayCluster>(document, spec, 1)?;
        if document.optional(&path(&path(&[], spec), "enableInTreeAutoscaling"))? == Some(true) {
            workload
                .notes
                .push("counted at its minReplicas, and without the autoscaler's container".into());
        }
        let mode = document.value["spec"]["submissionMode"].as_str();
        if document.kind() == "RayJob"
            && mode.is_none_or(|mode| ["K8sJobMode", "SidecarMode"].contains(&mode))
        {
            workload.notes.push("its submitter is not counted".into());
        }
        Ok(workload)
    }

    fn framework<S: GangSource>(
        document: &'a Document,
        spec: &str,
        groups: u32,
    ) -> anyhow::Result<Self> {
        let object = Object::<S> {
            metadata: document
                .optional(&path(&[], "metadata"))?
                .unwrap_or_default(),
            spec: document.typed(&path(&[], spec))?,
            status: Default::default(),
        };
        let mut workload = Self {
            document,
            templates: Vec::new(),
            parts: Vec::new(),
            notes: Vec::new(),
        };
        let Description::Workload(blueprint) = S::describe(object) else {
            return Ok(workload);
        };
        let roles = at_the_peak(&blueprint);
        if roles.len()
            < blueprint
                .roles
                .iter()
                .filter(|role| role.count() > 0)
                .count()
        {
            let names = crate::model::list_of(roles.iter().map(|role| &role.name));
            workload
                .notes
                .push(format!("counted at its largest stage, with {names}"));
        }
        let (groups, pods) = (
            groups.max(1) as usize,
            roles
                .iter()
                .map(|role| role.count())
                .fold(0, usize::saturating_add),
        );
        if pods.saturating_mul(groups) > GANG_LIMIT {
            return Ok(workload);
        }
        let with_leader = roles.iter().find_map(|role| match &role.colocation {
            Some(Colocation::WithLeader(key)) => Some(key),
            _ => None,
        });
        for role in &roles {
            let mut template =
                Template::at(document, path(&[], &role.path.replacen("spec", spec, 1)))?;
            // With a number, each of a JobSet's Jobs is a gang.
            let is_by_job = S::KIND == workload::SourceKind::JobSet && !role.asks_for_all;
            let grouping = take_grouping(
                &mut template.metadata,
                if is_by_job {
                    Grouping::ByJob
                } else {
                    Grouping::Whole
                },
            );
            let index = workload.templates.len();
            for (group, job) in (0..groups).cartesian_product(0..role.jobs) {
                let of_job = format!("{group}-{index}-{job}");
                let exclusive = match &role.colocation {
                    Some(Colocation::EachJob(key)) => {
                        Some((key, names::jobset::JOB_KEY, of_job.clone()))
                    }
                    _ => {
                        with_leader.map(|key| (key, names::leader_worker::GROUP, group.to_string()))
                    }
                };
                workload.parts.push(Part {
                    template: index,
                    count: role.size,
                    owner: match grouping {
                        Grouping::Whole => group.to_string(),
                        Grouping::ByRole => format!("{group}-{index}"),
                        Grouping::ByJob => of_job,
                    },
                    exclusive: exclusive.map(|(key, label, value)| Exclusive {
                        key: key.clone(),
                        label,
                        value,
                    }),
                });
            }
            workload.templates.push(template);
        }
        Ok(workload)
    }
}

/// The roles that run together when the workload takes the most.
fn at_the_peak(blueprint: &Blueprint) -> Vec<&Role> {
    let phases = phases_of(blueprint);
    let in_phase = |phase: u32| {
        let roles = blueprint.roles.iter().zip(&phases);
        roles
            .filter(|(role, own)| role.count() > 0 && own.contains(&phase))
            .map(|(role, _)| role)
            .collect_vec()
    };
    let size = |roles: &Vec<&Role>| {
        let sum = |amount: fn(&Resources) -> u64| {
            let amounts = roles
                .iter()
                .map(|role| amount(&role.usage.requests).saturating_mul(role.count() as u64));
            amounts.fold(0, u64::saturating_add)
        };
        Reverse((
            sum(Resources::accelerators),
            sum(|own| own.get("cpu")),
            sum(|own| own.get("memory")),
        ))
    };
    phases
        .iter()
        .map(|own| own.start)
        .unique()
        .map(in_phase)
        .min_by_key(size)
        .unwrap_or_default()
}

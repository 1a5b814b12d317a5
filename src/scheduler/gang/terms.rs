//! What a gang asks for, from its pods, their owners and the groups that they name.

use std::collections::{BTreeMap, HashSet};

use super::members::Member;
use super::roles::{self, RoleNeed, Stages};
use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::names::annotation::{MIN_MEMBER, TOPOLOGY_REQUIRED};
use crate::api::pod_group::{PodGroupSpec, Topology};
use crate::api::workload::{Membership, Size, SourceKind, SourceRef, Template, fill_in};
use crate::model::count;
use crate::scheduler::cache::Cache;
use crate::scheduler::cache::owner::Owner;
use crate::scheduler::source::{Colocation, Role, SourceGroup};

/// What a gang's spec does not say.
#[derive(Default)]
pub struct Composition<'a> {
    pub roles: Vec<RoleNeed<'a>>,
    /// Set when its pods do not all come at once.
    pub stages: Option<Stages<'a>>,
    pub source: Option<&'a SourceGroup>,
    /// The least number of members that each role must keep.
    pub least: Vec<(&'a str, usize)>,
    /// Its minimum leaves out the Jobs that have completed.
    pub is_of_unfinished_jobs: bool,
}

pub(super) type Terms<'a> = (PodGroupSpec, Composition<'a>);

/// Reads the terms of the gang `key`. A derived gang need not wait for its PodGroup to be written.
pub(super) struct TermsReader<'a, 'm> {
    pub cache: &'a Cache,
    pub key: &'a Key,
    pub all: &'m [Member<'a>],
}

impl<'a> TermsReader<'a, '_> {
    /// The terms on which the `voters` agree.
    pub fn agreed(&self, voters: &[Member<'a>]) -> Result<Terms<'a>, Cause> {
        let mut wishes = voters
            .iter()
            .filter_map(|member| Some((&member.key.name, member.pod.membership.as_deref()?)));
        let Some((first, wish)) = wishes.next() else {
            return self.named();
        };
        let (mut agreed, mut last) = (self.of(wish)?, wish);
        for (other, own) in wishes {
            if is_alike(own, wish) || is_alike(own, last) {
                continue;
            }
            let is_of_a_workload = [own, wish].iter().all(|one| {
                one.template()
                    .is_some_and(|template| template.size == Size::OfWorkload)
            });
            let agrees = |(mut spec, _): Terms| {
                if is_of_a_workload {
                    fill_in(&mut spec, &agreed.0);
                    fill_in(&mut agreed.0, &spec);
                }
                spec == agreed.0
            };
            if !self.of(own).is_ok_and(agrees) {
                let (first, other) = (first.min(other), first.max(other));
                return Err(Reason::InvalidGang.because(format!(
                    "pods {first} and {other} disagree about their gang: give them the same oarlock.dev annotations"
                )));
            }
            last = own;
        }
        Ok(agreed)
    }

    fn of(&self, membership: &'a Membership) -> Result<Terms<'a>, Cause> {
        match membership {
            Membership::Alone => Ok(plain(&PodGroupSpec::default(), 1)),
            Membership::Invalid(why) => Err(Reason::InvalidGang.because(why)),
            Membership::Named(_) => self.named(),
            Membership::Derived(_, template) => self.derived(template),
        }
    }

    fn named(&self) -> Result<Terms<'a>, Cause> {
        match self.cache.named_group(self.key) {
            Some(group) => Ok((group.spec.clone(), Composition::default())),
            None => {
                Err(Reason::PodGroupMissing
                    .because(format!("PodGroup {} does not exist", self.key)))
            }
        }
    }

    fn derived(&self, template: &'a Template) -> Result<Terms<'a>, Cause> {
        let spec = &template.spec;
        self.check_exclusive_placement(template)?;
        match &template.size {
            Size::Given => Ok((spec.clone(), Composition::default())),
            Size::OfOwner(uid) => {
                let size = self
                    .cache
                    .owner(&self.key.namespace, uid)
                    .and_then(Owner::size);
                Ok(plain(spec, size.ok_or_else(unknown_owner)?))
            }
            Size::OfOwners => self.of_owners(template),
            Size::OfRole(role) => {
                let workload = template.workload.as_ref().ok_or_else(unknown_owner)?;
                let blueprint = self
                    .cache
                    .blueprint(&self.key.namespace, workload)
                    .ok_or_else(|| unknown_workload(workload))?;
                let own = blueprint.roles.iter().find(|own| own.name == *role);
                Ok(plain(spec, own.ok_or_else(unknown_owner)?.count()))
            }
            Size::OfWorkload => match (self.of_workload(template), &template.workload) {
                (Some(terms), _) => Ok(terms),
                (None, Some(workload)) if spec.min_member == 0 => Err(unknown_workload(workload)),
                (None, _) => Ok((spec.clone(), Composition::default())),
            },
            Size::OfGroup(group) => self.of_group(template, group),
        }
    }

    /// The first pod of such a Job must be bound before its others exist, which only a whole JobSet's plan allows for.
    fn check_exclusive_placement(&self, template: &Template) -> Result<(), Cause> {
        let blueprint = template
            .workload
            .as_ref()
            .and_then(|workload| self.cache.blueprint(&self.key.namespace, workload));
        let Some(blueprint) = blueprint.filter(|blueprint| blueprint.has_stages()) else {
            return Ok(());
        };
        if blueprint.is_too_large_to_plan() {
            return Err(Reason::InvalidGang.because(
                "it has too many exclusive Jobs to plan, for the size of their template",
            ));
        }
        let is_exclusive =
            |role: &&Role| matches!(role.colocation, Some(Colocation::EachJob(_))) && role.size > 1;
        let exclusive: HashSet<&str> = blueprint
            .roles
            .iter()
            .filter(is_exclusive)
            .map(|role| role.name.as_str())
            .collect();
        let is_split = matches!(template.size, Size::OfOwners | Size::OfRole(_));
        let has_only_first_pods = self.all.iter().all(|member| member.rank.unwrap_or(0) == 0);
        if is_split
            && has_only_first_pods
            && self
                .all
                .iter()
                .any(|member| exclusive.contains(member.role()))
        {
            return Err(Reason::InvalidGang.because(
                "under exclusive placement, the gang must be the whole JobSet: leave out oarlock.dev/group-by and the group's label",
            ));
        }
        Ok(())
    }

    fn of_workload(&self, template: &'a Template) -> Option<Terms<'a>> {
        let blueprint = self
            .cache
            .blueprint(&self.key.namespace, template.workload.as_ref()?)?;
        Some(roles::of_blueprint(
            self.cache, blueprint, template, self.all,
        ))
    }

    fn of_owners(&self, template: &'a Template) -> Result<Terms<'a>, Cause> {
        let is_of_the_same = |member: &Member| {
            member
                .template()
                .is_some_and(|own| own.workload == template.workload)
        };
        // A JobSet may be split into several gangs, so it counts by its Jobs.
        let is_of_jobs = template
            .workload
            .as_ref()
            .is_none_or(|workload| workload.kind == SourceKind::JobSet);
        if !is_of_jobs
            && self.all.iter().all(is_of_the_same)
            && let Some(terms) = self.of_workload(template)
        {
            return Ok(terms);
        }
        let (spec, composition) = plain(&template.spec, self.sum_of_owners()?);
        Ok((
            spec,
            Composition {
                is_of_unfinished_jobs: is_of_jobs,
                ..composition
            },
        ))
    }

    /// Counts the owners whose pods exist, and those whose templates say that theirs will.
    fn sum_of_owners(&self) -> Result<usize, Cause> {
        let (cache, namespace) = (self.cache, &self.key.namespace);
        // The run counts on its size to include the members that have succeeded in it.
        let attempt = live_attempt(self.all);
        let is_in_the_run = |member: &Member| {
            member
                .attempt()
                .is_some_and(|own| Some(own.id.as_str()) == attempt)
        };
        let counts = |member: &&Member| {
            member.is_active() || (cache.has_succeeded(member) && is_in_the_run(member))
        };
        let mut members: Vec<&Member> = self.all.iter().filter(counts).collect();
        if members.is_empty() {
            members.extend(
                self.all
                    .iter()
                    .filter(|member| cache.owner_of(member).is_some()),
            );
        }

        let (mut owners, mut workloads) = (BTreeMap::new(), HashSet::new());
        for member in members {
            match member
                .pod
                .template()
                .and_then(|template| template.workload.as_ref())
            {
                Some(workload) if workload.kind != SourceKind::JobSet => {
                    _ = workloads.insert(workload);
                }
                _ => {
                    let uid = member.pod.owner.as_deref().ok_or_else(unknown_owner)?;
                    owners.insert(uid, cache.owner(namespace, uid).ok_or_else(unknown_owner)?);
                }
            }
        }
        // An MPIJob's launcher is a Job too, and must not count twice.
        if workloads.is_empty() {
            let declared = cache.declared_owners(self.key);
            owners.extend(
                declared.filter_map(|uid| Some((uid.as_str(), cache.owner(namespace, uid)?))),
            );
        }

        let mut sizes = BTreeMap::new();
        for (uid, owner) in owners {
            let whole = match owner {
                Owner::Revision(revision) => &revision.deployment,
                _ => uid,
            };
            let size = sizes.entry(whole).or_insert(0);
            *size = owner.size().ok_or_else(unknown_owner)?.max(*size);
        }
        let mut sum = sizes.into_values().fold(0, usize::saturating_add);
        for workload in workloads {
            let blueprint = cache
                .blueprint(namespace, workload)
                .ok_or_else(|| unknown_workload(workload))?;
            sum = sum.saturating_add(blueprint.size_of_all());
        }
        Ok(sum)
    }

    fn of_group(&self, template: &'a Template, reference: &SourceRef) -> Result<Terms<'a>, Cause> {
        let name = format!("the {} {}", reference.kind, reference.object_name());
        let Some(group) = self.cache.source_group(&self.key.namespace, reference) else {
            return Err(Reason::PodGroupMissing.because(match reference.entry() {
                "" => format!("{name} does not exist"),
                entry => format!("{name} does not exist, or has no group {entry}"),
            }));
        };
        check_support(group, &name, template.spec.topology.as_ref())?;

        // Creators count pods that come in stages as if they came at once, or leave their GPUs out of minResources.
        let staged = self.of_workload(template).filter(|(_, composition)| {
            composition.stages.as_ref().is_some_and(|stages| {
                let size = group.min_member as usize;
                size == stages.total || (size < stages.total && group.holds_min_resources)
            })
        });
        let (mut spec, mut composition) = staged.unwrap_or_else(|| {
            let spec = PodGroupSpec {
                min_member: group.min_member,
                min_resources: group.min_resources.clone(),
                ..template.spec.clone()
            };
            let roles = roles::of_group(self.cache, group, self.all);
            (
                spec,
                Composition {
                    roles,
                    least: group
                        .roles
                        .iter()
                        .map(|(name, least)| (name.as_str(), *least as usize))
                        .collect(),
                    ..Composition::default()
                },
            )
        });
        spec.schedule_timeout_seconds = group.timeout_seconds;
        if let Some(key) = &group.required_topology {
            let required = spec
                .topology
                .get_or_insert_default()
                .required
                .get_or_insert_with(|| key.clone());
            if required != key {
                return Err(Reason::InvalidGang.because(format!(
                    "{name} requires the topology {key}, and {TOPOLOGY_REQUIRED} another"
                )));
            }
        }
        composition.source = Some(group);
        Ok((spec, composition))
    }
}

/// The spec of a gang that has no pods yet, by what one of them will say.
pub fn spec_of(cache: &Cache, key: &Key, membership: &Membership) -> Result<PodGroupSpec, Cause> {
    TermsReader {
        cache,
        key,
        all: &[],
    }
    .of(membership)
    .map(|(spec, _)| spec)
}

/// The attempt of the run that the members on nodes belong to.
fn live_attempt<'a>(all: &[Member<'a>]) -> Option<&'a str> {
    let live = all.iter().filter(|member| member.is_active());
    let newest = live
        .filter_map(|member| member.pod.attempt())
        .max_by_key(|attempt| (attempt.time, &attempt.id))?;
    Some(&newest.id)
}

/// Most members are spared a second reading of the terms by this.
fn is_alike(a: &Membership, b: &Membership) -> bool {
    std::ptr::eq(a, b)
        || match (a.template(), b.template()) {
            (Some(a), Some(b)) => a.spec == b.spec && a.size == b.size,
            _ => a == b,
        }
}

fn plain<'a>(spec: &PodGroupSpec, size: usize) -> Terms<'a> {
    (
        PodGroupSpec {
            min_member: count(size).max(1),
            ..spec.clone()
        },
        Composition::default(),
    )
}

fn unknown_owner() -> Cause {
    let why = "is `all`, but the pod's owner is not a known Job, StatefulSet or ReplicaSet, nor a framework's that Oarlock reads";
    Reason::InvalidGang.because(format!("{MIN_MEMBER} {why}: give a number"))
}

fn unknown_workload(SourceRef { kind, name }: &SourceRef) -> Cause {
    Reason::InvalidGang.because(format!(
        "{MIN_MEMBER} is `all`, but the {kind} {name} does not exist, or Oarlock's role may not list its kind: give a number"
    ))
}

fn check_support(
    group: &SourceGroup,
    name: &str,
    topology: Option<&Topology>,
) -> Result<(), Cause> {
    let is_given = |annotation: &str| {
        topology.is_some_and(|topology| {
            if annotation == TOPOLOGY_REQUIRED {
                topology.required.is_some()
            } else {
                topology.segment.is_some()
            }
        })
    };
    let Some(first) = group
        .unsupported
        .iter()
        .find(|own| !own.instead.is_some_and(is_given))
    else {
        return Ok(());
    };
    let advice = first
        .instead
        .map(|key| format!(": give its pods the annotation {key}, which then stands in for it"));
    Err(Reason::Unsupported.because(format!(
        "{name} has {}, which Oarlock's scheduler cannot honour{}",
        first.field,
        advice.unwrap_or_default()
    )))
}

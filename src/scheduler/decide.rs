//! What to do next about one gang.

use std::cmp::Reverse;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::api::condition::{Cause, Reason};
use crate::api::key::Key;
use crate::api::pod_group::{OnMemberLoss, PodGroupSpec};
use crate::api::workload::Attempt;
use crate::cluster::gang::{Census, GangId};
use crate::cluster::index::Index;
use crate::cluster::pod::{Placed, PodEntry};
use crate::model::constraints::Labels;
use crate::model::planner::{self, Candidate, Gang, Member};
use crate::model::resources::Resources;

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(2);

/// One pod, and never a later one of the same name.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub key: Key,
    pub uid: String,
}

#[derive(Debug, Default)]
pub struct Decision {
    pub bind: Vec<(Target, Placed)>,
    /// The members of a start that will not be finished.
    pub evict: Vec<Target>,
    /// Why members are left waiting.
    pub verdict: Option<Cause>,
    /// When a half-finished start runs out of time.
    pub deadline: Option<Timestamp>,
}

pub struct Moment {
    pub now: Timestamp,
    pub max_timeout: Duration,
    /// The ID to give a new attempt.
    pub attempt_id: String,
}

/// Lower goes first: gangs that hold nodes already, then priority, then age.
pub fn rank(index: &Index, id: &GangId) -> (bool, Reverse<Option<i32>>, Option<Timestamp>) {
    let census = index.census(id);
    let pending = || census.pending.iter().map(|(_, pod)| pod);
    let short = !census.live.is_empty() && index.spec(id, &census).is_ok_and(|spec| census.missing(&spec) > 0);
    let queued_at =
        index.group(id).and_then(|group| group.queued_at).or_else(|| pending().map(|pod| pod.created).min());
    (!short, Reverse(pending().map(|pod| pod.priority).max()), queued_at)
}

pub fn decide(index: &Index, id: &GangId, moment: &Moment) -> Decision {
    let census = index.census(id);
    let spec = match index.spec(id, &census) {
        Ok(spec) => spec,
        // A hand-written group's finalizer has seen to its half-finished start.
        Err(cause) if cause.reason == Reason::PodGroupMissing => return waiting(&census, cause),
        Err(cause) => {
            return give_up(&census, None, false, moment)
                .unwrap_or_else(|deadline| Decision { deadline, ..waiting(&census, cause) });
        }
    };
    let deleting = index.group(id).is_some_and(|group| group.deleting);
    let deadline = match give_up(&census, Some(&spec), deleting, moment) {
        Ok(eviction) => return eviction,
        Err(deadline) => deadline,
    };
    if deleting {
        return waiting(&census, Reason::PodGroupMissing.because("the PodGroup is being deleted"));
    }
    Decision { deadline, ..place(index, id, &census, &spec, moment).unwrap_or_else(|cause| waiting(&census, cause)) }
}

fn waiting(census: &Census, cause: Cause) -> Decision {
    let unsettled = !census.pending.is_empty() || census.half_started.is_some();
    Decision { verdict: unsettled.then_some(cause), ..Decision::default() }
}

/// The eviction of a half-finished start whose time is up; or else its deadline, if there is such a start.
fn give_up(
    census: &Census,
    spec: Option<&PodGroupSpec>,
    deleting: bool,
    moment: &Moment,
) -> Result<Decision, Option<Timestamp>> {
    let attempt = census.half_started.filter(|_| spec.is_none_or(|spec| census.missing(spec) > 0)).ok_or(None)?;
    let seconds = spec.and_then(|spec| spec.schedule_timeout_seconds).filter(|seconds| *seconds > 0);
    let timeout =
        seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into())).min(moment.max_timeout);
    let deadline = attempt.time.checked_add(timeout).unwrap_or(moment.now);
    if moment.now < deadline && !deleting {
        return Err(Some(deadline));
    }
    let bound =
        census.live.iter().filter(|(_, pod)| pod.placed.as_ref().is_some_and(|placed| placed.attempt.is_some()));
    let evict: Vec<_> = bound.map(|(key, pod)| Target { key: (*key).clone(), uid: pod.uid.clone() }).collect();
    let why = format!("only {} of {} members were bound; evicting them", evict.len(), attempt.size);
    Ok(Decision { evict, verdict: Some(Reason::StartTimedOut.because(why)), ..Decision::default() })
}

fn place(index: &Index, id: &GangId, census: &Census, spec: &PodGroupSpec, moment: &Moment) -> Result<Decision, Cause> {
    let topology = spec.topology.clone().unwrap_or_default();
    let unsupported = [
        (topology.segment.is_some(), "topology.segment"),
        (spec.on_member_loss == OnMemberLoss::Evict, "onMemberLoss: Evict"),
    ];
    if let Some((_, what)) = unsupported.iter().find(|(used, _)| *used) {
        return Err(
            Reason::Unsupported.because(format!("the gang has {what}, which Oarlock's scheduler cannot honour yet"))
        );
    }
    let uses_accelerators = census.all.iter().any(|(_, pod)| pod.demand.accelerators() > 0);
    let exempt = |pod: &PodEntry| uses_accelerators && pod.demand.accelerators() == 0;

    let (mut pods, mut members, mut blocked) = (Vec::new(), Vec::new(), None);
    for &(key, pod) in &census.pending {
        let Some(unbound) = pod.unbound.as_ref().filter(|unbound| !unbound.gated) else { continue };
        match &unbound.constraints {
            Ok(constraints) => {
                let (domain, barred) = (pod.domain.as_ref().map(|link| &link.key), barred(index, key, &unbound.labels));
                members.push(Member { demand: &pod.demand, constraints, domain, barred, exempt: exempt(pod) });
                pods.push(Target { key: key.clone(), uid: pod.uid.clone() });
            }
            Err(cause) => blocked = blocked.or(Some(cause.clone())),
        }
    }
    // A gang that has started takes replacements one at a time.
    let need = if census.started.is_some() { 0 } else { census.missing(spec) };
    if members.len() < need {
        let (all, gated) = (spec.min_member as usize, census.pending.len() - members.len());
        let gates = if gated > 0 { format!(", and {gated} more have scheduling gates") } else { String::new() };
        let exist = format!("{} of {all} pods exist{gates}", all - need + members.len());
        return Err(blocked.unwrap_or_else(|| Reason::WaitingForMembers.because(exist)));
    }

    let required = topology.required.as_deref();
    let pinned = census
        .live
        .iter()
        .filter(|(_, pod)| !exempt(pod))
        .find_map(|(_, pod)| Some(index.nodes.get(pod.occupies()?)?.node()?.labels.get(required?)?.as_str()));
    let min_resources = Resources::parse(
        spec.min_resources.iter().filter(|_| census.live.is_empty()).map(|(name, amount)| (name, &amount.0)),
    )
    .map_err(|error| Reason::InvalidGang.because(format!("minResources: {error}")))?;
    let gang = Gang { members, need, required, pinned, placement: spec.placement, min_resources };
    let nodes: Vec<_> =
        index.nodes.values().filter_map(|entry| Some(Candidate { node: entry.node()?, room: &entry.room })).collect();
    let plan = planner::plan(&gang, &nodes);

    let attempt = matches!(id, GangId::Group(_)).then(|| match (census.started, census.half_started) {
        // Size 0 is whole by itself, so the gang still reads as started when its first members have gone.
        (Some(started), _) => Attempt { size: 0, ..started.clone() },
        (None, Some(half_started)) => half_started.clone(),
        (None, None) => Attempt { id: moment.attempt_id.clone(), time: moment.now, size: need },
    });
    let bind = plan.seats.into_iter().map(|seat| {
        (
            pods[seat.member].clone(),
            Placed { node: seat.node, gpus: seat.gpus, attempt: attempt.clone(), assumed: true },
        )
    });
    let verdict = plan.shortfall.map(|why| Reason::Unschedulable.because(why)).or(blocked);
    Ok(Decision { bind: bind.collect(), verdict, ..Decision::default() })
}

fn barred<'a>(index: &'a Index, pod: &Key, labels: &Labels) -> Vec<(&'a str, &'a str)> {
    let placed = index.repelling.iter().filter_map(|key| index.pods.get(key));
    let rules = placed.flat_map(|other| other.repulsions.iter().map(move |rule| (other, rule)));
    rules
        .filter(|(_, rule)| rule.repels(&pod.namespace, labels))
        .filter_map(|(other, rule)| {
            let value = index.nodes.get(other.occupies()?)?.node()?.labels.get(&rule.topology_key)?;
            Some((rule.topology_key.as_str(), value.as_str()))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::cluster::gang::GroupEntry;
    use crate::cluster::node::NodeObject;

    /// One node with `slots` CPUs, and a hand-written gang of two whose pods take one each.
    struct Scene(Index);

    impl Scene {
        fn new(slots: u32, started_attempt: Option<&str>) -> Self {
            let mut index = Index::default();
            let node = json!({"metadata": {"name": "n", "labels": {"host": "n"}}, "status": {"allocatable": {"cpu": slots.to_string(), "pods": "99"}}});
            index.set_node("n", Some(NodeObject::of(&from_value(node).unwrap())));
            let group =
                json!({"metadata": {}, "spec": {"minMember": 2}, "status": {"startedAttempt": started_attempt}});
            index.set_group(&Key::new("ns", "g"), Some(GroupEntry::of(&from_value(group).unwrap())));
            Self(index)
        }

        fn pod(mut self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
            let mut pod = json!({
                "metadata": {"namespace": "ns", "name": name, "uid": name, "labels": {"oarlock.dev/pod-group": "g"}},
                "spec": {"schedulerName": "oarlock", "containers": [{"name": "c", "resources": {"requests": {"cpu": "1"}}}]},
            });
            edit(&mut pod);
            self.0.observe_pod(&Key::new("ns", name), PodEntry::of(&from_value(pod).unwrap(), &["oarlock".into()]));
            self
        }

        fn pending(self, name: &str) -> Self {
            self.pod(name, |_| {})
        }

        /// A member that attempt `first` bound at second 0.
        fn bound(self, name: &str, phase: &str) -> Self {
            self.pod(name, |pod| {
                pod["metadata"]["annotations"] = json!({"oarlock.dev/attempt": "first,1970-01-01T00:00:00Z,2"});
                (pod["spec"]["nodeName"], pod["status"]) = (json!("n"), json!({"phase": phase}));
            })
        }

        fn at(&self, second: i64) -> Decision {
            let now = Timestamp::from_second(second).unwrap();
            decide(
                &self.0,
                &GangId::Group(Key::new("ns", "g")),
                &Moment { now, max_timeout: Duration::MAX, attempt_id: "new".into() },
            )
        }
    }

    fn attempts(decision: &Decision) -> Vec<(&str, usize)> {
        decision.bind.iter().map(|(_, placed)| placed.attempt.as_ref().map(|a| (&*a.id, a.size)).unwrap()).collect()
    }

    #[test]
    fn a_gang_waits_for_its_last_pod() {
        let scene = Scene::new(2, None).pending("a");
        assert_eq!(scene.at(0).verdict, Some(Reason::WaitingForMembers.because("1 of 2 pods exist")));
        assert_eq!(attempts(&scene.pending("b").at(0)), [("new", 2), ("new", 2)]);
    }

    #[test]
    fn half_a_start_is_finished_in_time_and_evicted_after_it() {
        let scene = Scene::new(2, None).bound("a", "Running").pending("b");
        assert_eq!(attempts(&scene.at(119)), [("first", 2)]);
        let late = scene.at(120);
        assert_eq!((late.bind.len(), late.evict), (0, vec![Target { key: Key::new("ns", "a"), uid: "a".into() }]));
    }

    #[test]
    fn a_started_gang_that_is_a_member_short_is_never_evicted() {
        let by_status = Scene::new(1, Some("first")).bound("a", "Running").pending("b");
        let by_count = Scene::new(1, None).bound("a", "Running").bound("lost", "Failed").pending("b");
        for decision in [by_status.at(9999), by_count.at(9999)] {
            assert!(decision.evict.is_empty() && decision.deadline.is_none());
            assert_eq!(decision.verdict.unwrap().reason, Reason::Unschedulable);
        }
    }

    #[test]
    fn a_member_that_succeeded_needs_no_replacement() {
        assert_eq!(Scene::new(1, None).bound("a", "Succeeded").bound("b", "Failed").pending("b2").at(0).bind.len(), 1);
    }

    #[test]
    fn an_earlier_jobs_successes_do_not_let_the_next_start_in_part() {
        let owned = |pod: &mut Value| pod["metadata"]["ownerReferences"] = json!([{"uid": "next", "controller": true}]);
        let scene = Scene::new(1, None).bound("a", "Succeeded").bound("b", "Succeeded").pod("c", owned).pod("d", owned);
        assert!(scene.at(0).bind.is_empty());
    }

    #[test]
    fn a_placed_pods_anti_affinity_and_a_nominated_pods_room_are_honoured() {
        let outsider = |edit: fn(&mut Value)| {
            let scene = Scene::new(3, None).pending("a").pending("b").pod("other", |pod| {
                pod["spec"]["schedulerName"] = json!("default-scheduler");
                edit(pod);
            });
            scene.at(0).verdict.unwrap().message
        };
        let repelled = outsider(|pod| {
            let term = json!({"topologyKey": "host", "labelSelector": {"matchLabels": {"oarlock.dev/pod-group": "g"}}});
            pod["spec"]["affinity"] =
                json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
            pod["spec"]["nodeName"] = json!("n");
        });
        assert!(repelled.contains("anti-affinity"), "{repelled}");
        let nominated = outsider(|pod| {
            pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] = json!("2");
            pod["status"] = json!({"nominatedNodeName": "n"});
        });
        assert!(nominated.starts_with("1 of 2 members fit"), "{nominated}");
    }
}

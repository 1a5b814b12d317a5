//! What a pod says about its queue.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::wishes::{bad, count};
use super::{annotation, label, parse_pairs};
use crate::api::names::{annotation, kai, label, volcano};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueWish {
    pub queue: Option<String>,
    /// The queue that KAI's label or Volcano's annotation names.
    pub foreign_queue: Option<String>,
    pub max_run_seconds: Option<u32>,
    /// The pod's `activeDeadlineSeconds`.
    pub deadline_seconds: Option<u32>,
    pub preemptible: Option<bool>,
    /// An annotation that cannot be followed.
    pub mistake: Option<String>,
}

/// The terms on which a pod was bound. Its labels can change afterwards, and gain it nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admitted {
    /// Empty when it was in no Queue.
    pub queue: String,
    pub preemptible: bool,
    /// Its gang took back room that had been reserved for it.
    pub waited: bool,
}

impl Admitted {
    pub fn of(meta: &ObjectMeta) -> Option<Self> {
        let mut pairs = parse_pairs(annotation(meta, annotation::ADMITTED)?);
        Some(Self {
            queue: pairs.remove("queue")?,
            preemptible: pairs.get("preemptible")?.parse().ok()?,
            waited: pairs.get("waited")?.parse().ok()?,
        })
    }
}

impl std::fmt::Display for Admitted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            queue,
            preemptible,
            waited,
        } = self;
        write!(f, "queue={queue},preemptible={preemptible},waited={waited}")
    }
}

/// KAI and Volcano put their default's name where the author gave none.
pub fn foreign_queue(name: &str) -> Option<&str> {
    Some(name).filter(|name| !["", "default", "default-queue"].contains(name))
}

impl QueueWish {
    /// `None` when the pod says nothing.
    pub fn of(meta: &ObjectMeta, deadline_seconds: Option<i64>) -> Option<Self> {
        let foreign = label(meta, kai::QUEUE).or(annotation(meta, volcano::QUEUE));
        let mut wish = Self {
            queue: label(meta, label::QUEUE).map(String::from),
            foreign_queue: foreign.and_then(foreign_queue).map(String::from),
            deadline_seconds: deadline_seconds.and_then(seconds),
            ..Self::default()
        };
        if let Some(text) = annotation(meta, annotation::MAX_RUN_SECONDS) {
            wish.max_run_seconds = count(text);
            if wish.max_run_seconds.is_none() {
                let expected = "a number of seconds from 1, such as \"3600\"";
                wish.mistake = Some(bad(annotation::MAX_RUN_SECONDS, text, expected));
            }
        }
        if let Some(text) = annotation(meta, annotation::PREEMPTIBLE) {
            wish.preemptible = text.to_lowercase().parse().ok();
            if wish.preemptible.is_none() {
                wish.mistake = Some(bad(annotation::PREEMPTIBLE, text, "\"true\" or \"false\""));
            }
        }
        (wish != Self::default()).then_some(wish)
    }
}

/// A deadline that a PodGroup could hold. One beyond that is as good as none.
pub fn seconds(deadline: i64) -> Option<u32> {
    let seconds = i32::try_from(deadline).ok().filter(|own| *own > 0)?;
    Some(seconds.unsigned_abs())
}

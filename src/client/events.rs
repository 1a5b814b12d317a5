//! Kubernetes Events. They repeat what a status says, so one that is lost is not sent again.
//!
//! kube's `Recorder` does not fit. It folds Events that differ only in their notes into one series, which keeps the
//! first note, and it names each Event by the time, so a new process would repeat what is to be said once.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1 as events;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::{Api, Client, Resource};

use super::request;
use crate::api::key::{Key, digest};
use crate::api::workload;

/// The API server refuses a longer note.
const NOTE_LIMIT: usize = 1024;

/// The object that an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    api_version: String,
    kind: String,
    key: Key,
    uid: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    subject: Subject,
    warning: bool,
    reason: String,
    note: String,
    once: bool,
}

impl Subject {
    pub fn new<K: Resource<DynamicType = ()>>(key: &Key, uid: &str) -> Self {
        Self {
            api_version: K::api_version(&()).into(),
            kind: K::kind(&()).into(),
            key: key.clone(),
            uid: uid.into(),
        }
    }

    pub fn of<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self::new::<K>(
            &Key::of(object.meta()),
            object.meta().uid.as_deref().unwrap_or_default(),
        )
    }

    pub fn controller_of(object: &ObjectMeta) -> Option<Self> {
        let owner = workload::controller(object)?;
        Some(Self {
            api_version: owner.api_version.clone(),
            kind: owner.kind.clone(),
            key: Key::new(object.namespace.as_deref().unwrap_or_default(), &owner.name),
            uid: owner.uid.clone(),
        })
    }

    fn namespace(&self) -> Option<&str> {
        Some(self.key.namespace.as_str()).filter(|namespace| !namespace.is_empty())
    }

    pub fn normal(self, reason: &str, note: &str) -> Event {
        let note = note[..note.floor_char_boundary(NOTE_LIMIT)].into();
        Event {
            subject: self,
            warning: false,
            reason: reason.into(),
            note,
            once: false,
        }
    }

    pub fn warning(self, reason: &str, note: &str) -> Event {
        Event {
            warning: true,
            ..self.normal(reason, note)
        }
    }
}

impl Event {
    /// For a standing fact, which each new process finds again.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    pub async fn send(self, client: &Client, component: &str, instance: &str) {
        let key = &self.subject.key;
        let api = Api::namespaced(
            client.clone(),
            self.subject.namespace().unwrap_or("default"),
        );
        if let Err(error) = request::create(&api, &self.to_object(component, instance)).await
            && !error.is_conflict()
            && !error.is_namespace_terminating()
        {
            tracing::warn!("cannot record an Event about {key}: {error}");
        }
    }

    /// One that is said once has the same name each time, so the API server refuses the repeats.
    fn name(&self) -> String {
        let Subject { key, uid, .. } = &self.subject;
        let salt: u64 = if self.once { 0 } else { rand::random() };
        let suffix = digest(&format!("{uid}/{}/{}/{salt}", self.reason, self.note));
        let stem = key.name[..key.name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        format!("{stem}.{suffix}")
    }

    fn to_object(&self, component: &str, instance: &str) -> events::Event {
        let subject = &self.subject;
        events::Event {
            metadata: ObjectMeta {
                name: Some(self.name()),
                ..ObjectMeta::default()
            },
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(if self.warning { "Warning" } else { "Normal" }.into()),
            action: Some(self.reason.clone()),
            reason: Some(self.reason.clone()),
            note: Some(self.note.clone()),
            reporting_controller: Some(format!("oarlock.dev/{component}")),
            reporting_instance: Some(instance[..instance.floor_char_boundary(128)].into()),
            regarding: Some(ObjectReference {
                api_version: Some(subject.api_version.clone()),
                kind: Some(subject.kind.clone()),
                name: Some(subject.key.name.clone()),
                namespace: subject.namespace().map(String::from),
                uid: Some(subject.uid.clone()),
                ..ObjectReference::default()
            }),
            ..events::Event::default()
        }
    }
}

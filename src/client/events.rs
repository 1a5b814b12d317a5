//! Kubernetes Events. They repeat what a status says, so one that is lost is not sent again.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource};

use super::call;
use crate::api::key::{Key, digest};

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
pub struct Notice {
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

    pub fn normal(self, reason: &str, note: &str) -> Notice {
        let note = note[..note.floor_char_boundary(NOTE_LIMIT)].into();
        Notice {
            subject: self,
            warning: false,
            reason: reason.into(),
            note,
            once: false,
        }
    }

    pub fn warning(self, reason: &str, note: &str) -> Notice {
        Notice {
            warning: true,
            ..self.normal(reason, note)
        }
    }
}

impl Notice {
    /// For a standing fact, which each new process finds again.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    pub async fn send(self, client: &Client, component: &str, instance: &str) {
        let Self {
            subject:
                Subject {
                    api_version,
                    kind,
                    key,
                    uid,
                },
            warning,
            reason,
            note,
            once,
        } = self;
        let suffix = digest(&format!(
            "{uid}/{reason}/{note}/{}",
            if once { 0 } else { rand::random::<u64>() }
        ));
        let stem = key.name[..key.name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let namespace = Some(key.namespace.clone()).filter(|namespace| !namespace.is_empty());
        let api =
            Api::<Event>::namespaced(client.clone(), namespace.as_deref().unwrap_or("default"));
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{stem}.{suffix}")),
                ..ObjectMeta::default()
            },
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(if warning { "Warning" } else { "Normal" }.into()),
            action: Some(reason.clone()),
            reason: Some(reason),
            note: Some(note),
            reporting_controller: Some(format!("oarlock.dev/{component}")),
            reporting_instance: Some(instance[..instance.floor_char_boundary(128)].into()),
            regarding: Some(ObjectReference {
                api_version: Some(api_version),
                kind: Some(kind),
                name: Some(key.name.clone()),
                namespace,
                uid: Some(uid),
                ..ObjectReference::default()
            }),
            ..Event::default()
        };
        if let Err(error) = call(api.create(&PostParams::default(), &event)).await
            && !error.is_conflict()
            && !error.to_string().contains("being terminated")
        {
            tracing::warn!("cannot record an Event about {key}: {error}");
        }
    }
}

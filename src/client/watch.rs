use std::collections::HashMap;
use std::fmt::Debug;

use futures::{Stream, StreamExt, stream};
use kube::api::ListParams;

use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use super::call;
use super::lenient::Lenient;
use crate::api::key::Key;

/// A page is held whole, as text and as objects, and the allocator keeps much of what that took.
const PAGE_SIZE: u32 = 200;

#[derive(Debug, PartialEq)]
pub enum Change<K> {
    Apply(K),
    Delete(Key),
    /// Everything that existed when the watch began has been delivered.
    Synced,
}

pub trait Watchable:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static>
    Watchable for K
{
}

/// Follows a kind for ever. An object that was replaced under its name is deleted first.
pub fn changes<K: Watchable>(
    api: Api<Lenient<K>>,
    fields: Option<&str>,
) -> impl Stream<Item = Change<K>> + Send + use<K> {
    let config = watcher::Config {
        field_selector: fields.map(String::from),
        page_size: Some(PAGE_SIZE),
        ..watcher::Config::default()
    };
    let mut known = Known::default();
    watcher::watcher(api, config)
        .default_backoff()
        .flat_map(move |event| {
            stream::iter(event.map_or_else(
                |error| {
                    tracing::warn!("watching {}: {error}", K::plural(&()));
                    Vec::new()
                },
                |event| known.translate(event),
            ))
        })
}

/// Lists a kind once, page by page. An object that cannot be read is passed over.
pub async fn list<K: Watchable>(
    api: Api<Lenient<K>>,
    params: ListParams,
    mut take: impl FnMut(K),
) -> anyhow::Result<()> {
    let mut params = params.limit(PAGE_SIZE);
    loop {
        let page = call(api.list(&params))
            .await
            .map_err(|error| error.about::<K>("list"))?;
        page.items
            .into_iter()
            .filter_map(|object| object.0.ok())
            .for_each(&mut take);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// As `list`, for a caller that keeps every object.
pub async fn list_all<K: Watchable>(
    api: Api<Lenient<K>>,
    params: ListParams,
) -> anyhow::Result<Vec<K>> {
    let mut all = Vec::new();
    Box::pin(list(api, params, |object| all.push(object))).await?;
    Ok(all)
}

/// A relist sends no deletions, so this remembers each object's UID and the list in which it was last seen.
#[derive(Default)]
struct Known {
    objects: HashMap<Key, (Option<String>, u64)>,
    list: u64,
}

impl Known {
    fn translate<K: Watchable>(&mut self, event: Event<Lenient<K>>) -> Vec<Change<K>> {
        match event {
            Event::Init => {
                self.list += 1;
                Vec::new()
            }
            Event::InitApply(object) | Event::Apply(object) => {
                let key = Key::of(object.meta());
                let uid = object.meta().uid.clone();
                let mut changes = Vec::new();
                let before = self.objects.insert(key.clone(), (uid.clone(), self.list));
                if before.is_some_and(|(old, _)| old != uid) {
                    changes.push(Change::Delete(key.clone()));
                }
                match object.0 {
                    Ok(object) => changes.push(Change::Apply(object)),
                    Err(error) => {
                        tracing::warn!("cannot read {} {key}: {}", K::kind(&()), error.cause);
                    }
                }
                changes
            }
            Event::Delete(object) => {
                let key = Key::of(object.meta());
                self.objects.remove(&key);
                vec![Change::Delete(key)]
            }
            Event::InitDone => {
                let vanished = self.objects.extract_if(|_, (_, list)| *list != self.list);
                vanished
                    .map(|(key, _)| Change::Delete(key))
                    .chain([Change::Synced])
                    .collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use serde_json::json;

    use super::*;

    fn node(name: &str, uid: &str) -> Node {
        serde_json::from_value(json!({"metadata": {"name": name, "uid": uid}})).unwrap()
    }

    #[test]
    fn a_relist_deletes_what_vanished_or_was_replaced() {
        let mut known = Known::default();
        let mut list = |nodes: Vec<Node>| {
            let listed = nodes
                .into_iter()
                .map(|node| Event::InitApply(Lenient(Ok(node))));
            let events = [Event::Init]
                .into_iter()
                .chain(listed)
                .chain([Event::InitDone]);
            events
                .flat_map(|event| known.translate(event))
                .collect::<Vec<_>>()
        };
        list(vec![node("a", "1"), node("b", "2")]);
        let delete = |name| Change::Delete(Key::new("", name));
        assert_eq!(
            list(vec![node("b", "3")]),
            [
                delete("b"),
                Change::Apply(node("b", "3")),
                delete("a"),
                Change::Synced
            ]
        );
    }
}

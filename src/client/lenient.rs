//! One object that cannot be read must not fail the list or the watch that it is in.

use std::borrow::Cow;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// kube's `DeserializeGuard` does this job by building each object as a tree and cloning it. This one reads the text.
#[derive(Clone, Debug)]
pub struct Lenient<K>(pub Result<K, Box<Unreadable>>);

#[derive(Clone, Debug, Deserialize)]
pub struct Unreadable {
    metadata: ObjectMeta,
    #[serde(skip)]
    pub cause: String,
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?.get();
        Ok(Self(
            match serde_json::from_str(&without_managed_fields(text)) {
                Ok(object) => Ok(object),
                Err(error) => {
                    let named = serde_json::from_str(text).map_err(D::Error::custom)?;
                    Err(Box::new(Unreadable {
                        cause: error.to_string(),
                        ..named
                    }))
                }
            },
        ))
    }
}

/// Nothing here reads them, and as a tree they take more time and memory than the rest of the object.
fn without_managed_fields(text: &str) -> Cow<'_, str> {
    // Inside a string the quotes would be escaped, so this is a key.
    const KEY: &str = "\"managedFields\":";
    let emptied = || {
        let (before, from) = text.split_at(text.find(KEY)? + KEY.len());
        let mut values = serde_json::Deserializer::from_str(from).into_iter::<IgnoredAny>();
        values.next().filter(|_| from.starts_with('['))?.ok()?;
        Some([before, "[]", &from[values.byte_offset()..]].concat())
    };
    emptied().map_or(text.into(), Cow::from)
}

impl<K: Resource<DynamicType = ()>> Resource for Lenient<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind((): &()) -> Cow<'_, str> {
        K::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        K::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        K::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        K::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        self.0
            .as_ref()
            .map_or_else(|unreadable| &unreadable.metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0
            .as_mut()
            .map_or_else(|unreadable| &mut unreadable.metadata, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use kube::api::{ObjectList, WatchEvent};

    use super::*;

    #[test]
    fn managed_fields_are_emptied_and_users_text_is_not() {
        let noted = r#"{"metadata":{"annotations":{"a":"\"managedFields\":[1]"},"managedFields":"#;
        assert_eq!(
            without_managed_fields(&format!(r#"{noted}[{{"a":"]"}}]}}}}"#)),
            format!("{noted}[]}}}}")
        );
        let labelled = r#"{"metadata":{"labels":{"managedFields":"x"}}}"#;
        assert_eq!(without_managed_fields(labelled), labelled);
    }

    #[test]
    fn an_unreadable_object_keeps_its_name_and_spares_the_others() {
        let (bad, good) = (
            r#"{"metadata": {"name": "a"}, "spec": {"taints": 7}}"#,
            r#"{"metadata": {"name": "b"}}"#,
        );
        let page =
            format!(r#"{{"apiVersion": "v1", "items": [{bad}, {good}], "kind": "NodeList"}}"#);
        let list: ObjectList<Lenient<Node>> = serde_json::from_str(&page).unwrap();
        let read: Vec<_> = list
            .iter()
            .map(|node| (node.meta().name.as_deref(), node.0.is_ok()))
            .collect();
        assert_eq!(read, [(Some("a"), false), (Some("b"), true)]);
        let event =
            serde_json::from_str(&format!(r#"{{"type": "ADDED", "object": {bad}}}"#)).unwrap();
        assert!(
            matches!(event, WatchEvent::Added(Lenient::<Node>(Err(node))) if node.cause.contains("`7`"))
        );
    }
}

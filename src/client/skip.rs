//! Reads an object without its `metadata.managedFields`. Nothing here uses them, and as a tree they take more time
//! and memory than the rest of the object.

use std::borrow::Cow;
use std::fmt;

use serde::de::value::StrDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

pub fn without_managed_fields<K: DeserializeOwned>(text: &str) -> serde_json::Result<K> {
    let mut json = serde_json::Deserializer::from_str(text);
    K::deserialize(Level::Object.wrap(&mut json))
}

/// The two maps on the way to the key. All other values are read with no adapter.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Object,
    Metadata,
}

impl Level {
    fn wrap<T>(self, inner: T) -> Adapter<T> {
        Adapter { inner, level: self }
    }
}

/// Carries the level from a seed to its deserializer, and from there to its visitor.
struct Adapter<T> {
    inner: T,
    level: Level,
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Adapter<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.level.wrap(deserializer))
    }
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Adapter<D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_map(self.level.wrap(visitor))
    }

    /// k8s-openapi asks for `metadata` as an option.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        visitor.visit_some(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Adapter<V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.inner.expecting(formatter)
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<V::Value, M::Error> {
        self.inner.visit_map(Entries {
            map,
            level: self.level,
            at_metadata: false,
        })
    }
}

struct Entries<M> {
    map: M,
    level: Level,
    at_metadata: bool,
}

/// Borrowed from the text, unless it has an escape.
#[derive(Deserialize)]
struct FieldName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de, M: MapAccess<'de>> MapAccess<'de> for Entries<M> {
    type Error = M::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, M::Error> {
        while let Some(FieldName(name)) = self.map.next_key()? {
            if self.level == Level::Metadata && name == "managedFields" {
                self.map.next_value::<IgnoredAny>()?;
                continue;
            }
            self.at_metadata = self.level == Level::Object && name == "metadata";
            return seed.deserialize(StrDeserializer::new(&name)).map(Some);
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, M::Error> {
        if self.at_metadata {
            self.map.next_value_seed(Level::Metadata.wrap(seed))
        } else {
            self.map.next_value_seed(seed)
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};

    use super::*;
    use crate::api::pod_group::PodGroup;

    #[test]
    fn only_the_objects_own_managed_fields_are_skipped() {
        let other = json!({"managedFields": "kept"});
        let text = json!({
            "managedFields": "kept",
            "metadata": {"labels": other, "managedFields": [{"time": "never"}]},
            "spec": {"metadata": other, "minMember": 1},
        });
        let mut expected = text.clone();
        expected["metadata"] = json!({"labels": other});
        let text = text.to_string();
        assert_eq!(without_managed_fields::<Value>(&text).unwrap(), expected);
        without_managed_fields::<Pod>(&text).unwrap();
        without_managed_fields::<PodGroup>(&text).unwrap();
    }
}

//! A field that cannot be read costs only itself, and an object that cannot be read never fails its list or watch.

use std::borrow::Cow;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{repair, skip};
use crate::api::key::Key;

/// kube's `DeserializeGuard` builds each object as a tree and clones it. This builds a tree only after a failure.
#[derive(Clone, Debug)]
pub struct Lenient<K>(pub Result<K, Box<Unreadable>>);

#[derive(Clone, Debug)]
pub struct Unreadable {
    /// Only what a watch needs to go on.
    metadata: ObjectMeta,
    pub cause: String,
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?;
        match skip::without_managed_fields(text.get()) {
            Ok(object) => Ok(Self(Ok(object))),
            Err(error) => Ok(Self(salvage(text, &error))),
        }
    }
}

fn salvage<K: DeserializeOwned>(
    text: &RawValue,
    error: &serde_json::Error,
) -> Result<K, Box<Unreadable>> {
    let tree = repair::tree(text);
    let field = |name: &str| tree["metadata"][name].as_str().map(String::from);
    let metadata = ObjectMeta {
        name: field("name"),
        namespace: field("namespace"),
        uid: field("uid"),
        resource_version: field("resourceVersion"),
        ..ObjectMeta::default()
    };
    let object = match repair::read(tree) {
        Ok(object) => object,
        Err(cause) => return Err(Box::new(Unreadable { metadata, cause })),
    };
    let kind = std::any::type_name::<K>().rsplit("::").next();
    let (kind, key) = (kind.unwrap_or_default(), Key::of(&metadata));
    tracing::warn!("{kind} {key} has a field that was clamped or passed over: {error}");
    Ok(object)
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
    use k8s_openapi::api::core::v1::{Node, Pod};
    use k8s_openapi::jiff::Timestamp;
    use kube::api::{ObjectList, WatchEvent};
    use serde_json::{Value, json};

    use super::*;
    use crate::api::pod_group::PodGroup;

    /// The API server takes it, and jiff's range ends a day earlier.
    const TOO_LATE: &str = "9999-12-31T23:59:59Z";

    /// As a watch delivers it.
    fn watched<K: DeserializeOwned>(object: &impl std::fmt::Display) -> Lenient<K> {
        let line = format!(r#"{{"type":"ADDED","object":{object}}}"#);
        match serde_json::from_str(&line).unwrap() {
            WatchEvent::Added(object) => object,
            _ => panic!("another kind of event"),
        }
    }

    fn pod(metadata: &Value, status: &Value) -> Pod {
        let spec = json!({"nodeName": "n", "containers": [{"name": "main"}]});
        let object = json!({"metadata": metadata, "spec": spec, "status": status});
        let pod: Pod = watched(&object).0.unwrap();
        assert_eq!(json!(pod.spec), spec);
        pod
    }

    #[test]
    fn managed_fields_are_skipped_and_users_keys_of_that_name_are_not() {
        let own = json!({"managedFields": "x"});
        let metadata = json!({"labels": own, "managedFields": [{"time": TOO_LATE}]});
        let read = pod(&metadata, &json!({}));
        assert_eq!(json!(read.metadata), json!({"labels": own}));
    }

    #[test]
    fn a_time_out_of_range_is_clamped() {
        let now = Timestamp::now();
        for (time, is_future) in [
            (TOO_LATE, true),
            ("10000-01-01T22:59:59Z", true),
            ("292277026596-12-04T15:30:07Z", true),
            ("-0001-12-31T01:00:00Z", false),
        ] {
            let metadata = json!({"deletionTimestamp": time, "annotations": {"until": time}});
            let read = pod(&metadata, &json!({})).metadata;
            assert_eq!(read.deletion_timestamp.unwrap().0 > now, is_future);
            assert_eq!(read.annotations.unwrap()["until"], time);
        }
    }

    #[test]
    fn any_number_of_odd_times_in_a_status_costs_nothing_else() {
        let condition = json!({"type": "Ready", "status": "True", "lastProbeTime": TOO_LATE});
        let container = json!({"name": "main", "state": {"running": {"startedAt": TOO_LATE}}});
        let status = json!({
            "phase": "Running",
            "conditions": vec![condition; 500],
            "containerStatuses": [container],
        });
        let read = pod(&json!({}), &status).status.unwrap();
        assert_eq!(read.phase.unwrap(), "Running");
        assert_eq!(read.conditions.unwrap().len(), 500);
        assert_eq!(read.container_statuses.unwrap().len(), 1);
    }

    #[test]
    fn a_field_of_the_wrong_type_costs_only_itself() {
        let metadata = json!({"name": "p", "labels": {"a": "b", "c": [1]}});
        let read = pod(&metadata, &json!({"phase": "Running", "conditions": 7}));
        assert_eq!(json!(read.metadata.labels), json!({"a": "b"}));
        assert_eq!(json!(read.status), json!({"phase": "Running"}));
    }

    #[test]
    fn a_list_with_too_many_faults_costs_only_itself() {
        let conditions = vec![json!({"type": []}); 500];
        let read = pod(
            &json!({}),
            &json!({"phase": "Running", "conditions": conditions}),
        );
        assert_eq!(json!(read.status), json!({"phase": "Running"}));
    }

    #[test]
    fn a_number_out_of_range_is_clamped() {
        let object = json!({"metadata": {"name": "g"}, "spec": {"minMember": 1_u64 << 40}});
        let group: PodGroup = watched(&object).0.unwrap();
        assert_eq!(json!(group.spec)["minMember"], i32::MAX);
    }

    #[test]
    fn deep_nesting_and_values_that_no_tree_holds_are_passed_over() {
        let deep = format!("{}1{}", r#"{"f:a":"#.repeat(5000), "}".repeat(5000));
        for time in ["2020-01-01T00:00:00Z", TOO_LATE] {
            let object = format!(
                r#"{{"metadata":{{"labels":{{"managedFields":"x"}},"deletionTimestamp":"{time}",
                "managedFields":[{{"fieldsV1":{deep}}}]}},"other":[{deep},1e999,"\ud800"]}}"#
            );
            let read: Pod = watched(&object).0.unwrap();
            assert!(read.metadata.deletion_timestamp.is_some());
            assert_eq!(read.metadata.managed_fields, None);
        }
    }

    #[test]
    fn an_unreadable_object_keeps_its_name_and_spares_the_others() {
        let metadata = json!({"name": "a", "resourceVersion": "5", "creationTimestamp": TOO_LATE});
        let bad = json!({"metadata": metadata, "spec": 7});
        let good = json!({"metadata": {"name": "b"}, "spec": {"minMember": 1}});
        let page = json!({"apiVersion": "v1", "items": [bad, good], "kind": "List"});
        let list: ObjectList<Lenient<PodGroup>> = serde_json::from_str(&page.to_string()).unwrap();
        let read: Vec<_> = list
            .iter()
            .map(|group| (group.meta().name.as_deref(), group.0.is_ok()))
            .collect();
        assert_eq!(read, [(Some("a"), false), (Some("b"), true)]);

        let group = watched::<PodGroup>(&bad);
        assert_eq!(group.meta().resource_version.as_deref(), Some("5"));
        assert!(group.0.unwrap_err().cause.contains("`7`"));
        assert!(watched::<Node>(&7).0.is_err());
    }
}

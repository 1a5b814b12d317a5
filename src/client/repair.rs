//! The slow path, for an object with a field that the API server accepts and our types do not.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

/// Deeper than any field of the kinds that Oarlock reads.
const MAX_DEPTH: usize = 20;
/// Each repair reads the object again.
const MAX_REPAIRS: usize = 48;
/// After so many repairs a list with a fault goes whole, so that one long list cannot use up the rest.
const MAX_FINE_REPAIRS: usize = 32;
/// Far enough from the end of jiff's range that a timeout can still be added.
const FAR_FUTURE: &str = "9000-01-01T00:00:00Z";
const FAR_PAST: &str = "1970-01-01T00:00:00Z";

/// The object as a tree, without its managed fields. What no tree can hold becomes null.
pub fn tree(text: &RawValue) -> Value {
    subtree(text, &mut Vec::new())
}

fn subtree(raw: &RawValue, path: &mut Vec<String>) -> Value {
    let text = raw.get();
    if path.len() > MAX_DEPTH || *path == ["metadata", "managedFields"] {
        return Value::Null;
    }
    let mut child = |name: &str, raw| {
        path.push(name.into());
        let value = subtree(raw, path);
        path.pop();
        value
    };
    if text.starts_with('{') {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).unwrap_or_default();
        let mut object = serde_json::Map::new();
        for (name, raw) in fields {
            let value = child(&name, raw);
            object.insert(name, value);
        }
        Value::Object(object)
    } else if text.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
        items.into_iter().map(|raw| child("", raw)).collect()
    } else {
        serde_json::from_str(text).unwrap_or_default()
    }
}

/// Clamps or drops each field that cannot be read. When what is left is no `K`, the error is that of the last repair.
pub fn read<K: DeserializeOwned>(mut tree: Value) -> Result<K, String> {
    let mut last_fault = None;
    for repairs in 0..=MAX_REPAIRS {
        let error = match serde_path_to_error::deserialize(&tree) {
            Ok(object) => return Ok(object),
            Err(error) => error,
        };
        let mut path: Vec<&Segment> = error.path().iter().collect();
        if repairs >= MAX_FINE_REPAIRS
            && let Some(list) = path.iter().position(|step| is_index(step))
        {
            path.truncate(list);
        }
        if !clamp(&mut tree, &path) && remove(&mut tree, &path).is_none() {
            return Err(last_fault.unwrap_or(error).to_string());
        }
        last_fault = Some(error);
    }
    Err(format!("it has more than {MAX_REPAIRS} faults"))
}

fn is_index(step: &Segment) -> bool {
    matches!(step, Segment::Seq { .. })
}

fn find<'a>(mut value: &'a mut Value, path: &[&Segment]) -> Option<&'a mut Value> {
    for step in path {
        value = match step {
            Segment::Seq { index } => value.get_mut(index)?,
            Segment::Map { key } | Segment::Enum { variant: key } => value.get_mut(key)?,
            Segment::Unknown => return None,
        };
    }
    Some(value)
}

fn remove(tree: &mut Value, path: &[&Segment]) -> Option<Value> {
    let (last, above) = path.split_last()?;
    match (find(tree, above)?, last) {
        (Value::Array(items), Segment::Seq { index }) if *index < items.len() => {
            Some(items.remove(*index))
        }
        (Value::Object(fields), Segment::Map { key }) => fields.remove(key),
        _ => remove(tree, above),
    }
}

/// Keeps the sense of a time or a number that is out of range: a pod that is deleted in the year 10000 is terminating.
fn clamp(tree: &mut Value, path: &[&Segment]) -> bool {
    let Some(value) = find(tree, path) else {
        return false;
    };
    if let Some(number) = value.as_f64().and_then(next_smaller) {
        *value = number.into();
        return true;
    }
    if value.as_str().and_then(nearest_time).is_some() {
        clamp_times(tree, path);
        return true;
    }
    false
}

/// The field's type is not known, so the limits of the integer types are tried in turn.
fn next_smaller(number: f64) -> Option<i32> {
    if number < 0.0 {
        return [i32::MIN, 0]
            .into_iter()
            .find(|limit| f64::from(*limit) > number);
    }
    [i32::MAX, u16::MAX.into(), u8::MAX.into()]
        .into_iter()
        .find(|limit| f64::from(*limit) < number)
}

fn nearest_time(text: &str) -> Option<&'static str> {
    if text.parse::<Timestamp>().is_ok() {
        return None;
    }
    let (year, _) = text.trim_start_matches('-').split_once('-')?;
    let year: u64 = year.parse().ok()?;
    if text.starts_with('-') {
        Some(FAR_PAST)
    } else {
        (year >= 9999).then_some(FAR_FUTURE)
    }
}

/// Clamps this field in every item of the lists on its path, as one repair.
fn clamp_times(value: &mut Value, path: &[&Segment]) {
    let Some((step, rest)) = path.split_first() else {
        if let Some(time) = value.as_str().and_then(nearest_time) {
            *value = time.into();
        }
        return;
    };
    if let Some(items) = value.as_array_mut() {
        for item in items {
            clamp_times(item, rest);
        }
    } else if let Some(field) = find(value, &[step]) {
        clamp_times(field, rest);
    }
}

//! Reading, searching and comparing manifests as JSON values.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::Programs;
use crate::rig::process::run;
use crate::rig::source;

/// Where a Deployment or a Job has its image.
pub const IMAGE: &str = "/spec/template/spec/containers/0/image";

pub fn parse(yaml: &str) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
    Ok(documents
        .into_iter()
        .filter(|document| !document.is_null())
        .collect())
}

pub fn read_text(path: &str) -> Result<String> {
    fs::read_to_string(source(path)).with_context(|| format!("cannot read {path}"))
}

pub fn read(path: &str) -> Result<Vec<Value>> {
    parse(&read_text(path)?).with_context(|| format!("cannot parse {path}"))
}

pub fn read_one(path: &str) -> Result<Value> {
    read(path)?
        .pop()
        .with_context(|| format!("{path} is empty"))
}

/// The paths of a folder's files, in order.
pub fn files_in(folder: &str) -> Result<Vec<String>> {
    let entries = fs::read_dir(source(folder)).with_context(|| format!("cannot list {folder}"))?;
    let paths = entries.map(|entry| Ok(format!("{folder}/{}", entry?.file_name().display())));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

pub fn kustomize(programs: &Programs, folder: &str) -> Result<Vec<Value>> {
    parse(&run(Command::new(&programs.kubectl)
        .arg("kustomize")
        .arg(source(folder)))?)
}

pub fn kind(object: &Value) -> &str {
    object["kind"].as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn text<'a>(value: &'a Value, pointer: &str) -> Result<&'a str> {
    let found = value
        .pointer(pointer)
        .and_then(Value::as_str)
        .filter(|text| !text.is_empty());
    found.with_context(|| format!("{pointer} is missing or empty"))
}

pub fn of_kind<'a>(objects: &'a [Value], wanted: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| kind(object) == wanted)
}

pub fn find<'a>(objects: &'a [Value], kind: &'a str, wanted: &str) -> Result<&'a Value> {
    of_kind(objects, kind)
        .find(|object| name(object) == wanted)
        .with_context(|| format!("there is no {kind} {wanted}"))
}

pub fn remove(map: &mut Value, key: &str) {
    map.as_object_mut().and_then(|map| map.remove(key));
}

/// An image's repository, and its tag or "".
pub fn split_image(image: &str) -> (&str, &str) {
    let named = image
        .split_once('@')
        .map_or(image, |(named, _digest)| named);
    named
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .unwrap_or((named, ""))
}

/// Fails with the path of the first difference.
pub fn same(path: &str, left: &Value, right: &Value) -> Result<()> {
    match (left, right) {
        (Value::Object(ours), Value::Object(theirs)) => {
            let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
            keys.into_iter()
                .try_for_each(|key| same(&format!("{path}/{key}"), &left[key], &right[key]))
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => (0..ours.len())
            .try_for_each(|index| same(&format!("{path}/{index}"), &ours[index], &theirs[index])),
        // kustomize writes 1.0 as 1.
        (Value::Number(ours), Value::Number(theirs)) if ours.as_f64() == theirs.as_f64() => Ok(()),
        _ if left == right => Ok(()),
        _ => bail!("{path} differs: {left} against {right}"),
    }
}

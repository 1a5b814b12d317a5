//! Reads manifests as people save them, and remembers the line of every value for the error that names it.

use std::fmt;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow};
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Clone)]
enum Tree {
    Scalar(Value),
    List(Vec<Spanned<Tree>>),
    Map(Vec<(String, Spanned<Tree>)>),
}

/// One object of a file.
#[derive(Clone)]
pub struct Document {
    file: String,
    tree: Spanned<Tree>,
    pub value: Value,
}

/// `-` is standard input.
pub fn read(path: &Path) -> anyhow::Result<Vec<Document>> {
    let (mut bytes, from_input) = (Vec::new(), path == Path::new("-"));
    let file = if from_input {
        "standard input".into()
    } else {
        path.display().to_string()
    };
    let source: std::io::Result<Box<dyn Read>> = if from_input {
        Ok(Box::new(std::io::stdin()))
    } else {
        std::fs::File::open(path).map(|file| Box::new(file) as _)
    };
    source
        .and_then(|source| source.take(SIZE_LIMIT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {file}"))?;
    anyhow::ensure!(
        bytes.len() as u64 <= SIZE_LIMIT,
        "{file} is larger than 64 MiB"
    );
    parse(&file, &bytes)
}

/// JSON objects that follow each other, as `jq` prints them, become a list on the same lines.
fn separated(text: &str) -> String {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<de::IgnoredAny>();
    let ends = std::iter::from_fn(|| Some(stream.next()?.map(|_| stream.byte_offset())))
        .collect::<Result<Vec<_>, _>>();
    match ends.ok().filter(|ends| ends.len() > 1) {
        Some(ends) => format!(
            "[{}]",
            [0].iter()
                .chain(&ends)
                .zip(&ends)
                .map(|(from, to)| &text[*from..*to])
                .collect::<Vec<_>>()
                .join(",")
        ),
        None => text.into(),
    }
}

fn parse(file: &str, bytes: &[u8]) -> anyhow::Result<Vec<Document>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // The size limit bounds what is written out. The parser's own limits stay for what aliases can multiply.
    let most = bytes.len().saturating_mul(2).max(1_000_000);
    let budget = serde_saphyr::budget! {
        max_documents: most, max_nodes: most, max_events: most * 2, max_anchors: most, max_aliases: most, max_merge_keys: most,
        max_recorded_anchor_events: most, enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: budget };
    let trees: Vec<Spanned<Tree>> =
        serde_saphyr::from_multiple_with_options(&separated(&text), options).map_err(|error| {
            let line = error.location().map_or(1, |at| at.line());
            anyhow!("{file}:{line}: {}", error.without_snippet())
        })?;
    let (mut open, mut documents): (Vec<_>, _) = (
        trees
            .into_iter()
            .rev()
            .map(|tree| (tree, String::new()))
            .collect(),
        Vec::new(),
    );
    while let Some((tree, listed_kind)) = open.pop() {
        let mut document = Document {
            file: file.into(),
            value: tree.value.to_json(),
            tree,
        };
        // The API leaves the kind out of the items of a `PodList`.
        if let Some(fields) = document
            .value
            .as_object_mut()
            .filter(|_| !listed_kind.is_empty())
        {
            fields.entry("kind").or_insert(listed_kind.as_str().into());
        }
        match document.tree.value {
            Tree::Scalar(Value::Null) => {}
            Tree::List(items) => open.extend(
                items
                    .into_iter()
                    .rev()
                    .map(|item| (item, listed_kind.clone())),
            ),
            Tree::Map(fields)
                if document.value["kind"]
                    .as_str()
                    .is_some_and(|kind| kind.ends_with("List")) =>
            {
                open.extend(fields.into_iter().filter(|(name, _)| name == "items").map(
                    |(_, items)| {
                        (
                            items,
                            document.value["kind"]
                                .as_str()
                                .unwrap_or_default()
                                .trim_end_matches("List")
                                .to_owned(),
                        )
                    },
                ));
            }
            _ if document.value["kind"].is_string() => documents.push(document),
            _ => return Err(document.error(&[], "this is not a Kubernetes object: it has no kind")),
        }
    }
    Ok(documents)
}

impl Document {
    pub fn kind(&self) -> &str {
        self.value["kind"].as_str().unwrap_or_default()
    }

    /// Empty for the core group, and absent when it has no apiVersion.
    pub fn group(&self) -> Option<&str> {
        let version = self.value["apiVersion"].as_str()?;
        Some(version.split_once('/').map_or("", |(group, _)| group))
    }

    pub fn name(&self) -> &str {
        let metadata = &self.value["metadata"];
        metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str())
            .unwrap_or("unnamed")
            .trim_end_matches('-')
    }

    /// At the line of the value at `path`, or of the nearest one above it that is there.
    pub fn error(&self, path: &[String], cause: impl fmt::Display) -> anyhow::Error {
        let (mut at, mut steps) = (&self.tree, path.iter());
        while let Some(inner) = steps.next().and_then(|step| at.value.get(step)) {
            at = inner;
        }
        let place = if path.is_empty() {
            String::new()
        } else {
            format!("{}: ", path.join("."))
        };
        anyhow!("{}:{}: {place}{cause}", self.file, at.referenced.line())
    }

    fn at(&self, path: &[String]) -> &Value {
        path.iter()
            .fold(&self.value, |value, step| match step.parse::<usize>() {
                Ok(index) if value.is_array() => &value[index],
                _ => &value[step],
            })
    }

    fn has(&self, path: &[String]) -> bool {
        !self.at(path).is_null()
    }

    pub fn optional<T: DeserializeOwned>(&self, path: &[String]) -> anyhow::Result<Option<T>> {
        self.has(path).then(|| self.typed(path)).transpose()
    }

    pub fn typed<T: DeserializeOwned>(&self, path: &[String]) -> anyhow::Result<T> {
        if !self.has(path) {
            return Err(self.error(path, "it is missing"));
        }
        serde_path_to_error::deserialize(self.at(path)).map_err(|error| {
            let steps = error.path().iter().map(|step| match step {
                Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            });
            self.error(
                &path.iter().cloned().chain(steps).collect::<Vec<_>>(),
                error.inner(),
            )
        })
    }
}

impl Tree {
    fn get(&self, step: &str) -> Option<&Spanned<Self>> {
        match self {
            Self::Scalar(_) => None,
            Self::List(items) => items.get(step.parse::<usize>().ok()?),
            Self::Map(fields) => fields
                .iter()
                .find(|(name, _)| name == step)
                .map(|(_, value)| value),
        }
    }

    /// kubectl drops a field that is null, such as the `creationTimestamp` that it prints itself.
    fn to_json(&self) -> Value {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::List(items) => items.iter().map(|item| item.value.to_json()).collect(),
            Self::Map(fields) => fields
                .iter()
                .map(|(name, value)| (name.clone(), value.value.to_json()))
                .filter(|(_, value)| !value.is_null())
                .collect(),
        }
    }
}

struct TreeVisitor;

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E: de::Error>(self, value: $kind) -> Result<Tree, E> {
            Ok(Tree::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for TreeVisitor {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E: de::Error>(self) -> Result<Tree, E> {
        Ok(Tree::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Tree, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Tree::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Tree::Map)
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TreeVisitor)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::PodSpec;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_usual_form_gives_the_same_objects() {
        let plain = "kind: Pod\nspec: {a: 1, b: 2}\n---\nkind: Job\n";
        let utf16: Vec<u8> = "\u{feff}"
            .encode_utf16()
            .chain(plain.encode_utf16())
            .flat_map(u16::to_le_bytes)
            .collect();
        let forms = [
            plain.to_owned(),
 "{\"kind\": \"PodList\", \"items\": [{\"spec\": {\"a\": 1, \"b\": 2}}]}\n{\"kind\": \"Job\"}\n".into(),
 "kind: Pod\nspec: {a: 01, b: 0002}\n---\nkind: Job\n".into(),
            format!("\u{feff}# a comment\n---\n{plain}---\n# nothing\n---\n").replace('\n', "\r\n"),
            "kind: List\nx: &base {a: 1}\nitems:\n- {kind: Pod, status: null, spec: {<<: *base, b: 2}}\n- kind: Job\n".into(),
            "{\n\t\"kind\": \"List\",\n\t\"items\": [{\"kind\": \"Pod\", \"spec\": {\"a\":1,\"b\":2}}, {\"kind\": \"Job\"}]\n}".into(),
        ];
        for bytes in forms.map(String::into_bytes).into_iter().chain([utf16]) {
            let values: Vec<_> = parse("f", &bytes)
                .unwrap()
                .into_iter()
                .map(|document| document.value)
                .collect();
            assert_eq!(
                values,
                [
                    json!({"kind": "Pod", "spec": {"a": 1, "b": 2}}),
                    json!({"kind": "Job"})
                ]
            );
        }
    }

    #[test]
    fn a_file_is_read_however_many_documents_and_values_it_has() {
        let document = "---\nkind: ConfigMap\nmetadata: &own {name: n}\ndata: {<<: *own, a: [1, 2, 3, 4, 5, 6]}\n";
        for count in [1101, 20_000] {
            assert_eq!(
                parse("f", document.repeat(count).as_bytes()).unwrap().len(),
                count
            );
        }
    }

    #[test]
    fn aliases_that_multiply_are_refused() {
        let level = |number: usize| {
            format!(
                "a{number}: &a{number} [{}]\n",
                vec![format!("*a{}", number - 1); 9].join(",")
            )
        };
        let text: String = (1..12).map(level).collect();
        assert!(parse("f", format!("kind: Pod\na0: &a0 x\n{text}").as_bytes()).is_err());
    }

    #[test]
    fn an_error_has_the_file_the_line_and_the_cause() {
        let error = |text: &str| {
            parse("f", text.as_bytes())
                .and_then(|all| all[0].typed::<PodSpec>(&["spec".into()]))
                .unwrap_err()
                .to_string()
        };
        assert!(error("kind: Pod\nspec:\n  a: [1\n").starts_with("f:"));
        assert!(error("kind: Pod\nkind: Job\n").starts_with("f:2: "));
        assert_eq!(
            error("kind: Pod\n---\n\nhello\n"),
            "f:4: this is not a Kubernetes object: it has no kind"
        );
        let wrong = error("kind: Pod\nspec:\n  containers:\n  - name: c\n    ports: 80\n");
        assert!(
            wrong.starts_with("f:5: spec.containers.0.ports: invalid type"),
            "{wrong}"
        );
    }

    proptest! {
        #[test]
        fn no_text_panics(text in "([-:&*<{}\\[\\],#|!? \n\t\"a1é]|kind: |List|items: |---\n){0,40}") {
            if let Err(error) = parse("f", text.as_bytes()) {
                prop_assert!(error.to_string().starts_with("f:"));
            }
        }
    }
}

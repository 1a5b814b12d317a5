//! The file-based catalog, with the bundle as its one entry.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Programs;
use super::bundle::{Bundle, CRD};
use super::objects::{self, name, of_kind, same, text};
use crate::rig::kube::items;

pub const FOLDER: &str = "config/olm/catalog/oarlock";
pub const FILE: &str = "config/olm/catalog/oarlock/catalog.yaml";

pub fn entries(bundle: &Bundle) -> Result<Vec<Value>> {
    let (csv, spec, package) = (
        &bundle.csv,
        &bundle.csv["spec"],
        bundle.annotation("package")?,
    );
    let version = text(spec, "/version")?;
    let (repository, _) = objects::split_image(text(csv, "/metadata/annotations/containerImage")?);
    let image = format!("{repository}-bundle:{version}");

    let mut properties =
        vec![json!({"type": "olm.package", "value": {"packageName": package, "version": version}})];
    for owned in bundle.owned() {
        let (_, group) = text(owned, "/name")?
            .split_once('.')
            .context("an owned CRD has no group")?;
        let value = json!({"group": group, "kind": owned["kind"], "version": owned["version"]});
        properties.push(json!({"type": "olm.gvk", "value": value}));
    }
    // What a console shows before the bundle is pulled.
    let mut shown = json!({"annotations": csv["metadata"]["annotations"], "crdDescriptions": spec["customresourcedefinitions"]});
    for key in
        "description displayName installModes keywords links maintainers maturity minKubeVersion provider".split(' ')
    {
        shown[key] = spec[key].clone();
    }
    properties.push(json!({"type": "olm.csv.metadata", "value": shown}));
    let related = [
        items(&spec["relatedImages"]),
        &[json!({"name": "", "image": image})],
    ]
    .concat();

    let default = bundle.annotation("channel.default")?;
    let mut all = vec![
        json!({"schema": "olm.package", "name": package, "defaultChannel": default, "icon": spec["icon"][0]}),
    ];
    // OLM upgrades only from the versions that an entry names.
    for channel in bundle.annotation("channels")?.split(',') {
        all.push(
            json!({"schema": "olm.channel", "package": package, "name": channel, "entries": [{"name": name(csv), "skipRange": format!("<{version}")}]}),
        );
    }
    all.push(json!({
        "schema": "olm.bundle",
        "package": package,
        "name": name(csv),
        "image": image,
        "properties": properties,
        "relatedImages": related,
    }));
    Ok(all)
}

/// Follows the files on disk as OLM would, from the package through its default channel to the bundle.
pub fn agrees_with_the_bundle(_: &Programs) -> Result<()> {
    let (bundle, catalog) = (Bundle::read()?, objects::read(FILE)?);
    let entry = |schema: &str, name: &str| {
        let found = catalog
            .iter()
            .find(|entry| entry["schema"] == schema && entry["name"] == name);
        found.with_context(|| format!("the catalog has no {schema} {name}"))
    };
    let package = bundle.annotation("package")?;
    let channel = entry(
        "olm.channel",
        text(entry("olm.package", package)?, "/defaultChannel")?,
    )?;
    let head = entry("olm.bundle", text(channel, "/entries/0/name")?)?;
    same(
        "the default channel",
        &channel["name"],
        &json!(bundle.annotation("channel.default")?),
    )?;
    same(
        "the channel's head",
        &head["name"],
        &json!(name(&bundle.csv)),
    )?;

    let mut wanted = vec![
        json!({"type": "olm.package", "value": {"packageName": package, "version": bundle.csv["spec"]["version"]}}),
    ];
    for spec in of_kind(&bundle.objects, CRD).map(|crd| &crd["spec"]) {
        for version in items(&spec["versions"]) {
            let value = json!({"group": spec["group"], "kind": spec["names"]["kind"], "version": version["name"]});
            wanted.push(json!({"type": "olm.gvk", "value": value}));
        }
    }
    for property in wanted {
        ensure!(
            items(&head["properties"]).contains(&property),
            "the catalog lacks {property}"
        );
    }
    for image in items(&bundle.csv["spec"]["relatedImages"]) {
        ensure!(
            items(&head["relatedImages"]).contains(image),
            "the catalog lacks {image}"
        );
    }
    Ok(())
}

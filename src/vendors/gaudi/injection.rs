//! What a container is given for its Gaudi cards.

use serde_json::{Value, json};

use super::runtime;
use crate::host::Root;
use crate::vendors::Device;
use crate::vendors::injection::{Binding, CDI_VERSION, Edits, Method, cdi_edits, joined};
use crate::vendors::options::NodeOptions;

pub const CDI_KIND: &str = "intel.com/gaudi";

pub fn edits(root: &Root, method: Method, cards: &[Device], all: bool) -> Edits {
    let mut edits = Edits::default();
    let mut set = |name, value: fn(&Device) -> String| {
        edits.variables.insert(name, joined(cards, value));
    };
    set("HABANA_VISIBLE_DEVICES", |card| card.minor.to_string());
    set("HL_VISIBLE_DEVICES", |card| {
        format!("/dev/accel/accel{}", card.minor)
    });
    set("HL_VISIBLE_DEVICES_UUID", |card| card.id.clone());
    if !all {
        set("HABANA_VISIBLE_MODULES", |card| {
            card.position.module.unwrap_or_default().to_string()
        });
    }
    if method != Method::Cdi {
        let nodes = cards.iter().flat_map(|card| device_nodes(card, root));
        edits.device_nodes = nodes.map(|path| Binding::of(root, &path)).collect();
        edits
            .mounts
            .extend(runtime::network_file(root).map(|path| Binding::of(root, path)));
    }
    edits
}

pub fn spec(options: &NodeOptions, cards: &[&Device]) -> Value {
    let root = options.host.root();
    let device = |card: &&Device| json!({"name": card.id, "containerEdits": cdi_edits(device_nodes(card, &root))});
    let hook = runtime::hook(options).map(|path| {
        json!({
            "hookName": "createRuntime",
            "path": path,
            "args": ["habana-container-hook", "createRuntime"],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
        })
    });
    let network = runtime::network_file(&root)
        .map(|path| json!({"hostPath": path, "containerPath": path, "options": ["bind", "ro"]}));
    json!({
        "cdiVersion": CDI_VERSION,
        "kind": CDI_KIND,
        "devices": cards.iter().map(device).collect::<Vec<_>>(),
        "containerEdits": {
            "hooks": Vec::from_iter(hook),
            "mounts": Vec::from_iter(network),
        },
    })
}

fn device_nodes(card: &Device, root: &Root) -> Vec<String> {
    let verbs = card
        .uverbs
        .as_ref()
        .map(|entry| format!("/dev/infiniband/{entry}"))
        .filter(|path| root.has(path));
    [
        format!("/dev/accel/accel{}", card.minor),
        format!("/dev/accel/accel_controlD{}", card.minor),
    ]
    .into_iter()
    .chain(verbs)
    .collect()
}

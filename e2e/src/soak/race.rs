//! Two schedulers race for GPUs that are offered to the device plugin and to claims, whole and in shares.

use anyhow::{Result, ensure};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::history::{Fact, Facts};
use super::observe::GANG;
use crate::rig::dra;
use crate::rig::kube::{Kind, Kube, text};
use crate::scenarios::fixtures::{GPU, GPU_CLASS, SHARE_CLASS, SHARED, claimant, pod};

/// With more, the pods would only wait for each other.
const MOST_UNFINISHED: usize = 10;
/// It begins each pod's name, so that the history shows how that pod asked.
const WAYS: [&str; 6] = [
    "plugin-whole",
    "plugin-share",
    "claim-whole",
    "claim-pair",
    "claim-mps",
    "claim-share",
];

pub struct Race {
    kube: Kube,
    made: usize,
}

pub fn rules() -> Value {
    json!([
        {"devices": {"indices": [0]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 2, "offerAs": "Both"},
        {"devices": {"indices": [1]}, "strategy": "MPS", "shares": 4, "maxPerContainer": 2, "offerAs": "Both", "onDemand": true},
        {"offerAs": "Both"},
    ])
}

impl Race {
    pub fn start(kube: Kube) -> Result<Self> {
        let mps =
            json!({"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": "8Gi"}});
        let specs = [
            ("claim-whole", dra::spec(GPU_CLASS, 1, None)),
            ("claim-pair", dra::spec(GPU_CLASS, 2, None)),
            (
                "claim-mps",
                dra::with_gpu_config(dra::spec(GPU_CLASS, 1, None), &mps),
            ),
            (
                "claim-share",
                dra::on_one_gpu(dra::spec(SHARE_CLASS, 2, None)),
            ),
        ];
        for (name, spec) in specs {
            kube.create(Kind::ClaimTemplate, &dra::template(name, &spec))?;
        }
        Ok(Self { kube, made: 0 })
    }

    /// Gives each scheduler a short pod at the same moment, and now and then deletes one that has not ended.
    pub fn act(&mut self, random: &mut StdRng) -> Result<()> {
        let mut unfinished = self.kube.list(Kind::Pod)?;
        unfinished.retain(|pod| !["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])));
        let (victim, is_due) = (
            random.random_range(0..MOST_UNFINISHED),
            random.random_bool(0.2),
        );
        if let Some(victim) = unfinished.get(victim).filter(|_| is_due) {
            _ = self
                .kube
                .delete(Kind::Pod, text(&victim["metadata"]["name"]));
        }
        for scheduler in ["oarlock", "default-scheduler"] {
            let way = WAYS.choose(random).copied().unwrap_or_default();
            if unfinished.len() >= MOST_UNFINISHED {
                continue;
            }
            self.made += 1;
            let name = format!("{way}-{}", self.made);
            let pod = match way {
                "plugin-whole" => pod(&name, &json!({GPU: 1})),
                "plugin-share" => pod(&name, &json!({SHARED: 1})),
                template => claimant(&name, template),
            };
            let pod = pod
                .spec("schedulerName", json!(scheduler))
                .spec("nodeSelector", json!({"shared": "true"}))
                .annotation(GANG, &name)
                .annotation("sim.oarlock.dev/run-seconds", "1");
            self.kube.create(Kind::Pod, &pod.0)?;
        }
        Ok(())
    }
}

/// A run in which one path or one scheduler started nothing would keep the invariants for no good reason.
pub fn check_it_was_one(facts: &Facts) -> Result<()> {
    let has_succeeded = |path: &str, ours: bool| {
        let mut all = facts.iter();
        all.any(|(_, fact)| matches!(fact, Fact::Pod(pod) if pod.name.starts_with(path) && pod.ours == ours && pod.phase == "Succeeded"))
    };
    for (path, ours) in [
        ("plugin", true),
        ("plugin", false),
        ("claim", true),
        ("claim", false),
    ] {
        ensure!(
            has_succeeded(path, ours),
            "no pod ran by way of a {path}, with Oarlock's scheduler {ours}"
        );
    }
    Ok(())
}

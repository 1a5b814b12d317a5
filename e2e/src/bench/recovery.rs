//! How long Oarlock takes to heal a gang on real kubelets, against a fresh start of the same gang.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use tokio::task::JoinSet;

use super::median;
use crate::rig::RUNTIME;
use crate::rig::real::Real;
use crate::scenarios::{Test, clear_real_nodes};

/// When the watch first showed each of these of a pod.
#[derive(Clone, Copy, Default)]
struct Life {
    created: Option<Instant>,
    bound: Option<Instant>,
    running: Option<Instant>,
    evicted: Option<Instant>,
}

type Lives = Arc<Mutex<BTreeMap<String, Life>>>;

async fn follow(api: Api<Pod>, lives: Lives) {
    let mut pods = watcher(api, watcher::Config::default())
        .applied_objects()
        .boxed();
    while let Some(Ok(pod)) = pods.next().await {
        let now = Instant::now();
        let mut lives = lives.lock().unwrap_or_else(PoisonError::into_inner);
        let life = lives.entry(pod.name_any()).or_default();
        let phase = pod.status.and_then(|status| status.phase);
        let steps = [
            (&mut life.created, true),
            (
                &mut life.bound,
                pod.spec.is_some_and(|own| own.node_name.is_some()),
            ),
            (&mut life.running, phase.as_deref() == Some("Running")),
            (&mut life.evicted, pod.metadata.deletion_timestamp.is_some()),
        ];
        for (time, _) in steps.into_iter().filter(|(_, has_happened)| *has_happened) {
            time.get_or_insert(now);
        }
    }
}

pub fn run(dir: &Path, rounds: usize) -> Result<()> {
    let cluster = Real::start(dir)?;
    println!("\nA gang of 2 pods on real kubelets; milliseconds, the median of {rounds} rounds");
    for action in ["ReplaceMember", "RestartGang"] {
        let mut all = Vec::new();
        for round in 0..rounds {
            let namespace = format!("{}{round}", action.to_lowercase());
            let test = Test {
                cluster: &cluster,
                kube: cluster.kube().new_namespace(&namespace)?,
            };
            all.push(measure(&test, action)?);
            clear_real_nodes(&test)?;
        }
        let [bound, running, to_evict, others, to_bind] =
            [0, 1, 2, 3, 4].map(|at| median(all.iter().map(|own| own[at])));
        let own = median(all.iter().map(|own| own[2] + own[4]));
        println!(
            "  {action}: a fresh start is bound in {bound:.0}, and runs in {running:.0}. From the XID to the eviction {to_evict:.0}; \
             the pods' end and the Job's back-off {others:.0}; from the replacement's creation to its Binding {to_bind:.0}. \
             Oarlock's part is {own:.0}, {:.2} times a fresh start's time to be bound",
            own / bound
        );
    }
    Ok(())
}

fn measure(test: &Test<Real>, action: &str) -> Result<[f64; 5]> {
    let (lives, mut tasks) = (Lives::default(), JoinSet::new());
    let api = Api::namespaced(test.kube.client.clone(), &test.kube.namespace);
    tasks.spawn_on(follow(api, Arc::clone(&lives)), RUNTIME.handle());
    let (submitted, failed) = test.heal(action)?;

    let lives = lives.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let (old, new): (Vec<Life>, Vec<Life>) = lives
        .into_values()
        .partition(|own| own.created < Some(failed));
    let last = |pods: &[Life], step: fn(&Life) -> Option<Instant>| {
        pods.iter()
            .filter_map(step)
            .max()
            .context("the watch missed a step")
    };
    let (evicted, created) = (
        last(&old, |own| own.evicted)?,
        last(&new, |own| own.created)?,
    );
    let spans = [
        last(&old, |own| own.bound)? - submitted,
        last(&old, |own| own.running)? - submitted,
        evicted - failed,
        created - evicted,
        last(&new, |own| own.bound)? - created,
    ];
    Ok(spans.map(|span| span.as_secs_f64() * 1000.0))
}

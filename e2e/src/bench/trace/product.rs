//! The product's own core as the scheduler. Each tenant is a namespace with a Queue, and each job a Job with its pods.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::harness::{Job, NODE_GPUS, Progress, Remaining, Scheduler};
use crate::bench::core::Core;
use crate::bench::fleet::{self, GPU};

pub struct Product<'a> {
    jobs: &'a [Job],
    /// How many times too long a job declares its run time, if it declares one.
    overestimate: Option<i64>,
    /// The names of each unfinished job's pods.
    pods: BTreeMap<usize, Vec<String>>,
    pods_made: usize,
    now: i64,
    core: Core,
}

/// A pod is `JOB-NUMBER`.
fn job_of(pod: &str) -> Result<usize> {
    Ok(pod
        .split_once('-')
        .context("not a pod of the trace")?
        .0
        .parse()?)
}

impl<'a> Product<'a> {
    pub fn start(
        jobs: &'a [Job],
        quotas: &BTreeMap<String, u32>,
        overestimate: Option<i64>,
        forecasts: bool,
    ) -> Result<Self> {
        let mut product = Self {
            jobs,
            overestimate,
            pods: BTreeMap::new(),
            pods_made: 0,
            now: 0,
            core: Core::start()?,
        };
        if !forecasts {
            product.core.send("skipReports", &Value::Null)?;
        }
        for number in 0..quotas.values().sum::<u32>() / NODE_GPUS {
            product.core.send("node", &fleet::node(number, NODE_GPUS))?;
        }
        for (tenant, gpus) in quotas {
            let spec = json!({"quota": [{"resource": GPU, "guaranteed": gpus}]});
            product.core.send(
                "queue",
                &json!({"metadata": {"name": tenant}, "spec": spec}),
            )?;
        }
        Ok(product)
    }

    fn metadata(&self, job: usize, name: &str) -> Result<Value> {
        let (namespace, now) = (&self.jobs[job].tenant, Timestamp::from_second(self.now)?);
        Ok(json!({"namespace": namespace, "name": name, "uid": name, "creationTimestamp": now}))
    }

    /// False for a job that had none.
    fn delete_pods(&mut self, job: usize) -> Result<bool> {
        let pods = self.pods.remove(&job);
        for name in pods.iter().flatten() {
            self.core.send(
                "end",
                &json!({"namespace": self.jobs[job].tenant, "name": name}),
            )?;
        }
        Ok(pods.is_some())
    }
}

impl Scheduler for Product<'_> {
    fn submit(&mut self, id: usize, remaining: Remaining) -> Result<()> {
        let (job, owner) = (&self.jobs[id], id.to_string());
        if !self.delete_pods(id)? {
            let metadata = self.metadata(id, &owner)?;
            let spec =
                json!({"parallelism": job.pods(), "completions": job.pods(), "template": {}});
            let status = json!({"startTime": metadata["creationTimestamp"]});
            self.core.send(
                "job",
                &json!({"metadata": metadata, "spec": spec, "status": status}),
            )?;
        }
        for _ in 0..job.pods() {
            self.pods_made += 1;
            let name = format!("{id}-{}", self.pods_made);
            let mut metadata = self.metadata(id, &name)?;
            metadata["ownerReferences"] = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": owner, "uid": owner, "controller": true}]);
            metadata["annotations"] = json!({"oarlock.dev/min-member": "all"});
            if let Some(times) = self.overestimate {
                let seconds = remaining.restart + times * remaining.work;
                metadata["annotations"]["oarlock.dev/max-run-seconds"] =
                    json!(seconds.max(1).to_string());
            }
            let container = json!({"name": "c", "resources": {"requests": {GPU: job.gpus_of_a_pod().to_string()}}});
            let spec = json!({"schedulerName": "oarlock", "containers": [container]});
            self.core
                .send("pod", &json!({"metadata": metadata, "spec": spec}))?;
            self.pods.entry(id).or_default().push(name);
        }
        Ok(())
    }

    fn finish(&mut self, job: usize) -> Result<()> {
        self.delete_pods(job)?;
        self.core.send(
            "job",
            &json!({"metadata": self.metadata(job, &job.to_string())?}),
        )
    }

    fn run_until(&mut self, time: i64) -> Result<Progress> {
        let answer = self.core.run_until(time)?;
        self.now = answer.now.as_second();

        let (mut started, mut evicted) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, usize>::new());
        for (pod, node, _) in answer.bound {
            let number = node.trim_start_matches('n').parse()?;
            started.entry(job_of(&pod)?).or_default().push(number);
        }
        for pod in answer.evicted {
            *evicted.entry(job_of(&pod)?).or_default() += 1;
        }
        for (job, pods) in &evicted {
            ensure!(
                *pods == self.jobs[*job].pods(),
                "job {job} is evicted in part"
            );
        }
        let expected = answer.expected.iter();
        let expected = expected.map(|(pod, time)| Ok((job_of(pod)?, time.as_second())));
        Ok(Progress {
            now: self.now,
            started: started.into_iter().collect(),
            evicted: evicted.into_keys().collect(),
            expected: expected.collect::<Result<_>>()?,
        })
    }
}

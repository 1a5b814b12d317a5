//! Seeded users: they start Jobs and gangs of bare pods, edit the policy, delete things and make them again.

use anyhow::{Result, ensure};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::history::{Fact, History, Queue};
use super::observe::{COMPLETIONS, GANG, MIN, ON_FAULT, ON_LOSS, ONE_RACK};
use super::world::World;
use crate::rig::kube::{Kind, Kube, condition, contains, text};
use crate::rig::until;
use crate::scenarios::fixtures::{CHANNEL, GPU, Pod, SHARED, ours, pod};

const MOST_GANGS: usize = 6;
/// Each namespace's guarantee and limit, of the 12 GPUs that can be used.
const QUOTAS: [(u64, u64); 2] = [(4, 9), (8, 8)];

pub struct Workload {
    history: History,
    spaces: [Kube; 2],
    /// False once the second namespace has been deleted.
    has_both: bool,
    nodes: Vec<String>,
    gangs: Vec<Gang>,
    lives: usize,
}

#[derive(Clone)]
struct Gang {
    space: usize,
    name: String,
    size: usize,
    limits: Value,
    /// Its PodGroup, and its ComputeDomain if it needs one, are written by hand.
    by_hand: bool,
    one_rack: bool,
    urgent: bool,
    on_loss: &'static str,
    /// How many waves its Job has. With none, its pods are bare, and are replaced with no back-off.
    waves: usize,
    life: usize,
    pods: Vec<String>,
}

impl Workload {
    pub fn start(world: &World, name: &str, nodes: Vec<String>, on_demand: bool) -> Result<Self> {
        let kube = world.kube();
        let class = json!({"metadata": {"name": "urgent"}, "value": 100});
        _ = kube.send(
            "POST",
            "/apis/scheduling.k8s.io/v1/priorityclasses",
            Some(&class),
        );
        let spaces = [
            kube.new_namespace(&format!("{name}-a"))?,
            kube.new_namespace(&format!("{name}-b"))?,
        ];
        let policy = ours(
            "SharingPolicy",
            &spaces[0].namespace,
            &json!({"nodeSelector": {"matchLabels": {"shared": "true"}}, "sharing": rules(4, on_demand)}),
        );
        kube.create(Kind::Policy, &policy)?;
        Ok(Self {
            history: world.history.clone(),
            spaces,
            has_both: true,
            nodes,
            gangs: Vec::new(),
            lives: 0,
        })
    }

    /// Returns the first namespace, once these rules are in force.
    pub fn with_rules(&self, world: &mut World, rules: &Value) -> Result<Kube> {
        let kube = &self.spaces[0];
        kube.patch(
            Kind::Policy,
            &kube.namespace,
            &json!({"spec": {"sharing": rules}}),
        )?;
        let applied = json!({"status": {"observedGeneration": 2, "appliedNodes": 2}});
        world.expect(kube, Kind::Policy, &kube.namespace, &applied)?;
        Ok(kube.clone())
    }

    /// Gives each namespace a Queue.
    pub fn add_queues(&self, world: &mut World) -> Result<()> {
        for (kube, (guaranteed, limit)) in self.spaces.iter().zip(QUOTAS) {
            let (name, entry) = (
                kube.namespace.clone(),
                json!({"resource": GPU, "guaranteed": guaranteed, "limit": limit}),
            );
            kube.create(
                Kind::Queue,
                &ours("Queue", &name, &json!({"quota": [entry]})),
            )?;
            world.expect(
                kube,
                Kind::Queue,
                &name,
                &json!({"status": {"observedGeneration": 1}}),
            )?;
            world.history.add(Fact::Queue(Queue {
                name,
                guaranteed,
                limit,
            }));
        }
        Ok(())
    }

    /// They go after the pods, since the checker holds every Binding against them.
    pub fn delete_queues(&self) {
        for kube in &self.spaces {
            _ = kube.delete(Kind::Queue, &kube.namespace);
        }
    }

    /// The scenario of the sweep: one gang with a share and a channel on each of two nodes.
    pub fn start_short(&mut self) -> Result<()> {
        let limits = json!({SHARED: 1, CHANNEL: 1});
        self.launch(Gang {
            space: 0,
            name: "short".into(),
            size: 2,
            limits,
            by_hand: false,
            one_rack: false,
            urgent: true,
            on_loss: "Wait",
            waves: 0,
            life: 0,
            pods: Vec::new(),
        })
    }

    /// A kubelet refuses a pod that reaches it while the agent is dead. This replaces such members, as their owner would.
    pub fn replace_refused(&mut self) -> Result<()> {
        let refused = json!({"status": {"reason": "UnexpectedAdmissionError"}});
        for gang in &mut self.gangs {
            let kube = &self.spaces[gang.space];
            for rank in 0..gang.pods.len() {
                if kube.check(Kind::Pod, &gang.pods[rank], &refused).is_ok() {
                    kube.delete(Kind::Pod, &gang.pods[rank])?;
                    gang.pods[rank].push('r');
                    kube.create(Kind::Pod, &gang.member(&gang.pods[rank]).0)?;
                }
            }
        }
        Ok(())
    }

    /// Starts a Job that recovers from faults, and returns a GPU of it that is never shared, by its node and its index.
    pub fn start_recoverable(
        &mut self,
        world: &mut World,
        restarts_whole: bool,
    ) -> Result<(usize, usize)> {
        self.lives += usize::from(restarts_whole);
        self.launch(Gang {
            space: 0,
            name: String::new(),
            size: 3,
            limits: json!({GPU: 2}),
            by_hand: false,
            one_rack: false,
            urgent: false,
            on_loss: "Wait",
            waves: 1,
            life: 0,
            pods: Vec::new(),
        })?;
        world.until("the Job to hold a GPU", || {
            for (at, node) in self.nodes.iter().enumerate() {
                let status = self.spaces[0].get(Kind::Devices, node)?;
                let is_held =
                    |gpu: &usize| status["status"]["devices"][gpu]["allocations"][0].is_object();
                if let Some(gpu) = (2..4).find(is_held) {
                    return Ok((at, gpu));
                }
            }
            anyhow::bail!("it holds none")
        })
    }

    pub fn await_a_recovery(&self, world: &mut World) -> Result<()> {
        let (kube, begun) = (
            &self.spaces[0],
            json!({"status": {"recovery": {"restarts": 1}}}),
        );
        world.until("the Job's recovery to begin", || {
            let gangs = kube.list(Kind::Gang)?;
            ensure!(
                gangs.iter().any(|own| contains(own, &begun)),
                "there are {gangs:?}"
            );
            Ok(())
        })
    }

    /// With `lasting`, no namespace is deleted.
    pub fn act(&mut self, random: &mut StdRng, lasting: bool) -> Result<()> {
        let chosen = (!self.gangs.is_empty()).then(|| random.random_range(0..self.gangs.len()));
        let space = usize::from(random.random_bool(0.4) && self.has_both);
        match (random.random_range(0..20), chosen) {
            (0..=2, Some(at)) => self.end(at).map(drop),
            (3..=4, Some(at)) => self.end(at).and_then(|gang| self.launch(gang)),
            (5..=6, Some(at)) => self.replace_member(at),
            (7..=8, _) => {
                let sharing = rules(random.random_range(2..=4), random.random_bool(0.5));
                self.spaces[0].patch(
                    Kind::Policy,
                    &self.spaces[0].namespace,
                    &json!({"spec": {"sharing": sharing}}),
                )
            }
            (9..=10, _) => self.steal(space, random),
            (11, _) if !lasting && self.has_both => {
                self.has_both = false;
                self.gangs.retain(|gang| gang.space == 0);
                self.spaces[1].delete(Kind::Namespace, &self.spaces[1].namespace)
            }
            (12, _) => self.nodes.choose(random).map_or(Ok(()), |node| {
                self.spaces[0].delete(Kind::Devices, node).or(Ok(()))
            }),
            (_, Some(at)) if self.gangs.len() >= MOST_GANGS => self.end(at).map(drop),
            _ => {
                let shapes = [
                    json!({GPU: 1}),
                    json!({GPU: 2}),
                    json!({SHARED: 1}),
                    json!({SHARED: 2}),
                    json!({GPU: 1, CHANNEL: 1}),
                    json!({GPU: 2, CHANNEL: 1}),
                    json!({GPU: 3, CHANNEL: 1}),
                    json!({SHARED: 1, CHANNEL: 1}),
                ];
                let limits = shapes.choose(random).cloned().unwrap_or_default();
                self.launch(Gang {
                    space,
                    name: format!("g{}", self.lives),
                    size: random
                        .random_range(1..=4)
                        .min(if limits[GPU] == 3 { 2 } else { 4 }),
                    limits,
                    by_hand: random.random_bool(0.5),
                    one_rack: random.random_bool(0.3),
                    urgent: random.random_bool(0.5),
                    on_loss: if random.random_bool(0.4) {
                        "Evict"
                    } else {
                        "Wait"
                    },
                    waves: random.random_range(0..=2),
                    life: 0,
                    pods: Vec::new(),
                })
            }
        }
    }

    fn launch(&mut self, mut gang: Gang) -> Result<()> {
        let kube = &self.spaces[gang.space];
        // A deleted Job can still make a pod, which must not join the next one's gang.
        if gang.waves > 0 {
            gang.name = format!("g{}", self.lives);
        }
        (gang.life, gang.pods) = (
            self.lives,
            (0..gang.size)
                .map(|rank| format!("{}-{rank}", gang.name))
                .collect(),
        );
        self.lives += 1;
        let topology = gang.one_rack.then(|| json!({"required": "rack"}));
        let group = (
            Kind::Gang,
            ours(
                "PodGroup",
                &gang.name,
                &json!({"minMember": gang.size, "topology": topology, "onMemberLoss": gang.on_loss}),
            ),
        );
        let domain = (Kind::Domain, ours("ComputeDomain", &gang.name, &json!({})));
        for (kind, object) in [group, domain].iter().take(if gang.by_hand {
            1 + usize::from(gang.limits[CHANNEL] == 1)
        } else {
            0
        }) {
            // One of this name may still wait for its finalizer, and the operator be down.
            if kube.create(*kind, object).is_err() {
                _ = kube.patch(
                    *kind,
                    &gang.name,
                    &json!({"metadata": {"finalizers": null}}),
                );
                until("the name to be free", || kube.create(*kind, object))?;
            }
        }
        if gang.waves > 0 {
            kube.create(Kind::Job, &gang.job())?;
        } else {
            for name in &gang.pods {
                until("the pod's name to be free", || {
                    kube.create(Kind::Pod, &gang.member(name).0)
                })?;
            }
        }
        self.gangs.push(gang);
        Ok(())
    }

    fn end(&mut self, at: usize) -> Result<Gang> {
        let gang = self.gangs.swap_remove(at);
        let kube = &self.spaces[gang.space];
        if gang.waves > 0 {
            self.history.add(Fact::JobDeleted(gang.id()));
            kube.delete(Kind::Job, &gang.name)?;
        }
        kube.send(
            "DELETE",
            &format!(
                "/api/v1/namespaces/{}/pods?labelSelector=life%3D{}",
                kube.namespace, gang.life
            ),
            None,
        )?;
        for kind in [Kind::Gang, Kind::Domain]
            .into_iter()
            .filter(|_| gang.by_hand)
        {
            _ = kube.delete(kind, &gang.name);
        }
        Ok(gang)
    }

    /// Deletes a member of a gang that has started. A bare pod is replaced at once, and a Job's by its controller.
    fn replace_member(&mut self, at: usize) -> Result<()> {
        let (gang, started) = (
            &mut self.gangs[at],
            condition("Scheduled", true, "Bound", ""),
        );
        let kube = &self.spaces[gang.space];
        let is_its =
            |group: &Value| text(&group["metadata"]["name"]).split('-').next() == Some(&gang.name);
        if !kube
            .list(Kind::Gang)?
            .iter()
            .any(|group| is_its(group) && contains(group, &started))
        {
            return Ok(());
        }
        if gang.waves > 0 {
            let running = json!({"metadata": {"labels": {"life": gang.life.to_string()}}, "status": {"phase": "Running"}});
            let pods = kube.list(Kind::Pod)?;
            if let Some(pod) = pods.iter().find(|pod| contains(pod, &running)) {
                _ = kube.delete(Kind::Pod, text(&pod["metadata"]["name"]));
            }
            return Ok(());
        }
        _ = kube.delete(Kind::Pod, &gang.pods[0]);
        (gang.pods[0], self.lives) = (format!("{}-r{}", gang.name, self.lives), self.lives + 1);
        kube.create(Kind::Pod, &gang.member(&gang.pods[0]).0)
    }

    /// A pod of another scheduler takes a GPU or a node's domain with no regard for any plan, and soon ends.
    fn steal(&mut self, space: usize, random: &mut StdRng) -> Result<()> {
        self.lives += 1;
        let limits = if random.random_bool(0.5) {
            json!({GPU: 1})
        } else {
            json!({CHANNEL: 1})
        };
        let thief = pod(&format!("thief{}", self.lives), &limits)
            .by_default_scheduler()
            .spec("nodeName", json!(self.nodes.choose(random)));
        self.spaces[space].create(
            Kind::Pod,
            &thief
                .annotation("sim.oarlock.dev/run-seconds", "2")
                .label("thief", "yes")
                .0,
        )
    }

    /// Removes the other scheduler's pods, as their owners would in the end.
    pub fn dismiss_thieves(&self) -> Result<()> {
        self.spaces.iter().try_for_each(|kube| {
            kube.send(
                "DELETE",
                &format!(
                    "/api/v1/namespaces/{}/pods?labelSelector=thief",
                    kube.namespace
                ),
                None,
            )
            .map(drop)
            .or(Ok(()))
        })
    }

    pub fn delete_all(&self) -> Result<()> {
        self.spaces[0].delete(Kind::Policy, &self.spaces[0].namespace)?;
        self.spaces
            .iter()
            .take(1 + usize::from(self.has_both))
            .try_for_each(|kube| kube.delete(Kind::Namespace, &kube.namespace))
    }
}

fn rules(shares: u32, on_demand: bool) -> Value {
    json!([{"devices": {"indices": [0, 1]}, "strategy": "MPS", "shares": shares, "maxPerContainer": 2, "onDemand": on_demand}])
}

impl Gang {
    /// Only a Job would make an evicted pod again.
    fn on_fault(&self) -> &'static str {
        match (self.waves, self.life % 2) {
            (0, _) => "Report",
            (_, 0) => "ReplaceMember",
            _ => "RestartGang",
        }
    }

    /// One life of it, as the history names it.
    fn id(&self) -> String {
        format!("{}#{}", self.name, self.life)
    }

    fn member(&self, name: &str) -> Pod {
        let (size, life) = (self.size.to_string(), self.life.to_string());
        let mut pod = pod(name, &self.limits)
            .label("life", &life)
            .spec("priorityClassName", json!(self.urgent.then_some("urgent")))
            .annotation(GANG, &self.id())
            .annotation(MIN, &size)
            .annotation(COMPLETIONS, &(self.size * self.waves).to_string())
            .annotation(ON_FAULT, self.on_fault())
            .annotation("oarlock.dev/on-device-fault", self.on_fault())
            .annotation(ON_LOSS, self.on_loss)
            .annotation(ONE_RACK, &self.one_rack.to_string());
        if self.by_hand {
            if self.limits[CHANNEL] == 1 {
                pod = pod.domain(&self.name);
            }
            return pod.gang(&self.name);
        }
        pod = pod.annotation("oarlock.dev/on-member-loss", self.on_loss);
        if self.one_rack {
            pod = pod.annotation("oarlock.dev/topology-required", "rack");
        }
        if self.waves > 0 {
            pod.min_member("all")
        } else {
            pod.gang(&self.name).min_member(&size)
        }
    }

    /// The pods of a single wave run until they are deleted.
    fn job(&self) -> Value {
        let mut pod = self.member(&self.name);
        if self.waves > 1 {
            pod = pod.annotation("sim.oarlock.dev/run-seconds", "1");
        }
        let mut job = pod.job(self.size, self.size * self.waves);
        job["spec"]["backoffLimit"] = json!(1000);
        job
    }
}

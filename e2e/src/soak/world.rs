//! Two operators and three nodes, each process behind a proxy of its own, and what can be done to them.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use oarlock_hardware::{Fault, Hardware};
use rand::RngExt;
use rand::rngs::StdRng;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::checker::GANG_TIMEOUT_SECONDS;
use super::history::{Fact, History, Node};
use super::observe;
use crate::rig::kube::{Kind, Kube, condition};
use crate::rig::kubelet::node_object;
use crate::rig::proxy::Proxy;
use crate::rig::simulated::{Operator, Simulated, SimulatedNode, scrape};
use crate::rig::until;
use crate::scenarios::fixtures::same;

/// Its rack, and whether the workload's policy covers it.
const NODES: [(u8, bool); 3] = [(1, false), (1, true), (2, true)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    Operator,
    Agent,
    Keeper,
}

pub struct World<'a> {
    pub cluster: &'a Simulated,
    pub history: History,
    pub nodes: Vec<SimulatedNode>,
    /// The operators' first, then the agents'.
    proxies: Vec<(Proxy, PathBuf)>,
    pub operators: [Option<Operator>; 2],
    /// While the leader is paused or the operators are down, until when.
    operators_return: Option<Instant>,
    /// Kills that wait for a count of writes, each with its process's number.
    armed: Vec<(Victim, usize, usize)>,
    tainted: String,
    lease_seconds: u64,
    _observers: JoinSet<()>,
}

impl<'a> World<'a> {
    pub fn start(
        cluster: &'a Simulated,
        name: &str,
        seed: u64,
        lease_seconds: u64,
    ) -> Result<Self> {
        let (kube, history) = (&cluster.control.kube, History::new());
        let mut proxies = (0..2)
            .map(|at| cluster.proxy(&cluster.operator_config, seed * 8 + at))
            .collect::<Result<Vec<_>>>()?;
        let mut nodes = Vec::new();
        for (at, (rack, shared)) in (0..).zip(NODES) {
            let (name, labels) = (
                format!("{name}-n{at}"),
                json!({"rack": format!("r{rack}"), "shared": shared.to_string()}),
            );
            let mut node = cluster.bare_node(
                &name,
                &labels,
                Hardware::new(cluster.address()?, 4, Some(rack), 0),
            )?;
            proxies.push(cluster.proxy_for_agent(&mut node, seed * 8 + 2 + at)?);
            let most = [
                ("nvidia.com/gpu".into(), 4),
                ("nvidia.com/gpu.shared".into(), if shared { 8 } else { 0 }),
            ]
            .into();
            history.add(Fact::Node(Node {
                name,
                rack: format!("r{rack}"),
                tainted: false,
                most,
                fixed_gpus: if shared { 2 } else { 4 },
            }));
            nodes.push(node);
        }
        // It is the tightest fit for a small gang, so only its taint keeps them off.
        let tainted = format!("{name}-tainted");
        let mut lure = node_object(&tainted, &json!({"rack": "r1"}));
        (
            lure["status"]["allocatable"]["nvidia.com/gpu"],
            lure["spec"],
        ) = (
            json!("2"),
            json!({"taints": [{"key": "closed", "effect": "NoSchedule"}]}),
        );
        kube.create(Kind::Node, &lure)?;
        history.add(Fact::Node(Node {
            name: tainted.clone(),
            rack: "r1".into(),
            tainted: true,
            most: [].into(),
            fixed_gpus: 2,
        }));

        let observers = observe::start(kube, &nodes, &history);
        let mut world = Self {
            cluster,
            history,
            nodes,
            proxies,
            operators: [None, None],
            operators_return: None,
            armed: Vec::new(),
            tainted,
            lease_seconds,
            _observers: observers,
        };
        world.tend()?;
        world.nodes.iter_mut().try_for_each(SimulatedNode::boot)?;
        for at in 0..NODES.len() {
            let name = world.nodes[at].name().to_owned();
            let serving = condition("Ready", true, "Serving", "");
            world.expect(kube, Kind::Devices, &name, &serving)?;
            world.nodes[at].expect_allocatable("nvidia.com/gpu", 4)?;
        }
        Ok(world)
    }

    /// For a wait that needs an operator. On a busy machine both can lose their short Lease, and must be started again.
    pub fn until<T>(&mut self, what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
        until(what, || self.tend().and_then(|()| check()))
    }

    pub fn expect(&mut self, kube: &Kube, kind: Kind, name: &str, pattern: &Value) -> Result<()> {
        self.until(&format!("{kind:?} {name} to match {pattern}"), || {
            kube.check(kind, name, pattern).map(drop)
        })
    }

    pub fn kube(&self) -> &'a Kube {
        &self.cluster.control.kube
    }

    /// Makes the kills that are due, and starts what has ended, as Kubernetes would.
    pub fn tend(&mut self) -> Result<()> {
        for (victim, at, limit) in std::mem::take(&mut self.armed) {
            if self.progress(victim, at) >= limit {
                self.kill(victim, at)?;
            } else {
                self.armed.push((victim, at, limit));
            }
        }
        if self
            .operators_return
            .is_some_and(|time| Instant::now() < time)
        {
            return Ok(());
        }
        let resumed = self.operators_return.take().is_some();
        let (lease, timeout) = (
            format!("--lease-seconds={}", self.lease_seconds),
            format!("--max-schedule-timeout-seconds={GANG_TIMEOUT_SECONDS}"),
        );
        for (slot, (_, kubeconfig)) in self.operators.iter_mut().zip(&self.proxies) {
            if slot
                .as_mut()
                .is_none_or(|operator| operator.process.has_ended())
            {
                *slot = Some(self.cluster.operator_through(
                    kubeconfig,
                    &[
                        &lease,
                        &timeout,
                        "--domain-leave-seconds=1",
                        "--max-recovering-percent=50",
                        "--reserve-after-seconds=3600",
                    ],
                )?);
            } else if let Some(operator) = slot.as_ref().filter(|_| resumed) {
                operator.process.signal(Signal::CONT)?;
            }
        }
        Ok(())
    }

    fn proxy(&self, victim: Victim, at: usize) -> &Proxy {
        &self.proxies[if victim == Victim::Operator {
            at
        } else {
            2 + at
        }]
        .0
    }

    /// The writes that a process has made. A keeper's are the lines of its log, one for each step with a daemon.
    pub fn progress(&self, victim: Victim, at: usize) -> usize {
        match victim {
            Victim::Keeper => {
                std::fs::read_to_string(self.nodes[at].machine.dir.join("keeper.log"))
                    .unwrap_or_default()
                    .lines()
                    .count()
            }
            _ => self.proxy(victim, at).writes().len(),
        }
    }

    fn leads(&self, at: usize) -> bool {
        let says_so = |operator: &Operator| {
            scrape(operator.address, "metrics")
                .is_ok_and(|page| page.contains("\noarlock_leader 1"))
        };
        self.operators_return.is_none() && self.operators[at].as_ref().is_some_and(says_so)
    }

    pub fn leader(&self) -> usize {
        self.leads(1).into()
    }

    pub fn is_led(&self) -> bool {
        self.leads(0) || self.leads(1)
    }

    /// It is killed once it has made this many more writes, with the last one unanswered.
    pub fn arm(&mut self, victim: Victim, at: usize, writes: usize) {
        let limit = self.progress(victim, at) + writes;
        self.armed
            .retain(|armed| (armed.0, armed.1) != (victim, at));
        self.armed.push((victim, at, limit));
        if victim != Victim::Keeper {
            self.proxy(victim, at)
                .set(|faults| faults.write_limit = Some(limit));
        }
    }

    fn kill(&mut self, victim: Victim, at: usize) -> Result<()> {
        self.history
            .add(Fact::Fault(format!("killed {victim:?} {at}")));
        match victim {
            Victim::Operator => self.operators[at] = None,
            Victim::Agent => self.nodes[at].agent = None,
            Victim::Keeper => {
                self.history
                    .add(Fact::KeeperKilled(self.nodes[at].name().into()));
                return self.nodes[at].start_keeper();
            }
        }
        self.proxy(victim, at)
            .set(|faults| faults.write_limit = None);
        if victim == Victim::Agent {
            self.nodes[at].start_agent()
        } else {
            Ok(())
        }
    }

    /// With `kills` false, every process keeps running.
    pub fn disturb(&mut self, random: &mut StdRng, kills: bool) -> Result<()> {
        let (node, writes, leader) = (
            random.random_range(0..NODES.len()),
            random.random_range(1..6),
            self.leader(),
        );
        let target = if random.random_bool(0.6) {
            leader
        } else {
            2 + node
        };
        let set = |what: &str, change: &dyn Fn(&mut crate::rig::proxy::Faults)| {
            self.history
                .add(Fact::Fault(format!("{what} for process {target}")));
            self.proxies[target].0.set(change);
        };
        match random.random_range(0..if kills { 20 } else { 10 }) {
            0..=3 => set("refusals and lost replies", &|faults| {
                faults.flakiness = if kills { 0.25 } else { 0.03 }
            }),
            4..=5 => set("delayed watches", &|faults| {
                faults.watch_delay = Duration::from_millis(400);
            }),
            6..=7 => set("a relist", &|faults| faults.relists += 1),
            // The end of a fault is not counted as one.
            8..=9 => self.proxies[target].0.set(|faults| {
                (faults.flakiness, faults.watch_delay) = (0.0, Duration::ZERO);
            }),
            10..=12 => self.arm(Victim::Operator, leader, writes),
            13..=15 => self.arm(Victim::Agent, node, writes),
            16 => self.arm(Victim::Keeper, node, writes),
            17 if self.operators_return.is_none() => {
                self.history.add(Fact::Fault("paused the leader".into()));
                self.operators[leader]
                    .iter()
                    .try_for_each(|operator| operator.process.signal(Signal::STOP))?;
                self.operators_return =
                    Some(Instant::now() + Duration::from_secs(self.lease_seconds + 2));
            }
            18 => {
                self.history
                    .add(Fact::Fault("both operators are down".into()));
                (self.operators, self.operators_return) =
                    ([None, None], Some(Instant::now() + Duration::from_secs(1)));
            }
            _ => {
                self.history.add(Fact::Fault("a kubelet restart".into()));
                self.nodes[node].kubelet.restart()?;
            }
        }
        Ok(())
    }

    /// A GPU that is never shared, as the policy could not give one back that does not answer.
    pub fn fail_a_gpu(&mut self, random: &mut StdRng) -> Result<()> {
        self.fail_gpu(
            random.random_range(0..NODES.len()),
            random.random_range(2..4),
        )
    }

    pub fn fail_gpu(&mut self, node: usize, gpu: usize) -> Result<()> {
        let machine = &self.nodes[node].machine;
        self.history.add(Fact::GpuFailed(machine.name.clone()));
        Ok(machine.sim.inject(machine.gpu(gpu), Fault::Lost)?)
    }

    /// The agents keep such a fault until they are told that it is over.
    pub fn mend_the_gpus(&mut self) -> Result<()> {
        for at in 0..NODES.len() {
            let machine = &self.nodes[at].machine;
            let gpus = machine.hardware.gpus.iter();
            if gpus
                .filter(|gpu| machine.sim.clear(&gpu.uuid, Fault::Lost).is_ok())
                .count()
                == 0
            {
                continue;
            }
            let name = machine.name.clone();
            let mut request = self.ask_to_clear_faults(&name)?;
            until("the GPUs to be healthy", || {
                self.tend()?;
                let asked = json!({"spec": {"clearFaults": request}});
                let devices = self.kube().check(Kind::Devices, &name, &asked)?;
                let status = &devices["status"];
                same(
                    &status["observedGeneration"],
                    &devices["metadata"]["generation"],
                )?;
                // The agent may have found the GPU lost once more before it was mended.
                if status["healthy"] != "4/4" {
                    request = self.ask_to_clear_faults(&name)?;
                    anyhow::bail!("{} are healthy", status["healthy"]);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn ask_to_clear_faults(&self, node: &str) -> Result<String> {
        let request = rand::random::<u64>().to_string();
        self.kube()
            .annotate_node(node, "oarlock.dev/clear-faults", Some(&request))?;
        Ok(request)
    }

    /// Ends every fault.
    pub fn calm(&mut self) -> Result<()> {
        while self.operators_return.is_some() {
            std::thread::sleep(Duration::from_millis(50));
            self.tend()?;
        }
        self.tend()?;
        self.armed.clear();
        for (proxy, _) in &self.proxies {
            proxy.set(|faults| {
                (faults.flakiness, faults.watch_delay, faults.write_limit) =
                    (0.0, Duration::ZERO, None);
            });
        }
        Ok(())
    }

    pub fn writes(&self) -> Vec<Vec<String>> {
        self.proxies
            .iter()
            .map(|(proxy, _)| proxy.writes())
            .collect()
    }
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        self.operators = [None, None];
        let kube = self.kube();
        for node in std::mem::take(&mut self.nodes) {
            let name = node.name().to_owned();
            drop(node);
            _ = (
                kube.patch(
                    Kind::Devices,
                    &name,
                    &json!({"metadata": {"finalizers": null}}),
                ),
                kube.delete(Kind::Devices, &name),
            );
        }
        _ = (
            kube.delete(Kind::Node, &self.tainted),
            kube.in_namespace("oarlock-system")
                .delete(Kind::Lease, "oarlock"),
        );
    }
}

//! A cluster that needs no root: the real operator, agents and keepers as plain processes, under their own
//! RBAC, with a stand-in kubelet for each node.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail, ensure};
use oarlock_hardware::{Hardware, IMEX_CAPABILITY};
use serde_json::{Value, json};

use super::control_plane::{ControlPlane, Dra};
use super::kube::{Kind, Kube, condition, items};
use super::kubelet::Kubelet;
use super::machine::{self, Machine};
use super::process::{Process, pids_with, run};
use super::proxy::Proxy;
use super::{built, until};

pub struct Simulated {
    pub control: ControlPlane,
    pub operator_config: PathBuf,

    addresses: AtomicU32,
}

pub struct Operator {
    pub process: Process,
    pub address: Ipv4Addr,
}

pub struct SimulatedNode {
    pub machine: Machine,
    pub kubelet: Arc<Kubelet>,
    pub agent: Option<Process>,
    pub keeper: Option<Process>,
    /// Settings for the agent's next start.
    pub env: Vec<(&'static str, String)>,
    kube: Kube,
}

impl Simulated {
    pub fn start(dir: &Path) -> Result<Self> {
        Self::start_with(dir, Dra::AsShipped)
    }

    pub fn start_with(dir: &Path, dra: Dra) -> Result<Self> {
        let control = ControlPlane::on_loopback(dir, dra)?;
        control.kube.apply_folder("config/rbac")?;
        control.kube.apply_folder("config/admission")?;
        let operator_config = control.kubeconfig_of("oarlock-operator", None)?;
        Ok(Self {
            control,
            operator_config,
            addresses: AtomicU32::new(1),
        })
    }

    /// A proxy that acts as the user of `kubeconfig`, and the kubeconfig that leads to it.
    pub fn proxy(&self, kubeconfig: &Path, seed: u64) -> Result<(Proxy, PathBuf)> {
        let proxy = Proxy::start((self.control.address.ip(), 0).into(), kubeconfig, seed)?;
        let path = self
            .control
            .dir
            .join(format!("proxy-{}.kubeconfig", proxy.address.port()));
        proxy.write_kubeconfig(&path).map(|()| (proxy, path))
    }

    /// A proxy that the node's agent goes through from its next start.
    pub fn proxy_for_agent(&self, node: &mut SimulatedNode, seed: u64) -> Result<(Proxy, PathBuf)> {
        let own = self
            .control
            .kubeconfig_of("oarlock-agent", Some(node.name()))?;
        let (proxy, path) = self.proxy(&own, seed)?;
        node.env.push(("KUBECONFIG", path.display().to_string()));
        Ok((proxy, path))
    }

    /// A loopback address that nothing else has.
    pub fn address(&self) -> Result<Ipv4Addr> {
        let std::net::IpAddr::V4(own) = self.control.address.ip() else {
            bail!("the control plane is not on IPv4")
        };
        Ok(Ipv4Addr::from_bits(
            own.to_bits() + self.addresses.fetch_add(1, Ordering::Relaxed),
        ))
    }

    pub fn operator(&self) -> Result<Operator> {
        self.operator_with(&[])
    }

    pub fn operator_with(&self, flags: &[&str]) -> Result<Operator> {
        self.operator_through(&self.operator_config, flags)
    }

    pub fn operator_through(&self, kubeconfig: &Path, flags: &[&str]) -> Result<Operator> {
        let address = self.address()?;
        let mut command = Command::new(built("oarlock")?);
        command.args([
            "operator",
            "--namespace=oarlock-system",
            "--manage-daemonsets=false",
            &format!("--metrics-addr={address}:28080"),
        ]);
        let process = Process::start(
            command.args(flags).env("KUBECONFIG", kubeconfig),
            &self.control.dir.join("operator.log"),
        )?;
        Ok(Operator { process, address })
    }

    /// A node with its kubelet running, and nothing of the vendors or of Oarlock on it yet.
    pub fn bare_node(
        &self,
        name: &str,
        labels: &Value,
        hardware: Hardware,
    ) -> Result<SimulatedNode> {
        let dir = self
            .control
            .dir
            .join(format!("n{}", hardware.address.to_bits() & 0xffff));
        let machine = Machine::new(name, &dir, hardware)?;
        // Plain files stand for the device nodes, so that the agent has none to make.
        let nodes = machine
            .hardware
            .nvidia_nodes()
            .into_iter()
            .chain(machine.hardware.gaudi_nodes())
            .map(|(name, ..)| format!("dev/{name}"));
        for path in nodes
            .chain([
                IMEX_CAPABILITY.into(),
                "dev/nvidia-caps-imex-channels/channel0".into(),
            ])
            .map(|path| machine.root().join(path))
        {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, "")?;
        }
        let kube = self.control.kube.clone();
        let kubelet = Kubelet::start(
            &kube,
            name,
            labels,
            machine.hardware.address,
            &dir.join("kubelet"),
        )?;
        let path = |path: PathBuf| path.display().to_string();
        let env = vec![
            (
                "KUBECONFIG",
                path(self.control.kubeconfig_of("oarlock-agent", Some(name))?),
            ),
            ("OARLOCK_HOST_ROOT", path(machine.root())),
            ("OARLOCK_STATE_DIR", path(dir.join("state"))),
            ("OARLOCK_KUBELET_DIR", path(dir.join("kubelet"))),
            ("OARLOCK_CDI_DIR", path(dir.join("cdi"))),
            ("OARLOCK_SYSFS_ROOT", path(machine.sim.sysfs())),
            ("OARLOCK_PROC_ROOT", path(machine.sim.procfs())),
            (
                "OARLOCK_METRICS_ADDR",
                format!("{}:28080", machine.hardware.address),
            ),
            ("OARLOCK_NODE_NAME", name.into()),
            ("OARLOCK_START_JITTER_MS", "0".into()),
            ("OARLOCK_ISOLATE", "false".into()),
        ];
        Ok(SimulatedNode {
            machine,
            kubelet,
            agent: None,
            keeper: None,
            env,
            kube,
        })
    }
}

impl SimulatedNode {
    pub fn name(&self) -> &str {
        &self.machine.name
    }

    pub fn install(&self) -> Result<()> {
        if !self.machine.hardware.gpus.is_empty() {
            Machine::install_nvidia_driver(&self.machine.root(), machine::DRIVER_VERSION)?;
        }
        Machine::install_toolkit(&self.machine.root().join("usr/bin"))?;
        self.machine.install_gaudi_software()
    }

    pub fn oarlock(&self, verb: &str) -> Result<Command> {
        let mut command = Command::new(built("oarlock")?);
        command.arg(verb).envs(self.env.iter().cloned());
        Ok(command)
    }

    /// Kills the agent first, if there is one.
    pub fn start_agent(&mut self) -> Result<()> {
        self.agent = None;
        self.agent = Some(Process::start(
            &mut self.oarlock("agent")?,
            &self.machine.dir.join("agent.log"),
        )?);
        Ok(())
    }

    pub fn stop_agent(&mut self) -> Result<()> {
        self.agent
            .take()
            .context("no agent is running")?
            .terminate()
    }

    pub fn start_keeper(&mut self) -> Result<()> {
        self.keeper = None;
        self.keeper = Some(Process::start(
            &mut self.oarlock("keeper")?,
            &self.machine.dir.join("keeper.log"),
        )?);
        Ok(())
    }

    /// Installs the drivers and starts Oarlock.
    pub fn boot(&mut self) -> Result<()> {
        self.install()?;
        self.start_keeper()?;
        self.start_agent()
    }

    /// Starts the node again with other hardware. Its files and its pods stay.
    pub fn reboot_with(&mut self, change: impl FnOnce(&mut Hardware)) -> Result<()> {
        (self.agent, self.keeper) = (None, None);
        change(&mut self.machine.hardware);
        self.machine.sim.plug(&self.machine.hardware)?;
        self.machine
            .sim
            .set_boot_id(&format!("{:x}", rand::random::<u64>()))?;
        self.start_keeper()?;
        self.start_agent()
    }

    pub fn signal_agent(&self, signal: rustix::process::Signal) -> Result<()> {
        self.agent
            .as_ref()
            .context("no agent is running")?
            .signal(signal)
    }

    pub fn expect(&self, pattern: &Value) -> Result<Value> {
        self.kube.expect(Kind::Devices, self.name(), pattern)
    }

    pub fn expect_ready(&self) -> Result<Value> {
        self.expect(&condition("Ready", true, "Serving", ""))
    }

    pub fn expect_allocatable(&self, resource: &str, units: u32) -> Result<()> {
        self.kube
            .expect(
                Kind::Node,
                self.name(),
                &json!({"status": {"allocatable": {resource: units.to_string()}}}),
            )
            .map(drop)
    }

    /// The status trails the kubelet's list, and shows the node as not ready while a new resource registers. This waits
    /// until it has caught up with the spec, and shows every device on offer and held by no one.
    pub fn expect_idle(&self) -> Result<()> {
        until("the agent's status to come to rest", || {
            let ready = condition("Ready", true, "Serving", "");
            let object = self.kube.check(Kind::Devices, self.name(), &ready)?;
            let status = &object["status"];
            let is_idle =
                |device: &Value| device["reason"].is_null() && device["allocations"].is_null();
            ensure!(
                status["observedGeneration"] == object["metadata"]["generation"]
                    && status["fabric"]["domainUID"].is_null()
                    && items(&status["devices"]).iter().all(is_idle),
                "it is {status}"
            );
            Ok(())
        })
    }

    /// This node's processes of one vendor program, as in `nvidia-imex -c`.
    pub fn daemons(&self, command: &str) -> Vec<u32> {
        pids_with(&format!(
            "{}/usr/bin/{command}",
            self.machine.root().display()
        ))
    }
}

impl Drop for SimulatedNode {
    fn drop(&mut self) {
        (self.agent, self.keeper) = (None, None);
        self.kubelet.stop();
        _ = self.kube.delete(Kind::Node, self.name());
    }
}

/// A page of an operator's or an agent's HTTP server.
pub fn scrape(address: Ipv4Addr, page: &str) -> Result<String> {
    run(Command::new("curl").args([
        "--silent",
        "--fail-with-body",
        "--noproxy",
        "*",
        "--max-time",
        "10",
        &format!("http://{address}:28080/{page}"),
    ]))
}

//! Two nodes with a real kubelet and containerd each, in namespaces, and Oarlock installed from `config/`.
//! It needs root, and runs inside the guard's own network, which has no route out.

pub mod images;
pub mod profile;

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use oarlock_hardware::Hardware;
use serde_json::{Value, json};

use self::profile::Profile;
use super::control_plane::{ControlPlane, Dra};
use super::kube::{Kind, Kube, condition, contains, text};
use super::machine::Machine;
use super::process::{Process, run};
use super::{source, tools, until};

/// Pods are told this address for the API server, and there is no kube-proxy to translate it.
const SERVICE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);
const GATEWAY: &str = "10.88.0.1";
pub const SYSTEM: &str = "oarlock-system";

pub struct Real {
    /// The first has a host driver. The second is the GPU Operator's, and has Gaudi cards too.
    pub nodes: [RealNode; 2],
    pub control: ControlPlane,
}

pub struct RealNode {
    pub machine: Machine,
    pub profile: Profile,
    number: u8,
    process: Mutex<Option<Process>>,
}

pub fn fetch() -> Result<()> {
    let packages = [
        tools::KUBELET,
        tools::CONTAINERD,
        tools::RUNC,
        tools::CNI,
        tools::BUILDAH,
        tools::BUSYBOX,
        tools::HELM,
    ];
    ip("-V").context("real nodes need iproute2")?;
    packages
        .iter()
        .try_for_each(|package| package.main().map(drop))
}

fn ip(args: &str) -> Result<()> {
    run(Command::new("ip").args(args.split(' '))).map(drop)
}

impl Real {
    pub fn start(dir: &Path) -> Result<Self> {
        let cluster = Self::start_bare(dir, Profile::GpuOperator, None)?;
        cluster.install().map(|()| cluster)
    }

    /// With an earlier release installed, from the folder that has its `source` and its `debug/oarlock`.
    pub fn start_with_previous(dir: &Path, previous: &Path) -> Result<Self> {
        let cluster = Self::start_bare(
            dir,
            Profile::HostDriver,
            Some(&previous.join("debug/oarlock")),
        )?;
        let config = previous.join("source/config/default").display().to_string();
        cluster
            .kube()
            .kubectl(&["apply", "--server-side", "-k", &config])?;
        // This API server asks for it, as GKE's does, and release 0.1.0 came without.
        cluster
            .kube()
            .in_namespace(SYSTEM)
            .apply(&fs::read_to_string(source("config/operator/quota.yaml"))?)?;
        cluster.join_all().map(|()| cluster)
    }

    fn start_bare(dir: &Path, second: Profile, previous: Option<&Path>) -> Result<Self> {
        // buildah keeps caches and locks in these, whatever it is told.
        for folder in ["/var/lib", "/run"] {
            run(Command::new("mount").args(["-t", "tmpfs", "rig", folder]))?;
        }
        let addresses = [
            format!("address add {GATEWAY}/24 dev nodes"),
            format!("address add {SERVICE_ADDRESS}/32 dev nodes"),
        ];
        [
            "link set lo up",
            // A bridge would borrow the address of one node's link, and cutting that node off would cut off the other.
            "link add nodes address 02:00:0a:58:00:01 type bridge",
            &addresses[0],
            &addresses[1],
            "link set nodes up",
        ]
        .into_iter()
        .try_for_each(ip)?;
        let (control, images) = std::thread::scope(|scope| {
            let images = scope.spawn(|| images::build(&dir.join("images"), previous));
            (
                ControlPlane::start(dir, (SERVICE_ADDRESS, 443).into(), Dra::AsShipped),
                images.join(),
            )
        });
        images.ok().context("building the images")??;
        let cluster = Self {
            nodes: [
                RealNode::new(dir, 1, Profile::HostDriver, |_| ())?,
                RealNode::new(dir, 2, second, |_| ())?,
            ],
            control: control?,
        };
        cluster.nodes.iter().try_for_each(RealNode::power_on)?;
        Ok(cluster)
    }

    pub fn kube(&self) -> &Kube {
        &self.control.kube
    }

    /// As the README says. The settings point at the simulated sysfs and procfs.
    pub fn install(&self) -> Result<()> {
        self.kube().apply_folder("config/default")?;
        self.join_all()
    }

    fn join_all(&self) -> Result<()> {
        self.set_settings(&json!({}))?;
        self.nodes.iter().try_for_each(|node| self.join(node))?;
        self.expect_serving()
    }

    pub fn node_of(&self, pod: &Value) -> Result<&RealNode> {
        let mut nodes = self.nodes.iter();
        nodes
            .find(|node| pod["spec"]["nodeName"] == node.name())
            .context("the pod is on neither node")
    }

    /// Labels the node for an agent.
    pub fn join(&self, node: &RealNode) -> Result<()> {
        let label = ["label", "node", node.name(), "oarlock.dev/agent=true"];
        until("the node to register", || self.kube().kubectl(&label)).map(drop)
    }

    /// One more node, which the scenario removes again.
    pub fn add_node(&self, number: u8, profile: Profile) -> Result<RealNode> {
        self.add_node_with(number, profile, |_| ())
    }

    pub fn add_node_with(
        &self,
        number: u8,
        profile: Profile,
        change: impl FnOnce(&mut Hardware),
    ) -> Result<RealNode> {
        let node = RealNode::new(&self.control.dir, number, profile, change)?;
        node.power_on().map(|()| node)
    }

    pub fn remove_node(&self, node: RealNode) -> Result<()> {
        let name = node.name().to_owned();
        drop(node);
        self.kube().delete(Kind::Node, &name)?;
        let its_pods = format!("--field-selector=spec.nodeName={name}");
        self.kube()
            .kubectl(&["delete", "pods", "--all-namespaces", &its_pods, "--force"])?;
        self.kube().expect_gone(Kind::Devices, &name)
    }

    /// Agents take these at their next start.
    pub fn set_settings(&self, extra: &Value) -> Result<()> {
        let mut data = extra.clone();
        data["OARLOCK_SYSFS_ROOT"] = json!("/host/usr/sim/sys");
        data["OARLOCK_PROC_ROOT"] = json!("/host/usr/sim/proc");
        let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "oarlock-settings", "namespace": SYSTEM}, "data": data});
        self.kube().apply(&settings.to_string())
    }

    /// Every node has a ready agent and keeper, and offers its channels.
    pub fn expect_serving(&self) -> Result<()> {
        for node in &self.nodes {
            for component in ["agent", "keeper"] {
                until(&format!("the {component} on {}", node.name()), || {
                    self.system_pod(node, component)
                })?;
            }
            self.kube().expect(
                Kind::Devices,
                node.name(),
                &condition("Ready", true, "Serving", ""),
            )?;
            self.kube().expect(
                Kind::Node,
                node.name(),
                &json!({"status": {"allocatable": {"oarlock.dev/imex-channel": "256"}}}),
            )?;
        }
        Ok(())
    }

    /// The name of a ready pod of Oarlock's on the node.
    pub fn system_pod(&self, node: &RealNode, component: &str) -> Result<String> {
        let pattern = json!({
            "metadata": {"labels": {"app.kubernetes.io/component": component}, "deletionTimestamp": null},
            "spec": {"nodeName": node.name()},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        let pods = self.kube().in_namespace(SYSTEM).list(Kind::Pod)?;
        pods.iter()
            .find(|pod| contains(pod, &pattern))
            .map(|pod| text(&pod["metadata"]["name"]).into())
            .context("no such pod is ready")
    }

    /// Replaces the node's agent pod, as an upgrade does.
    pub fn replace_agent(&self, node: &RealNode) -> Result<()> {
        let (system, old) = (
            self.kube().in_namespace(SYSTEM),
            until("an agent", || self.system_pod(node, "agent"))?,
        );
        system.delete(Kind::Pod, &old)?;
        system.expect_gone(Kind::Pod, &old)?;
        self.expect_serving()
    }
}

impl RealNode {
    fn new(
        cluster_dir: &Path,
        number: u8,
        profile: Profile,
        change: impl FnOnce(&mut Hardware),
    ) -> Result<Self> {
        let name = format!("node-{number}");
        let mut hardware = Hardware::new(
            Ipv4Addr::new(10, 88, 0, 10 + number),
            4,
            Some(0xaa),
            if profile == Profile::GpuOperator {
                8
            } else {
                0
            },
        );
        change(&mut hardware);
        ensure!(
            !cluster_dir.join(&name).exists(),
            "{name} would inherit the state of an earlier node: take another number"
        );
        let machine = Machine::new(&name, &cluster_dir.join(&name), hardware)?;
        let dir = &machine.dir;
        profile.install(&machine)?;
        for (file, nodes) in [
            ("nvidia.nodes", machine.hardware.nvidia_nodes()),
            ("gaudi.nodes", machine.hardware.gaudi_nodes()),
        ] {
            fs::write(
                dir.join(file),
                nodes
                    .iter()
                    .map(|(path, major, minor)| format!("{path} {major} {minor}\n"))
                    .collect::<Vec<_>>()
                    .concat(),
            )?;
        }
        let ipam = json!({"type": "host-local", "subnet": format!("10.244.{number}.0/24"), "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/cni"});
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isGateway": true, "ipam": ipam}]});
        fs::create_dir_all(dir.join("cni"))?;
        fs::write(dir.join("cni/pods.conflist"), network.to_string())?;
        let containerd = fs::read_to_string(source("e2e/assets/containerd.toml"))?
            .replace(
                "{cni_programs}",
                &tools::CNI.main()?.with_file_name("").display().to_string(),
            )
            .replace("{cdi}", &profile.has_cdi().to_string())
            .replace("{cni_config}", &dir.join("cni").display().to_string());
        fs::write(
            dir.join("containerd.toml"),
            containerd + &profile.runtimes(),
        )?;
        fs::write(dir.join("kubelet.json"), kubelet_config().to_string())?;
        Ok(Self {
            machine,
            profile,
            number,
            process: Mutex::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.machine.name
    }

    /// Cuts the power first, if it is on.
    pub fn power_on(&self) -> Result<()> {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        let (link, address) = (self.name(), self.machine.hardware.address);
        if process.take().is_some() {
            _ = ip(&format!("link delete {link}"));
        }
        self.machine
            .sim
            .set_boot_id(&format!("{:x}", rand::random::<u64>()))?;
        let folders = [tools::KUBELET, tools::CONTAINERD, tools::RUNC]
            .iter()
            .map(|package| Ok(package.main()?.with_file_name("")))
            .collect::<Result<Vec<_>>>()?;
        let path = std::env::join_paths(folders.into_iter().chain(std::env::split_paths(
            &std::env::var_os("PATH").unwrap_or_default(),
        )))?;
        let mut command = Command::new("unshare");
        command
            .args([
                "--net",
                "--mount",
                "--uts",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
                "sh",
            ])
            .arg(source("e2e/assets/node.sh"));
        command
            .env_clear()
            .env("PATH", path)
            .env("NAME", link)
            .env("ADDRESS", address.to_string())
            .env("GATEWAY", GATEWAY)
            .env("KUBELET_ROOT", self.profile.kubelet_root());
        let pid = process
            .insert(Process::start(
                command.current_dir(&self.machine.dir),
                &self.machine.dir.join("node.log"),
            )?)
            .id();
        until("the node's own network", || {
            ensure!(
                fs::read_link(format!("/proc/{pid}/ns/net"))?
                    != fs::read_link("/proc/self/ns/net")?,
                "it is still in the rig's"
            );
            Ok(())
        })?;
        ip(&format!(
            "link add {link} type veth peer name eth0 netns {pid}"
        ))?;
        ip(&format!("link set {link} master nodes up"))?;
        ip(&format!(
            "route replace 10.244.{}.0/24 via {address}",
            self.number
        ))?;
        ip("neighbour flush dev nodes")
    }

    /// Down, it is cut off from the control plane and from the other node.
    pub fn set_link(&self, up: bool) -> Result<()> {
        ip(&format!(
            "link set {} {}",
            self.name(),
            if up { "master nodes" } else { "nomaster" }
        ))
    }

    /// Runs a script on the node, where it sees only that node's files and processes.
    pub fn shell(&self, script: &str) -> Result<String> {
        let pid = self
            .process
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()
            .map(Process::id)
            .context("the node is off")?;
        let namespaces = [
            ("mount", "mnt"),
            ("net", "net"),
            ("pid", "pid_for_children"),
        ]
        .map(|(flag, file)| format!("--{flag}=/proc/{pid}/ns/{file}"));
        run(Command::new("nsenter")
            .args(namespaces)
            .args(["sh", "-ec", script])
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"))
    }

    /// The node's PIDs of a command, as in `nvidia-imex -c`.
    pub fn pids(&self, command: &str) -> Result<Vec<String>> {
        let all = self.shell(
            r#"for p in /proc/[0-9]*; do echo "${p#/proc/} $(tr '\0\n' '  ' < $p/cmdline)"; done 2> /dev/null"#,
        )?;
        let matching = all
            .lines()
            .filter_map(|line| line.split_once(" /"))
            .filter(|(pid, line)| !pid.contains(' ') && line.contains(&format!("bin/{command}")));
        Ok(matching.map(|(pid, _)| pid.into()).collect())
    }
}

fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "resolvConf": "",
        "makeIPTablesUtilChains": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
        "nodeStatusUpdateFrequency": "4s",
    })
}

//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustix::process::Signal;
use serde_json::json;

use super::kube::{Kube, text};
use super::process::{Process, tail};
use super::{tools, until};

const CLIENT_FLAGS: &str = "--kubeconfig=admin.kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=5000 --kube-api-burst=5000";
const API_PORT: u16 = 26443;
const ETCD_PORTS: [u16; 2] = [22379, 22380];
/// Whoever listens here owns the loopback address, also while its servers start, restart or stop.
const CLAIM_PORT: u16 = 26442;
/// Several starts at once would starve the scenarios that are running.
static STARTING: Mutex<()> = Mutex::new(());

/// How much of Dynamic Resource Allocation a cluster has.
#[derive(Clone, Copy)]
pub enum Dra {
    AsShipped,
    /// Also what later versions of Kubernetes have on.
    WithGates,
    Absent,
}

impl Dra {
    fn gates(self) -> &'static str {
        match self {
            Self::AsShipped => "",
            Self::WithGates => {
                "--feature-gates=DRADeviceTaints=true,DRAExtendedResource=true,DRAPartitionableDevices=true,\
                 DRAConsumableCapacity=true,DRADeviceBindingConditions=true"
            }
            Self::Absent => "--feature-gates=DynamicResourceAllocation=false",
        }
    }

    fn apis(self) -> &'static str {
        match self {
            Self::AsShipped => "",
            Self::WithGates => "--runtime-config=resource.k8s.io/v1alpha3=true",
            Self::Absent => "--runtime-config=resource.k8s.io/v1=false",
        }
    }
}

pub struct ControlPlane {
    pub dir: PathBuf,
    pub address: SocketAddr,
    pub kube: Kube,
    pub scheduler: Option<Process>,
    dra: Dra,
    manager: Process,
    /// With its arguments.
    api_server: (Mutex<Option<Process>>, String),
    _processes: Vec<Process>,
    /// Last, so that it is given up after the processes have ended.
    _claim: Option<TcpListener>,
}

/// Fetches the programs, which must happen before the rig leaves the machine's network.
pub fn fetch() -> Result<()> {
    [tools::ETCD, tools::SERVER, tools::KUBECTL]
        .iter()
        .try_for_each(|package| package.main().map(drop))
}

impl ControlPlane {
    /// On a loopback address there are no real kubelets, so nothing may judge the nodes by their heartbeats.
    pub fn start(dir: &Path, address: SocketAddr, dra: Dra) -> Result<Self> {
        fs::create_dir_all(dir)?;
        let (gates, apis) = (dra.gates(), dra.apis());
        let (host, simulated) = (address.ip(), address.ip().is_loopback());
        let token = format!("{:032x}", rand::random::<u128>());
        write_credentials(dir, address, &token)?;
        let start = |package, program, args: &str| launch(dir, package, program, args);
        let [clients, peers] = ETCD_PORTS.map(|port| format!("http://{host}:{port}"));
        let etcd = format!(
            "--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers} \
             --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        );
        fs::write(
            dir.join("admission.yaml"),
            include_str!("../../assets/gke-admission.yaml"),
        )?;
        let admission = if simulated {
            "--endpoint-reconciler-type=none --disable-admission-plugins=TaintNodesByCondition \
             --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true"
        } else {
            "--admission-control-config-file=admission.yaml"
        };
        let api = format!(
            "--etcd-servers={clients} --bind-address={host} --advertise-address={host} --secure-port={} {admission} {gates} {apis} \
             --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv --authorization-mode=RBAC \
             --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=accounts.pub \
             --service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/24 --allow-privileged \
             --kubelet-preferred-address-types=InternalIP --enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            address.port()
        );
        let mut processes = vec![
            start(&tools::ETCD, "etcd", &etcd)?,
            start(&tools::SERVER, "kube-apiserver", &api)?,
        ];
        let kube = Kube::connect(&write_kubeconfig(dir, address, "admin", &token)?)?;
        until("the API server", || kube.raw("/readyz")).with_context(|| {
            let tails: String = processes.iter().map(|p| tail(&p.log, 5) + "\n").collect();
            format!("the control plane did not start on {host}:\n{tails}")
        })?;

        // The garbage collector looks for new kinds only every 30 s, so the CRDs come before it.
        kube.apply_folder("crds")?;
        kube.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])?;

        let controllers = if simulated {
            "--controllers=*,-node-lifecycle-controller"
        } else {
            ""
        };
        let manager = format!(
            "{CLIENT_FLAGS} {gates} {controllers} --root-ca-file=ca.crt --service-account-private-key-file=accounts.key"
        );
        let manager = start(&tools::SERVER, "kube-controller-manager", &manager)?;
        until("the controller manager", || {
            kube.raw("/api/v1/namespaces/default/serviceaccounts/default")
        })?;
        let api_server = (Mutex::new(Some(processes.remove(1))), api);
        let mut control = Self {
            dir: dir.into(),
            address,
            kube,
            scheduler: None,
            dra,
            manager,
            api_server,
            _processes: processes,
            _claim: None,
        };
        control.start_scheduler().map(|()| control)
    }

    /// The controller manager is kept off it until it is ready, as by a load balancer. It would finish deleting a
    /// namespace while the custom kinds are not yet listed, and strand their objects.
    pub fn restart_api_server(&self) -> Result<()> {
        let mut process = self
            .api_server
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        self.manager.signal(Signal::STOP)?;
        *process = None;
        *process = Some(launch(
            &self.dir,
            &tools::SERVER,
            "kube-apiserver",
            &self.api_server.1,
        )?);
        until("the API server", || self.kube.raw("/readyz"))?;
        until("the custom kinds", || {
            self.kube.raw("/apis/oarlock.dev/v1alpha1")
        })?;
        self.manager.signal(Signal::CONT)
    }

    pub fn start_scheduler(&mut self) -> Result<()> {
        self.scheduler = Some(launch(
            &self.dir,
            &tools::SERVER,
            "kube-scheduler",
            &format!("{CLIENT_FLAGS} {}", self.dra.gates()),
        )?);
        Ok(())
    }

    /// Starts one on a loopback network of its own, `127.x.0.0/16`.
    pub fn on_loopback(dir: &Path, dra: Dra) -> Result<Self> {
        let (host, claim) = (0..100)
            .map(|_| IpAddr::from(Ipv4Addr::new(127, rand::random_range(16..250), 0, 1)))
            .find_map(|host| Some((host, claim(host)?)))
            .context("the control plane's ports are taken on every loopback address")?;
        let _one_at_a_time = STARTING.lock();
        Ok(Self {
            _claim: Some(claim),
            ..Self::start(dir, (host, API_PORT).into(), dra)?
        })
    }

    /// A kubeconfig with only the rights of one of Oarlock's service accounts, as a pod on `node` has them.
    pub fn kubeconfig_of(&self, account: &str, node: Option<&str>) -> Result<PathBuf> {
        let bound = node.map(|name| json!({"apiVersion": "v1", "kind": "Node", "name": name}));
        let request = json!({"spec": {"expirationSeconds": 86400, "boundObjectRef": bound}});
        let url = format!("/api/v1/namespaces/oarlock-system/serviceaccounts/{account}/token");
        let reply: serde_json::Value =
            serde_json::from_str(&self.kube.send("POST", &url, Some(&request))?)?;
        let user = format!("{account}-{}", node.unwrap_or("anywhere"));
        write_kubeconfig(
            &self.dir,
            self.address,
            &user,
            text(&reply["status"]["token"]),
        )
    }
}

/// `None` where another control plane has the address, or a server that a killed run left behind has a port.
fn claim(host: IpAddr) -> Option<TcpListener> {
    let claim = TcpListener::bind((host, CLAIM_PORT)).ok()?;
    let mut ports = ETCD_PORTS.into_iter().chain([API_PORT]);
    ports
        .all(|port| TcpListener::bind((host, port)).is_ok())
        .then_some(claim)
}

fn launch(dir: &Path, package: &tools::Package, program: &str, args: &str) -> Result<Process> {
    Process::start(
        Command::new(package.program(program)?)
            .args(args.split_whitespace())
            .current_dir(dir),
        &dir.join(format!("{program}.log")),
    )
}

fn write_credentials(dir: &Path, address: SocketAddr, token: &str) -> Result<()> {
    // kubeadm offers this curve too. With rcgen's default, P-384, each handshake takes milliseconds.
    let key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
    let (ca_key, server_key, accounts) = (key()?, key()?, key()?);
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.distinguished_name
        .push(DnType::CommonName, "oarlock-e2e");
    let server = CertificateParams::new([address.ip().to_string()])?
        .signed_by(&server_key, &Issuer::from_params(&ca, &ca_key))?;
    let files = [
        ("ca.crt", ca.self_signed(&ca_key)?.pem()),
        ("server.crt", server.pem()),
        ("server.key", server_key.serialize_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        (
            "tokens.csv",
            format!("{token},admin,admin,system:masters\n"),
        ),
    ];
    Ok(files
        .iter()
        .try_for_each(|(name, text)| fs::write(dir.join(name), text))?)
}

fn write_kubeconfig(dir: &Path, address: SocketAddr, user: &str, token: &str) -> Result<PathBuf> {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "clusters": [{"name": "local", "cluster": {"server": format!("https://{address}"), "certificate-authority": dir.join("ca.crt")}}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
    });
    let path = dir.join(format!("{user}.kubeconfig"));
    fs::write(&path, config.to_string())?;
    Ok(path)
}

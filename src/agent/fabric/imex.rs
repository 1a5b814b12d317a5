//! The files and device nodes that the IMEX daemon needs.

use std::fmt::Write as _;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{CWD, FileType, Mode};

use super::CHANNEL_DEVICE;
use crate::agent::store::{self, write_atomically};
use crate::api::compute_domain::PeerMode;
use crate::api::key::digest;
use crate::api::node_devices::FabricSpec;
use crate::host::IMEX_RECOVERY_FILE;
use crate::keeper::protocol::{Call, Daemon, Program};
use crate::vendors::options::NodeOptions;

/// Where an empty slot's name points: no daemon answers there.
const NOWHERE: &str = "127.0.0.2";

const CHANNELS: &str = "nvidia-caps-imex-channels";
const READY_FILE: &str = "ready-pid";
pub const PORT: u16 = 50000;
/// The first driver whose daemon takes host names.
const NAMES_SINCE: [u32; 3] = [570, 158, 1];

pub struct Files {
    folder: PathBuf,
}

/// Unique to the domain and clique, so that daemons of two domains refuse each other.
fn slot_name(fabric: &FabricSpec, index: u32) -> String {
    format!(
        "oarlock-{}-{index}",
        digest(&format!("{}/{}", fabric.domain_uid, fabric.clique_id))
    )
}

/// The daemon reads this once, so with names it lists every slot, and the hosts file says who is in each.
fn nodes(fabric: &FabricSpec) -> String {
    match fabric.peer_mode {
        PeerMode::HostNames => (0..fabric.slots)
            .map(|index| slot_name(fabric, index) + "\n")
            .collect(),
        PeerMode::Addresses => fabric
            .peers
            .iter()
            .map(|peer| peer.ip_address.to_string() + "\n")
            .collect(),
    }
}

pub fn needs_restart(current: &FabricSpec, due: &FabricSpec) -> bool {
    due.peer_mode == PeerMode::Addresses && !due.incomplete && current.peers != due.peers
}

/// A version that cannot be read gets the benefit of the doubt.
pub fn check_driver(version: Option<&str>) -> anyhow::Result<()> {
    let parts: Option<Vec<u32>> =
        version.and_then(|text| text.split('.').map(|part| part.parse().ok()).collect());
    anyhow::ensure!(
        parts.is_none_or(|parts| parts[..] >= NAMES_SINCE[..]),
        "driver {} is too old for host names, which need 570.158.01: upgrade it, or name a ComputeDomain with numNodes and peerMode: Addresses",
        version.unwrap_or_default()
    );
    Ok(())
}

fn hosts(fabric: &FabricSpec) -> String {
    (0..fabric.slots).fold(String::from("127.0.0.1 localhost\n"), |mut text, index| {
        let peer = fabric.peers.iter().find(|peer| peer.index == index);
        _ = writeln!(
            text,
            "{} {}",
            peer.map_or_else(|| NOWHERE.into(), |peer| peer.ip_address.to_string()),
            slot_name(fabric, index)
        );
        text
    })
}

impl Files {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            folder: state_dir.join("imex"),
        }
    }

    fn config(&self) -> String {
        self.folder.join("config").display().to_string()
    }

    pub fn write(&self, fabric: &FabricSpec) -> anyhow::Result<()> {
        let nodes_file = self.folder.join("nodes");
        // `nvidia-imex-ctl -N` calls the command port at each node's own address, and `-q` must still reach a daemon
        // that release 0.1.0 started on loopback. So the port is open on every interface.
        let config = format!(
            "DAEMONIZE=0\nLOG_FILE_NAME=\nSERVER_PORT={PORT}\nIMEX_NODE_CONFIG_FILE={}\nIMEX_WAIT_FOR_QUORUM=RECOVERY\n\
             IMEX_CMD_ENABLED=1\nIMEX_CMD_PORT=50005\nIMEX_CMD_BIND_INTERFACE_IP=\nIMEX_NODE_DISCONNECTED_GRACE_TIME={}\n",
            nodes_file.display(),
            fabric.disconnect_grace_seconds.unwrap_or(-1)
        );
        write_atomically(self.config().as_ref(), config.as_bytes())?;
        write_atomically(&nodes_file, nodes(fabric).as_bytes())?;
        // In place, since the daemon has this very file mounted, and never empty in between.
        let (path, hosts) = (self.folder.join("hosts"), hosts(fabric));
        let file = File::options()
            .create(true)
            .write(true)
            .truncate(false)
            .open(&path);
        file.and_then(|mut file| {
            file.write_all(hosts.as_bytes())
                .and_then(|()| file.set_len(hosts.len() as u64))
        })
        .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Records which process has been ready, if any, so that the next agent knows it too.
    pub fn note_ready(&self, pid: Option<u32>) {
        let path = self.folder.join(READY_FILE);
        let text = pid.map(|pid| pid.to_string()).unwrap_or_default();
        if write_atomically(&path, text.as_bytes()).is_err() {
            _ = fs::remove_file(path);
        }
    }

    /// Without a record this is not known, and the process may be serving a container.
    pub fn has_never_been_ready(&self, pid: u32) -> bool {
        fs::read_to_string(self.folder.join(READY_FILE)).is_ok_and(|text| text != pid.to_string())
    }

    pub fn remove(&self) {
        // Whatever stays is overwritten for the next domain.
        _ = fs::remove_dir_all(&self.folder);
    }

    pub fn daemon(&self, fabric: &FabricSpec) -> Daemon {
        // A daemon gets no input, but the keeper replaces one whose call differs: so a new list means a new process.
        let stdin = if fabric.peer_mode == PeerMode::Addresses {
            nodes(fabric)
        } else {
            String::new()
        };
        let call = Call {
            stdin,
            hosts: Some(self.folder.join("hosts")),
            ..Call::new(Program::Imex, &["-c", &self.config()])
        };
        Daemon {
            call,
            after_start: None,
            before_stop: None,
        }
    }

    pub fn query(&self, question: &[&str]) -> Call {
        Call {
            hosts: Some(self.folder.join("hosts")),
            ..Call::new(
                Program::ImexCtl,
                &[&["-c", &self.config()], question].concat(),
            )
        }
    }
}

/// After an unclean end the daemon waits for every node that had imported its memory, even one that has left for good.
pub fn remembers_importers(options: &NodeOptions) -> bool {
    options.host.of_daemons().has(IMEX_RECOVERY_FILE)
}

pub fn forget_importers(options: &NodeOptions) {
    let path = options.host.of_daemons().resolve(IMEX_RECOVERY_FILE);
    if let Err(error) = store::remove(&path) {
        tracing::warn!("{error:#}");
    }
}

fn read_proc(options: &NodeOptions, name: &str) -> anyhow::Result<String> {
    let path = options.proc_root.join(name);
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

fn registered_major(options: &NodeOptions, driver: &str) -> anyhow::Result<u32> {
    major(&read_proc(options, "devices")?, driver)
        .with_context(|| format!("the NVIDIA driver has registered no {driver} devices"))
}

pub fn capability_major(options: &NodeOptions) -> anyhow::Result<u32> {
    registered_major(options, "nvidia-caps")
}

pub fn channel_major(options: &NodeOptions) -> anyhow::Result<u32> {
    registered_major(options, CHANNELS)
}

/// The driver creates neither node, and a reboot removes both.
pub fn make_device_nodes(options: &NodeOptions) -> anyhow::Result<()> {
    let capability = read_proc(options, "driver/nvidia/capabilities/fabric-imex-mgmt")?;
    let minor = field(&capability, "DeviceFileMinor:")
        .context("fabric-imex-mgmt has no DeviceFileMinor")?;
    let wanted = [
        (
            options.host.nvidia_devices().resolve(CHANNEL_DEVICE),
            CHANNELS,
            0,
            0o666,
        ),
        (
            options
                .host
                .of_daemons()
                .resolve(format!("/dev/nvidia-caps/nvidia-cap{minor}")),
            "nvidia-caps",
            minor,
            0o400,
        ),
    ];
    for (path, driver, minor, mode) in wanted.into_iter().filter(|(path, ..)| !path.exists()) {
        let major = registered_major(options, driver)?;
        let make = || {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            rustix::fs::mknodat(
                CWD,
                &path,
                FileType::CharacterDevice,
                Mode::empty(),
                rustix::fs::makedev(major, minor),
            )?;
            fs::set_permissions(&path, Permissions::from_mode(mode))
        };
        make().with_context(|| format!("cannot make {}", path.display()))?;
    }
    Ok(())
}

fn field(text: &str, name: &str) -> Option<u32> {
    text.lines()
        .find_map(|line| line.trim().strip_prefix(name)?.trim().parse().ok())
}

fn major(devices: &str, driver: &str) -> Option<u32> {
    let characters = devices
        .lines()
        .take_while(|line| !line.starts_with("Block"));
    characters
        .filter_map(|line| line.trim().split_once(' '))
        .find(|(_, name)| name.trim() == driver)?
        .0
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::node_devices::Peer;

    #[test]
    fn a_major_is_found_by_its_whole_name() {
        let devices = "Character devices:\n243 nvidia-caps-imex-channels\n242 nvidia-caps\n\nBlock devices:\n  8 sd\n";
        assert_eq!(
            (major(devices, "nvidia-caps"), major(devices, "sd")),
            (Some(242), None)
        );
    }

    #[test]
    fn host_names_need_a_new_enough_driver() {
        let passes = [
            "570.158.01",
            "570.172.08",
            "580.9",
            "unknown",
            "570.133.20",
            "565.300.01",
        ]
        .map(|v| check_driver(Some(v)).is_ok());
        assert_eq!(passes, [true, true, true, true, false, false]);
    }

    #[test]
    fn membership_changes_only_the_hosts_file() {
        let alone = FabricSpec {
            domain_uid: "u".into(),
            slots: 2,
            ..FabricSpec::default()
        };
        let joined = FabricSpec {
            peers: vec![Peer {
                index: 1,
                ip_address: [10, 0, 0, 7].into(),
            }],
            ..alone.clone()
        };
        let dir = tempfile::tempdir().unwrap();
        let files = Files::new(dir.path());
        let written = |fabric: &FabricSpec| {
            files.write(fabric).unwrap();
            ["config", "nodes", "hosts"]
                .map(|name| fs::read_to_string(files.folder.join(name)).unwrap())
        };
        let (before, after) = (written(&alone), written(&joined));
        assert_eq!(before[..2], after[..2]);
        assert_ne!(before[2], after[2]);
        assert_eq!(files.daemon(&alone), files.daemon(&joined));
        assert!(hosts(&joined).ends_with(&format!(
            "127.0.0.2 {}\n10.0.0.7 {}\n",
            slot_name(&alone, 0),
            slot_name(&alone, 1)
        )));
        assert_ne!(
            nodes(&alone),
            nodes(&FabricSpec {
                domain_uid: "v".into(),
                ..alone.clone()
            })
        );
    }

    crate::fuzz::fuzz! {
        fn a_number_from_proc_is_one_that_is_there(
            devices in ["Character devices:\n243 nvidia-caps-imex-channels\n242 nvidia-caps\n\nBlock devices:\n  8 sd\n"],
            capability in ["DeviceFileMinor: 4323\nDeviceFileMode: 256\n"],
            version in ["570.158.01"]
        ) {
            assert!(major(&devices, "nvidia-caps").is_none_or(|major| devices.contains(&major.to_string())));
            assert!(field(&capability, "DeviceFileMinor:").is_none_or(|minor| capability.contains(&minor.to_string())));
            assert!(check_driver(Some(&version)).is_ok() || version.starts_with(|c: char| c.is_ascii_digit() || c == '+'));
        }

        fn no_text_of_a_domains_reaches_the_daemons_files(name in ["train"], uid in ["1f0c2a7e"], clique in ["aaaa.7"]) {
            let fabric = FabricSpec { namespace: name.clone(), name, domain_uid: uid, clique_id: clique, slots: 2, ..FabricSpec::default() };
            let plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-. \n".contains(c));
            assert_eq!((nodes(&fabric).lines().count(), hosts(&fabric).lines().count(), plain(&hosts(&fabric))), (2, 3, true));
            assert!(plain(&nodes(&fabric)));
        }
    }
}

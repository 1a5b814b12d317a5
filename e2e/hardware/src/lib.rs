//! Simulated accelerators. Built as a shared library this is NVML, CUDA and HLML; its one program is every
//! vendor program. They and the tests meet in a `sim` folder, which holds the hardware's description,
//! its state and the faults that a test has injected.

mod cuda;
mod driver;
mod hlml;
pub mod mig;
mod nvml;
mod nvml_mig;
mod tree;

use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use serde::{Deserialize, Serialize};

pub use self::tree::{CHANNEL_MAJOR, IMEX_CAPABILITY, IMEX_RECOVERY_FILE};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hardware {
    pub address: Ipv4Addr,
    pub gpus: Vec<Gpu>,
    pub cards: Vec<Card>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub product: String,
    /// Not the same as its index, as on real machines.
    pub minor: u32,
    pub bus: u8,
    pub numa: i32,
    /// It starts in MIG mode.
    pub mig: bool,
    /// The PCI bus at the far end of each NVLink.
    pub links: Vec<u8>,
    /// A byte that fills the cluster UUID. The clique's number is the same in every rack.
    pub rack: Option<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub serial: String,
    pub minor: u32,
    pub module: u32,
    pub bus: u8,
}

pub const GPU_MEMORY_MIB: u64 = 81559;
const SWITCH_BUS: u8 = 0xe0;

impl Gpu {
    fn is_ampere(&self) -> bool {
        self.product.contains("A100")
    }

    fn has_mig(&self) -> bool {
        self.is_ampere() || self.product.contains("H100")
    }

    fn memory_mib(&self) -> u64 {
        if self.product.ends_with("40GB") {
            40960
        } else {
            GPU_MEMORY_MIB
        }
    }
}

impl Hardware {
    /// GPUs on two NUMA nodes behind an NVSwitch, and Gaudi cards whose modules are not in the order of their minors.
    pub fn new(address: Ipv4Addr, gpus: u8, rack: Option<u8>, cards: u8) -> Self {
        let seed = address.to_bits();
        let gpu = |index: u8| Gpu {
            uuid: format!("GPU-{seed:08x}-0000-4000-8000-{index:012x}"),
            product: "NVIDIA H100 80GB HBM3".into(),
            minor: (gpus - 1 - index).into(),
            bus: 0x1a + index * 8,
            numa: (index * 2 / gpus).into(),
            mig: false,
            links: vec![SWITCH_BUS; 18],
            rack,
        };
        let card = |minor: u8| Card {
            serial: format!("AN{seed:08X}{minor}"),
            minor: minor.into(),
            module: (minor % 2 * (cards / 2) + minor / 2).into(),
            bus: 0xa0 + minor * 4,
        };
        Self {
            address,
            gpus: (0..gpus).map(gpu).collect(),
            cards: (0..cards).map(card).collect(),
        }
    }
}

/// What can be made to fail. Each takes effect at once and lasts until it is cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Every driver call on the device fails, says that it is lost, or blocks.
    CallsFail,
    Lost,
    CallsHang,
    ComputeModeFails,
    /// The driver no longer counts the GPU, and those after it move up.
    Vanished,
    /// It is at no utilisation.
    Idle,
    /// What the driver says of a GPU that answers as usual.
    RemapPending,
    RemapFailed,
    AsksForReset,
    FabricFails,
    /// No compute instance of so many slices can be made.
    CutFails(u32),
    /// For a MIG device's UUID: a process runs on it.
    Busy,
    /// For `NODE`: the library loads, but the kernel driver is not there.
    DriverNotLoaded,
    MpsExits,
    MpsRejectsLimits,
    MpsHangs,
    MpsIgnoresQuit,
    /// For `NODE`: a driver from before `-multiuser-server`.
    MpsSingleUser,
    /// For `NODE`.
    ImexExits,
    ImexStaysUnready,
    ImexIgnoresTerm,
    ToolkitFails,
    /// For `NODE`: a driver whose IMEX daemon takes no host names, and which tells MIG profiles only in MIG mode.
    OldDriver,
    /// For a peer's address: the IMEX daemon cannot reach it.
    LinkCut,
    /// For a peer's address: a firewall hides its command port, and lets the daemons meet.
    CommandPortHidden,
    /// For a peer's address: it imports this node's memory, so the daemon waits for it after an unclean end.
    Imports,
    /// For `NODE`: GPUs that have no events, and so cost nothing to simulate by the hundred.
    NoEvents,
}

/// The subject of a fault that is not about one device.
pub const NODE: &str = "node";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Xid(u64),
    InstanceXid { instance: u32, xid: u64 },
    Ecc,
    Critical,
}

#[derive(Clone, Debug)]
pub struct Sim(pub PathBuf);

impl Sim {
    /// The `sim` folder beside one of the file's parents.
    pub fn near(file: &Path) -> anyhow::Result<Self> {
        let found = file
            .ancestors()
            .map(|parent| parent.join("sim"))
            .find(|sim| sim.join("hardware.json").exists());
        found
            .map(Self)
            .with_context(|| format!("no simulated hardware near {}", file.display()))
    }

    /// For the libraries, which know where they are only from the process's memory map.
    fn library_file(names: &[&str]) -> Option<PathBuf> {
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        let line = maps
            .lines()
            .find(|line| names.iter().any(|name| line.contains(name)))?;
        Some(line[line.find('/')?..].into())
    }

    fn of_library() -> Option<&'static Self> {
        static SIM: OnceLock<Option<Sim>> = OnceLock::new();
        SIM.get_or_init(|| Self::near(&Self::library_file(&["/libnvidia-ml", "/libhlml"])?).ok())
            .as_ref()
    }

    /// The folder that a program which has found this hardware takes for `/`.
    pub fn root(&self) -> &Path {
        let root = self
            .0
            .ancestors()
            .nth(2)
            .filter(|_| self.0.ends_with("usr/sim"));
        root.unwrap_or(Path::new("/"))
    }

    pub fn hardware(&self) -> anyhow::Result<Hardware> {
        Ok(serde_json::from_slice(&fs::read(
            self.0.join("hardware.json"),
        )?)?)
    }

    fn fault_file(&self, subject: &str, fault: Fault) -> PathBuf {
        self.0.join(format!("fault.{subject}.{fault:?}"))
    }

    pub fn inject(&self, subject: &str, fault: Fault) -> std::io::Result<()> {
        fs::write(self.fault_file(subject, fault), "")
    }

    pub fn clear(&self, subject: &str, fault: Fault) -> std::io::Result<()> {
        fs::remove_file(self.fault_file(subject, fault))
    }

    pub fn has(&self, subject: &str, fault: Fault) -> bool {
        self.fault_file(subject, fault).exists()
    }

    /// Blocks for as long as the fault lasts.
    pub fn stall(&self, subject: &str, fault: Fault) {
        while self.has(subject, fault) {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Applies the faults that reach every call on a device, given the library's codes for them.
    fn gate(&self, device: &str, lost: i32, failed: i32) -> Result<(), i32> {
        self.stall(device, Fault::CallsHang);
        [(Fault::Lost, lost), (Fault::CallsFail, failed)]
            .into_iter()
            .find(|(fault, _)| self.has(device, *fault))
            .map_or(Ok(()), |(_, code)| Err(code))
    }

    fn append(&self, file: &str, line: &str) -> std::io::Result<()> {
        File::options()
            .create(true)
            .append(true)
            .open(self.0.join(file))?
            .write_all(format!("{line}\n").as_bytes())
    }

    /// Reaches only those who are subscribed now, as a driver's events do.
    pub fn emit(&self, device: &str, event: Event) -> std::io::Result<()> {
        self.append(&format!("events.{device}"), &serde_json::to_string(&event)?)
    }

    fn events(&self, device: &str) -> Vec<Event> {
        let text = fs::read_to_string(self.0.join(format!("events.{device}"))).unwrap_or_default();
        text.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }

    /// NVML's number for it: 0 is the default, and 3 exclusive process.
    pub fn compute_mode(&self, gpu: &str) -> u32 {
        fs::read_to_string(self.0.join(format!("mode.{gpu}")))
            .ok()
            .and_then(|text| text.lines().last()?.parse().ok())
            .unwrap_or(0)
    }

    pub fn set_compute_mode(&self, gpu: &str, mode: u32) -> std::io::Result<()> {
        self.append(&format!("mode.{gpu}"), &mode.to_string())
    }

    /// The number that `nvidia-smi compute-policy` was last given. 0 is the default.
    pub fn time_slice(&self, gpu: &str) -> u32 {
        let text = fs::read_to_string(self.0.join(format!("slice.{gpu}")));
        text.ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub fn set_time_slice(&self, gpu: &str, interval: u32) -> std::io::Result<()> {
        fs::write(self.0.join(format!("slice.{gpu}")), interval.to_string())
    }

    /// Records that a program did something, for tests of order.
    pub fn note(&self, what: &str) {
        let now = SystemTime::now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        _ = self.append("journal", &format!("{} {what}", now.as_millis()));
    }

    /// When each such note was made, in Unix milliseconds.
    pub fn noted(&self, what: &str) -> Vec<u64> {
        let journal = fs::read_to_string(self.0.join("journal")).unwrap_or_default();
        journal
            .lines()
            .filter_map(|line| {
                line.split_once(' ')
                    .filter(|(_, note)| *note == what)?
                    .0
                    .parse()
                    .ok()
            })
            .collect()
    }
}

/// One device's events from the moment of subscribing.
#[derive(Default)]
struct Subscription {
    device: String,
    seen: usize,
}

impl Subscription {
    fn new(sim: &Sim, device: &str) -> Self {
        Self {
            device: device.into(),
            seen: sim.events(device).len(),
        }
    }

    fn wait(&mut self, sim: &Sim, millis: u32) -> Option<Event> {
        let deadline = Instant::now() + Duration::from_millis(millis.into());
        loop {
            if let Some(event) = sim.events(&self.device).get(self.seen) {
                self.seen += 1;
                return Some(*event);
            }
            if Instant::now() >= deadline {
                return None;
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    }
}

/// Copies text and a NUL into a C buffer. False when it does not fit.
#[allow(unsafe_code)]
unsafe fn write_text(text: &str, buffer: *mut u8, size: u32) -> bool {
    let bytes = [text.as_bytes(), &[0]].concat();
    // SAFETY: the caller's buffer has `size` bytes, and no more are written.
    (bytes.len() <= size as usize)
        .then(|| unsafe { buffer.copy_from(bytes.as_ptr(), bytes.len()) })
        .is_some()
}

/// Exports functions with a C ABI. Each body gives a `Result` whose error is the library's code.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> i32 {
            // SAFETY: callers pass the pointers that the vendor's header asks for.
            let result: Result<(), i32> = (|| unsafe { $body })();
            result.err().unwrap_or(0)
        }
    )*};
}
use export;

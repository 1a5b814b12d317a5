//! A thread for each vendor and one for each device, so that a hung driver call stops only its own.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Instant;

use parking_lot::RwLock;
use tokio::sync::mpsc;

use crate::api::node_devices::Vendor;
use crate::timers;
use crate::vendors::options::NodeOptions;
use crate::vendors::{self, Device, Driver, Symptom, Usage};

pub enum Report {
    /// The vendor has no driver here, and why if that is unexpected.
    Absent(Vendor, Option<String>),
    Loaded(Vendor, Arc<dyn Driver>, Option<String>),
    /// When they differ from the last, each device is described again.
    Indices(Vendor, Vec<u32>),
    Device(Vendor, u32, Observation),
}

pub enum Observation {
    /// With what is wrong with it, so that it is never on offer without its fault.
    Described(Box<Device>, Option<Symptom>),
    Clean,
    Used(Usage),
    Trouble(Symptom),
}

/// When a device comes or goes, the others may change their indices. So a device's thread lasts for one numbering.
#[derive(Default)]
struct Numbering {
    indices: Vec<u32>,
    is_over: RwLock<bool>,
}

impl Numbering {
    /// True for what may be of another device, because the numbering has changed since the last scan.
    fn could_mislead(&self, driver: &dyn Driver, seen: &Observation) -> bool {
        let goes_by_index = match seen {
            Observation::Clean
            | Observation::Used(_)
            | Observation::Trouble(
                Symptom::Event(_) | Symptom::InInstance(..) | Symptom::Ecc | Symptom::Critical,
            ) => false,
            Observation::Described(..) | Observation::Trouble(_) => true,
        };
        goes_by_index && driver.indices().is_ok_and(|now| now != self.indices)
    }
}

/// The threads end when the receiver is dropped.
pub fn start(options: &NodeOptions) -> mpsc::Receiver<Report> {
    let (reports, receiver) = mpsc::channel(64);
    for vendor in Vendor::ALL {
        let (options, reports) = (options.clone(), reports.clone());
        std::thread::spawn(move || watch_vendor(vendor, &options, &reports));
    }
    receiver
}

fn watch_vendor(
    vendor: Vendor,
    options: &NodeOptions,
    reports: &mpsc::Sender<Report>,
) -> Option<()> {
    let send = |report| reports.blocking_send(report).ok();
    let driver = loop {
        match vendors::of(vendor).load(options).transpose() {
            Some(Ok(driver)) => break driver,
            other => send(Report::Absent(vendor, other.and_then(Result::err)))?,
        }
        sleep(timers::DEVICE_SCAN.get());
    };
    send(Report::Loaded(
        vendor,
        Arc::clone(&driver),
        driver.version(),
    ))?;
    let mut watched = Arc::new(Numbering::default());
    loop {
        match driver.indices() {
            Ok(indices) if indices == watched.indices => send(Report::Indices(vendor, indices))?,
            Ok(indices) => {
                *watched.is_over.write() = true;
                send(Report::Indices(vendor, indices.clone()))?;
                watched = Arc::new(Numbering {
                    indices,
                    is_over: RwLock::new(false),
                });
                for index in watched.indices.clone() {
                    let (driver, reports, numbering) =
                        (Arc::clone(&driver), reports.clone(), Arc::clone(&watched));
                    std::thread::spawn(move || {
                        watch_device(&*driver, index, &|seen| {
                            let misleads = numbering.could_mislead(&*driver, &seen);
                            // The lock keeps a report from coming after the next numbering's.
                            let is_over = Some(numbering.is_over.read()).filter(|own| !**own)?;
                            if misleads {
                                return Some(());
                            }
                            let sent = reports.blocking_send(Report::Device(vendor, index, seen));
                            drop(is_over);
                            sent.ok()
                        })
                    });
                }
            }
            // Each device's own thread meets the same failure, and reports it.
            Err(error) => send(Report::Absent(vendor, Some(error.to_string())))?,
        }
        sleep(timers::DEVICE_SCAN.get());
    }
}

fn watch_device(
    driver: &dyn Driver,
    index: u32,
    send: &dyn Fn(Observation) -> Option<()>,
) -> Option<()> {
    let (mut events, mut last_signs) = (None, None);
    let (mut describe_at, mut measure_at) = (Instant::now(), Instant::now());
    loop {
        let mut round = || {
            // Subscribing comes first, so that no event falls between the description and the watch.
            let subscribed = if events.is_some() {
                Ok(())
            } else {
                driver.events(index).map(|new| events = Some(new))
            };
            let (checked, defect) = (driver.check(index), driver.defect(index));
            let signs = Some((defect.clone(), driver.is_in_mig_mode(index)));
            if std::mem::replace(&mut last_signs, signs) != last_signs {
                describe_at = Instant::now();
            }
            if Instant::now() >= describe_at {
                // A device that is not working fails other calls too, and its check says best why.
                let device = driver
                    .describe(index)
                    .map_err(|error| checked.clone().err().unwrap_or(error))?;
                describe_at = Instant::now()
                    + if device.clique.is_settled() {
                        timers::DEVICE_DESCRIBE.get()
                    } else {
                        timers::DEVICE_SCAN.get()
                    };
                let symptom = checked.clone().err().or(defect.clone());
                send(Observation::Described(Box::new(device), symptom));
            }
            checked?;
            subscribed?;
            send(
                defect
                    .clone()
                    .map_or(Observation::Clean, Observation::Trouble),
            );
            if Instant::now() >= measure_at {
                measure_at = Instant::now() + timers::DEVICE_MEASURE.get();
                send(Observation::Used(driver.usage(index)));
            }
            let Some(Some(wait)) = &mut events else {
                sleep(timers::DEVICE_CHECK.get());
                return Ok(defect);
            };
            let event = wait(timers::DEVICE_CHECK.get()).inspect_err(|_| events = None)?;
            Ok(event.or(defect))
        };
        match round() {
            Ok(Some(event)) => send(Observation::Trouble(event))?,
            Ok(None) => send(Observation::Clean)?,
            Err(symptom) => {
                send(Observation::Trouble(symptom))?;
                sleep(timers::DEVICE_CHECK.get());
                // After a reset the index may be another device.
                describe_at = Instant::now();
            }
        }
    }
}

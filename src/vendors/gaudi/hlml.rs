//! Intel's HLML library, for which there is no crate.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::Library;

use crate::vendors::Symptom;

const TIMEOUT: c_int = 10;
const LOST: c_int = 15;
const ECC_EVENT: u64 = 1;
const CRITICAL_EVENT: u64 = 2;

pub struct Hlml(Library);

#[derive(Clone, Copy)]
pub struct Handle(*mut c_void);

pub struct Memory {
    pub total: u64,
    pub used: u64,
}

pub struct EventSet<'a>(&'a Hlml, *mut c_void);

/// Calls a function of the library. Each use gives the argument types of HLML's header, and
/// pointers to live buffers of the size that the function fills.
macro_rules! hlml {
    ($hlml:expr, $name:ident($($value:expr => $kind:ty),*)) => {{
        // SAFETY: the signature is the header's, and every pointer outlives the call.
        let code = unsafe {
            $hlml.0.get::<unsafe extern "C" fn($($kind),*) -> c_int>(stringify!($name).as_bytes()).map(|call| call($($value),*))
        };
        code.map_err(|error| Symptom::Failed(format!("HLML: {error}"))).map(|code| (stringify!($name), code))
    }};
}

fn succeeded((name, code): (&str, c_int)) -> Result<(), Symptom> {
    match code {
        0 => Ok(()),
        LOST => Err(Symptom::Lost),
        _ => Err(Symptom::Failed(format!("{name} failed with code {code}"))),
    }
}

impl Hlml {
    pub fn load(path: &Path) -> Result<Self, Symptom> {
        // SAFETY: this runs the initialisers of the host's own driver library.
        let hlml = Self(
            unsafe { Library::new(path) }.map_err(|error| Symptom::Failed(error.to_string()))?,
        );
        succeeded(hlml!(hlml, hlml_init())?)?;
        Ok(hlml)
    }

    pub fn handle(&self, pci: &str) -> Result<Handle, Symptom> {
        let pci = CString::new(pci)
            .map_err(|_| Symptom::Failed(format!("{pci:?} is not a PCI address")))?;
        let mut handle = null_mut();
        succeeded(
            hlml!(self, hlml_device_get_handle_by_pci_bus_id(pci.as_ptr() => *const c_char, &raw mut handle => *mut *mut c_void))?,
        )?;
        Ok(Handle(handle))
    }

    pub fn serial(&self, card: Handle) -> Result<String, Symptom> {
        let mut text = [0_u8; 256];
        succeeded(
            hlml!(self, hlml_device_get_serial(card.0 => *mut c_void, text.as_mut_ptr() => *mut u8, 255 => u32))?,
        )?;
        Ok(CStr::from_bytes_until_nul(&text)
            .unwrap_or_default()
            .to_string_lossy()
            .trim()
            .into())
    }

    pub fn busy_percent(&self, card: Handle) -> Result<u32, Symptom> {
        // Later versions of the struct have more fields after this one.
        let mut rates = [0_u32; 8];
        succeeded(
            hlml!(self, hlml_device_get_utilization_rates(card.0 => *mut c_void, rates.as_mut_ptr() => *mut u32))?,
        )?;
        Ok(rates[0])
    }

    pub fn memory(&self, card: Handle) -> Result<Memory, Symptom> {
        let mut free_total_used = [0_u64; 3];
        succeeded(
            hlml!(self, hlml_device_get_memory_info(card.0 => *mut c_void, free_total_used.as_mut_ptr() => *mut u64))?,
        )?;
        Ok(Memory {
            total: free_total_used[1],
            used: free_total_used[2],
        })
    }

    pub fn events(&self, card: Handle) -> Result<EventSet<'_>, Symptom> {
        let mut set = null_mut();
        succeeded(hlml!(self, hlml_event_set_create(&raw mut set => *mut *mut c_void))?)?;
        let set = EventSet(self, set);
        succeeded(
            hlml!(self, hlml_device_register_events(card.0 => *mut c_void, ECC_EVENT | CRITICAL_EVENT => u64, set.1 => *mut c_void))?,
        )?;
        Ok(set)
    }
}

impl EventSet<'_> {
    pub fn wait(&self, millis: u32) -> Result<Option<Symptom>, Symptom> {
        let mut handle_and_kind = [0_u64; 2];
        match hlml!(self.0, hlml_event_set_wait(self.1 => *mut c_void, handle_and_kind.as_mut_ptr() => *mut u64, millis => u32))?
        {
            (_, TIMEOUT) => return Ok(None),
            outcome => succeeded(outcome)?,
        }
        let kinds = [
            (ECC_EVENT, Symptom::Ecc),
            (CRITICAL_EVENT, Symptom::Critical),
        ];
        Ok(kinds
            .into_iter()
            .find(|(bit, _)| handle_and_kind[1] & bit != 0)
            .map(|(_, symptom)| symptom))
    }
}

impl Drop for EventSet<'_> {
    fn drop(&mut self) {
        _ = hlml!(self.0, hlml_event_set_free(self.1 => *mut c_void));
    }
}

//! HLML's C ABI. A device handle is its place in the list plus one.
#![allow(unsafe_code, clippy::unit_arg, clippy::semicolon_if_nothing_returned)]

use std::ffi::{CStr, c_char};

use crate::{Card, Event, Sim, Subscription, export, write_text};

const FAILED: i32 = 49;
const TIMEOUT: i32 = 10;
const LOST: i32 = 15;

fn sim() -> Result<&'static Sim, i32> {
    Sim::of_library().ok_or(FAILED)
}

fn cards() -> Result<Vec<Card>, i32> {
    Ok(sim()?.hardware().map_err(|_| FAILED)?.cards)
}

/// A card answers only while it is operational.
fn card(handle: usize) -> Result<Card, i32> {
    let card = cards()?
        .get(handle.wrapping_sub(1))
        .cloned()
        .ok_or(FAILED)?;
    sim()?.gate(&card.serial, LOST, FAILED)?;
    let status =
        std::fs::read_to_string(sim()?.card_attribute(card.minor, "status")).unwrap_or_default();
    status
        .trim()
        .eq_ignore_ascii_case("operational")
        .then_some(card)
        .ok_or(FAILED)
}

export! {
    fn hlml_init() { sim().map(drop) }
    fn hlml_device_get_handle_by_pci_bus_id(address: *const c_char, handle: *mut usize) {
        let is_there = |card: &Card| crate::tree::pci_address(card.bus).as_bytes() == CStr::from_ptr(address).to_bytes();
        Ok(handle.write(cards()?.iter().position(is_there).ok_or(FAILED)? + 1))
    }
    fn hlml_device_get_serial(handle: usize, text: *mut u8, size: u32) { write_text(&card(handle)?.serial, text, size).then_some(()).ok_or(FAILED) }
    fn hlml_device_get_memory_info(handle: usize, free_total_used: *mut [u64; 3]) { card(handle).map(|_| free_total_used.write([127 << 30, 128 << 30, 1 << 30])) }
    fn hlml_device_get_utilization_rates(handle: usize, percent: *mut u32) { card(handle).map(|_| percent.write(52)) }
    fn hlml_event_set_create(set: *mut *mut Subscription) { Ok(set.write(Box::into_raw(Box::default()))) }
    fn hlml_event_set_free(set: *mut Subscription) { Ok(drop(Box::from_raw(set))) }
    fn hlml_device_register_events(handle: usize, _kinds: u64, set: *mut Subscription) { Ok(*set = Subscription::new(sim()?, &card(handle)?.serial)) }
    fn hlml_event_set_wait(set: *mut Subscription, handle_and_kind: *mut [u64; 2], millis: u32) {
        let kind = if (*set).wait(sim()?, millis).ok_or(TIMEOUT)? == Event::Ecc { 1 } else { 2 };
        Ok(handle_and_kind.write([cards()?.iter().position(|card| card.serial == (*set).device).ok_or(LOST)? as u64 + 1, kind]))
    }
}

//! The decisions that the scheduler, the controllers and the agent share. No I/O happens here.

pub mod choice;
pub mod constraints;
pub mod domain;
pub mod inter_pod_affinity;
pub mod node;
pub mod on_demand;
pub mod packing;
pub mod planner;
pub mod policy;
pub mod quantity;
pub mod requests;
pub mod resources;
pub mod shares;
pub mod sharing;
pub mod topology;
pub mod volumes;

/// A length as the API's 32-bit counts hold it.
pub fn count(n: usize) -> u32 {
    u32::try_from(n).unwrap_or(u32::MAX)
}

/// `a`, `a and b`, `a, b and c`; past five items, the first five and how many more.
pub fn list_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > 6 {
        let more = items.split_off(5).len();
        items.push(format!("{more} more"));
    }
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

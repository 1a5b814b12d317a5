//! The gang scheduler. `docs/development/internals.md` describes it.
//!
//! ```text
//! watches -> ingest -> Event -> Core::handle(event, now) -> Vec<Effect> -> executor -> API server
//!                        ^------------------------- Outcome -----------------'
//! ```

pub mod cache;
mod collections;
mod core;
mod effect;
mod executor;
mod forecast;
pub mod gang;
pub mod ingest;
pub mod metrics;
pub mod offline;
pub mod order;
pub mod place;
mod preempt;
mod queue;
pub mod quota;
pub mod replay;
mod reserve;
mod runtime;
pub mod selectors;
mod settings;
#[cfg(test)]
mod simulation;
pub mod source;
pub mod work_queue;

pub use self::runtime::Scheduler;
pub use self::settings::{GANG_LIMIT, Settings};

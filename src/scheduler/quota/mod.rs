//! The rules between queues: who goes first, who may use reserved room, and who may evict whom. `docs/concepts/queues.md` states them.

mod backfill;
mod claim;
mod demand;
mod fair_order;
mod history;
pub mod metrics;
pub mod report;
mod share;
mod turnover;
mod waiting;

pub use self::backfill::{Holder, Views};
pub use self::claim::{Claim, Claimant};
pub use self::demand::Demand;
pub use self::fair_order::FairOrder;
pub use self::history::UsageHistory;
pub use self::share::Shares;
pub use self::waiting::{Obstacle, Waiter, WaitingGangs};

//! Turns a gang into a placement, or into the reason why there is none.
//!
//! `search` tries the required topology's domains. In each, `levels` chooses the preferred domains, `nodes` fills their
//! best nodes, and `backtrack` looks further where that could help. All of them place members through a `Txn`.

mod affinity;
mod again;
mod backtrack;
mod bound;
mod budget;
mod caps;
mod devices;
mod diagnosis;
mod domain_order;
mod filter;
mod gang_topology;
mod greedy;
mod levels;
mod nodes;
mod picker;
mod pod_sets;
pub mod refusals;
mod request;
mod rollout;
mod search;
mod stages;
#[cfg(test)]
mod tests;
mod txn;

pub use self::affinity::Check;
pub use self::again::{Relocation, new_places};
pub use self::bound::NEVER_FITS;
pub use self::caps::{NEEDS_MORE, Overlap, overlap};
pub use self::diagnosis::Diagnosis;
pub use self::nodes::most_per_node;
pub use self::pod_sets::PodSet;
pub use self::request::{PlacementRequest, overrules};
pub use self::rollout::request_for;
pub use self::search::search;
pub use self::stages::{at_the_peak, room_for_later_stages};
pub use self::txn::{Assignment, Txn};

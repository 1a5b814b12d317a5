//! A Deployment's new revision, whose pods come a few at a time.

use super::request::PlacementRequest;
use super::search::search;
use super::txn::Txn;
use crate::api::condition::Cause;
use crate::scheduler::cache::When;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::gang::{Admission, GangView};

/// How many domains are tried that hold the revision but have no room yet for its first pod.
const DOMAINS_TRIED: usize = 16;

/// What the gang must place now. For a rollout that is its surge pods, kept to where the whole revision will fit once
/// the pods that it replaces have gone; or the whole revision, if that fits nowhere.
pub fn request_for<'a>(
    gang: &GangView<'a>,
    admission: &Admission<'a>,
) -> Result<PlacementRequest<'a>, Cause> {
    let Some(rollout) = &admission.rollout else {
        return super::stages::request_for(gang, admission);
    };
    let members = admission
        .members
        .iter()
        .copied()
        .cycle()
        .take(rollout.short)
        .collect();
    let mut whole = PlacementRequest::of_members(gang, admission, members, rollout.short)?;
    whole.ignored.extend(&rollout.replaces);

    let mut first_choice = None;
    for _ in 0..DOMAINS_TRIED {
        let Some(nodes) = domains_of(&whole) else {
            break;
        };
        let mut surge = PlacementRequest::new(gang, admission)?;
        surge.confine(&nodes);
        if search(&mut Txn::new(&surge, When::Now)).is_enough {
            return Ok(surge);
        }
        first_choice.get_or_insert(surge);
        whole.avoid(&nodes);
    }
    Ok(first_choice.unwrap_or(whole))
}

/// The nodes of the domains in which the whole revision would be, if it fits.
fn domains_of(whole: &PlacementRequest) -> Option<NodeSet> {
    let mut txn = Txn::new(whole, When::Eventually);
    let placement = search(&mut txn);
    if !placement.is_enough {
        return None;
    }
    let topology = &whole.topology;
    let mut nodes = whole.cache.existing_nodes().clone();
    for key in topology.binding_keys().chain(&topology.affinity) {
        let mut within = NodeSet::default();
        for domain in txn
            .used()
            .iter()
            .filter_map(|node| key.level.domain_of(node))
            .collect::<std::collections::BTreeSet<_>>()
        {
            within |= key.level.nodes(domain);
        }
        nodes = &nodes & &within;
    }
    Some(nodes)
}

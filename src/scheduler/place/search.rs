//! Tries the domains of the required topology in turn, and keeps the best placement.

use itertools::Itertools;

use super::backtrack::{self, backtrack};
use super::caps::Cap;
use super::domain_order::DomainOrder;
use super::gang_topology::TopologyKey;
use super::greedy::{Scope, fill, in_members_of};
use super::levels::Arranger;
use super::txn::Txn;
use crate::model::resources::Resources;
use crate::scheduler::cache::index::{DomainId, NodeId, NodeSet};

#[derive(Default)]
pub struct Placement<'a> {
    /// The gang can start.
    pub is_enough: bool,
    /// The required topology's domain, when there is one.
    pub domain: Option<DomainId>,
    /// Set when no domain was tried, as none has `minResources` of this resource free.
    pub below_minimum: Option<&'a str>,
    /// Set when no node was tried, as this would be exceeded anyway.
    pub cap: Option<&'a Cap>,
}

struct Search<'t, 'a> {
    txn: &'t mut Txn<'a>,
    tries: usize,
    best: Option<Best>,
    below_minimum: Option<&'a str>,
}

struct Best {
    is_enough: bool,
    places: Vec<(usize, NodeId)>,
    domain: Option<DomainId>,
}

/// Places as many members as it can, and leaves them in the transaction, even if they are too few.
pub fn search<'a>(txn: &mut Txn<'a>) -> Placement<'a> {
    if let Some(cap) = txn.hopeless_cap() {
        return Placement {
            cap: Some(cap),
            ..Placement::default()
        };
    }
    let (topology, everywhere) = (&txn.request.topology, txn.request.cache.existing_nodes());
    let mut search = Search {
        txn,
        tries: backtrack::TRIES,
        best: None,
        below_minimum: None,
    };
    match (&topology.required, topology.pinned) {
        (Some(key), Some(domain)) => {
            _ = search.try_scope(
                Scope {
                    nodes: key.level.nodes(domain),
                    by_affinity: false,
                },
                Some(domain),
            );
        }
        (Some(key), None) => search.try_domains(key, false),
        (None, _) => {
            search.try_scope(
                Scope {
                    nodes: everywhere,
                    by_affinity: false,
                },
                None,
            );
            // The member that the others want to be near may have gone where they cannot follow.
            if let Some(key) = &topology.affinity
                && !search.best.as_ref().is_some_and(|best| best.is_enough)
            {
                search.try_domains(key, true);
            }
        }
    }
    let Search {
        txn,
        best,
        below_minimum,
        ..
    } = search;
    let Some(best) = best else {
        return Placement {
            below_minimum,
            ..Placement::default()
        };
    };
    if txn.places() != best.places {
        txn.undo_to(0);
        txn.replay(best.places);
    }
    // Checks are incomplete once the budget is exhausted.
    let is_enough = txn.has_enough() && !txn.request.budget.is_exhausted();
    Placement {
        is_enough,
        domain: best.domain,
        ..Placement::default()
    }
}

impl<'a> Search<'_, 'a> {
    fn try_domains(&mut self, key: &'a TopologyKey, by_affinity: bool) {
        let request = self.txn.request;
        let Some(lead) = request.lead() else { return };
        self.txn.undo_to(0);
        let order = DomainOrder::new(self.txn, lead, key, request.cache.existing_nodes());
        let want = in_members_of(self.txn, lead, &(0..request.members.len()).collect_vec());
        let chosen =
            Arranger::new(self.txn, lead, want).choose(key, &order, &request.topology.levels);
        let try_domain = |search: &mut Self, domain| {
            search.try_scope(
                Scope {
                    nodes: key.level.nodes(domain),
                    by_affinity,
                },
                Some(domain).filter(|_| !by_affinity),
            )
        };
        if let Some(domain) = chosen
            && try_domain(self, domain)
        {
            return;
        }

        // Smaller members may fit where none of the largest does.
        let others = request.members.len() - lead.members.len();
        let roomy = order.roomiest_first(1).collect_vec();
        let has_room: std::collections::BTreeSet<DomainId> =
            roomy.iter().map(|(_, domain)| *domain).collect();
        let full = key
            .level
            .domains()
            .filter(|domain| !has_room.contains(domain))
            .map(|domain| (0, domain));
        for (bound, domain) in roomy
            .iter()
            .copied()
            .chain(full)
            .filter(|(_, domain)| Some(*domain) != chosen)
        {
            let most = usize::try_from(bound)
                .unwrap_or(usize::MAX)
                .min(lead.members.len())
                + others;
            let cannot_win = self.best.as_ref().is_some_and(|best| {
                most <= best.places.len() && (best.is_enough || most < request.need)
            });
            if cannot_win || request.budget.is_exhausted() || try_domain(self, domain) {
                return;
            }
        }
    }

    /// True when every member fits.
    fn try_scope(&mut self, scope: Scope, domain: Option<DomainId>) -> bool {
        self.txn.undo_to(0);
        if let Some(resource) = self.lacks_minimum(scope.nodes) {
            self.below_minimum = Some(resource);
            return false;
        }
        fill(self.txn, scope);
        let mut own = Best {
            is_enough: self.txn.has_enough(),
            places: self.txn.places(),
            domain,
        };
        if !own.is_enough && backtrack::may_help(self.txn) {
            self.txn.undo_to(0);
            if backtrack(self.txn, scope, &mut self.tries) {
                // Members beyond the minimum get what is left.
                fill(self.txn, scope);
                own = Best {
                    is_enough: true,
                    places: self.txn.places(),
                    domain,
                };
            }
        }
        let has_all = own.places.len() == self.txn.request.members.len();
        if self.best.as_ref().is_none_or(|best| {
            (own.is_enough, own.places.len()) > (best.is_enough, best.places.len())
        }) {
            self.best = Some(own);
        }
        has_all
    }

    fn lacks_minimum(&self, nodes: &NodeSet) -> Option<&'a str> {
        let request = self.txn.request;
        let (mut free, mut short) = (Resources::default(), request.min_resources.names().next()?);
        for node in nodes.iter().filter(|node| {
            request
                .sets
                .iter()
                .any(|set| set.allowed.nodes.contains(*node))
        }) {
            request.budget.spend(1);
            free.add(&self.txn.info(node).free);
            short = request.min_resources.exceeds(&free)?;
        }
        Some(short)
    }
}

//! Where members would go that must leave their nodes.

use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;

use super::request::PlacementRequest;
use super::search::search;
use super::txn::{Assignment, Txn};
use crate::scheduler::cache::When;
use crate::scheduler::cache::index::NodeSet;
use crate::scheduler::cache::pod::{Placed, PodId};
use crate::scheduler::gang::{Admission, GangView, Member, leaving};

/// Room for some of a gang's pods, once others have gone.
pub struct Relocation<'a> {
    /// Without the members that go.
    gang: GangView<'a>,
    admission: Admission<'a>,
    avoided: NodeSet,
}

pub struct Room<'a> {
    pub request: PlacementRequest<'a>,
    pub assignments: Vec<Assignment>,
    /// Every pod has a place.
    pub is_whole: bool,
}

impl<'a> Relocation<'a> {
    /// The pods that `come` may be the very members that `go`. `None` when there are none.
    pub fn new(
        gang: &GangView<'a>,
        go: &[Member<'a>],
        mut come: Vec<Member<'a>>,
        avoided: &NodeSet,
    ) -> Option<Self> {
        let mut gang = GangView::of(gang.cache, gang.id);
        come.retain(|member| member.constraints().is_some());
        let terms = gang.cache.queue_terms(come.first()?.pod);
        let priority = come.iter().map(|member| member.priority).min()?;
        // It has started, so it goes before any gang that has only waited.
        let mut admission = Admission::for_holding(&gang, come, priority, Timestamp::MIN, &terms);
        let gone = go.iter().copied().chain(leaving(&gang));
        admission.quota.ignored = gone.map(|member| member.id).sorted().dedup().collect();
        let gone = &admission.quota.ignored;
        gang.live.retain(|own| gone.binary_search(&own.id).is_err());
        Some(Self {
            gang,
            admission,
            avoided: avoided.clone(),
        })
    }

    /// As many places as there are on these nodes.
    fn within(&self, nodes: &NodeSet) -> Option<Room<'a>> {
        let (gang, members) = (&self.gang, self.admission.members.clone());
        let need = members.len();
        let mut request =
            PlacementRequest::of_members(gang, &self.admission, members, need).ok()?;
        request.avoid(&self.avoided);
        request.avoid(&(gang.cache.existing_nodes() - nodes));
        let mut txn = Txn::new(&request, When::Eventually);
        let is_whole = search(&mut txn).is_enough;
        let assignments = txn.assignments().to_vec();
        Some(Room {
            request,
            assignments,
            is_whole,
        })
    }

    /// Room for all of them: on the `home` nodes, else in the same domain of the required topology, else anywhere.
    /// Failing that, it is what `home` has.
    pub fn room(&self, home: &NodeSet) -> Option<Room<'a>> {
        let at_home = self.within(home)?;
        if at_home.is_whole {
            return Some(at_home);
        }
        let required = at_home.request.topology.required.as_ref();
        let domain = required.and_then(|key| {
            let domain = home.iter().find_map(|node| key.level.domain_of(node))?;
            Some(key.level.nodes(domain).clone())
        });
        let wider = domain.iter().chain([self.gang.cache.existing_nodes()]);
        let found = wider.filter_map(|nodes| self.within(nodes));
        Some(
            found
                .into_iter()
                .find(|room| room.is_whole)
                .unwrap_or(at_home),
        )
    }
}

/// New nodes for the `stricken` members. With `all_go` the others keep theirs where that can be, and are moved too where
/// it cannot. `None` when there is no room.
pub fn new_places(
    gang: &GangView,
    stricken: &[Member],
    all_go: bool,
    avoided: &NodeSet,
) -> Option<Vec<(PodId, Placed)>> {
    let moved = |members: &[Member]| {
        let home = members.iter().filter_map(|own| gang.cache.node_of(own));
        let relocation = Relocation::new(gang, members, members.to_vec(), avoided)?;
        let room = relocation.room(&home.collect())?;
        let place = |own: &Assignment| own.placed(&room.request);
        (room.is_whole && room.assignments.len() == members.len())
            .then(|| room.assignments.iter().map(place).collect())
    };
    moved(stricken).or_else(|| moved(&gang.live).filter(|_| all_go))
}

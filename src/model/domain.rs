//! A domain's members and their indices.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::api::compute_domain::Member;

#[derive(Debug, Default)]
pub struct IndexAssignment {
    /// Sorted by name.
    pub members: Vec<Member>,
    /// Nodes whose clique has no slot left.
    pub turned_away: Vec<Member>,
}

/// Gives the applicants their indices. Members keep theirs, and a newcomer takes the lowest one that is free in
/// its clique.
pub fn assign_indices(previous: &[Member], applicants: Vec<Member>, slots: u32) -> IndexAssignment {
    let before: HashMap<_, _> = previous
        .iter()
        .map(|m| ((&*m.name, &*m.clique_id), m.index))
        .collect();
    let kept = |applicant: &Member| {
        before
            .get(&(&*applicant.name, &*applicant.clique_id))
            .copied()
    };
    // For each clique, the indices that are kept, and the next one to try.
    let mut cliques: BTreeMap<String, (BTreeSet<u32>, u32)> = BTreeMap::new();
    for applicant in &applicants {
        cliques
            .entry(applicant.clique_id.clone())
            .or_default()
            .0
            .extend(kept(applicant));
    }
    let mut assigned = IndexAssignment::default();
    for applicant in applicants {
        // Nodes with no clique run no daemon, so nothing limits their number.
        let limit = if applicant.clique_id.is_empty() {
            u32::MAX
        } else {
            slots
        };
        let (taken, next) = cliques.entry(applicant.clique_id.clone()).or_default();
        let lowest = || {
            (*next..limit)
                .find(|index| !taken.contains(index))
                .inspect(|index| *next = index + 1)
        };
        match kept(&applicant).or_else(lowest) {
            Some(index) => assigned.members.push(Member { index, ..applicant }),
            None => assigned.turned_away.push(applicant),
        }
    }
    assigned.members.sort_by(|a, b| a.name.cmp(&b.name));
    assigned
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(previous: &IndexAssignment, nodes: &[(&str, &str)]) -> IndexAssignment {
        let applicants: Vec<_> = nodes
            .iter()
            .map(|&(name, clique)| Member {
                name: name.into(),
                clique_id: clique.into(),
                ..Member::default()
            })
            .collect();
        assign_indices(&previous.members, applicants, 3)
    }

    fn indices(assigned: &IndexAssignment) -> Vec<(&str, u32)> {
        assigned
            .members
            .iter()
            .map(|member| (&*member.name, member.index))
            .collect()
    }

    #[test]
    fn a_newcomer_fills_the_lowest_gap_and_moves_no_one() {
        let first = form(
            &IndexAssignment::default(),
            &[("b", "x"), ("c", "x"), ("d", "x")],
        );
        assert_eq!(
            indices(&form(&first, &[("a", "x"), ("b", "x"), ("d", "x")])),
            [("a", 1), ("b", 0), ("d", 2)]
        );
    }

    #[test]
    fn the_cap_is_for_each_clique() {
        let assigned = form(
            &IndexAssignment::default(),
            &[("a", "x"), ("b", "x"), ("c", "x"), ("d", "x"), ("e", "y")],
        );
        assert_eq!(
            (
                assigned.members.len(),
                assigned.turned_away.len(),
                &*assigned.turned_away[0].name
            ),
            (4, 1, "d")
        );
    }

    #[test]
    fn a_node_that_comes_back_in_another_clique_appears_once_there() {
        let first = form(&IndexAssignment::default(), &[("a", "x"), ("b", "y")]);
        assert_eq!(
            indices(&form(&first, &[("a", "y"), ("b", "y")])),
            [("a", 1), ("b", 0)]
        );
    }
}

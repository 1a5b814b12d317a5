//! A domain's members and their indices.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::api::compute_domain::{Member, Readiness};

/// A node on which the domain has pods, and which no other domain holds.
pub struct Applicant<'a> {
    pub name: &'a str,
    pub clique: &'a str,
    pub address: Option<IpAddr>,
    pub ready: bool,
}

#[derive(Debug, Default)]
pub struct Roster {
    /// Sorted by name.
    pub members: Vec<Member>,
    /// Nodes whose clique has no slot left.
    pub turned_away: Vec<String>,
}

/// Members keep their indices, and a newcomer takes the lowest one that is free in its clique.
pub fn roster(previous: &[Member], applicants: &[Applicant], slots: u32) -> Roster {
    let before: std::collections::HashMap<_, _> =
        previous.iter().map(|m| ((&*m.name, &*m.clique_id), m.index)).collect();
    let kept = |applicant: &Applicant| before.get(&(applicant.name, applicant.clique)).copied();
    let mut taken: BTreeSet<(&str, u32)> = applicants.iter().filter_map(|a| Some((a.clique, kept(a)?))).collect();
    let mut roster = Roster::default();
    for applicant in applicants {
        // Nodes with no clique run no daemon, so nothing limits their number.
        let limit = if applicant.clique.is_empty() { u32::MAX } else { slots };
        let Some(index) = kept(applicant).or_else(|| (0..limit).find(|&index| taken.insert((applicant.clique, index))))
        else {
            roster.turned_away.push(applicant.name.into());
            continue;
        };
        roster.members.push(Member {
            name: applicant.name.into(),
            clique_id: applicant.clique.into(),
            index,
            ip_address: applicant.address,
            status: Readiness::from(applicant.ready),
        });
    }
    roster.members.sort_by(|a, b| a.name.cmp(&b.name));
    roster
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(previous: &Roster, nodes: &[(&str, &str)]) -> Roster {
        let applicants: Vec<_> =
            nodes.iter().map(|&(name, clique)| Applicant { name, clique, address: None, ready: true }).collect();
        roster(&previous.members, &applicants, 3)
    }

    fn indices(roster: &Roster) -> Vec<(&str, u32)> {
        roster.members.iter().map(|member| (&*member.name, member.index)).collect()
    }

    #[test]
    fn a_newcomer_fills_the_lowest_gap_and_moves_no_one() {
        let first = form(&Roster::default(), &[("b", "x"), ("c", "x"), ("d", "x")]);
        assert_eq!(indices(&form(&first, &[("a", "x"), ("b", "x"), ("d", "x")])), [("a", 1), ("b", 0), ("d", 2)]);
    }

    #[test]
    fn the_cap_is_for_each_clique() {
        let roster = form(&Roster::default(), &[("a", "x"), ("b", "x"), ("c", "x"), ("d", "x"), ("e", "y")]);
        assert_eq!((roster.members.len(), &roster.turned_away[..]), (4, &["d".to_owned()][..]));
    }

    #[test]
    fn a_node_that_comes_back_in_another_clique_appears_once_there() {
        let first = form(&Roster::default(), &[("a", "x"), ("b", "y")]);
        assert_eq!(indices(&form(&first, &[("a", "y"), ("b", "y")])), [("a", 1), ("b", 0)]);
    }
}

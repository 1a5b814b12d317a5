use std::collections::BTreeMap;

use itertools::Itertools;
use proptest::prelude::*;

use super::layout::{in_the_way, lay_out};
use super::*;
use crate::api::names::resource;

/// The profiles of an H100 with 80 GB.
pub fn h100() -> Vec<Profile> {
    type Row = (u32, &'static str, u32, u32, &'static [u32], u32);
    let rows: [Row; 7] = [
        (19, "1g.10gb", 1, 1, &[0, 1, 2, 3, 4, 5, 6], 7),
        (14, "2g.20gb", 2, 2, &[0, 2, 4], 3),
        (9, "3g.40gb", 3, 4, &[0, 4], 2),
        (5, "4g.40gb", 4, 4, &[0], 1),
        (0, "7g.80gb", 7, 8, &[0], 1),
        (20, "1g.10gb+me", 1, 1, &[0, 1, 2, 3, 4, 5, 6], 1),
        (15, "1g.20gb", 1, 2, &[0, 2, 4, 6], 4),
    ];
    let profile = |(id, name, compute_slices, memory_slices, starts, most): Row| Profile {
        id,
        name: name.into(),
        resource: resource::of_profile(name),
        compute_slices,
        memory_slices,
        starts: starts.into(),
        most,
        ..Profile::default()
    };
    rows.map(profile).into()
}

fn gpus(number: usize) -> Vec<MigGpu> {
    let gpu = |at: usize| MigGpu {
        id: at.to_string(),
        room: Room::new(&h100(), |_| true),
    };
    (0..number).map(gpu).collect()
}

/// Places one pod after the other, and gives each one's GPU and start.
fn in_turn(gpus: &mut [MigGpu], profiles: &[&str]) -> Vec<Option<(usize, u32)>> {
    let mut places = Vec::new();
    for name in profiles {
        let resource = resource::of_profile(name);
        let picks = place(&[(&resource, 1)], gpus);
        places.push(picks.map(|picks| (picks[0].1, picks[0].2.start)));
    }
    places
}

fn layout(counts: &[(&str, u32)]) -> Result<Vec<Slot>, String> {
    let counts = counts.iter().map(|(name, own)| ((*name).to_owned(), *own));
    lay_out(&h100(), &counts.collect())
}

/// Tries every combination of places.
fn is_possible(room: &Room, wanted: &[&Profile]) -> bool {
    let Some((first, rest)) = wanted.split_first() else {
        return true;
    };
    first.slots().any(|slot| {
        let mut after = room.clone();
        after.try_take(slot) && is_possible(&after, rest)
    })
}

#[test]
fn small_instances_leave_room_for_the_large_profiles() {
    let order = [
        "1g.10gb", "1g.10gb", "1g.10gb", "4g.40gb", "7g.80gb", "1g.10gb",
    ];
    let expected = [(0, 6), (0, 5), (0, 4), (0, 0), (1, 0)].map(Some);
    let places = in_turn(&mut gpus(2), &order);
    assert_eq!((&places[..5], places[5]), (&expected[..], None));
    assert_eq!(
        in_turn(&mut gpus(1), &["3g.40gb", "4g.40gb"]),
        [Some((0, 4)), Some((0, 0))]
    );
}

#[test]
fn one_pod_can_fill_a_node_with_a_mix_and_no_more() {
    let names = ["1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb"].map(resource::of_profile);
    let fits = |numbers: [u64; 4]| {
        let wanted = names.iter().map(String::as_str).zip(numbers).collect_vec();
        place(&wanted, &mut gpus(8)).is_some()
    };
    assert!(fits([16, 8, 8, 0]) && fits([0, 0, 8, 8]) && fits([12, 8, 4, 4]));
    assert!(!fits([17, 8, 8, 0]) && !fits([1, 0, 8, 8]));
}

#[test]
fn a_profile_keeps_to_its_own_limit() {
    let places = in_turn(&mut gpus(1), &["1g.10gb+me", "1g.10gb+me", "1g.10gb"]);
    assert_eq!(
        places.iter().map(Option::is_some).collect_vec(),
        [true, false, true]
    );
}

#[test]
fn a_layout_that_the_gpu_cannot_have_is_refused_with_the_reason() {
    let refusal = |counts: &[(&str, u32)]| layout(counts).unwrap_err();
    assert!(
        refusal(&[("1g.5gb", 1)])
            .starts_with("it has no profile \"1g.5gb\"; it has 1g.10gb, 2g.20gb")
    );
    assert_eq!(
        refusal(&[("3g.40gb", u32::MAX)]),
        "it can have at most 2 of 3g.40gb, not 4294967295"
    );
    assert_eq!(
        refusal(&[("3g.40gb", 2), ("1g.10gb", 1)]),
        "1 of 1g.10gb and 2 of 3g.40gb do not fit on it together"
    );
    assert!(refusal(&[(&"g".repeat(5000), 1)]).len() < 200);
    assert_eq!(layout(&[("1g.10gb.me", 1)]), layout(&[("1g.10gb+me", 1)]));
}

#[test]
fn only_the_instances_that_keep_another_out_are_in_its_way() {
    let slot = |profile, start| Slot { profile, start };
    let present = [slot(19, 0), slot(14, 2), slot(19, 4), slot(20, 6)];
    assert_eq!(in_the_way(&h100(), &present, slot(5, 0)), present[..2]);
    assert_eq!(in_the_way(&h100(), &present, slot(20, 5)), present[3..]);
    assert_eq!(in_the_way(&h100(), &present, slot(19, 1)), []);
}

proptest! {
    #[test]
    fn a_layout_is_found_exactly_when_there_is_one(picks in prop::collection::vec(0..7_usize, 1..7)) {
        let profiles = h100();
        let wanted = picks.iter().sorted().map(|at| &profiles[*at]).collect_vec();
        let mut counts = BTreeMap::new();
        for profile in &wanted {
            *counts.entry(profile.name.clone()).or_default() += 1;
        }
        let found = lay_out(&profiles, &counts);
        prop_assert_eq!(found.is_ok(), is_possible(&gpus(1)[0].room, &wanted));
        for [a, b] in found.unwrap_or_default().into_iter().array_combinations() {
            prop_assert!(!overlap(&profiles, a, b));
        }
    }
}

//! The search against ones that try everything.

use proptest::prelude::*;

use super::*;
use crate::scheduler::cache::pod::Placed;
use crate::scheduler::simulation::objects::SHARE;

/// The plan with the nodes' indexes, or else with none: each node's room is worked out afresh and scored by itself.
fn plan(cache: &Cache, gang: &GangId, is_indexed: bool) -> Vec<(String, Placed)> {
    let plan = with_request(cache, gang, |request, _| {
        let mut txn = Txn::new(request, When::Now);
        for node in cache.existing_nodes().iter().filter(|_| !is_indexed) {
            txn.rebuild(node);
        }
        let is_enough = search(&mut txn).is_enough;
        let place = |own: &Assignment| {
            let placed = Placed {
                node: cache[own.node].name().into(),
                gpus: own.gpus.clone(),
                ..Placed::default()
            };
            (request.members[own.member].member.key.name.clone(), placed)
        };
        txn.assignments()
            .iter()
            .filter(|_| is_enough)
            .map(place)
            .collect()
    });
    plan.unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn a_small_case_is_placed_whenever_it_can_be(
        nodes in prop::collection::vec((0..2_usize, 2..=8_u64), 2..=4),
        members in prop::collection::vec((1..=5_u64, 0..=5_u64, prop::option::weighted(0.2, 0..2_usize), prop::bool::weighted(0.15)), 2..=5),
        rule in 0..3_usize, spare in 0..2_usize,
    ) {
        let need = members.len() - spare;
        let valid = |places: &[Option<usize>]| {
            let placed = || places.iter().enumerate().filter_map(|(member, node)| Some((member, (*node)?)));
            let on = |node| placed().filter(move |(_, own)| *own == node).map(|(member, _)| members[member]);
            let roomy = (0..nodes.len()).all(|n| on(n).map(|m| m.0).sum::<u64>() <= nodes[n].1 && on(n).map(|m| m.1).sum::<u64>() <= 8);
            let selected = placed().all(|(member, node)| members[member].2.is_none_or(|rack| rack == nodes[node].0));
            let apart = (0..nodes.len()).all(|node| on(node).count() < 2 || on(node).all(|member| !member.3));
            let together = placed().all(|(a, x)| placed().all(|(b, y)| nodes[x].0 == nodes[y].0 || rule == 0 || (rule == 2 && a / 2 != b / 2)));
            placed().count() >= need && roomy && selected && apart && together
        };
        let (base, digits) = (nodes.len() + 1, 0..u32::try_from(members.len()).unwrap());
        let decode = |code: usize| digits.clone().map(|digit| (code / base.pow(digit) % base).checked_sub(1)).collect_vec();
        let exists = (0..base.pow(digits.end)).any(|code| valid(&decode(code)));

        let fleet = fleet(&nodes.iter().map(|(rack, free)| (["rack=0", "rack=1"][*rack], *free)).collect_vec());
        let member = |&(gpus, cpus, rack, alone): &(u64, u64, Option<usize>, bool)| {
            let pod = pod(gpus).cpus(cpus).set("spec.nodeSelector", json!(rack.map(|rack| json!({"rack": rack.to_string()}))));
            if alone { pod.requires("podAntiAffinity", "a", "host") } else { pod }
        };
        let mut spec = [anywhere(), one_rack(), pairs_by_rack()][rule].clone();
        spec["minMember"] = need.into();
        let places = fleet.place(&members.iter().map(member).collect_vec(), &spec);
        prop_assert_eq!(places.len() >= need, exists);
        if places.len() == members.len() {
            prop_assert!(valid(&places.into_iter().map(Some).collect_vec()));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(60))]

    #[test]
    fn the_indexed_plan_is_the_plan_that_looks_at_every_node(
        free in prop::collection::vec(prop::sample::select(&[0, 3, 8, 8][..]), 60),
        gangs in prop::collection::vec((0..6_usize, 1..=6_usize, 0..5_usize, 0..5_usize, 0..30_usize), 20),
    ) {
        let labels = (0..free.len()).map(|node| format!("rack={},block={},odd={}", node / 5, node / 20, node % 2)).collect_vec();
        let fleet = fleet(&labels.iter().map(String::as_str).zip(free).collect_vec());
        // Two caches see the same changes. One keeps its indexes up, and the other forgets them before each plan.
        let mut caches = [fleet.cache(), fleet.cache()];
        for (cache, number) in (0..2).cartesian_product(60..72) {
            let (name, rack) = (format!("n{number}"), format!("rack={}", number / 5));
            caches[cache].set_node(&name, Some(NodeObject::of(&node(&name, &rack, &[("cpu", 8), (SHARE, 8)]))));
            caches[cache].set_devices(&name, Some(shared_gpus(2, |_| {}).into()));
        }
        for (number, (shape, size, rule, topology, leaver)) in gangs.into_iter().enumerate() {
            let name = format!("g{number}");
            let (resource, amount) = [(GPU, 1), (GPU, 2), (GPU, 8), (SHARE, 1), (SHARE, 3), ("cpu", 3)][shape];
            let member = objects::pod(&name).asks(resource, amount);
            let member = match rule {
                0 => member.requires("podAntiAffinity", &name, "host"),
                1 => member.spreads(&name, "rack"),
                2 => member.set("spec.nodeSelector.odd", "1"),
                _ => member,
            };
            let levels = json!({"topology": {"preferred": ["block", "rack"]}});
            let spec = &[anywhere(), one_rack(), pairs_by_rack(), levels, json!({"placement": "Spread"})][topology];
            let [gang, _] = caches.each_mut().map(|cache| add_gang(cache, &name, &vec![member.clone(); size], spec));
            caches[1].forget_indexes();
            let places = plan(&caches[0], &gang, true);
            prop_assert_eq!(&places, &plan(&caches[1], &gang, false), "{}", name);
            for cache in &mut caches {
                for (name, placed) in &places {
                    let pod = cache.find(&cache.pod(&key(name)).unwrap().reference()).unwrap();
                    cache.assume([(pod, Some(placed.clone()))]);
                }
                cache.observe_pod(&key(&format!("g{leaver}-0")), None);
            }
        }
    }
}

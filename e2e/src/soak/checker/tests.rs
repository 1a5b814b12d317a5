use super::*;

/// Each is cut from a run of a build that had a bug planted against that invariant.
#[test]
fn the_bug_in_each_recorded_history_is_caught_and_by_no_fewer_facts() {
    for invariant in (1..=9).chain([11]) {
        let text = std::fs::read_to_string(crate::rig::source(&format!(
            "e2e/histories/{invariant}.jsonl"
        )))
        .unwrap();
        let facts: Vec<(u64, Fact)> = text
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let caught = |facts: &[_]| check(facts).iter().any(|(broken, _)| *broken == invariant);
        assert!(caught(&facts), "{invariant}");
        assert!(!caught(&facts[..facts.len() - 1]), "{invariant}");
    }
}

/// A member of an urgent Job of two waves of two, on the one node unless it has no phase.
fn member(name: &str, phase: &str) -> Pod {
    Pod {
        uid: name.into(),
        name: name.into(),
        ours: true,
        urgent: true,
        gang: "g".into(),
        min: 2,
        completions: 4,
        node: (!phase.is_empty()).then(|| "n".into()),
        phase: phase.into(),
        ..Pod::default()
    }
}

/// The invariants that are broken once two members have started, these changes follow, and all is at rest.
fn broken_by(evicts_on_loss: bool, changes: &[Pod]) -> Vec<u8> {
    let mut facts = vec![Fact::Node(Node {
        name: "n".into(),
        rack: "r".into(),
        tainted: false,
        most: BTreeMap::new(),
        fixed_gpus: 0,
    })];
    for pod in [member("a", "Running"), member("b", "Running")]
        .iter()
        .chain(changes)
    {
        facts.push(Fact::Pod(Pod {
            evicts_on_loss,
            ..pod.clone()
        }));
        if pod.terminating {
            facts.push(Fact::Gone(pod.uid.clone()));
        }
    }
    facts.push(Fact::Mark(Mark::Settled));
    let facts: Vec<_> = (0..).zip(facts).collect();
    check(&facts)
        .into_iter()
        .map(|(broken, _)| broken)
        .collect()
}

#[test]
fn a_later_wave_must_start_whole_and_a_retry_need_not() {
    let [a, b] = ["a", "b"].map(|name| member(name, "Succeeded"));
    let [c, d] = ["c", "d"].map(|name| member(name, "Running"));
    let wave = [a.clone(), b, member("c", ""), member("d", ""), c.clone(), d];
    assert_eq!(broken_by(false, &wave), [0; 0]);
    assert_eq!(broken_by(false, &wave[..5]), [0]);
    assert_eq!(broken_by(false, &[a.clone(), c.clone()]), [0, 3]);
    assert_eq!(broken_by(false, &[a, member("b", "Failed"), c]), [0; 0]);
}

#[test]
fn only_the_deletion_of_its_own_job_ends_a_gangs_waves() {
    let is_premature = |deleted: &str| {
        let facts = [
            Fact::Pod(member("b", "Running")),
            Fact::Pod(member("a", "Succeeded")),
            Fact::JobDeleted(deleted.into()),
            Fact::Pod(member("c", "Running")),
        ];
        let found = check(&(0..).zip(facts).collect::<Vec<_>>());
        found.iter().any(|(broken, _)| *broken == 3)
    };
    let own = member("a", "").gang;
    assert_eq!([&*own, "other"].map(is_premature), [false, true]);
}

#[test]
fn once_no_member_runs_a_retry_starts_whole_with_the_next_wave() {
    let ended = [member("a", "Succeeded"), member("b", "Failed")];
    let [c, d] = ["c", "d"].map(|name| member(name, "Running"));
    let wave = [&ended[..], &[member("c", ""), member("d", ""), c, d]].concat();
    assert_eq!(broken_by(false, &wave), [0; 0]);
    assert_eq!(broken_by(false, &wave[..5]), [0]);
}

#[test]
fn the_last_wave_is_what_is_neither_done_nor_running() {
    let last = |completions| Pod {
        completions,
        ..member("c", "Running")
    };
    let done = member("a", "Succeeded");
    assert_eq!(broken_by(false, &[done.clone(), last(3)]), [0; 0]);
    assert_eq!(broken_by(false, &[done, last(4)]), [0, 3]);
}

#[test]
fn a_started_gang_is_evicted_just_when_it_asks_for_that_and_has_lost_a_member() {
    let lost = member("a", "Failed");
    let evicted = Pod {
        evicted: true,
        terminating: true,
        ..member("b", "Running")
    };
    let both = [lost, evicted];
    assert_eq!(broken_by(true, &both), [0; 0]);
    assert_eq!(broken_by(false, &both), [3]);
    assert_eq!(broken_by(true, &both[..1]), [0]);
    assert_eq!(broken_by(true, &both[1..]), [0, 3]);
}

#[test]
fn a_started_gang_loses_its_room_only_when_its_queue_has_borrowed() {
    let broken_with = |guaranteed| {
        let member = |name| Pod {
            requests: [(GPU.into(), 1)].into(),
            ..member(name, "Running")
        };
        let evicted = Pod {
            evicted: true,
            terminating: true,
            ..member("a")
        };
        let queue = Queue {
            name: String::new(),
            guaranteed,
            limit: 2,
        };
        let facts = [
            Fact::Queue(queue),
            Fact::Pod(member("a")),
            Fact::Pod(member("b")),
            Fact::Pod(evicted),
        ];
        let found = check(&(0..).zip(facts).collect::<Vec<_>>());
        found.iter().any(|(broken, _)| *broken == 11)
    };
    assert_eq!([1, 2].map(broken_with), [false, true]);
}

use super::*;

fn key(pod: &str) -> Key {
    Key::new("ns", pod)
}

fn holding(pod: &str, container: &str, id: &str) -> Holding {
    let holder = (!pod.is_empty()).then(|| Holder {
        pod: key(pod),
        uid: None,
        container: container.into(),
    });
    Holding {
        resource: "r".into(),
        ids: [id.into()].into(),
        holder,
        ..Holding::default()
    }
}

/// Pods whose containers `init` and `main` each ask for one unit.
fn pods(stages: &[(&str, Stage)]) -> Pods {
    let request = |container: &str| DeviceRequest {
        container: container.into(),
        resource: "r".into(),
        units: 1,
        init: container == "init",
    };
    let pod = |name: &str, stage| LocalPod {
        uid: name.into(),
        stage,
        requests: vec![request("init"), request("main")],
        ..LocalPod::default()
    };
    stages
        .iter()
        .map(|&(name, stage)| (key(name), pod(name, stage)))
        .collect()
}

fn listing(holdings: &[Holding]) -> Listing {
    Listing {
        pods: holdings.iter().filter_map(Holding::pod).cloned().collect(),
        holdings: holdings.to_vec(),
        ..Listing::default()
    }
}

fn summary(ledger: &Ledger) -> Vec<String> {
    let who = |holding: &Holding| {
        holding
            .holder
            .as_ref()
            .map_or("?".into(), |h| format!("{}/{}", h.pod.name, h.container))
    };
    ledger
        .0
        .iter()
        .map(|holding| format!("{}={}", who(holding), holding.ids.first().unwrap()))
        .collect()
}

#[test]
fn an_init_containers_units_are_held_until_its_pod_ends() {
    let mut ledger = Ledger(vec![holding("a", "init", "0")]);
    ledger.reconcile(
        &listing(&[holding("a", "main", "1")]),
        Some(&pods(&[("a", Stage::Running)])),
        0,
    );
    assert_eq!(summary(&ledger), ["a/init=0", "a/main=1"]);
    ledger.reconcile(
        &listing(&[holding("a", "main", "1")]),
        Some(&pods(&[("a", Stage::Finished)])),
        0,
    );
    assert!(ledger.0.is_empty());
}

#[test]
fn a_restarting_kubelets_empty_list_frees_nothing() {
    let mut ledger = Ledger(vec![holding("a", "main", "0")]);
    ledger.reconcile(
        &Listing::default(),
        Some(&pods(&[("a", Stage::Running)])),
        0,
    );
    ledger.reconcile(&Listing::default(), None, 99);
    assert_eq!(summary(&ledger), ["a/main=0"]);
}

#[test]
fn the_kubelet_corrects_a_wrong_record() {
    let mut ledger = Ledger(vec![holding("a", "main", "0"), holding("c", "init", "2")]);
    let running = pods(&[
        ("a", Stage::Running),
        ("b", Stage::Running),
        ("c", Stage::Running),
    ]);
    ledger.reconcile(
        &listing(&[holding("a", "main", "1"), holding("b", "main", "2")]),
        Some(&running),
        0,
    );
    assert_eq!(summary(&ledger), ["a/main=1", "b/main=2"]);
}

#[test]
fn a_holder_that_the_api_does_not_know_is_kept_and_falls_due() {
    let mut ledger = Ledger::default();
    for now in [0, GRACE_SECONDS] {
        ledger.reconcile(
            &listing(&[holding("static", "main", "0")]),
            Some(&Pods::new()),
            now,
        );
        assert_eq!(ledger.0[0].is_overdue(now), now > 0);
    }
}

#[test]
fn a_call_with_no_known_pod_is_matched_later_or_expires() {
    let mut matched = Ledger(vec![holding("", "", "0")]);
    matched.reconcile(
        &Listing::default(),
        Some(&pods(&[("a", Stage::Admitted)])),
        0,
    );
    assert_eq!(summary(&matched), ["a/init=0"]);
    let mut orphan = Ledger(vec![holding("", "", "0")]);
    for (now, left) in [(0, 1), (GRACE_SECONDS, 0)] {
        orphan.reconcile(&Listing::default(), Some(&Pods::new()), now);
        assert_eq!(orphan.0.len(), left);
    }
}

#[test]
fn the_pod_being_admitted_is_the_listed_one_with_an_open_request() {
    let pods = pods(&[
        ("listed", Stage::Bound),
        ("later", Stage::Bound),
        ("old", Stage::Running),
    ]);
    let listing = Listing {
        pods: [key("listed"), key("old")].into(),
        ..Listing::default()
    };
    let mut ledger = Ledger::default();
    for expected in ["init", "main"] {
        let holder = ledger.admitting(&listing, &pods, "r", 1).unwrap();
        assert_eq!(
            (&*holder.pod.name, &*holder.container),
            ("listed", expected)
        );
        ledger.record(Holding {
            holder: Some(holder),
            ..holding("", "", "0")
        });
    }
    assert_eq!(
        (ledger.admitting(&listing, &pods, "r", 1), ledger.0.len()),
        (None, 2)
    );
}

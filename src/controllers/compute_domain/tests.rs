use serde_json::{Value, from_value, json};

use super::*;
use crate::api::condition::READY;
use crate::scheduler::cache::domain::DomainEntry;
use crate::scheduler::cache::node::NodeObject;
use crate::scheduler::cache::pod::PodEntry;

const SETTINGS: Settings = Settings {
    clique_size: 3,
    domain_leave_seconds: 15,
};

/// Domains `old` and `new`, and nodes `a` to `d` in one clique.
struct Scene {
    cache: Cache,
    domains: HashMap<&'static str, ComputeDomain>,
    second: i64,
}

impl Scene {
    fn new() -> Self {
        let mut scene = Self {
            cache: Cache::default(),
            domains: HashMap::new(),
            second: 100,
        };
        for (name, created) in [
            ("old", "1970-01-01T00:00:01Z"),
            ("new", "1970-01-01T00:00:02Z"),
        ] {
            let metadata = json!({"namespace": "ns", "name": name, "uid": name, "creationTimestamp": created, "finalizers": [finalizer::DOMAIN]});
            scene.domains.insert(
                name,
                from_value(json!({"metadata": metadata, "spec": {}})).unwrap(),
            );
            scene.pass(name);
        }
        for node in ["a", "b", "c", "d"] {
            scene.node(node, "True");
            scene.agent(node, json!({}));
        }
        scene
    }

    fn node(&mut self, name: &str, ready: &str) {
        let node = json!({"metadata": {"name": name}, "status": {"conditions": [{"type": "Ready", "status": ready}]}});
        self.cache
            .set_node(name, Some(NodeObject::of(&from_value(node).unwrap())));
    }

    fn agent(&mut self, node: &str, mut fabric: Value) {
        fabric["cliqueID"] = json!("rack");
        self.cache.set_devices(
            node,
            from_value(json!({"metadata": {}, "spec": {}, "status": {"fabric": fabric}})).unwrap(),
        );
    }

    /// No phase removes the pod.
    fn pod(&mut self, domain: &str, node: &str, phase: Option<&str>) {
        let name = format!("{domain}-{node}");
        let metadata = json!({"namespace": "ns", "name": name, "uid": name, "labels": {"oarlock.dev/compute-domain": domain}});
        let container =
            json!({"name": "c", "resources": {"requests": {"oarlock.dev/imex-channel": "1"}}});
        let pod = json!({"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}, "status": {"phase": phase}});
        self.cache.observe_pod(
            &Key::new("ns", &name),
            phase.and_then(|_| PodEntry::of(&from_value(pod).unwrap(), &[])),
        );
    }

    fn form(&mut self, domain: &'static str, nodes: &[&str], phase: &str) {
        for node in nodes {
            self.pod(domain, node, Some(phase));
            self.pass(domain);
            self.agent(node, json!({"domainUID": domain, "ready": true}));
        }
        self.pass(domain);
    }

    /// Reconciles, and describes the members: `~` is idle and `!` leaving.
    fn pass(&mut self, name: &'static str) -> String {
        let domain = self.domains.get_mut(name).unwrap();
        if let Step::Status { status, .. } = decide(
            domain,
            &self.cache,
            SETTINGS,
            Timestamp::from_second(self.second).unwrap(),
        ) {
            domain.status = Some(status);
        }
        self.cache
            .set_domain(&Key::new("ns", name), Some(DomainEntry::of(domain)));
        let describe = |m: &Member| {
            let mark = if m.leaving_since.is_some() {
                "!"
            } else if m.is_active() {
                ""
            } else {
                "~"
            };
            format!("{}{}{mark}", m.name, m.index)
        };
        domain
            .status
            .iter()
            .flat_map(|status| &status.nodes)
            .map(describe)
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn says(&mut self, name: &'static str, kind: &str) -> String {
        self.pass(name);
        let found = condition::find(
            &self.domains[name].status.as_ref().unwrap().conditions,
            kind,
        )
        .unwrap();
        format!("{}: {}", found.reason, found.message)
    }
}

#[test]
fn a_node_lingers_and_then_keeps_its_index_until_its_daemon_has_stopped() {
    let mut scene = Scene::new();
    scene.form("old", &["a", "b"], "Running");
    scene.pod("old", "a", None);
    assert_eq!(
        (scene.pass("old"), scene.cache.fabric("a", 3).is_some()),
        ("a0~ b1".into(), true)
    );
    scene.second += 15;
    scene.pod("old", "c", Some("Pending"));
    assert_eq!(
        (scene.pass("old"), scene.cache.fabric("a", 3)),
        ("a0! b1 c2".into(), None)
    );
    scene.agent("a", json!({}));
    scene.pod("old", "d", Some("Pending"));
    assert_eq!(scene.pass("old"), "b1 c2 d0");
}

#[test]
fn a_silent_agent_is_waited_for_a_minute_and_a_held_channel_ten() {
    let mut scene = Scene::new();
    scene.form("old", &["a", "b"], "Running");
    scene.agent("b", json!({"domainUID": "old", "held": true}));
    scene.pod("old", "a", None);
    scene.pod("old", "b", None);
    for (wait, members) in [
        (0, "a0~ b1~"),
        (15, "a0! b1!"),
        (59, "a0! b1!"),
        (1, "b1!"),
        (539, "b1!"),
        (1, ""),
    ] {
        scene.second += wait;
        assert_eq!(scene.pass("old"), members);
    }
}

#[test]
fn a_contested_node_goes_to_the_older_domain_unless_a_container_has_started() {
    for (phase, held, members) in [
        ("Pending", false, "a0!"),
        ("Running", false, "a0"),
        ("Pending", true, "a0"),
    ] {
        let mut scene = Scene::new();
        scene.form("new", &["a"], phase);
        scene.agent("a", json!({"domainUID": "new", "held": held}));
        scene.pod("old", "a", Some("Pending"));
        assert_eq!(
            (scene.pass("old"), scene.pass("new")),
            (String::new(), members.into())
        );
        assert!(scene.says("old", READY).ends_with("a belongs to ns/new"));
    }
    let mut scene = Scene::new();
    scene.pod("new", "a", Some("Pending"));
    scene.pod("old", "a", Some("Pending"));
    assert_eq!(
        (scene.pass("new"), scene.pass("old")),
        (String::new(), "a0".into())
    );
}

#[test]
fn an_idle_member_makes_way_at_once_for_another_domain_or_in_a_full_clique() {
    let mut scene = Scene::new();
    scene.form("old", &["a", "b", "c"], "Running");
    scene.pod("old", "d", Some("Pending"));
    assert_eq!(
        scene.says("old", DEGRADED),
        "CliqueFull: a clique holds 3 nodes, which leaves out: d"
    );
    scene.pod("old", "b", None);
    assert_eq!(scene.pass("old"), "a0 b1! c2");
    scene.pod("old", "c", None);
    scene.pod("new", "c", Some("Pending"));
    assert_eq!(
        (scene.pass("old"), scene.says("new", READY)),
        (
            "a0 b1! c2!".into(),
            "WaitingForDaemons: waiting for c".into()
        )
    );
}

#[test]
fn a_broken_link_is_named_and_a_node_that_no_peer_reaches_is_lost() {
    let mut scene = Scene::new();
    scene.form("old", &["a", "b", "c"], "Running");
    let complaint = json!({"domainUID": "old", "ready": true, "unreachable": [2]});
    scene.agent("a", complaint.clone());
    assert_eq!(
        scene.says("old", DEGRADED),
        "LinkBroken: no IMEX connection: between a and c"
    );
    assert!(scene.says("old", READY).starts_with("NodesReady"));
    scene.agent("b", complaint);
    assert_eq!(
        scene.says("old", READY),
        "NodeLost: not Ready, or cut off from all their peers: c"
    );
    scene.node("a", "Unknown");
    assert!(scene.says("old", DEGRADED).ends_with("peers: a"));
}

#[test]
fn a_view_that_is_older_than_the_last_write_decides_nothing() {
    let mut scene = Scene::new();
    let stale = scene.domains["old"].clone();
    scene
        .domains
        .get_mut("old")
        .unwrap()
        .metadata
        .resource_version = Some("7".into());
    scene.form("old", &["a"], "Running");
    assert_eq!(
        decide(&stale, &scene.cache, SETTINGS, Timestamp::now()),
        Step::AwaitWatch
    );
}

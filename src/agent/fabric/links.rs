//! Which peers the daemon has lost, from `nvidia-imex-ctl -N -j`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::Value;
use tokio::time::Instant;

use crate::api::compute_domain::PeerMode;
use crate::api::node_devices::FabricSpec;
use crate::timers;

#[derive(Default)]
pub struct Links {
    asked: Option<Instant>,
    /// For each peer that is not connected, when that comes to count as a fault.
    peers: BTreeMap<(u32, IpAddr), Option<Instant>>,
    unreachable: Vec<u32>,
}

impl Links {
    pub fn is_due(&mut self, fabric: &FabricSpec, now: Instant) -> bool {
        let asked = *self.asked.get_or_insert(now);
        (fabric.peers.len() > 1 || !self.unreachable.is_empty())
            && !fabric.incomplete
            && now - asked >= timers::LINK_POLL.get()
    }

    /// The indices of the unreachable peers. An unreadable reply changes nothing.
    pub fn observe(&mut self, fabric: &FabricSpec, reply: &str, now: Instant) -> Vec<u32> {
        self.asked = Some(now);
        let line = |at: usize| {
            if fabric.peer_mode == PeerMode::Addresses {
                at
            } else {
                fabric.peers[at].index as usize
            }
        };
        let own = fabric
            .peers
            .iter()
            .position(|peer| peer.index == fabric.index);
        if let Some(connected) = own.and_then(|own| connections(reply, line(own))) {
            let others = fabric
                .peers
                .iter()
                .enumerate()
                .filter(|(at, _)| Some(*at) != own);
            let standing = others.map(|(at, peer)| {
                let key = (peer.index, peer.ip_address);
                let due = self
                    .peers
                    .get(&key)
                    .map_or(now + timers::LINK_FIRST_CONTACT.get(), |due| {
                        due.unwrap_or(now + timers::LINK_BLIP.get())
                    });
                (
                    key,
                    (connected.get(&line(at)) == Some(&false)).then_some(due),
                )
            });
            self.peers = standing.collect();
            let overdue = self
                .peers
                .iter()
                .filter(|(_, due)| due.is_some_and(|due| due <= now));
            self.unreachable = overdue.map(|((index, _), _)| *index).collect();
        }
        self.unreachable.clone()
    }
}

/// The daemon's own connections, by line of the nodes file. A node's `status` says only whether its command port
/// answered, and the connections of one that did not are all `INVALID`. Neither says anything of the links.
fn connections(reply: &str, own: usize) -> Option<BTreeMap<usize, bool>> {
    let report = serde_json::Deserializer::from_str(&reply[reply.find('{')?..])
        .into_iter::<Value>()
        .next()?
        .ok()?;
    let direct = by_line(&by_line(&report["nodes"])?.get(&own)?["connections"])?;
    let known = direct.into_iter().filter_map(|(line, connection)| {
        let status = connection["status"]
            .as_str()
            .filter(|status| *status != "INVALID")?;
        Some((line, status == "CONNECTED"))
    });
    Some(known.collect()).filter(|known: &BTreeMap<_, _>| !known.is_empty())
}

fn by_line(nodes: &Value) -> Option<BTreeMap<usize, &Value>> {
    match nodes {
        Value::Array(nodes) => Some(nodes.iter().enumerate().collect()),
        Value::Object(nodes) => Some(
            nodes
                .iter()
                .filter_map(|(line, node)| Some((line.parse().ok()?, node)))
                .collect(),
        ),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::api::node_devices::Peer;

    #[test]
    fn every_plausible_form_of_the_reply_is_read() {
        let (up, down) = (
            json!({"status": "CONNECTED"}),
            json!({"status": "RECOVERING"}),
        );
        let other = json!({"status": "READY"});
        for nodes in [
            json!([{"connections": [up, down]}, other]),
            json!({"0": {"connections": {"0": up, "1": down}}, "1": other}),
        ] {
            let reply = format!(
                "Connectivity:\n{}\nwarning",
                json!({"status": "DEGRADED", "nodes": nodes})
            );
            assert_eq!(
                connections(&reply, 0),
                Some([(0, true), (1, false)].into()),
                "{reply}"
            );
        }
        assert_eq!(
            [
                connections("", 0),
                connections("{\"nodes\": 3}", 0),
                connections("{", 0)
            ],
            [None, None, None]
        );
    }

    #[test]
    fn a_node_whose_command_port_does_not_answer_says_nothing_of_the_links() {
        let node = |status, link| json!({"status": status, "connections": [{"status": link}, {"status": link}]});
        let reply = json!({"nodes": [node("READY", "CONNECTED"), node("UNAVAILABLE", "INVALID")]})
            .to_string();
        assert_eq!(connections(&reply, 0), Some([(0, true), (1, true)].into()));
        assert_eq!(connections(&reply, 1), None);
    }

    #[test]
    fn a_new_peer_has_longer_to_connect_than_a_known_one_to_come_back() {
        let peers = [0, 2]
            .map(|index| Peer {
                index,
                ip_address: [10, 0, 0, 1].into(),
            })
            .into();
        let (fabric, start, mut links) = (
            FabricSpec {
                peers,
                ..FabricSpec::default()
            },
            Instant::now(),
            Links::default(),
        );
        let steps = [
            (0, "NEVER_CONNECTED", 0),
            (16, "NEVER_CONNECTED", 0),
            (20, "NEVER_CONNECTED", 1),
            (24, "CONNECTED", 0),
            (28, "RECOVERING", 0),
            (32, "RECOVERING", 1),
        ];
        for (second, status, reported) in steps {
            let connections = json!({"1": {"status": "NEVER_CONNECTED"}, "2": {"status": status}});
            let reply = json!({"nodes": {"0": {"connections": connections}}}).to_string();
            assert_eq!(
                links.observe(&fabric, &reply, start + Duration::from_secs(second)),
                vec![2; reported],
                "{second}"
            );
        }
        assert_eq!(links.observe(&fabric, "timed out", start), [2]);
    }

    crate::fuzz::fuzz! {
        fn no_reply_accuses_a_node_that_is_no_peer(reply in [r#"{"nodes":{"0":{"connections":{"0":{"status":"CONNECTED"},"1":{"status":"DOWN"},"2":{"status":"DOWN"}}}}}"#]) {
            let peers = [0, 2].map(|index| Peer { index, ip_address: [10, 0, 0, 1].into() }).into();
            let (fabric, now, mut links) = (FabricSpec { peers, ..FabricSpec::default() }, Instant::now(), Links::default());
            links.observe(&fabric, &reply, now);
            assert!(links.observe(&fabric, &reply, now + timers::LINK_FIRST_CONTACT.get()).iter().all(|index| *index == 2));
        }
    }
}

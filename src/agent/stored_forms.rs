//! Every later version must read all that is in `fixtures/`, and lose nothing of it.

use std::path::{Path, PathBuf};

use clap::Parser;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::state::State;
use super::store::Store;
use crate::api::compute_domain::ComputeDomain;
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::queue::Queue;
use crate::api::sharing_policy::SharingPolicy;
use crate::api::workload::{self, Attempt};
use crate::keeper::protocol::{self, Reply, Request};
use crate::vendors::options::NodeOptions;

fn releases() -> Vec<PathBuf> {
    let all: Vec<_> = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!all.is_empty());
    all
}

fn values(path: &Path) -> Vec<Value> {
    let all: Vec<_> = serde_json::Deserializer::from_slice(&std::fs::read(path).unwrap())
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert!(!all.is_empty(), "{}", path.display());
    all
}

/// A later version may add fields.
fn assert_kept(old: &Value, new: &Value, at: &str) {
    match old {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, old)| assert_kept(old, &new[name], &format!("{at}.{name}")));
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(index, old)| assert_kept(old, &new[index], at)),
        // A quantity may be written as a number, and is read as its text.
        Value::Number(amount) if at.contains(".spec.quota") => {
            assert_eq!(&amount.to_string(), new, "{at}");
        }
        _ => assert_eq!(old, new, "{at}"),
    }
}

fn assert_read<T: Serialize + DeserializeOwned>(old: &Value) {
    let read: T = serde_json::from_value(old.clone()).unwrap();
    assert_kept(old, &serde_json::to_value(read).unwrap(), "");
}

#[test]
fn the_custom_resources_and_a_bound_pods_notes_are_read_whole() {
    for object in releases()
        .iter()
        .flat_map(|release| values(&release.join("objects.json")))
    {
        match object["kind"].as_str().unwrap() {
            "PodGroup" => assert_read::<PodGroup>(&object),
            "ComputeDomain" => assert_read::<ComputeDomain>(&object),
            "SharingPolicy" => assert_read::<SharingPolicy>(&object),
            "Queue" => assert_read::<Queue>(&object),
            "NodeDevices" => assert_read::<NodeDevices>(&object),
            _ => {
                let meta = serde_json::from_value(object["metadata"].clone()).unwrap();
                let attempt =
                    workload::annotation(&meta, crate::api::names::annotation::ATTEMPT).unwrap();
                assert_eq!(attempt.parse::<Attempt>().unwrap().to_string(), attempt);
                assert_eq!(workload::domain(&meta).key.name, object["derivedName"]);
            }
        }
    }
}

#[test]
fn the_agents_state_files_are_read_whole() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        node: NodeOptions,
    }
    for release in releases() {
        let (old, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let files: Vec<_> = std::fs::read_dir(release.join("agent"))
            .unwrap()
            .map(|file| Path::new("agent").join(file.unwrap().file_name()))
            .collect();
        std::fs::create_dir(old.path().join("agent")).unwrap();
        for file in &files {
            std::fs::copy(release.join(file), old.path().join(file)).unwrap();
        }
        // The boot is the fixture's own, so its faults stay.
        let random = old.path().join("sys/kernel/random");
        std::fs::create_dir_all(&random).unwrap();
        std::fs::write(random.join("boot_id"), "first").unwrap();
        let flags = Flags::parse_from(["", "--proc-root", old.path().to_str().unwrap()]);
        let state = State::load(&Store::new(old.path()), &flags.node);
        assert!(state.audit.losses.is_empty() && files.len() >= 5);
        state.save(&Store::new(new.path())).unwrap();
        for file in files {
            assert_kept(
                &values(&release.join(&file))[0]["data"],
                &values(&new.path().join(&file))[0]["data"],
                &file.display().to_string(),
            );
        }
    }
}

#[test]
fn the_keepers_messages_are_read_whole() {
    for release in releases() {
        for (file, read) in [
            ("keeper-requests.json", assert_read::<Request> as fn(&Value)),
            ("keeper-replies.json", assert_read::<Reply>),
        ] {
            for message in values(&release.join(file)) {
                assert_eq!(message["version"], protocol::VERSION);
                read(&message["body"]);
            }
        }
    }
}

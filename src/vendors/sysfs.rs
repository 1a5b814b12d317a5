use std::path::Path;

use crate::model::topology::Position;

pub fn read(path: &Path) -> Result<String, super::Symptom> {
    let text = std::fs::read_to_string(path);
    text.map(|text| text.trim().to_owned())
        .map_err(|error| super::Symptom::Failed(format!("cannot read {}: {error}", path.display())))
}

/// A folder that cannot be read has none.
pub fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// A PCI address as sysfs writes it. NVML writes upper case, with eight digits of domain.
pub fn pci_address(bus_id: &str) -> String {
    let address = bus_id.trim().to_ascii_lowercase();
    match address.split_once(':') {
        Some((domain, rest)) => format!("{:0>4}:{rest}", domain.trim_start_matches('0')),
        None => address,
    }
}

/// What cannot be read is left unknown: a device works without its topology.
pub fn position(sysfs: &Path, pci: String) -> Position {
    let device = sysfs.join("bus/pci/devices").join(&pci);
    let target = std::fs::read_link(&device).unwrap_or_default();
    let above = target
        .parent()
        .into_iter()
        .flat_map(Path::iter)
        .map(|part| part.to_string_lossy().into_owned());
    Position {
        bridges: above.skip_while(|part| !part.starts_with("pci")).collect(),
        numa: read(&device.join("numa_node"))
            .ok()
            .and_then(|text| text.parse().ok()),
        pci,
        ..Position::default()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn nvml_bus_ids_become_sysfs_addresses() {
        assert_eq!(super::pci_address("00000000:1B:00.0"), "0000:1b:00.0");
        assert_eq!(super::pci_address("00000019:01:00.0"), "0019:01:00.0");
        assert_eq!(super::pci_address("00010000:01:00.0"), "10000:01:00.0");
    }

    fn numa_of(bus: &str, text: &str) -> Option<u32> {
        let dir = tempfile::tempdir().unwrap();
        let device = dir.path().join("bus/pci/devices/0000:1b:00.0");
        std::fs::create_dir_all(&device).unwrap();
        std::fs::write(device.join("numa_node"), text).unwrap();
        super::position(dir.path(), super::pci_address(bus)).numa
    }

    #[test]
    fn a_numa_node_of_minus_one_is_unknown() {
        let nodes = ["1\n", "-1\n"].map(|text| numa_of("00000000:1B:00.0", text));
        assert_eq!(nodes, [Some(1), None]);
    }

    crate::fuzz::fuzz! {
        fn any_sysfs_text_gives_a_position(bus in ["00000000:1B:00.0"], numa in ["1\n", "-1\n"]) {
            assert!(numa_of(&bus, &numa).is_none_or(|node| numa.contains(&node.to_string())), "{numa:?}");
        }
    }
}

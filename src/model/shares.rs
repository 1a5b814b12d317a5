//! Which GPU a container's shares go on. The scheduler and the device plugin both ask here.

use std::cmp::Reverse;

use super::requests::{DeviceRequest, peak};
use crate::api::workload::{DeviceAssignment, whole_gpus};

/// The room left on one shared GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedDevice {
    pub gpu: String,
    pub resource: String,
    pub units: u64,
    /// It can still be taken whole.
    pub idle: bool,
    pub free_units: u64,
    pub free_containers: u64,
    pub max_per_container: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Misfit<'a> {
    /// More units than any GPU here gives to one container.
    OverLimit { resource: &'a str, limit: u64 },
    /// No single GPU has that many free.
    InPieces { resource: &'a str },
}

/// Chooses a GPU for each claim on a resource that `slots` offer, and takes the room. On an error the
/// slots may be partly taken.
pub fn place<'a>(
    claims: &'a [DeviceRequest],
    slots: &mut [SharedDevice],
) -> Result<DeviceAssignment, Misfit<'a>> {
    let mut note = DeviceAssignment::new();
    for group in groups(claims, slots) {
        let Some(first) = group.first() else { continue };
        let resource = first.resource.as_str();
        let largest = group.iter().map(|claim| claim.units).max().unwrap_or(0);
        let (units, containers) = (
            peak(group.iter().copied(), |claim| claim.units),
            peak(group.iter().copied(), |_| 1),
        );
        let limit = slots
            .iter()
            .filter(|slot| slot.resource == resource)
            .map(|slot| slot.max_per_container)
            .max()
            .unwrap_or(0);
        if largest > limit {
            return Err(Misfit::OverLimit { resource, limit });
        }
        // The tightest fit leaves the emptiest GPUs for the largest requests.
        let slot = slots
            .iter_mut()
            .filter(|slot| slot.resource == resource && slot.max_per_container >= largest)
            .filter(|slot| slot.free_units >= units && slot.free_containers >= containers)
            .min_by_key(|slot| (slot.idle, slot.free_units))
            .ok_or(Misfit::InPieces { resource })?;
        slot.idle = false;
        slot.free_units -= units;
        slot.free_containers -= containers;
        note.extend(
            group
                .iter()
                .map(|claim| (claim.container.clone(), slot.gpu.clone())),
        );
    }
    Ok(note)
}

/// The claims that must share a GPU, largest first. The kubelet hands an init container's units on to
/// the containers after it, so a pod that has one keeps all its shares of that resource together.
fn groups<'a>(claims: &'a [DeviceRequest], slots: &[SharedDevice]) -> Vec<Vec<&'a DeviceRequest>> {
    let mut groups: Vec<Vec<&DeviceRequest>> = Vec::new();
    for claim in claims
        .iter()
        .filter(|claim| slots.iter().any(|slot| slot.resource == claim.resource))
    {
        let together = claims
            .iter()
            .any(|other| other.init && other.resource == claim.resource);
        match groups
            .iter_mut()
            .find(|group| together && group.iter().all(|other| other.resource == claim.resource))
        {
            Some(group) => group.push(claim),
            None => groups.push(vec![claim]),
        }
    }
    groups.sort_by_key(|group| Reverse(peak(group.iter().copied(), |claim| claim.units)));
    groups
}

/// Takes the room of a pod whose GPUs are known.
pub fn take(claims: &[DeviceRequest], note: &DeviceAssignment, slots: &mut [SharedDevice]) {
    for slot in slots {
        if whole_gpus(note).any(|gpu| gpu == slot.gpu) {
            (slot.idle, slot.free_units) = (false, 0);
        }
        let here = || {
            claims.iter().filter(|c| {
                c.resource == slot.resource && note.get(&c.container) == Some(&slot.gpu)
            })
        };
        let (units, containers) = (peak(here(), |claim| claim.units), peak(here(), |_| 1));
        slot.idle &= units == 0;
        slot.free_units = slot.free_units.saturating_sub(units);
        slot.free_containers = slot.free_containers.saturating_sub(containers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(free: &[u64]) -> Vec<SharedDevice> {
        let slot = |(gpu, free_units): (usize, &u64)| SharedDevice {
            gpu: format!("g{gpu}"),
            resource: "r/s".into(),
            units: 8,
            idle: false,
            free_units: *free_units,
            free_containers: 48,
            max_per_container: 4,
        };
        free.iter().enumerate().map(slot).collect()
    }

    fn claim(container: &str, units: u64, init: bool) -> DeviceRequest {
        DeviceRequest {
            container: container.into(),
            resource: "r/s".into(),
            units,
            init,
        }
    }

    #[test]
    fn units_that_are_free_only_in_pieces_do_not_fit() {
        assert_eq!(
            place(&[claim("a", 3, false)], &mut slots(&[2, 2])),
            Err(Misfit::InPieces { resource: "r/s" })
        );
    }

    #[test]
    fn containers_take_the_tightest_gpus_largest_first() {
        let note = place(
            &[claim("a", 1, false), claim("b", 3, false)],
            &mut slots(&[4, 3, 1]),
        )
        .unwrap();
        assert_eq!((&*note["a"], &*note["b"]), ("g2", "g1"));
    }

    #[test]
    fn an_init_container_goes_where_the_whole_pod_fits() {
        let claims = [
            claim("init", 1, true),
            claim("a", 2, false),
            claim("b", 1, false),
        ];
        let mut placed = slots(&[1, 2, 4]);
        let note = place(&claims, &mut placed).unwrap();
        assert!(note.len() == 3 && note.values().all(|gpu| gpu == "g2"));
        let mut replayed = slots(&[1, 2, 4]);
        take(&claims, &note, &mut replayed);
        assert_eq!((placed[2].free_units, &placed), (1, &replayed));
    }

    #[test]
    fn the_caps_on_one_container_and_on_clients_are_kept() {
        assert_eq!(
            place(&[claim("a", 5, false)], &mut slots(&[8])),
            Err(Misfit::OverLimit {
                resource: "r/s",
                limit: 4
            })
        );
        let mut crowded = slots(&[8]);
        crowded[0].free_containers = 0;
        assert!(place(&[claim("a", 1, false)], &mut crowded).is_err());
    }
}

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

/// The resource of which a container asks for more than any GPU here gives to one, with that limit.
pub fn over_limit<'a>(
    requests: &'a [DeviceRequest],
    devices: &[SharedDevice],
) -> Option<(&'a str, u64)> {
    requests.iter().find_map(|request| {
        let offering = devices
            .iter()
            .filter(|device| device.resource == request.resource);
        let limit = offering.map(|device| device.max_per_container).max()?;
        (request.units > limit).then_some((request.resource.as_str(), limit))
    })
}

/// Chooses a GPU for each request on a resource that `devices` offer, and takes the room. On an error the
/// devices may be partly taken.
pub fn place<'a>(
    device_requests: &'a [DeviceRequest],
    shared_devices: &mut [SharedDevice],
) -> Result<DeviceAssignment, Misfit<'a>> {
    if let Some((resource, limit)) = over_limit(device_requests, shared_devices) {
        return Err(Misfit::OverLimit { resource, limit });
    }
    let mut assignment = DeviceAssignment::new();
    for group in groups(device_requests, shared_devices) {
        let Some(first) = group.first() else { continue };
        let resource = first.resource.as_str();
        let largest = group.iter().map(|request| request.units).max().unwrap_or(0);
        let (units, containers) = (
            peak(group.iter().copied(), |request| request.units),
            peak(group.iter().copied(), |_| 1),
        );
        // The tightest fit leaves the emptiest GPUs for the largest requests.
        let shared = shared_devices
            .iter_mut()
            .filter(|shared| shared.resource == resource && shared.max_per_container >= largest)
            .filter(|shared| shared.free_units >= units && shared.free_containers >= containers)
            .min_by_key(|shared| (shared.idle, shared.free_units))
            .ok_or(Misfit::InPieces { resource })?;
        shared.idle = false;
        shared.free_units -= units;
        shared.free_containers -= containers;
        assignment.extend(
            group
                .iter()
                .map(|request| (request.container.clone(), shared.gpu.clone())),
        );
    }
    Ok(assignment)
}

/// The requests that must share a GPU, largest first. The kubelet hands an init container's units on to
/// the containers after it, so a pod that has one keeps all its shares of that resource together.
fn groups<'a>(
    device_requests: &'a [DeviceRequest],
    shared_devices: &[SharedDevice],
) -> Vec<Vec<&'a DeviceRequest>> {
    let mut groups: Vec<Vec<&DeviceRequest>> = Vec::new();
    for request in device_requests.iter().filter(|request| {
        shared_devices
            .iter()
            .any(|shared| shared.resource == request.resource)
    }) {
        let together = device_requests
            .iter()
            .any(|other| other.init && other.resource == request.resource);
        match groups
            .iter_mut()
            .find(|group| together && group.iter().all(|other| other.resource == request.resource))
        {
            Some(group) => group.push(request),
            None => groups.push(vec![request]),
        }
    }
    groups.sort_by_key(|group| Reverse(peak(group.iter().copied(), |request| request.units)));
    groups
}

/// Takes the room of a pod whose GPUs are known.
pub fn take(
    device_requests: &[DeviceRequest],
    assignment: &DeviceAssignment,
    shared_devices: &mut [SharedDevice],
) {
    for shared in shared_devices {
        if whole_gpus(assignment).any(|gpu| gpu == shared.gpu) {
            (shared.idle, shared.free_units) = (false, 0);
        }
        let here = || {
            device_requests.iter().filter(|c| {
                c.resource == shared.resource && assignment.get(&c.container) == Some(&shared.gpu)
            })
        };
        let (units, containers) = (peak(here(), |request| request.units), peak(here(), |_| 1));
        shared.idle &= units == 0;
        shared.free_units = shared.free_units.saturating_sub(units);
        shared.free_containers = shared.free_containers.saturating_sub(containers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared_devices(free: &[u64]) -> Vec<SharedDevice> {
        let shared = |(gpu, free_units): (usize, &u64)| SharedDevice {
            gpu: format!("g{gpu}"),
            resource: "r/s".into(),
            units: 8,
            idle: false,
            free_units: *free_units,
            free_containers: 48,
            max_per_container: 4,
        };
        free.iter().enumerate().map(shared).collect()
    }

    fn request(container: &str, units: u64, init: bool) -> DeviceRequest {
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
            place(&[request("a", 3, false)], &mut shared_devices(&[2, 2])),
            Err(Misfit::InPieces { resource: "r/s" })
        );
    }

    #[test]
    fn containers_take_the_tightest_gpus_largest_first() {
        let assignment = place(
            &[request("a", 1, false), request("b", 3, false)],
            &mut shared_devices(&[4, 3, 1]),
        )
        .unwrap();
        assert_eq!((&*assignment["a"], &*assignment["b"]), ("g2", "g1"));
    }

    #[test]
    fn an_init_container_goes_where_the_whole_pod_fits() {
        let device_requests = [
            request("init", 1, true),
            request("a", 2, false),
            request("b", 1, false),
        ];
        let mut placed = shared_devices(&[1, 2, 4]);
        let assignment = place(&device_requests, &mut placed).unwrap();
        assert!(assignment.len() == 3 && assignment.values().all(|gpu| gpu == "g2"));
        let mut replayed = shared_devices(&[1, 2, 4]);
        take(&device_requests, &assignment, &mut replayed);
        assert_eq!((placed[2].free_units, &placed), (1, &replayed));
    }

    #[test]
    fn the_caps_on_one_container_and_on_clients_are_kept() {
        assert_eq!(
            place(&[request("a", 5, false)], &mut shared_devices(&[8])),
            Err(Misfit::OverLimit {
                resource: "r/s",
                limit: 4
            })
        );
        let mut crowded = shared_devices(&[8]);
        crowded[0].free_containers = 0;
        assert!(place(&[request("a", 1, false)], &mut crowded).is_err());
    }
}

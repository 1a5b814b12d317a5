//! Room that is kept for a gang that cannot use it yet. A pod with a reserved seat counts against its node as if it were there.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;

use super::gang::GangId;
use super::index::{Cache, Touched};
use super::pod::{Placed, PodEntry};
use crate::api::key::Key;
use crate::api::pod_group::{Reservation, ReservationReason};

const SHIELD: std::time::Duration = std::time::Duration::from_mins(2);

impl Cache {
    /// Replaces the gang's reservation. Only one gang at a time has one for having waited.
    pub fn reserve(
        &mut self,
        id: &GangId,
        reservation: Option<Reservation>,
        seats: &[(&Key, &Placed)],
    ) {
        let waited = reservation
            .as_ref()
            .is_some_and(|held| held.reason == ReservationReason::Waited);
        if let Some(other) = self.reserver.clone().filter(|other| waited && other != id) {
            self.reserve(&other, None, &[]);
        }
        if waited {
            self.reserver = Some(id.clone());
        } else if self.reserver.take_if(|own| own == id).is_some() {
            self.touch(Touched::NodeInfo);
        }
        let Some(gang) = self
            .gangs
            .get_mut(id)
            .filter(|gang| gang.reservation.is_some() || reservation.is_some())
        else {
            return;
        };
        gang.reservation = reservation;
        let seats: HashMap<_, _> = seats.iter().copied().collect();
        for key in gang.members.clone() {
            let reserved = seats.get(&key).map(|&seat| seat.clone());
            if let Some(pod) = self.pods.get(&key).filter(|pod| pod.reserved != reserved) {
                self.set_pod(
                    &key,
                    Some(PodEntry {
                        reserved,
                        ..pod.clone()
                    }),
                );
            }
        }
    }

    pub fn back_off(&mut self, id: &GangId, until: Timestamp) {
        self.reserve(id, None, &[]);
        if let Some(gang) = self.gangs.get_mut(id) {
            gang.calm_until = Some(until);
        }
    }

    /// Takes back the seats whose Bindings failed. If other members are bound, the seats are kept for the next try.
    pub fn unassume(&mut self, id: &GangId, until: Timestamp) {
        let census = self.census(id);
        let begun = census.half_started.is_some()
            && census.live.iter().any(|(_, pod)| pod.bound().is_some());
        let failed = census.live.iter().filter_map(|(key, pod)| {
            Some((
                (*key).clone(),
                pod.uid.clone(),
                pod.placed.clone().filter(|seat| seat.assumed)?,
            ))
        });
        let failed: Vec<_> = failed.collect();
        for (key, uid, _) in &failed {
            self.place(key, uid, None);
        }
        let seats: Vec<_> = failed
            .iter()
            .filter(|_| begun)
            .map(|(key, _, seat)| (key, seat))
            .collect();
        let nodes = seats.iter().map(|(_, seat)| &seat.node);
        self.reserve(
            id,
            (!seats.is_empty())
                .then(|| Reservation::new(ReservationReason::Starting, nodes, until)),
            &seats,
        );
    }

    pub fn shield(&mut self, uid: &str, now: Timestamp) {
        self.shielded.retain(|_, until| *until > now);
        self.shielded.extend(
            now.checked_add(SHIELD)
                .ok()
                .map(|until| (uid.into(), until)),
        );
    }

    /// Records an eviction that the watch has not shown yet.
    pub fn note_evicted(&mut self, key: &Key, uid: &str) {
        if let Some(pod) = self
            .pods
            .get(key)
            .filter(|pod| pod.uid == uid && !pod.terminating)
        {
            self.set_pod(
                key,
                Some(PodEntry {
                    terminating: true,
                    ..pod.clone()
                }),
            );
        }
    }
}

//! How a rule wants a GPU cut, and the steps from the instances that it has to those that it needs.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{MigGpu, Room, place};
use crate::api::mig::{Profile, Slot};
use crate::api::names::resource;
use crate::api::sharing_policy::SharingRule;
use crate::model::list_of;

/// The agent stores it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigConfig {
    pub layout: Layout,
    /// The instances are offered as `nvidia.com/gpu`.
    pub single: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Layout {
    #[default]
    AsFound,
    /// How many instances there are of each profile, by its name.
    Fixed(BTreeMap<String, u32>),
    OnDemand,
}

impl MigConfig {
    pub fn of(rule: &SharingRule) -> Result<Self, String> {
        let mig = rule.mig.clone().unwrap_or_default();
        let layout = match mig.profiles {
            _ if mig.on_demand == Some(true) => Layout::OnDemand,
            Some(mut counts) => {
                counts.retain(|_, number| *number > 0);
                Layout::Fixed(counts)
            }
            None => Layout::AsFound,
        };
        let single = rule.resource_name.is_some();
        let has_claims = rule.offers_to_claims();
        let mistake = match &layout {
            Layout::Fixed(counts) if counts.is_empty() => "the layout has no instance",
            Layout::Fixed(counts) if single && counts.len() > 1 => {
                "instances that are offered as nvidia.com/gpu must all have one profile"
            }
            Layout::OnDemand if single => {
                "instances that are cut on demand are named by their profile: remove resourceName"
            }
            _ if single && has_claims => {
                "instances that are offered to claims are named by their profile: remove resourceName"
            }
            _ => return Ok(Self { layout, single }),
        };
        Err(mistake.into())
    }

    pub fn resource<'a>(&self, profile: &'a Profile) -> &'a str {
        if self.single {
            resource::GPU
        } else {
            &profile.resource
        }
    }
}

/// The places of a fixed layout, or why the GPU cannot have it. A name may have `.me` for `+me`, as its resource does.
pub fn lay_out(profiles: &[Profile], counts: &BTreeMap<String, u32>) -> Result<Vec<Slot>, String> {
    let room = Room::new(profiles, |_| true);
    let mut wanted = Vec::new();
    for (name, &number) in counts {
        let own = resource::of_profile(name);
        let Some(profile) = profiles.iter().find(|profile| profile.resource == own) else {
            let names = profiles.iter().map(|profile| &profile.name).join(", ");
            return Err(format!("it has no profile \"{name:.40}\"; it has {names}"));
        };
        if number > profile.count() {
            let most = profile.count();
            return Err(format!(
                "it can have at most {most} of {name}, not {number}"
            ));
        }
        wanted.push((profile.resource.as_str(), u64::from(number)));
    }
    let id = String::new();
    let picks = place(&wanted, &mut [MigGpu { id, room }]).ok_or_else(|| {
        let each = counts.iter().map(|(name, own)| format!("{own} of {name}"));
        format!("{} do not fit on it together", list_of(each))
    })?;
    Ok(picks.into_iter().map(|(.., slot)| slot).sorted().collect())
}

/// Whether two sets of instances differ at most in their places.
pub fn are_alike(a: &[Slot], b: &[Slot]) -> bool {
    let [a, b] = [a, b].map(|slots| slots.iter().map(|slot| slot.profile).sorted());
    a.eq(b)
}

/// The instances that must go before the `needed` one can be cut.
pub fn in_the_way(profiles: &[Profile], present: &[Slot], needed: Slot) -> Vec<Slot> {
    let mut room = Room::new(profiles, |_| true);
    room.take(needed);
    let mut obstacles = Vec::new();
    for &slot in present {
        if !room.try_take(slot) {
            obstacles.push(slot);
        }
    }
    obstacles
}

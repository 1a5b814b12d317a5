//! The scheduler's settings. Its fixed times are in `crate::timers`.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::api::pod_group::PodGroupSpec;
use crate::api::recovery::OnDeviceFault;
use crate::timers;

pub const GANG_LIMIT: usize = 20_000;

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub struct Settings {
    /// The cap on a gang's scheduleTimeoutSeconds.
    #[arg(long, env = "OARLOCK_MAX_SCHEDULE_TIMEOUT_SECONDS", default_value_t = Settings::default().max_schedule_timeout_seconds, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_schedule_timeout_seconds: u32,
    /// How long smaller gangs may pass a blocked one before it reserves nodes.
    #[arg(long, env = "OARLOCK_RESERVE_AFTER_SECONDS", default_value_t = Settings::default().reserve_after_seconds)]
    pub reserve_after_seconds: u32,
    /// How long a gang may keep room that it cannot use yet.
    #[arg(long, env = "OARLOCK_RESERVE_FOR_SECONDS", default_value_t = Settings::default().reserve_for_seconds, value_parser = clap::value_parser!(u32).range(1..))]
    pub reserve_for_seconds: u32,
    /// Evict pods to make room for a gang: those of lower priority, and those that other queues have borrowed.
    #[arg(long, env = "OARLOCK_PREEMPTION", default_value_t = Settings::default().preemption, action = clap::ArgAction::Set)]
    pub preemption: bool,
    /// Move running gangs, when all of them fit elsewhere, to make room for one that is blocked.
    #[arg(long, env = "OARLOCK_CONSOLIDATION", default_value_t = Settings::default().consolidation, action = clap::ArgAction::Set)]
    pub consolidation: bool,
    /// After how long a queue's past borrowing counts half against it. With 0, only what it borrows now counts.
    #[arg(long, env = "OARLOCK_USAGE_HALF_LIFE_SECONDS", default_value_t = Settings::default().usage_half_life_seconds)]
    pub usage_half_life_seconds: u32,
    /// What follows a lasting fault, for gangs that do not say and whose pods have a controller.
    #[arg(long, env = "OARLOCK_ON_DEVICE_FAULT", value_enum, default_value_t = Settings::default().on_device_fault)]
    pub on_device_fault: OnDeviceFault,
    /// How long a fault that may pass must last before a gang recovers from it.
    #[arg(long, env = "OARLOCK_FAULT_GRACE_SECONDS", default_value_t = Settings::default().fault_grace_seconds)]
    pub fault_grace_seconds: u32,
    /// How much of the fleet's devices the recovering gangs may have been evicted from. One gang may always recover.
    #[arg(long, env = "OARLOCK_MAX_RECOVERING_PERCENT", default_value_t = Settings::default().max_recovering_percent, value_parser = clap::value_parser!(u8).range(0..=100))]
    pub max_recovering_percent: u8,
    /// How many Bindings may be on their way at once.
    #[arg(long, env = "OARLOCK_BIND_CONCURRENCY", default_value_t = Settings::default().bind_concurrency, value_parser = clap::value_parser!(u16).range(1..))]
    pub bind_concurrency: u16,
    /// A gang that lacks room gets a ProvisioningRequest.
    #[arg(skip)]
    pub asks_for_room: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_schedule_timeout_seconds: 600,
            reserve_after_seconds: 300,
            reserve_for_seconds: 1800,
            preemption: true,
            consolidation: false,
            usage_half_life_seconds: 86_400,
            on_device_fault: OnDeviceFault::Report,
            fault_grace_seconds: 60,
            max_recovering_percent: 10,
            bind_concurrency: 256,
            asks_for_room: false,
        }
    }
}

impl Settings {
    /// The limit on one attempt.
    pub fn timeout(&self, spec: Option<&PodGroupSpec>) -> Duration {
        let own = spec
            .and_then(|spec| spec.schedule_timeout_seconds)
            .filter(|seconds| *seconds > 0);
        own.map_or(timers::SCHEDULE_TIMEOUT.get(), seconds)
            .min(seconds(self.max_schedule_timeout_seconds))
    }

    pub fn reserve_after(&self) -> Duration {
        seconds(self.reserve_after_seconds)
    }

    pub fn usage_half_life(&self) -> Duration {
        seconds(self.usage_half_life_seconds)
    }

    pub fn fault_grace(&self) -> Duration {
        seconds(self.fault_grace_seconds)
    }

    /// In devices, of a fleet that has so many.
    pub fn most_recovering(&self, fleet: u64) -> u64 {
        fleet.saturating_mul(self.max_recovering_percent.into()) / 100
    }

    pub fn reserve_for(&self) -> Duration {
        seconds(self.reserve_for_seconds)
    }
}

fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

/// Times come from users' objects, and can lie at the end of the calendar.
pub fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

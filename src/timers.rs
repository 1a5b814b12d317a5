//! Every fixed time that the product waits. Those that users can set are flags.
//!
//! The cluster tests divide the shrinkable ones, with the hidden `--timer-divisor`. Only patience and polling may be
//! shrinkable: never a deadline that a loaded machine needs, nor a time that another program dictates.

use std::num::NonZeroU32;
use std::sync::OnceLock;
use std::time::Duration;

use backon::ExponentialBuilder;

// Calls to the API server, and the controllers.

pub const CALL_DEADLINE: Timer = Timer::seconds(15);
pub const RESIGN_DEADLINE: Timer = Timer::seconds(2);
pub const RECONCILE_RETRY: Timer = Timer::seconds(3).shrinkable();
/// How often the nodes of pending keepers are looked at again. That reads only the cache.
pub const KEEPER_UPGRADE_POLL: Timer = Timer::seconds(2).shrinkable();
/// How long a deleted NodeDevices waits for its agent.
pub const RELEASE_PATIENCE: Timer = Timer::minutes(1);
/// How long a leaving member keeps its index when its agent does not answer.
pub const MEMBER_STOP_PATIENCE: Timer = Timer::minutes(1);
/// And when its last word was that a container with no pod still holds a channel.
pub const MEMBER_HELD_PATIENCE: Timer = Timer::minutes(10);
/// Each join rewrites its clique's NodeDevices, so nodes wait this long for pods that have no node yet.
pub const JOIN_WINDOW: Timer = Timer::millis(500);
/// And this long for Bindings that Oarlock has on their way.
pub const BIND_WINDOW: Timer = Timer::seconds(5);
/// A status is as large as its domain, so mere progress is written after this long for each member. That keeps the
/// bytes in proportion to the nodes.
pub const PROGRESS_WINDOW: Timer = Timer::millis(25);
/// A domain is often created a moment after its pods, so they are not told at once that it is missing.
pub const DOMAIN_EVENT_SETTLE: Timer = Timer::seconds(1).shrinkable();

// The scheduler.

/// The limit on one attempt to start a gang, unless it sets its own.
pub const SCHEDULE_TIMEOUT: Timer = Timer::minutes(2);
/// How far the operator's clock may be behind the API server's.
pub const CLOCK_SKEW: Timer = Timer::seconds(30);
/// How long after its grace period a terminating pod is still expected to go.
pub const STUCK_AFTER: Timer = Timer::seconds(30).shrinkable();
/// How long a status that shows a departed pod on an on-demand GPU may still be on its way.
pub const DEPARTURE_LAG: Timer = Timer::seconds(10);
/// After a write that failed. Jitter adds up to as much again.
pub const FIRST_BACKOFF: Timer = Timer::millis(250);
pub const LONGEST_BACKOFF: Timer = Timer::seconds(5).shrinkable();
/// How long the room of a failed Binding is kept for the next try, which comes well before that.
pub const STARTING_RESERVATION: Timer = Timer::seconds(20);
/// How long a gang waits for the binding conditions of its devices, as kube-scheduler does.
pub const DEVICE_BINDING: Timer = Timer::minutes(10);
/// The CPU time that the selectors of one request may take.
pub const SELECTOR_BUDGET: Timer = Timer::seconds(1);
pub const SELECTOR_BUDGET_FOR_EACH_DEVICE: Timer = Timer::millis(1);
/// How long a new leader waits for the verdicts of selectors.
pub const FIRST_VERDICTS: Timer = Timer::seconds(5);
/// The least time between two of `top`'s tables, and how often it asks whether an operator leads.
pub const TOP_REFRESH: Timer = Timer::seconds(1).shrinkable();
pub const TOP_LEADER_POLL: Timer = Timer::seconds(5).shrinkable();
/// How long the command line spends on selectors.
pub const OFFLINE_SELECTORS: Timer = Timer::seconds(10);
/// Between the tries of one Binding or eviction, when the API server is busy or does not answer.
pub const FIRST_CALL_RETRY: Timer = Timer::millis(100);
pub const LONGEST_CALL_RETRY: Timer = Timer::seconds(2);
/// How long a gang leaves others alone after another scheduler took the room that it had made.
pub const PREEMPTION_BACKOFF: Timer = Timer::seconds(30);
/// And after its own Bindings were refused there.
pub const FUTILE_PREEMPTION_BACKOFF: Timer = Timer::minutes(30);
/// The least time before a gang that found no room to reserve looks again.
pub const RESERVE_RETRY: Timer = Timer::seconds(10);
/// How long a pod whose eviction was refused is not chosen as a victim again.
pub const EVICTION_BACKOFF: Timer = Timer::minutes(2);
/// How long a rollback waits for its gang's status to record it.
pub const STORE_PATIENCE: Timer = Timer::seconds(5);
/// How often the status of a gang is written while its Bindings go out.
pub const START_PROGRESS: Timer = Timer::seconds(1);
/// Most reasons to wait last only until the gang's next pod is created, and are not worth a write to its pods.
pub const REPORT_SETTLE: Timer = Timer::millis(500).shrinkable();
/// Between two waiting gangs whose messages are brought up to date: for each node of the cluster, and at least.
pub const REVIEW_FOR_EACH_NODE: Timer = Timer::millis(2);
pub const REVIEW_INTERVAL: Timer = Timer::millis(100);
/// Between two gangs behind a backlog of Bindings that are told whether they would fit.
pub const PREVIEW_INTERVAL: Timer = Timer::millis(20);
/// After a change of the queues' use, until the waiting gangs are held against it. Changes that come together share one look.
pub const CLAIMS_REVIEW: Timer = Timer::millis(250);
/// And until the Queues' statuses and the expected starts follow it.
pub const QUEUE_REPORT: Timer = Timer::seconds(1).shrinkable();
/// How long a gang waits for room to come free by itself before it evicts, if some pod has ended within `TURNOVER`.
pub const RECLAIM_PATIENCE: Timer = Timer::seconds(30).shrinkable();
pub const TURNOVER: Timer = Timer::seconds(300);
/// How long a gang waits for a queue whose pods are ending to come down to its fair share, before it evicts from it.
pub const FAIR_SHARE_PATIENCE: Timer = Timer::seconds(3 * 3600);
/// The least time between two moves of a reservation to better room.
pub const RESERVATION_MOVE: Timer = Timer::seconds(10);
/// From one recovery of a gang until its next. It doubles with each.
pub const FIRST_RECOVERY_WAIT: Timer = Timer::seconds(20).shrinkable();
pub const LONGEST_RECOVERY_WAIT: Timer = Timer::minutes(10);
/// How often a recovery that is held up is tried again, and a gang that has no pods looks for their owner.
pub const RECOVERY_RETRY: Timer = Timer::seconds(5).shrinkable();
/// A recovery that has taken this long no longer holds back those for which there is room.
pub const RECOVERY_STALL: Timer = Timer::minutes(2);
/// How long an evicted pod's replacement may take to be made. A Job backs off for six minutes at most.
pub const REPLACEMENT_PATIENCE: Timer = Timer::minutes(10);
/// How long after its newest pod a gang of several owners waits for another owner. A pod's time has whole seconds.
pub const OWNERS_SETTLE: Timer = Timer::seconds(2);
/// How often the ProvisioningRequests are held against the waiting gangs. That reads only the cache.
pub const PROVISIONING_POLL: Timer = Timer::seconds(2).shrinkable();
/// How long a ProvisioningRequest that has failed stands, or one that was refused waits, before it is made again.
pub const PROVISIONING_RETRY: Timer = Timer::minutes(1).shrinkable();
/// And one whose room the gang could not use. The next would likely book the same.
pub const UNUSED_BOOKING_RETRY: Timer = Timer::minutes(30);
pub const OPTIONAL_KIND_POLL: Timer = Timer::seconds(5).shrinkable();

// The agent and the API server.

/// Two of these and `LEAVE_DEADLINE` stay within a pod's 30 s of grace.
pub const AGENT_STOP_STEP: Timer = Timer::seconds(3);
pub const LEAVE_DEADLINE: Timer = Timer::seconds(20);
/// Changes that come this close together share one write.
pub const STATUS_COALESCE: Timer = Timer::millis(100);
/// A node that joins a domain says so once, when its daemon is up, if that takes no longer than this.
pub const JOIN_PATIENCE: Timer = Timer::seconds(2);
pub const STATUS_RETRY: Timer = Timer::seconds(2).shrinkable();
/// How long a new node waits for its rules before it offers every GPU whole.
pub const OPERATOR_PATIENCE: Timer = Timer::seconds(5);
/// The kubelet takes about 10 s to put a change on the Node.
pub const AUDIT_LAG: Timer = Timer::seconds(15).shrinkable();
pub const AUDIT_RECHECK: Timer = Timer::seconds(3).shrinkable();

// The agent and the kubelet.

pub const REGISTRATION_DEADLINE: Timer = Timer::seconds(10);
pub const REGISTRATION_RETRY: Timer = Timer::millis(200);
pub const SOCKET_POLL: Timer = Timer::millis(500);
/// The first list waits this long for the sources that would otherwise make it wrong for a moment.
pub const WARM_UP: Timer = Timer::seconds(5);
pub const RIVAL_POLL: Timer = Timer::seconds(1);
/// A rival's socket is gone for a moment whenever it or the kubelet restarts.
pub const RIVAL_LINGER: Timer = Timer::seconds(5);
pub const POD_RESOURCES_DEADLINE: Timer = Timer::seconds(2);
pub const LEDGER_POLL_AT_REST: Timer = Timer::seconds(10).shrinkable();
pub const LEDGER_POLL_UNSETTLED: Timer = Timer::millis(500);
/// The kubelet limits its rate of answers, and admissions need them more.
pub const POD_RESOURCES_SPACING: Timer = Timer::millis(50);
/// The kubelet admits no other pod while it waits for an answer.
pub const IDENTIFY_DEADLINE: Timer = Timer::seconds(2);
/// While the kubelet lists a pod that the watch has not brought yet.
pub const POD_WATCH_PATIENCE: Timer = Timer::seconds(8);
pub const IDENTIFY_RETRY: Timer = Timer::millis(25);

// The agent as a DRA driver.

/// The kubelet gives a claim's preparation 45 s, and after a failure waits more than a minute before it tries again.
pub const PREPARE_DEADLINE: Timer = Timer::seconds(40);
/// How long of that a GPU's last holder may take to let go of it.
pub const PREPARE_PATIENCE: Timer = Timer::seconds(15).shrinkable();
/// A claim that no pod has had for this long is unprepared without the kubelet's word. After a forced deletion its
/// containers may go on for their grace period.
pub const ABANDONED_CLAIM: Timer = Timer::minutes(10).shrinkable();
/// How often a cluster that does not serve ResourceSlices is asked again.
pub const SLICE_PROBE: Timer = Timer::seconds(30).shrinkable();

// Devices.

pub const DEVICE_SCAN: Timer = Timer::seconds(2).shrinkable();
pub const DEVICE_CHECK: Timer = Timer::millis(500);
/// MIG mode, links and the clique can change under a running driver.
pub const DEVICE_DESCRIBE: Timer = Timer::seconds(30).shrinkable();
/// How often the instances of a GPU in MIG mode are read again.
pub const MIG_SURVEY: Timer = Timer::seconds(10).shrinkable();
/// For one step of MIG. Under load, a walk of a GPU's instances has been measured at 10 s.
pub const MIG_CALLS: Timer = Timer::minutes(3);
/// How long a GPU's description may take to show its new mode.
pub const MIG_DESCRIPTION: Timer = Timer::seconds(30);
/// How long an AMD GPU may be out of the driver's list before it counts as vanished.
pub const AMD_ABSENCE: Timer = Timer::seconds(30).shrinkable();
pub const DEVICE_MEASURE: Timer = Timer::seconds(5).shrinkable();
/// The faults of a device that are counted to tell that it keeps failing.
pub const FLAP_WINDOW: Timer = Timer::minutes(60);
/// The status may delay a pause this long. The GPU Operator does not wait before it unloads the driver.
pub const PAUSE_NOTICE: Timer = Timer::millis(500);
pub const PAUSE_POLL: Timer = Timer::millis(250);
pub const DRIVER_HANG_POLL: Timer = Timer::millis(500);
pub const RUNTIME_DEADLINE: Timer = Timer::seconds(5);
pub const INJECTION_RECHECK: Timer = Timer::seconds(10).shrinkable();
pub const INJECTION_RETRY: Timer = Timer::seconds(2).shrinkable();

// Sharing.

/// How often the keeper is asked whether the daemon is the same process.
pub const MPS_POLL: Timer = Timer::millis(500);
/// How often the daemon itself is asked. Each time it logs several lines.
pub const MPS_PROBE: Timer = Timer::seconds(10).shrinkable();
/// How long a running daemon may fail its probes before it is restarted. It doubles with each restart.
pub const MPS_PATIENCE: Timer = Timer::seconds(15).shrinkable();
pub const FIRST_SHARING_RETRY: Timer = Timer::seconds(2).shrinkable();
pub const LONGEST_SHARING_RETRY: Timer = Timer::minutes(5).shrinkable();
/// The kubelet gives PreStartContainer 30 s.
pub const SHARE_ADMIT_DEADLINE: Timer = Timer::seconds(20);
pub const MPS_START_DEADLINE: Timer = Timer::seconds(5);
pub const MPS_START_POLL: Timer = Timer::millis(50);

// NVLink domains on the node.

pub const IMEX_START_POLL: Timer = Timer::millis(100);
pub const IMEX_POLL: Timer = Timer::millis(500);
/// The kubelet gives PreStartContainer 30 s, and then tries again.
pub const CHANNEL_ADMIT_DEADLINE: Timer = Timer::seconds(20);
pub const IMEX_PROBE: Timer = Timer::seconds(10).shrinkable();
/// A daemon that has been silent this long is failing, and no longer just starting.
pub const IMEX_START_DEADLINE: Timer = Timer::seconds(20);
/// The daemon drops a SIGUSR1 that comes within 5 s of the last.
pub const IMEX_RELOAD_SPACING: Timer = Timer::millis(5500);
pub const IMEX_PORT_DEADLINE: Timer = Timer::seconds(1);
pub const LINK_POLL: Timer = Timer::seconds(4).shrinkable();
/// A link that was up is reported after it has been down this long.
pub const LINK_BLIP: Timer = Timer::seconds(3);
/// A new peer needs its daemon's start, and perhaps two reloads here.
pub const LINK_FIRST_CONTACT: Timer = Timer::seconds(20);

// The keeper.

pub const KEEPER_REQUEST_DEADLINE: Timer = Timer::seconds(5);
pub const KEEPER_ACCEPT_RETRY: Timer = Timer::seconds(1);
/// Beyond a call's own time: enough to stop a daemon that resists.
pub const KEEPER_REPLY_DEADLINE: Timer = Timer::seconds(20);
pub const FIRST_DAEMON_RESTART: Timer = Timer::millis(500);
pub const LONGEST_DAEMON_RESTART: Timer = Timer::seconds(30);
pub const DAEMON_LOG_DEADLINE: Timer = Timer::millis(500);
pub const DAEMON_STOP_GRACE: Timer = Timer::seconds(5);
pub const DAEMON_SETUP_DEADLINE: Timer = Timer::seconds(10);
pub const DAEMON_SETUP_POLL: Timer = Timer::millis(20);

// The command line.

pub const PAUSE_DEADLINE: Timer = Timer::minutes(1);
pub const DRAIN_POLL: Timer = Timer::seconds(2).shrinkable();
pub const DOCTOR_POLL: Timer = Timer::millis(200);
/// A pod that starts or ends is a difference for a moment.
pub const AUDIT_SECOND_LOOK: Timer = Timer::seconds(2);
pub const AUDIT_FIX_POLL: Timer = Timer::millis(500);
/// An agent that can hear answers well within this.
pub const UNINSTALL_AGENT_DEADLINE: Timer = Timer::seconds(15);
pub const UNINSTALL_POLL: Timer = Timer::millis(300);
pub const UNINSTALL_CONFLICT_DEADLINE: Timer = Timer::seconds(10);

static DIVISOR: OnceLock<NonZeroU32> = OnceLock::new();

/// Divides every shrinkable timer of this process. Only the first call counts.
pub fn shrink_by(divisor: NonZeroU32) {
    _ = DIVISOR.set(divisor);
}

/// A back-off that doubles from `first` to `longest`, and never ends.
pub fn doubling(first: Timer, longest: Timer) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(first.get())
        .with_max_delay(longest.get())
        .without_max_times()
}

#[derive(Clone, Copy, Debug)]
pub struct Timer {
    full: Duration,
    shrinkable: bool,
}

impl Timer {
    pub const fn millis(millis: u64) -> Self {
        Self {
            full: Duration::from_millis(millis),
            shrinkable: false,
        }
    }

    pub const fn seconds(seconds: u64) -> Self {
        Self::millis(seconds * 1000)
    }

    pub const fn minutes(minutes: u64) -> Self {
        Self::seconds(minutes * 60)
    }

    pub const fn shrinkable(self) -> Self {
        Self {
            shrinkable: true,
            ..self
        }
    }

    pub fn get(self) -> Duration {
        self.divided(DIVISOR.get().copied())
    }

    fn divided(self, divisor: Option<NonZeroU32>) -> Duration {
        match divisor {
            Some(divisor) if self.shrinkable => self.full / divisor.get(),
            _ => self.full,
        }
    }
}

#[cfg(test)]
mod tests {
    use backon::BackoffBuilder;

    use super::*;

    #[test]
    fn only_a_shrinkable_timer_shrinks_and_only_when_asked() {
        let (deadline, poll) = (Timer::seconds(6), Timer::seconds(6).shrinkable());
        assert_eq!(deadline.divided(NonZeroU32::new(3)).as_secs(), 6);
        assert_eq!(poll.divided(NonZeroU32::new(3)).as_secs(), 2);
        assert_eq!(poll.get().as_secs(), 6);
    }

    #[test]
    fn a_back_off_doubles_up_to_its_limit_and_stays_there() {
        let delays = doubling(Timer::seconds(2), Timer::seconds(9)).build();
        let seconds: Vec<_> = delays.take(100).map(|delay| delay.as_secs()).collect();
        assert_eq!(seconds[..4], [2, 4, 8, 9]);
        assert_eq!(seconds[99], 9);
    }
}

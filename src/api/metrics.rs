//! Every metric, without its prefix. The reference page is generated from these.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Clone, Copy, Debug)]
pub struct Metric {
    pub name: &'static str,
    pub kind: Kind,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

macro_rules! metrics {
    ($all:ident: $($constant:ident = $kind:ident $name:ident [$($label:ident),*] $help:literal;)*) => {
        $(pub const $constant: Metric =
            Metric { name: stringify!($name), kind: Kind::$kind, labels: &[$(stringify!($label)),*], help: $help };)*
        #[cfg(test)]
        pub const $all: &[Metric] = &[$($constant),*];
    };
}

metrics! { OPERATOR:
    LEADER = Gauge leader [] "1 on the replica that leads";
    WAITING_GANGS = Gauge waiting_gangs [] "Gangs with members that wait for a node";
    WAITING_PODS = Gauge waiting_pods [] "The members that wait";
    QUEUE_WAIT = Histogram queue_wait_seconds [] "From the creation of a gang's oldest waiting pod until its members are given nodes";
    PLAN_DURATION = Histogram plan_duration_seconds [] "One decision about one gang";
    BIND_DURATION = Histogram bind_duration_seconds [] "From a gang's plan until its last Binding is accepted";
    BINDINGS = Counter bindings [result] "Bindings posted, by result: ok or error";
    PREEMPTIONS = Counter preemptions [] "Times that a gang evicted pods to make room";
    EVICTIONS = Counter evictions [reason] "Pods evicted, by reason: preemption, reclaim, backfill, consolidation, rollback or recovery";
    FAULTY_GANGS = Gauge faulty_gangs [] "Gangs that have a member with a failed device, a lost node or a broken fabric";
    RECOVERING_GANGS = Gauge recovering_gangs [] "Gangs that had members evicted for a fault, and are not whole again";
    GANG_IDLE_DEVICES = Gauge gang_idle_devices [gang_namespace, gang] "The devices of a gang whose Idle condition is true";
    QUEUE_USED = Gauge queue_used [queue, resource, nodes] "What the queue and those below it use, for each quota entry and for all GPUs. The implicit queue has an empty name";
    QUEUE_GUARANTEED = Gauge queue_guaranteed [queue, resource, nodes] "The entry's guarantee, if it has one";
    QUEUE_LIMIT = Gauge queue_limit [queue, resource, nodes] "The entry's limit, if it has one";
    QUEUE_BORROWED = Gauge queue_borrowed [queue, resource, nodes] "The part of the use that is above the guarantee";
    QUEUE_WAITING = Gauge queue_waiting [queue, resource, nodes] "What the queue's waiting pods ask for";
    QUEUE_WAITING_GANGS = Gauge queue_waiting_gangs [queue] "The gangs that wait in the queue";
    QUEUE_UNSERVED_GANGS = Gauge queue_unserved_gangs [queue] "Those of them that are within a guarantee";
    QUEUE_OLDEST_WAIT = Gauge queue_oldest_wait_seconds [queue] "Since the oldest of them joined the queue, or 0";
    QUEUE_GPU_SECONDS = Counter queue_gpu_seconds [queue] "The GPU time of the queue's bound pods";
    QUEUE_READY = Gauge queue_ready [queue] "1 while its Ready condition is true";
    RECONCILES = Counter reconciles [kind, result] "Reconciles, by result: ok, stale or error";
    DOMAIN_FORMATION = Histogram domain_formation_seconds [] "From a domain's first bound pod until it is first Ready";
    DEGRADED_DOMAINS = Gauge degraded_domains [] "Domains whose Degraded condition is true";
    PENDING_KEEPERS = Gauge pending_keepers [] "Keepers whose upgrade waits for their node's daemons to be idle";
}

metrics! { AGENT:
    DEVICE_HEALTHY = Gauge device_healthy [device, vendor, reason] "1 for a healthy device; 0, with the reason, for an unhealthy one";
    DEVICE_UNITS = Gauge device_units [device, resource] "How many units the device has";
    DEVICE_UNITS_USED = Gauge device_units_used [device, resource] "How many of them containers hold";
    DEVICE_UTILIZATION = Gauge device_utilization_ratio [device] "How busy the device is, from 0 to 1, as its driver says";
    DEVICE_MEMORY_USED = Gauge device_memory_used_bytes [device] "Memory in use, as the driver says";
    DEVICE_MEMORY_TOTAL = Gauge device_memory_total_bytes [device] "The device's memory";
    DEVICE_TEMPERATURE = Gauge device_temperature_celsius [device] "The GPU's temperature";
    DEVICE_POWER = Gauge device_power_watts [device] "The power that the GPU draws";
    DEVICE_THROTTLED = Gauge device_throttled [device, cause] "1 while the GPU's clocks are held down, by cause: power_cap, power_brake, thermal or hardware";
    DEVICE_ECC_ERRORS = Counter device_ecc_errors [device, kind] "Memory errors since the driver was loaded, by kind: corrected or uncorrected";
    DEVICE_NVLINK_ERRORS = Counter device_nvlink_errors [device, kind] "Errors on all the GPU's NVLinks, by kind: replay, recovery or crc";
    DEVICE_HOLDER = Gauge device_holder_units [device, resource, holder_namespace, holder_pod, holder_container] "The units of the device that a container holds";
    DAEMON_RESTARTS = Counter daemon_restarts [daemon, device] "Restarts of a daemon after it ended or hung: mps, with its GPU, or imex";
    NODE_CONDITION = Gauge node_condition [condition, reason] "1 while the NodeDevices condition is true";
}

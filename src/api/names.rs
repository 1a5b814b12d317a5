//! Every label, annotation, resource and finalizer name. Users write these, so none may change.

pub const MANAGER: &str = "oarlock";

pub mod resource {
    pub const GPU: &str = "nvidia.com/gpu";
    pub const GPU_SHARED: &str = "nvidia.com/gpu.shared";
    pub const GPU_GIB: &str = "nvidia.com/gpu.gib";
    pub const GAUDI: &str = "habana.ai/gaudi";
    pub const AMD_GPU: &str = "amd.com/gpu";
    pub const CHANNEL: &str = "oarlock.dev/imex-channel";
    /// With a MIG profile's name after it.
    const MIG_PREFIX: &str = "nvidia.com/mig-";
    /// With a DeviceClass's name after it, Kubernetes' own name for the devices of that class.
    const CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

    pub fn of_class(class: &str) -> String {
        format!("{CLASS_PREFIX}{class}")
    }

    pub fn class_of(name: &str) -> Option<&str> {
        name.strip_prefix(CLASS_PREFIX)
    }

    /// A resource's name cannot have the `+` of `1g.10gb+me`.
    pub fn of_profile(profile: &str) -> String {
        format!("{MIG_PREFIX}{}", profile.replace('+', "."))
    }

    /// The compute slices of a MIG profile's resource: 2 for `nvidia.com/mig-2g.20gb`.
    pub fn compute_slices(name: &str) -> Option<u64> {
        let (slices, _) = name.strip_prefix(MIG_PREFIX)?.split_once("g.")?;
        slices.parse().ok()
    }

    pub fn is_mig(name: &str) -> bool {
        compute_slices(name).is_some()
    }

    pub fn is_accelerator(name: &str) -> bool {
        name.starts_with(GPU) || name.starts_with("nvidia.com/mig") || is_other_vendors(name)
    }

    /// An accelerator that is not NVIDIA's, and so is never shared.
    pub fn is_other_vendors(name: &str) -> bool {
        name == GAUDI || is_amd_gpu(name)
    }

    /// Also under the name of a partition mode, such as `amd.com/cpx_nps4`.
    pub fn is_amd_gpu(name: &str) -> bool {
        let mode = name
            .strip_prefix("amd.com/")
            .and_then(|rest| rest.split_once("px_nps"));
        name == AMD_GPU
            || mode
                .is_some_and(|(compute, memory)| compute.len() == 1 && memory.parse::<u8>().is_ok())
    }
}

/// The names of Dynamic Resource Allocation. All but the shares' class are NVIDIA's, since users' manifests have those.
pub mod dra {
    pub const GPU_DRIVER: &str = "gpu.nvidia.com";
    pub const CHANNEL_DRIVER: &str = "compute-domain.nvidia.com";
    pub const GPU_CLASS: &str = "gpu.nvidia.com";
    pub const MIG_CLASS: &str = "mig.nvidia.com";
    pub const SHARE_CLASS: &str = "share.oarlock.dev";
    pub const CHANNEL_CLASS: &str = "compute-domain-default-channel.nvidia.com";
    /// Only NVIDIA's own driver has this one, so it shows that that is installed.
    pub const DAEMON_CLASS: &str = "compute-domain-daemon.nvidia.com";
}

pub mod label {
    pub const POD_GROUP: &str = "oarlock.dev/pod-group";
    pub const COMPUTE_DOMAIN: &str = "oarlock.dev/compute-domain";
    pub const QUEUE: &str = "oarlock.dev/queue";
    /// Marks an object that Oarlock made, and so may delete.
    pub const DERIVED: &str = "oarlock.dev/derived";
    /// A LeaderWorkerSet's comes first, since its pods have a StatefulSet's too.
    pub const RANKS: [&str; 4] = [
        super::leader_worker::INDEX,
        "batch.kubernetes.io/job-completion-index",
        "training.kubeflow.org/replica-index",
        "apps.kubernetes.io/pod-index",
    ];
    pub const CLIQUE: &str = "nvidia.com/gpu.clique";
    /// NVIDIA's MIG manager takes its orders from the first of these, and reports in the second.
    pub const MIG_MANAGER: [&str; 2] = ["nvidia.com/mig.config", "nvidia.com/mig.config.state"];
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    pub const COSCHEDULING_GROUP: &str = "scheduling.x-k8s.io/pod-group";
}

pub mod annotation {
    pub const MIN_MEMBER: &str = "oarlock.dev/min-member";
    pub const GROUP_BY: &str = "oarlock.dev/group-by";
    pub const TOPOLOGY_REQUIRED: &str = "oarlock.dev/topology-required";
    pub const TOPOLOGY_PREFERRED: &str = "oarlock.dev/topology-preferred";
    pub const TOPOLOGY_SEGMENT: &str = "oarlock.dev/topology-segment";
    pub const PLACEMENT: &str = "oarlock.dev/placement";
    pub const ON_MEMBER_LOSS: &str = "oarlock.dev/on-member-loss";
    pub const ON_DEVICE_FAULT: &str = "oarlock.dev/on-device-fault";
    pub const MAX_RUN_SECONDS: &str = "oarlock.dev/max-run-seconds";
    pub const PREEMPTIBLE: &str = "oarlock.dev/preemptible";

    /// On a pod, from its Binding: the start that it belongs to.
    pub const ATTEMPT: &str = "oarlock.dev/attempt";
    /// On a pod, from its Binding: the UID of the next member that its start needs. While that one exists and has no
    /// node, the start is known to be half done.
    pub const NEXT_MEMBER: &str = "oarlock.dev/next-member";
    /// On a pod, from its Binding: the GPUs chosen for its containers.
    pub const GPUS: &str = "oarlock.dev/gpus";
    /// On a pod, from its Binding: the ComputeDomain that is derived for its gang.
    pub const DERIVED_DOMAIN: &str = "oarlock.dev/derived-domain";
    /// In a cluster with Queues, the terms on which the pod was bound.
    pub const ADMITTED: &str = "oarlock.dev/admitted";

    /// On a NodeDevices: the UID of the domain whose numNodes have been ready. Unlike a change of the spec, it needs
    /// no answer from the agent.
    pub const DOMAIN_STARTED: &str = "oarlock.dev/domain-started";
    /// On a NodeDevices: Oarlock is being uninstalled.
    pub const LEAVE: &str = "oarlock.dev/leave";
    /// On the DaemonSets' pods and the agents' ResourceSlices: a digest of all that they were made from.
    pub const REVISION: &str = "oarlock.dev/revision";
    /// On a keeper's pod that is out of date and has daemons in use.
    pub const UPGRADE: &str = "oarlock.dev/upgrade";
    /// On a Node: the time until which its agent lets go of the drivers.
    pub const PAUSE: &str = "oarlock.dev/pause";
    pub const CORDONED_DEVICES: &str = "oarlock.dev/cordoned-devices";
    pub const CLEAR_FAULTS: &str = "oarlock.dev/clear-faults";
    pub const AUDIT: &str = "oarlock.dev/audit";
    /// On a Node: the labels that Oarlock set there, so that it never touches another writer's.
    pub const OWNED_LABELS: &str = "oarlock.dev/owned-labels";
}

pub mod jobset {
    pub const NAME: &str = "jobset.sigs.k8s.io/jobset-name";
    pub const UID: &str = "jobset.sigs.k8s.io/jobset-uid";
    pub const ATTEMPT: &str = "jobset.sigs.k8s.io/restart-attempt";
    pub const REPLICATED_JOB: &str = "jobset.sigs.k8s.io/replicatedjob-name";
    pub const JOB_INDEX: &str = "jobset.sigs.k8s.io/job-global-index";
    pub const JOB_KEY: &str = "jobset.sigs.k8s.io/job-key";
    pub const EXCLUSIVE: &str = "alpha.jobset.sigs.k8s.io/exclusive-topology";
    pub const NODE_SELECTOR: &str = "alpha.jobset.sigs.k8s.io/node-selector";
}

pub mod leader_worker {
    pub const NAME: &str = "leaderworkerset.sigs.k8s.io/name";
    pub const GROUP: &str = "leaderworkerset.sigs.k8s.io/group-key";
    pub const INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
    pub const SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
    pub const EXCLUSIVE: &str = "leaderworkerset.sigs.k8s.io/exclusive-topology";
}

pub mod kubeflow {
    pub const OPERATOR: &str = "training.kubeflow.org/operator-name";
    pub const JOB: &str = "training.kubeflow.org/job-name";
    pub const REPLICA_TYPE: &str = "training.kubeflow.org/replica-type";
    pub const ROLE: &str = "training.kubeflow.org/job-role";
}

pub mod ray {
    pub const GROUP: &str = "ray.io/group";
}

pub mod kai {
    pub const QUEUE: &str = "kai.scheduler/queue";
}

pub mod volcano {
    pub const SCHEDULER: &str = "volcano";
    pub const GROUP_NAMES: [&str; 2] = [
        "scheduling.k8s.io/group-name",
        "scheduling.volcano.sh/group-name",
    ];
    pub const QUEUE: &str = "scheduling.volcano.sh/queue-name";
    pub const TASK: &str = "volcano.sh/task-spec";
    pub const NOT_HONOURED: [&str; 3] = [
        "scheduling.volcano.sh/group-min-member",
        "scheduling.volcano.sh/group-min-resources",
        "volcano.sh/preemptable",
    ];
}

pub mod autoscaler {
    pub const CONSUME: &str = "autoscaling.x-k8s.io/consume-provisioning-request";
    pub const CLASS: &str = "autoscaling.x-k8s.io/provisioning-class-name";
}

/// Oarlock's own objects, in its namespace.
pub mod object {
    /// The Deployment, and the admission policy.
    pub const OPERATOR: &str = "oarlock-operator";
    /// The DaemonSet, and the admission policy.
    pub const AGENT: &str = "oarlock-agent";
    /// The admission policy that warns of mistakes in workloads.
    pub const WORKLOADS: &str = "oarlock-workloads";
    pub const KEEPER: &str = "oarlock-keeper";
    /// The ConfigMap whose keys become the environment of all three processes.
    pub const SETTINGS: &str = "oarlock-settings";
    pub const QUOTA: &str = "oarlock-critical-pods";
    /// The ClusterRole with all that the command line reads.
    pub const FLEET_VIEW: &str = "oarlock-fleet-view";
    pub const LEASE: &str = "oarlock";
}

pub mod finalizer {
    pub const GANG: &str = "oarlock.dev/release-gang";
    pub const DOMAIN: &str = "oarlock.dev/stop-domain";
    pub const DEVICES: &str = "oarlock.dev/release-devices";
}

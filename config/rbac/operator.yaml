apiVersion: v1
kind: ServiceAccount
metadata: {name: oarlock-operator, namespace: oarlock-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: oarlock-operator}
rules:
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods/binding, pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
# What the scheduler must honour. It patches a claim or a volume to bind the two.
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
- {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch, patch]}
- {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments], verbs: [list, watch]}
# To allocate DRA claims. It creates and deletes only those that stand for a pod's extended resources.
- {apiGroups: [resource.k8s.io], resources: [deviceclasses, devicetaintrules, resourceclaimtemplates, resourceslices], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/binding, resourceclaims/status], verbs: [patch]}
# For its own DRA drivers, and for NVIDIA's ComputeDomains.
- {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaimtemplates], verbs: [create]}
- {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [list, watch]}
- {apiGroups: [resource.nvidia.com], resources: [computedomains/status], verbs: [update]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
# Other APIs' groups. Volcano's has no status subresource.
- {apiGroups: [scheduling.k8s.io], resources: [podgroups, priorityclasses, workloads], verbs: [list, watch]}
- {apiGroups: [scheduling.x-k8s.io], resources: [podgroups], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io], resources: [podgroups/status], verbs: [patch]}
- {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch, patch]}
# For the size and the progress of a gang.
- {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
- {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [list, watch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
- {apiGroups: [kubeflow.org], resources: [mpijobs, pytorchjobs], verbs: [list, watch]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, watch]}
# To tell a gang why its other pods are not created.
- {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
# Used only with OARLOCK_PROVISIONING_CLASS.
- {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests], verbs: [list, watch, create, delete]}
- {apiGroups: [""], resources: [podtemplates], verbs: [create, delete]}
# To tell a DaemonSet's pod, which is never preempted, from one that only says so.
- {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
- {apiGroups: [oarlock.dev], resources: [podgroups], verbs: [list, watch, create, update, patch, delete]}
- {apiGroups: [oarlock.dev], resources: [computedomains], verbs: [list, watch, create, patch, delete]}
- {apiGroups: [oarlock.dev], resources: [nodedevices, queues, sharingpolicies], verbs: [list, watch]}
# To take its finalizer off the reports that agents left before they were switched off.
- {apiGroups: [oarlock.dev], resources: [nodedevices], verbs: [patch]}
- {apiGroups: [oarlock.dev], resources: [podgroups/status, computedomains/status, queues/status, sharingpolicies/status], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: oarlock-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock-operator}
subjects: [{kind: ServiceAccount, name: oarlock-operator, namespace: oarlock-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock-operator, namespace: oarlock-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [oarlock], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock-operator, namespace: oarlock-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-operator}
subjects: [{kind: ServiceAccount, name: oarlock-operator, namespace: oarlock-system}]

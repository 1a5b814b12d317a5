# The ClusterServiceVersion's alm-examples. The validators want one of each kind.
apiVersion: oarlock.dev/v1alpha1
kind: PodGroup
metadata: {name: train}
spec:
  minMember: 4
  topology: {required: nvidia.com/gpu.clique}
---
apiVersion: oarlock.dev/v1alpha1
kind: ComputeDomain
metadata: {name: train}
spec: {numNodes: 4}
---
apiVersion: oarlock.dev/v1alpha1
kind: SharingPolicy
metadata: {name: quarters}
spec:
  nodeSelector:
    matchLabels: {example.com/shared-gpus: "true"}
  sharing:
  - {strategy: MPS, shares: 4}
---
apiVersion: oarlock.dev/v1alpha1
kind: Queue
metadata: {name: research}
spec:
  quota:
  - {resource: nvidia.com/gpu, guaranteed: 8, limit: 16}
---
# Only agents create these, so consoles hide the kind.
apiVersion: oarlock.dev/v1alpha1
kind: NodeDevices
metadata: {name: example-node}
spec: {}

# GPU 0 of the labelled nodes, in four MPS shares. Their other GPUs stay whole.
apiVersion: oarlock.dev/v1alpha1
kind: SharingPolicy
metadata: {name: quarters}
spec:
  nodeSelector:
    matchLabels: {example.com/shared-gpus: "true"}
  sharing:
  - devices: {indices: [0]}
    strategy: MPS
    shares: 4
    maxPerContainer: 2

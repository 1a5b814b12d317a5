# A head, and two replicas of two hosts each, that start together.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: ray}
spec:
  headGroupSpec:
    template:
      metadata:
        annotations: {oarlock.dev/min-member: all}
      spec:
        schedulerName: oarlock
        containers:
        - name: head
          image: rayproject/ray:2.46.0
          resources:
            limits: {cpu: "1"}
  workerGroupSpecs:
  - groupName: gpu
    replicas: 2
    minReplicas: 2
    maxReplicas: 2
    numOfHosts: 2
    template:
      metadata:
        annotations: {oarlock.dev/min-member: all}
      spec:
        schedulerName: oarlock
        containers:
        - name: worker
          image: rayproject/ray:2.46.0
          resources:
            limits: {cpu: "1", nvidia.com/gpu: "1"}

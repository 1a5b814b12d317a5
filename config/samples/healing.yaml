# Three workers in one NVLink clique, which all restart when a GPU, a node or the fabric fails under one of them.
apiVersion: batch/v1
kind: Job
metadata: {name: healing}
spec:
  parallelism: 3
  completions: 3
  podFailurePolicy:  # an eviction does not count against backoffLimit
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        oarlock.dev/min-member: all
        oarlock.dev/topology-required: nvidia.com/gpu.clique
        oarlock.dev/on-device-fault: RestartGang
    spec:
      schedulerName: oarlock
      restartPolicy: Never
      containers:
      - name: worker
        image: busybox:1.37
        command: [sleep, "600"]
        resources:
          limits: {nvidia.com/gpu: 4, oarlock.dev/imex-channel: 1}

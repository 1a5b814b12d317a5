# More workers than a clique has nodes. None is bound, and the gang says why.
apiVersion: batch/v1
kind: Job
metadata: {name: too-large}
spec:
  parallelism: 20
  completions: 20
  podFailurePolicy:  # an eviction does not count against backoffLimit
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        oarlock.dev/min-member: all
        oarlock.dev/topology-required: nvidia.com/gpu.clique
    spec:
      schedulerName: oarlock
      restartPolicy: Never
      containers:
      - name: worker
        image: busybox:1.37
        command: [sh, -c, "env | grep NVIDIA; ls -l /dev/nvidia*; sleep 600"]
        resources:
          limits: {nvidia.com/gpu: 4, oarlock.dev/imex-channel: 1}

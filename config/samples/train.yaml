# Four workers that start together, in one NVLink clique, joined in a ComputeDomain.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 4
  completions: 4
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

apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy:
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
        image: workload:local
        command:
        - sh
        - -c
        - |
          echo STARTED=$(date +%s)
          echo CHANNEL=$(stat -c '%F %t:%T %a' /dev/nvidia-caps-imex-channels/channel0)
          echo CUDA=$(cuda-app --open 2>&1)
          sleep 3
          echo DEVICES=$(ls -d /dev/nvidia[0-9])
        resources:
          limits: {nvidia.com/gpu: 4, oarlock.dev/imex-channel: 1}

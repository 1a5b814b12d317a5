# Needs `volcano` in OARLOCK_SCHEDULER_NAMES. A Job as it is written for Volcano.
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata: {name: train}
spec:
  minMember: 4
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      annotations: {scheduling.k8s.io/group-name: train}
    spec:
      schedulerName: volcano
      restartPolicy: Never
      containers:
      - name: worker
        image: busybox:1.37
        command: [sleep, "600"]
        resources:
          limits: {cpu: "1", nvidia.com/gpu: "1"}

# A TrainJob cannot name a scheduler, so its runtime does. Every TrainJob of this runtime is a gang.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-oarlock
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
      - name: node
        template:
          metadata:
            labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
          spec:
            template:
              metadata:
                annotations: {oarlock.dev/min-member: all}
              spec:
                schedulerName: oarlock
                containers:
                - name: node
                  image: busybox:1.37
                  command: [sleep, "600"]
                  resources:
                    limits: {cpu: "1"}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: train}
spec:
  runtimeRef: {name: torch-oarlock}
  trainer:
    numNodes: 4
    resourcesPerNode:
      limits: {cpu: "1", nvidia.com/gpu: "1"}

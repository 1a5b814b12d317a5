# A master and three workers that start together.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: train}
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      template:
        metadata:
          annotations: {oarlock.dev/min-member: all}
        spec:
          schedulerName: oarlock
          containers:
          - name: pytorch
            image: busybox:1.37
            command: [sleep, "600"]
            resources:
              limits: {cpu: "1", nvidia.com/gpu: "1"}
    Worker:
      replicas: 3
      template:
        metadata:
          annotations: {oarlock.dev/min-member: all}
        spec:
          schedulerName: oarlock
          containers:
          - name: pytorch
            image: busybox:1.37
            command: [sleep, "600"]
            resources:
              limits: {cpu: "1", nvidia.com/gpu: "1"}

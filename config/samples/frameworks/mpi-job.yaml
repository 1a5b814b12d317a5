# Four workers, and a launcher that is created once they are ready. The launcher's room is held until then.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: train}
spec:
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy: {cleanPodPolicy: Running}
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        metadata:
          annotations: {oarlock.dev/min-member: all}
        spec:
          schedulerName: oarlock
          containers:
          - name: launcher
            image: busybox:1.37
            command: [sleep, "600"]
            resources:
              limits: {cpu: "1"}
    Worker:
      replicas: 4
      template:
        metadata:
          annotations: {oarlock.dev/min-member: all}
        spec:
          schedulerName: oarlock
          containers:
          - name: worker
            image: busybox:1.37
            command: [sleep, "600"]
            resources:
              limits: {cpu: "1", nvidia.com/gpu: "1"}

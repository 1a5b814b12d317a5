# One model server of four pods. Its workers are created once the leader is ready, and their room is held until then.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: serve}
spec:
  replicas: 1
  startupPolicy: LeaderReady
  leaderWorkerTemplate:
    size: 4
    workerTemplate:
      metadata:
        annotations: {oarlock.dev/min-member: all}
      spec:
        schedulerName: oarlock
        containers:
        - name: server
          image: busybox:1.37
          command: [sleep, "600"]
          resources:
            limits: {cpu: "1", nvidia.com/gpu: "1"}

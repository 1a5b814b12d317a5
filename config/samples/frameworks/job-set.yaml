# A step that prepares the data, and then two Jobs of two workers. The first step starts only when the workers will fit.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: train}
spec:
  failurePolicy: {maxRestarts: 3}
  replicatedJobs:
  - name: prepare
    template:
      spec:
        template:
          metadata:
            annotations: {oarlock.dev/min-member: all}
          spec:
            schedulerName: oarlock
            restartPolicy: Never
            containers:
            - name: prepare
              image: busybox:1.37
              command: [sleep, "10"]
              resources:
                limits: {cpu: "1", nvidia.com/gpu: "1"}
  - name: workers
    replicas: 2
    dependsOn: [{name: prepare, status: Complete}]
    template:
      spec:
        parallelism: 2
        completions: 2
        backoffLimit: 0
        template:
          metadata:
            annotations: {oarlock.dev/min-member: all}
          spec:
            schedulerName: oarlock
            restartPolicy: Never
            containers:
            - name: worker
              image: busybox:1.37
              command: [sleep, "600"]
              resources:
                limits: {cpu: "1", nvidia.com/gpu: "1"}

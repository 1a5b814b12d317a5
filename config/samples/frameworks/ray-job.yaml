# The job's cluster is a gang. Its submitter comes once that is ready, and goes to the default scheduler.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: train}
spec:
  entrypoint: python -c "import ray; ray.init(); print(ray.cluster_resources())"
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      template:
        metadata:
          annotations: {oarlock.dev/min-member: all}
        spec:
          schedulerName: oarlock
          containers:
          - name: head
            image: rayproject/ray:2.46.0
            resources:
              limits: {cpu: "1"}
    workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      numOfHosts: 2
      template:
        metadata:
          annotations: {oarlock.dev/min-member: all}
        spec:
          schedulerName: oarlock
          containers:
          - name: worker
            image: rayproject/ray:2.46.0
            resources:
              limits: {cpu: "1", nvidia.com/gpu: "1"}

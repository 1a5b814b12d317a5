# Two pods on one GPU: a quarter of it and a half.
apiVersion: v1
kind: Pod
metadata: {name: quarter}
spec:
  schedulerName: oarlock
  containers:
  - name: server
    image: busybox:1.37
    command: [sh, -c, "env | grep -e NVIDIA -e CUDA; sleep 600"]
    resources:
      limits: {nvidia.com/gpu.shared: 1}
---
apiVersion: v1
kind: Pod
metadata: {name: half}
spec:
  schedulerName: oarlock
  containers:
  - name: server
    image: busybox:1.37
    command: [sh, -c, "env | grep -e NVIDIA -e CUDA; sleep 600"]
    resources:
      limits: {nvidia.com/gpu.shared: 2}

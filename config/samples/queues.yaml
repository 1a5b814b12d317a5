# Two teams. Each is guaranteed 12 GPUs, and may borrow what is idle.
# A queue with no namespaceSelector takes the pods of the namespace that has its name.
apiVersion: oarlock.dev/v1alpha1
kind: Queue
metadata: {name: speech}
spec:
  quota:
  - {resource: nvidia.com/gpu, guaranteed: 12}
---
apiVersion: oarlock.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  quota:
  - {resource: nvidia.com/gpu, guaranteed: 12, limit: 24}

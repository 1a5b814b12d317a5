# GKE admits the system priority classes outside kube-system only under a quota that names them. It limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata: {name: oarlock-critical-pods, namespace: oarlock-system}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}

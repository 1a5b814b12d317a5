apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: oarlock-operator, namespace: oarlock-system}
spec:
  # Unlike minAvailable, this lets a node drain when there is only one replica.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: oarlock
      app.kubernetes.io/component: operator

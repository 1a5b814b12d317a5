# Generated from config/olm/base by `make generate`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: oarlock-operator
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: operator
      app.kubernetes.io/name: oarlock
  unhealthyPodEvictionPolicy: AlwaysAllow

apiVersion: v1
kind: Namespace
metadata:
  name: oarlock-system
  labels:
    # The agent and the keeper are privileged.
    pod-security.kubernetes.io/enforce: privileged

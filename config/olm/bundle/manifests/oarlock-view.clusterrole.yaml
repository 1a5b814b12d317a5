# Generated from config/olm/base by `make generate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
  name: oarlock-view
rules:
- apiGroups:
  - oarlock.dev
  resources:
  - podgroups
  - computedomains
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - resource.nvidia.com
  resources:
  - computedomains
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - oarlock.dev
  resources:
  - queues
  verbs:
  - get
  - list
  - watch

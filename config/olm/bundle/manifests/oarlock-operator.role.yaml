# Generated from config/olm/base by `make generate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: oarlock-operator
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - oarlock
  resources:
  - leases
  verbs:
  - get
  - update

# Generated from config/olm/base by `make generate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oarlock-node-manager
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: oarlock-node-manager
subjects:
- kind: ServiceAccount
  name: oarlock-operator

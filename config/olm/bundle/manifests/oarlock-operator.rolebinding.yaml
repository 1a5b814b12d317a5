# Generated from config/olm/base by `make generate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oarlock-operator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: oarlock-operator
subjects:
- kind: ServiceAccount
  name: oarlock-operator

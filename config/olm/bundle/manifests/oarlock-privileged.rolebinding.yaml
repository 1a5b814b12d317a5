# Generated from config/olm/base by `make generate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oarlock-privileged
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: oarlock-privileged
subjects:
- kind: ServiceAccount
  name: oarlock-agent
- kind: ServiceAccount
  name: oarlock-keeper

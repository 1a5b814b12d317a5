# Generated from config/olm/base by `make generate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: oarlock-node-manager
rules:
- apiGroups:
  - apps
  resourceNames:
  - oarlock-operator
  resources:
  - deployments
  verbs:
  - get
- apiGroups:
  - apps
  resources:
  - daemonsets
  verbs:
  - list
  - watch
- apiGroups:
  - apps
  resourceNames:
  - oarlock-agent
  - oarlock-keeper
  resources:
  - daemonsets
  verbs:
  - create
  - patch
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - patch
  - delete
- apiGroups:
  - ""
  resourceNames:
  - oarlock-critical-pods
  resources:
  - resourcequotas
  verbs:
  - create
  - patch

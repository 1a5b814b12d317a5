# These extend Kubernetes' own view, edit and admin roles, within the namespaces where those are bound.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- {apiGroups: [oarlock.dev], resources: [podgroups, computedomains], verbs: [get, list, watch]}
- {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [get, list, watch]}
# A Queue is in no namespace, so this counts only where the role is bound for the whole cluster.
- {apiGroups: [oarlock.dev], resources: [queues], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
- {apiGroups: [oarlock.dev], resources: [podgroups, computedomains], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}
- {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [get, list, watch, create, update, patch, delete, deletecollection]}

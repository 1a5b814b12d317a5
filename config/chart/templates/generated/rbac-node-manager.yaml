{{- if .Values.agents.enabled }}
# Generated from config/rbac/node-manager.yaml by `make generate`.
# What the operator needs only where there are agents.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: oarlock-node-manager}
rules:
# The admission policy oarlock-operator holds this to the devices' labels, its record of them, and the condition DeviceFault.
- {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
- {apiGroups: [oarlock.dev], resources: [nodedevices], verbs: [update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: oarlock-node-manager}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock-node-manager}
subjects: [{kind: ServiceAccount, name: oarlock-operator, namespace: "{{ .Release.Namespace }}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock-node-manager, namespace: "{{ .Release.Namespace }}"}
rules:
- {apiGroups: [apps], resources: [deployments], resourceNames: [oarlock-operator], verbs: [get]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [oarlock-agent, oarlock-keeper], verbs: [create, patch]}
# It replaces an outdated keeper whose node has no daemon in use, and marks the others as pending.
- {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock-node-manager, namespace: "{{ .Release.Namespace }}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-node-manager}
subjects: [{kind: ServiceAccount, name: oarlock-operator, namespace: "{{ .Release.Namespace }}"}]
{{- end }}

{{- if .Values.agents.enabled }}
# Generated from config/rbac/agent.yaml by `make generate`.
apiVersion: v1
kind: ServiceAccount
metadata: {name: oarlock-agent, namespace: "{{ .Release.Namespace }}"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: oarlock-agent}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
- {apiGroups: [oarlock.dev], resources: [nodedevices], verbs: [list, watch, create]}
- {apiGroups: [oarlock.dev], resources: [nodedevices/status], verbs: [update]}
# As a DRA driver. The kubelet names a claim, and the agent reads its devices.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: oarlock-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock-agent}
subjects: [{kind: ServiceAccount, name: oarlock-agent, namespace: "{{ .Release.Namespace }}"}]
{{- end }}

# Finalizers and compute modes must be undone before Helm deletes the operator. These rights exist only meanwhile.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: oarlock-uninstall
  namespace: {{ quote .Release.Namespace }}
  annotations: {{- include "oarlock.hook" 0 | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-uninstall
  annotations: {{- include "oarlock.hook" 0 | nindent 4 }}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  resourceNames: [gpu.nvidia.com, mig.nvidia.com, share.oarlock.dev, compute-domain-default-channel.nvidia.com]
  verbs: [get, delete]
- {apiGroups: [""], resources: [namespaces], verbs: [get]}
- {apiGroups: [oarlock.dev], resources: [nodedevices, podgroups, computedomains], verbs: [list, patch, delete]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [oarlock-agent, oarlock-operator, oarlock-workloads]
  verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: oarlock-uninstall
  annotations: {{- include "oarlock.hook" 1 | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: oarlock-uninstall}
subjects:
- {kind: ServiceAccount, name: oarlock-uninstall, namespace: {{ quote .Release.Namespace }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: oarlock-uninstall
  namespace: {{ quote .Release.Namespace }}
  annotations: {{- include "oarlock.hook" 0 | nindent 4 }}
rules:
- {apiGroups: [apps], resources: [deployments], resourceNames: [oarlock-operator], verbs: [get, patch]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [get, delete]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, create, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [oarlock], verbs: [get, delete]}
- {apiGroups: [""], resources: [resourcequotas], resourceNames: [oarlock-critical-pods], verbs: [get]}
{{- if .Values.agents.enabled }}
# On OpenShift, for the pod that puts back a node whose agent does not answer.
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oarlock-uninstall
  namespace: {{ quote .Release.Namespace }}
  annotations: {{- include "oarlock.hook" 1 | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-uninstall}
subjects:
- {kind: ServiceAccount, name: oarlock-uninstall, namespace: {{ quote .Release.Namespace }} }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: oarlock-uninstall
  namespace: {{ quote .Release.Namespace }}
  annotations: {{- include "oarlock.hook" 2 | nindent 4 }}
    # Its log names the pods that lost their daemons.
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {{- include "oarlock.labels" "uninstall" | nindent 8 }}
    spec:
      serviceAccountName: oarlock-uninstall
      restartPolicy: Never
      {{- include "oarlock.pod" . | nindent 6 }}
      containers:
      - name: uninstall
        args:
        - uninstall
        - --namespace={{ .Release.Namespace }}
        - --image={{ include "oarlock.image" . }}
        - --timeout-seconds={{ int .Values.uninstall.timeoutSeconds }}
        {{- include "oarlock.container" . | nindent 8 }}

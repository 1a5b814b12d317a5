# OpenShift admits a privileged pod only under this right. Elsewhere it has no effect.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock-privileged, namespace: oarlock-system}
rules:
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock-privileged, namespace: oarlock-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock-privileged}
subjects:
- {kind: ServiceAccount, name: oarlock-agent, namespace: oarlock-system}
- {kind: ServiceAccount, name: oarlock-keeper, namespace: oarlock-system}

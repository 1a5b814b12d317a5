# What the bundle is made from: config/default, and what only an install by OLM needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../default
patches:
# A bundle cannot hold an admission policy or a quota, so the operator applies its own copies.
- target: {kind: "ValidatingAdmissionPolicy(Binding)?|ResourceQuota"}
  patch: "{apiVersion: v1, kind: Any, metadata: {name: any}, $patch: delete}"
- target: {kind: Deployment, name: oarlock-operator}
  patch: |
    - op: add
      path: /spec/template/spec/containers/0/env/-
      value: {name: OARLOCK_MANAGE_ADMISSION_POLICY, value: "true"}
    - op: add
      path: /spec/template/spec/containers/0/env/-
      value: {name: OARLOCK_MANAGE_QUOTA, value: "true"}
    # On GKE this class needs the quota, which only a running operator can make.
    - op: remove
      path: /spec/template/spec/priorityClassName
- target: {kind: Role, name: oarlock-node-manager}
  patch: |
    - op: add
      path: /rules/-
      value: {apiGroups: [""], resources: [resourcequotas], resourceNames: [oarlock-critical-pods], verbs: [create, patch]}
- target: {kind: ClusterRole, name: oarlock-operator}
  patch: |
    - op: add
      path: /rules/-
      value:
        apiGroups: [admissionregistration.k8s.io]
        resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
        resourceNames: [oarlock-agent, oarlock-operator, oarlock-workloads]
        verbs: [create, patch]

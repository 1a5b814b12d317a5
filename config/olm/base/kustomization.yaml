# What the bundle is made from: config/default, and what only an install by OLM needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../default
patches:
# A bundle cannot hold an admission policy, so the operator applies its own copy.
- target: {kind: "ValidatingAdmissionPolicy(Binding)?"}
  patch: "{apiVersion: v1, kind: Any, metadata: {name: any}, $patch: delete}"
- target: {kind: Deployment, name: oarlock-operator}
  patch: |
    - op: add
      path: /spec/template/spec/containers/0/env/-
      value: {name: OARLOCK_MANAGE_ADMISSION_POLICY, value: "true"}
- target: {kind: ClusterRole, name: oarlock-operator}
  patch: |
    - op: add
      path: /rules/-
      value:
        apiGroups: [admissionregistration.k8s.io]
        resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
        resourceNames: [oarlock-agent]
        verbs: [create, patch]

# For Kubernetes 1.34 and 1.35, with the gate MutatingAdmissionPolicy and this API version switched on.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../v1
patches:
- target: {group: admissionregistration.k8s.io}
  patch: |
    - {op: replace, path: /apiVersion, value: admissionregistration.k8s.io/v1beta1}

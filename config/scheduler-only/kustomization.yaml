# The scheduler alone, beside the vendors' device plugins. Also an example of an overlay with settings.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../default
configMapGenerator:
- name: oarlock-settings
  namespace: oarlock-system
  # The operator and its DaemonSets find it by this exact name.
  options: {disableNameSuffixHash: true}
  literals:
  - OARLOCK_MANAGE_DAEMONSETS=false
patches:
- target: {name: oarlock-(agent|keeper|node-manager|privileged)}
  patch: "{apiVersion: v1, kind: Any, metadata: {name: any}, $patch: delete}"
- target: {kind: "ValidatingAdmissionPolicy(Binding)?", name: oarlock-operator}
  patch: "{apiVersion: v1, kind: Any, metadata: {name: any}, $patch: delete}"
# With no agents, nothing is privileged.
- patch: |
    apiVersion: v1
    kind: Namespace
    metadata:
      name: oarlock-system
      labels: {pod-security.kubernetes.io/enforce: restricted}

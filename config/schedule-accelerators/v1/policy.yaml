# In namespaces labelled oarlock.dev/schedule-accelerators=true, gives Oarlock the pods that ask for an accelerator and
# name no scheduler. It runs inside the API server, so no pod waits for the operator to be admitted.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: oarlock-schedule-accelerators}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    namespaceSelector:
      matchLabels: {oarlock.dev/schedule-accelerators: "true"}
      matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, oarlock-system]}
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: names-no-scheduler
    expression: object.spec.?schedulerName.orValue('default-scheduler') == 'default-scheduler'
  - name: has-no-node
    expression: object.spec.?nodeName.orValue('') == ''
  - name: is-no-daemon
    expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')"
  - name: asks-for-an-accelerator
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
      container.?resources.?limits.orValue({}).exists(name, name.matches('^(nvidia[.]com/(gpu|mig)|habana[.]ai/gaudi$|amd[.]com/(gpu|.px_nps[0-9]+)$)')
      && string(container.resources.limits[name]) != '0'))
  mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: "Object{spec: Object.spec{schedulerName: 'oarlock'}}"
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata: {name: oarlock-schedule-accelerators}
spec:
  policyName: oarlock-schedule-accelerators

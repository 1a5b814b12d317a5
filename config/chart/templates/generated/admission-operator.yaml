{{- if .Values.agents.enabled }}
# Generated from config/admission/operator.yaml by `make generate`.
# RBAC gives the operator all of a Node or none of it. This leaves it the devices' labels, its record of them, and one condition.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: oarlock-operator}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [UPDATE]
      resources: [nodes, nodes/status]
  matchConditions:
  - name: from-the-operator
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:oarlock-operator'
  variables:
  - name: old
    expression: dyn(oldObject).metadata
  - name: new
    expression: dyn(object).metadata
  - name: labels
    expression: >-
      variables.old.?labels.orValue({}).filter(key, !(key in variables.new.?labels.orValue({})))
      + variables.new.?labels.orValue({}).filter(key, variables.old.?labels[?key] != variables.new.?labels[?key])
  - name: annotations
    expression: >-
      variables.old.?annotations.orValue({}).filter(key, !(key in variables.new.?annotations.orValue({})))
      + variables.new.?annotations.orValue({}).filter(key, variables.old.?annotations[?key] != variables.new.?annotations[?key])
  - name: before
    expression: dyn(oldObject).?status.orValue({})
  - name: after
    expression: dyn(object).?status.orValue({})
  validations:
  - expression: >-
      variables.before.all(key, key == 'conditions' || variables.after[?key] == variables.before[?key])
      && variables.after.all(key, key == 'conditions' || key in variables.before)
      && variables.before.?conditions.orValue([]).all(own, own.type == 'DeviceFault' || own in variables.after.?conditions.orValue([]))
      && variables.after.?conditions.orValue([]).all(own, own.type == 'DeviceFault' || own in variables.before.?conditions.orValue([]))
    message: the operator may change nothing of a Node's status but the condition DeviceFault
    reason: Forbidden
  - expression: dyn(object).?spec == dyn(oldObject).?spec
    message: the operator may not change a Node's spec
    reason: Forbidden
  - expression: variables.new.?finalizers == variables.old.?finalizers && variables.new.?ownerReferences == variables.old.?ownerReferences
    message: the operator may not change a Node's finalizers or owners
    reason: Forbidden
  - expression: >-
      variables.labels.all(key, key.matches('^(nvidia[.]com/(gpu|cuda)|habana[.]ai/gaudi|amd[.]com/gpu)[.]')
      && !key.startsWith('nvidia.com/gpu.deploy.')
      || key.matches('^nvidia[.]com/mig(-[0-9]+g[.]|[.](strategy|capable)$)'))
    message: the operator may change only the labels that describe a Node's devices
    reason: Forbidden
  - expression: variables.annotations.all(key, key == 'oarlock.dev/owned-labels')
    message: the operator may change no annotation of a Node but oarlock.dev/owned-labels
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: oarlock-operator}
spec:
  policyName: oarlock-operator
  validationActions: [Deny]
{{- end }}

{{- if .Values.agents.enabled }}
# Generated from config/admission/policy.yaml by `make generate`.
# All agents share one service account, so RBAC cannot keep each to its own node. The node in a pod's token can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: oarlock-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [oarlock.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [nodedevices, nodedevices/status]
    - apiGroups: [events.k8s.io]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [events]
    - apiGroups: [resource.k8s.io]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE, DELETE]
      resources: [resourceslices]
  matchConditions:
  - name: from-an-agent
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:oarlock-agent'
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  # The kinds share these expressions, so the object is untyped.
  - name: written
    expression: "request.operation == 'DELETE' ? dyn(oldObject) : dyn(object)"
  - name: isSlice
    expression: request.resource.resource == 'resourceslices'
  - name: isEvent
    expression: request.resource.resource == 'events'
  - name: isNew
    expression: "!variables.isEvent && !variables.isSlice && request.operation == 'CREATE'"
  validations:
  - expression: variables.node != ''
    message: this token names no node; an agent must use the token of a pod that runs on its node
    reason: Forbidden
  - expression: variables.isEvent || variables.isSlice || object.metadata.?name.orValue('') == variables.node
    messageExpression: "'the agent of ' + variables.node + ' may write only the NodeDevices of that node'"
    reason: Forbidden
  - expression: "!variables.isNew || (size(variables.written.spec) == 0 && !has(variables.written.metadata.finalizers))"
    message: an agent must create its NodeDevices with an empty spec and no finalizers
    reason: Forbidden
  - expression: >-
      !variables.isNew || variables.written.metadata.?ownerReferences.orValue([]).all(owner,
      owner.apiVersion == 'v1' && owner.kind == 'Node' && owner.name == variables.node)
    message: only its own Node may own a NodeDevices
    reason: Forbidden
  - expression: >-
      !variables.isEvent || (variables.written.?regarding.?kind.orValue('') == 'Node'
      && variables.written.?regarding.?name.orValue('') == variables.node)
    messageExpression: "'the agent of ' + variables.node + ' may record only Events regarding that Node'"
    reason: Forbidden
  # The API server lets none of these three change.
  - expression: >-
      !variables.isSlice || (variables.written.spec.?nodeName.orValue('') == variables.node
      && variables.written.spec.pool.name == variables.node
      && variables.written.spec.driver in ['gpu.nvidia.com', 'compute-domain.nvidia.com'])
    messageExpression: "'the agent of ' + variables.node + ' may write only the ResourceSlices of its own drivers on that node'"
    reason: Forbidden
  # Or it could take the name that another node's agent needs. A very long name of a node is cut.
  - expression: >-
      !variables.isSlice || request.operation != 'CREATE' || size(variables.node) > 180
      || variables.written.metadata.name.startsWith(variables.node + '-' + variables.written.spec.driver + '-')
    message: the name of an agent's ResourceSlice must begin with its node and its driver
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: oarlock-agent}
spec:
  policyName: oarlock-agent
  validationActions: [Deny]
{{- end }}

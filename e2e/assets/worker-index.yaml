# Stands for LeaderWorkerSet's pod webhook, which gives each worker its StatefulSet ordinal as its index.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: worker-index}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector:
      matchExpressions:
      - {key: leaderworkerset.sigs.k8s.io/name, operator: Exists}
      - {key: leaderworkerset.sigs.k8s.io/worker-index, operator: DoesNotExist}
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  mutations:
  - patchType: ApplyConfiguration
    applyConfiguration:
      expression: >-
        Object{metadata: Object.metadata{labels:
        {'leaderworkerset.sigs.k8s.io/worker-index': object.metadata.labels['apps.kubernetes.io/pod-index']}}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: worker-index}
spec: {policyName: worker-index}

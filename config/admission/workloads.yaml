# Warns at `kubectl apply` of a wish that will have no effect. It never refuses anything.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: oarlock-workloads}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [cronjobs, jobs]}
    - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets, deployments, replicasets, statefulsets]}
    - {apiGroups: [jobset.x-k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [jobsets]}
    - {apiGroups: [leaderworkerset.x-k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leaderworkersets]}
    - {apiGroups: [kubeflow.org], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [mpijobs, pytorchjobs]}
    - {apiGroups: [ray.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [rayclusters, rayjobs]}
    - {apiGroups: [trainer.kubeflow.org], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [clustertrainingruntimes, trainingruntimes, trainjobs]}
  matchConditions:
  # No person reads the warnings that a controller gets.
  - name: written-by-a-person
    expression: "!dyn(object).metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))"
  variables:
  # The values of schedulerName that Oarlock may answer to. Add any other that is in OARLOCK_SCHEDULER_NAMES.
  - name: schedulers
    expression: >-
      ['oarlock', 'volcano', 'scheduler-plugins-scheduler']
  - name: wishes
    expression: >-
      ['oarlock.dev/min-member', 'oarlock.dev/group-by', 'oarlock.dev/topology-required', 'oarlock.dev/topology-preferred',
      'oarlock.dev/topology-segment', 'oarlock.dev/placement', 'oarlock.dev/on-member-loss', 'oarlock.dev/on-device-fault',
      'oarlock.dev/max-run-seconds', 'oarlock.dev/preemptible']
  - name: records
    expression: >-
      ['oarlock.dev/attempt', 'oarlock.dev/next-member', 'oarlock.dev/gpus', 'oarlock.dev/derived-domain',
      'oarlock.dev/admitted', 'oarlock.dev/revision', 'oarlock.dev/upgrade']
  - name: labels
    expression: >-
      ['oarlock.dev/pod-group', 'oarlock.dev/compute-domain', 'oarlock.dev/queue', 'oarlock.dev/derived']
  - name: kind
    expression: request.kind.kind
  - name: spec
    expression: dyn(object).spec
  - name: ray
    expression: "variables.kind == 'RayJob' ? variables.spec.?rayClusterSpec.orValue({}) : variables.spec"
  - name: replicas
    expression: variables.spec.?pytorchReplicaSpecs.or(variables.spec.?mpiReplicaSpecs).orValue({})
  - name: patches
    expression: variables.spec.?runtimePatches.orValue([]).map(patch, dyn(patch.?trainingRuntimeSpec.?template.?spec.?replicatedJobs.orValue([])))
  # CEL cannot flatten a list here, so only a TrainJob's first three patches are read.
  - name: jobs
    expression: >-
      variables.spec.?replicatedJobs.or(variables.spec.?template.?spec.?replicatedJobs).orValue([])
      + variables.patches[?0].orValue([]) + variables.patches[?1].orValue([]) + variables.patches[?2].orValue([])
  # The object's pod templates. One that is not there is empty.
  - name: templates
    expression: >-
      variables.kind == 'Pod' ? [dyn(object)]
      : variables.kind == 'CronJob' ? [variables.spec.jobTemplate.spec.template]
      : request.kind.group in ['apps', 'batch'] ? [variables.spec.template]
      : variables.kind == 'LeaderWorkerSet' ? ['leaderTemplate', 'workerTemplate'].map(field, dyn(variables.spec.leaderWorkerTemplate[?field].orValue({})))
      : request.kind.group == 'kubeflow.org' ? variables.replicas.map(role, dyn(variables.replicas[role].?template.orValue({})))
      : request.kind.group == 'ray.io' ? ([variables.ray.?headGroupSpec.orValue({})] + variables.ray.?workerGroupSpecs.orValue([])
      + [dyn({'template': variables.spec.?submitterPodTemplate.orValue({})})]).map(group, dyn(group.?template.orValue({})))
      : variables.kind == 'TrainJob' ? variables.spec.?podTemplateOverrides.orValue([]) + variables.jobs.map(job, dyn(job.?template.?spec.?template.orValue({})))
      : variables.jobs.map(job, dyn(job.?template.?spec.?template.orValue({})))
  # This and the next findings are lists of keys, one for each template that has any.
  - name: unknownAnnotations
    expression: >-
      variables.templates.map(template, template.?metadata.?annotations.orValue({}).filter(key,
      key.startsWith('oarlock.dev/') && !(key in variables.wishes) && !(key in variables.records))).filter(keys, size(keys) > 0)
  - name: unknownLabels
    expression: >-
      variables.templates.map(template, template.?metadata.?labels.orValue({}).filter(key,
      key.startsWith('oarlock.dev/') && !(key in variables.labels))).filter(keys, size(keys) > 0)
  # On the workload itself, or on a JobSet's Job, and on none of its pods.
  - name: misplaced
    expression: >-
      ([dyn(object).metadata] + variables.jobs.map(job, dyn(job.?template.?metadata.orValue({})))).map(own,
      own.?annotations.orValue({}).filter(key, key.startsWith('oarlock.dev/') && !(key in variables.records)
      && !variables.templates.exists(template, key in template.?metadata.?annotations.orValue({})))
      + own.?labels.orValue({}).filter(key, key.startsWith('oarlock.dev/') && key != 'oarlock.dev/derived'
      && !variables.templates.exists(template, key in template.?metadata.?labels.orValue({})))).filter(keys, size(keys) > 0)
  - name: setsScheduler
    expression: namespaceObject != null && namespaceObject.metadata.?labels[?'oarlock.dev/schedule-accelerators'].orValue('') == 'true'
  # A TrainJob cannot name a scheduler, and a labelled namespace gives Oarlock's to the pods that ask for accelerators.
  - name: others
    expression: >-
      variables.templates.filter(template, variables.kind != 'TrainJob'
      && !(template.?spec.?schedulerName.orValue('default-scheduler') in variables.schedulers)
      && !(variables.setsScheduler && template.?spec.?schedulerName.orValue('default-scheduler') == 'default-scheduler'
      && (template.?spec.?containers.orValue([]) + template.?spec.?initContainers.orValue([])).exists(container,
      container.?resources.?limits.orValue({}).exists(name, name.matches('^(nvidia[.]com/(gpu|mig)|habana[.]ai/gaudi$|amd[.]com/(gpu|.px_nps[0-9]+)$)')))))
  # Any scheduler's channel pods are grouped into a domain by the first three keys. Kubeflow's and Ray's operators set
  # the scheduler themselves when they make a group, to which the other keys then apply.
  - name: idle
    expression: >-
      variables.others.map(template, (variables.wishes.filter(key, key in template.?metadata.?annotations.orValue({})
      && !(key in ['oarlock.dev/max-run-seconds', 'oarlock.dev/preemptible']))
      + ['oarlock.dev/pod-group'].filter(key, key in template.?metadata.?labels.orValue({}))).filter(key,
      key in ['oarlock.dev/min-member', 'oarlock.dev/group-by', 'oarlock.dev/pod-group']
      ? !(template.?spec.?containers.orValue([]) + template.?spec.?initContainers.orValue([])).exists(container,
      'oarlock.dev/imex-channel' in container.?resources.?limits.orValue({}))
      : !(request.kind.group in ['kubeflow.org', 'ray.io']) || template.?spec.?schedulerName.hasValue())).filter(keys, size(keys) > 0)
  validations:
  - expression: size(variables.unknownAnnotations) == 0
    messageExpression: >-
      variables.unknownAnnotations[0][0] in variables.labels
      ? string(variables.unknownAnnotations[0][0]) + ' has no effect as an annotation: make it a label'
      : 'Oarlock does not know the annotation ' + string(variables.unknownAnnotations[0][0]) + '; it knows ' + variables.wishes.join(', ')
  - expression: size(variables.unknownLabels) == 0
    messageExpression: >-
      variables.unknownLabels[0][0] in variables.wishes
      ? string(variables.unknownLabels[0][0]) + ' has no effect as a label: make it an annotation'
      : 'Oarlock does not know the label ' + string(variables.unknownLabels[0][0]) + '; it knows oarlock.dev/pod-group, oarlock.dev/compute-domain, oarlock.dev/queue'
  - expression: size(variables.misplaced) == 0
    messageExpression: >-
      string(variables.misplaced[0][0]) + ' has no effect there: Oarlock reads only the labels and annotations of the pod template'
  - expression: size(variables.idle) == 0
    messageExpression: >-
      string(variables.idle[0][0]) + ' has no effect under another scheduler, so the pods can start in part: set schedulerName to oarlock'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: oarlock-workloads}
spec:
  policyName: oarlock-workloads
  validationActions: [Warn]

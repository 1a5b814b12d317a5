# Generated from config/olm/base by `make generate`.
apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  annotations:
    alm-examples: |-
      [
        {
          "apiVersion": "oarlock.dev/v1alpha1",
          "kind": "PodGroup",
          "metadata": {
            "name": "train"
          },
          "spec": {
            "minMember": 4,
            "topology": {
              "required": "nvidia.com/gpu.clique"
            }
          }
        },
        {
          "apiVersion": "oarlock.dev/v1alpha1",
          "kind": "ComputeDomain",
          "metadata": {
            "name": "train"
          },
          "spec": {
            "numNodes": 4
          }
        },
        {
          "apiVersion": "oarlock.dev/v1alpha1",
          "kind": "SharingPolicy",
          "metadata": {
            "name": "quarters"
          },
          "spec": {
            "nodeSelector": {
              "matchLabels": {
                "example.com/shared-gpus": "true"
              }
            },
            "sharing": [
              {
                "shares": 4,
                "strategy": "MPS"
              }
            ]
          }
        },
        {
          "apiVersion": "oarlock.dev/v1alpha1",
          "kind": "Queue",
          "metadata": {
            "name": "research"
          },
          "spec": {
            "quota": [
              {
                "guaranteed": 8,
                "limit": 16,
                "resource": "nvidia.com/gpu"
              }
            ]
          }
        },
        {
          "apiVersion": "oarlock.dev/v1alpha1",
          "kind": "NodeDevices",
          "metadata": {
            "name": "example-node"
          },
          "spec": {}
        }
      ]
    capabilities: Basic Install
    categories: AI/Machine Learning
    containerImage: oarlock:0.2.0
    description: >-
      Devices, MPS sharing, gang scheduling and NVLink domains for NVIDIA, AMD and
      Intel Gaudi clusters.
    operatorframework.io/suggested-namespace: oarlock-system
    operatorframework.io/suggested-namespace-template: "{\"apiVersion\": \"v1\", \"kind\": \"Namespace\", \"metadata\": {\"name\": \"oarlock-system\", \"labels\": {\"pod-security.kubernetes.io/enforce\": \"privileged\"}}}"
    operators.operatorframework.io/internal-objects: "[\"nodedevices.oarlock.dev\"]"
  name: oarlock.v0.2.0
spec:
  customresourcedefinitions:
    owned:
    - description: A multi-node NVLink (IMEX) domain. Its nodes are those where its pods are bound.
      displayName: ComputeDomain
      kind: ComputeDomain
      name: computedomains.oarlock.dev
      version: v1alpha1
    - description: >-
        One node's accelerators and who holds them. No person edits it, and deleting it
        loses nothing.
      displayName: NodeDevices
      kind: NodeDevices
      name: nodedevices.oarlock.dev
      version: v1alpha1
    - description: "A gang: pods that start all at once or not at all."
      displayName: PodGroup
      kind: PodGroup
      name: podgroups.oarlock.dev
      version: v1alpha1
    - description: "A team's part of the cluster: what it is guaranteed, and how much more it may borrow."
      displayName: Queue
      kind: Queue
      name: queues.oarlock.dev
      version: v1alpha1
    - description: How the GPUs of a set of nodes are shared. One policy applies to a node.
      displayName: SharingPolicy
      kind: SharingPolicy
      name: sharingpolicies.oarlock.dev
      version: v1alpha1
  description: |
    Oarlock serves NVIDIA and AMD GPUs and Intel Gaudi cards to the kubelet, shares GPUs through MPS, starts multi-pod
    jobs all at once or not at all, and joins their nodes into multi-node NVLink (IMEX) domains.

    ## Before you install

    Each node needs its vendor's driver. The agents are privileged, so label the namespace
    `pod-security.kubernetes.io/enforce=privileged`.

    ## After you install

    Label each accelerator node `oarlock.dev/agent=true`, and give pods `schedulerName: oarlock`.

    ## Removing

    OLM does not remove what the operator made. After it has removed the operator, run `oarlock uninstall`.
  displayName: Oarlock
  icon:
  - base64data: >-
      PHN2ZyB4bWxucz0iaHR0cDovL3d3dy53My5vcmcvMjAwMC9zdmciIHZpZXdCb3g9IjAgMCA2NCA2NCI+PHJlY3Qgd2lkdGg9IjY0IiBoZWlnaHQ9IjY0IiByeD0iMTIiIGZpbGw9IiMxNDQwNWMiLz48cGF0aCBkPSJNMTkgMTJ2MTBhMTMgMTMgMCAwIDAgMjYgMFYxMk0zMiAzNXYxOCIgZmlsbD0ibm9uZSIgc3Ryb2tlPSIjZmZmIiBzdHJva2Utd2lkdGg9IjYiIHN0cm9rZS1saW5lY2FwPSJyb3VuZCIvPjxjaXJjbGUgY3g9IjMyIiBjeT0iMjEiIHI9IjYiIGZpbGw9IiNmMmE5M2IiLz48L3N2Zz4=
    mediatype: image/svg+xml
  install:
    spec:
      clusterPermissions:
      - rules:
        - apiGroups:
          - ""
          resources:
          - nodes
          verbs:
          - get
        - apiGroups:
          - ""
          resources:
          - pods
          verbs:
          - list
          - watch
        - apiGroups:
          - events.k8s.io
          resources:
          - events
          verbs:
          - create
        - apiGroups:
          - oarlock.dev
          resources:
          - nodedevices
          verbs:
          - list
          - watch
          - create
        - apiGroups:
          - oarlock.dev
          resources:
          - nodedevices/status
          verbs:
          - update
        - apiGroups:
          - resource.k8s.io
          resources:
          - resourceclaims
          verbs:
          - get
        - apiGroups:
          - resource.k8s.io
          resources:
          - resourceslices
          verbs:
          - list
          - watch
          - create
          - update
          - delete
        serviceAccountName: oarlock-agent
      - rules:
        - apiGroups:
          - ""
          resources:
          - nodes
          - nodes/status
          verbs:
          - patch
        - apiGroups:
          - oarlock.dev
          resources:
          - nodedevices
          verbs:
          - update
          - delete
        serviceAccountName: oarlock-operator
      - rules:
        - apiGroups:
          - ""
          resources:
          - pods
          verbs:
          - get
          - list
          - watch
        - apiGroups:
          - ""
          resources:
          - pods/binding
          - pods/eviction
          verbs:
          - create
        - apiGroups:
          - ""
          resources:
          - pods/status
          verbs:
          - patch
        - apiGroups:
          - events.k8s.io
          resources:
          - events
          verbs:
          - create
        - apiGroups:
          - ""
          resources:
          - nodes
          verbs:
          - list
          - watch
        - apiGroups:
          - ""
          resources:
          - namespaces
          verbs:
          - list
          - watch
        - apiGroups:
          - ""
          resources:
          - persistentvolumeclaims
          - persistentvolumes
          verbs:
          - list
          - watch
          - patch
        - apiGroups:
          - storage.k8s.io
          resources:
          - csidrivers
          - csinodes
          - csistoragecapacities
          - storageclasses
          - volumeattachments
          verbs:
          - list
          - watch
        - apiGroups:
          - resource.k8s.io
          resources:
          - deviceclasses
          - devicetaintrules
          - resourceclaimtemplates
          - resourceslices
          verbs:
          - list
          - watch
        - apiGroups:
          - resource.k8s.io
          resources:
          - resourceclaims
          verbs:
          - get
          - list
          - watch
          - create
          - patch
          - delete
        - apiGroups:
          - resource.k8s.io
          resources:
          - resourceclaims/binding
          - resourceclaims/status
          verbs:
          - patch
        - apiGroups:
          - resource.k8s.io
          resources:
          - deviceclasses
          - resourceclaimtemplates
          verbs:
          - create
        - apiGroups:
          - resource.nvidia.com
          resources:
          - computedomains
          verbs:
          - list
          - watch
        - apiGroups:
          - resource.nvidia.com
          resources:
          - computedomains/status
          verbs:
          - update
        - apiGroups:
          - policy
          resources:
          - poddisruptionbudgets
          verbs:
          - list
          - watch
        - apiGroups:
          - scheduling.k8s.io
          resources:
          - podgroups
          - priorityclasses
          - workloads
          verbs:
          - list
          - watch
        - apiGroups:
          - scheduling.x-k8s.io
          resources:
          - podgroups
          verbs:
          - list
          - watch
        - apiGroups:
          - scheduling.k8s.io
          - scheduling.x-k8s.io
          resources:
          - podgroups/status
          verbs:
          - patch
        - apiGroups:
          - scheduling.volcano.sh
          resources:
          - podgroups
          verbs:
          - list
          - watch
          - patch
        - apiGroups:
          - batch
          resources:
          - jobs
          verbs:
          - list
          - watch
        - apiGroups:
          - apps
          resources:
          - replicasets
          - statefulsets
          verbs:
          - list
          - watch
        - apiGroups:
          - jobset.x-k8s.io
          resources:
          - jobsets
          verbs:
          - list
          - watch
        - apiGroups:
          - leaderworkerset.x-k8s.io
          resources:
          - leaderworkersets
          verbs:
          - list
          - watch
        - apiGroups:
          - kubeflow.org
          resources:
          - mpijobs
          - pytorchjobs
          verbs:
          - list
          - watch
        - apiGroups:
          - ray.io
          resources:
          - rayclusters
          verbs:
          - list
          - watch
        - apiGroups:
          - ""
          resources:
          - resourcequotas
          verbs:
          - list
          - watch
        - apiGroups:
          - autoscaling.x-k8s.io
          resources:
          - provisioningrequests
          verbs:
          - list
          - watch
          - create
          - delete
        - apiGroups:
          - ""
          resources:
          - podtemplates
          verbs:
          - create
          - delete
        - apiGroups:
          - apps
          resources:
          - daemonsets
          verbs:
          - list
          - watch
        - apiGroups:
          - oarlock.dev
          resources:
          - podgroups
          verbs:
          - list
          - watch
          - create
          - update
          - patch
          - delete
        - apiGroups:
          - oarlock.dev
          resources:
          - computedomains
          verbs:
          - list
          - watch
          - create
          - patch
          - delete
        - apiGroups:
          - oarlock.dev
          resources:
          - nodedevices
          - queues
          - sharingpolicies
          verbs:
          - list
          - watch
        - apiGroups:
          - oarlock.dev
          resources:
          - nodedevices
          verbs:
          - patch
        - apiGroups:
          - oarlock.dev
          resources:
          - podgroups/status
          - computedomains/status
          - queues/status
          - sharingpolicies/status
          verbs:
          - update
        - apiGroups:
          - admissionregistration.k8s.io
          resourceNames:
          - oarlock-agent
          - oarlock-operator
          - oarlock-workloads
          resources:
          - validatingadmissionpolicies
          - validatingadmissionpolicybindings
          verbs:
          - create
          - patch
        serviceAccountName: oarlock-operator
      deployments:
      - label:
          app.kubernetes.io/component: operator
          app.kubernetes.io/name: oarlock
        name: oarlock-operator
        spec:
          replicas: 2
          selector:
            matchLabels:
              app.kubernetes.io/component: operator
              app.kubernetes.io/name: oarlock
          template:
            metadata:
              labels:
                app.kubernetes.io/component: operator
                app.kubernetes.io/name: oarlock
            spec:
              containers:
              - args:
                - operator
                - --metrics-addr=[::]:8080
                env:
                - name: OARLOCK_NAMESPACE
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.namespace
                - name: OARLOCK_MANAGE_ADMISSION_POLICY
                  value: "true"
                - name: OARLOCK_MANAGE_QUOTA
                  value: "true"
                - name: OARLOCK_IMAGE
                  value: oarlock:0.2.0
                envFrom:
                - configMapRef:
                    name: oarlock-settings
                    optional: true
                image: oarlock:0.2.0
                imagePullPolicy: IfNotPresent
                livenessProbe:
                  httpGet:
                    path: /healthz
                    port: metrics
                  timeoutSeconds: 5
                name: operator
                ports:
                - containerPort: 8080
                  name: metrics
                readinessProbe:
                  httpGet:
                    path: /readyz
                    port: metrics
                  periodSeconds: 5
                  timeoutSeconds: 5
                resources:
                  requests:
                    cpu: 100m
                    memory: 64Mi
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop:
                    - ALL
                  readOnlyRootFilesystem: true
              securityContext:
                runAsNonRoot: true
                seccompProfile:
                  type: RuntimeDefault
              serviceAccountName: oarlock-operator
              topologySpreadConstraints:
              - labelSelector:
                  matchLabels:
                    app.kubernetes.io/component: operator
                    app.kubernetes.io/name: oarlock
                maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
    strategy: deployment
  installModes:
  - supported: false
    type: OwnNamespace
  - supported: false
    type: SingleNamespace
  - supported: false
    type: MultiNamespace
  - supported: true
    type: AllNamespaces
  keywords:
  - gpu
  - gaudi
  - mps
  - gang-scheduling
  - nvlink
  links:
  - name: Documentation
    url: https://example.com/oarlock
  maintainers:
  - email: maintainers@example.com
    name: Oarlock maintainers
  maturity: alpha
  minKubeVersion: "1.33.0"
  provider:
    name: Oarlock maintainers
  relatedImages:
  - image: oarlock:0.2.0
    name: oarlock
  version: "0.2.0"

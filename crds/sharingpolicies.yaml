# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sharingpolicies.oarlock.dev
spec:
  group: oarlock.dev
  names:
    categories:
    - oarlock
    kind: SharingPolicy
    plural: sharingpolicies
    singular: sharingpolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.priority
      name: Priority
      type: integer
    - jsonPath: .status.matchedNodes
      name: Matched
      type: integer
    - jsonPath: .status.appliedNodes
      name: Applied
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: How the GPUs of a set of nodes are shared. One policy applies to a node.
        properties:
          spec:
            description: Which nodes the policy covers, and how their GPUs are shared.
            properties:
              maxDraining:
                description: "How many GPUs in use may be off offer at once while their sharing changes: a number, or a percentage of the GPUs that are shared or await a change, on the nodes where the policy wins. The default is 10%. A percentage above 0 allows one GPU at least, and with 0 a GPU changes only when it happens to be idle."
                maximum: 2147483647.0
                minimum: 0.0
                nullable: true
                pattern: ^((100|[1-9]?[0-9])%|[0-9]{1,9})$
                x-kubernetes-int-or-string: true
              nodeSelector:
                description: The nodes that it covers. Absent means every node.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              priority:
                default: 0
                description: >-
                  Among the policies that cover a node the highest priority wins, then the first
                  name.
                format: int32
                type: integer
              sharing:
                default: []
                description: >-
                  For each GPU the first matching rule applies. A GPU that none matches is
                  offered whole.
                items:
                  properties:
                    byMemory:
                      description: Offer the GPU in units of 1 GiB of its memory.
                      nullable: true
                      type: boolean
                    devices:
                      description: The GPUs that the rule matches. Absent means every NVIDIA GPU.
                      nullable: true
                      properties:
                        ids:
                          description: GPU UUIDs.
                          items:
                            type: string
                          type: array
                        indices:
                          description: GPU indices, as nvidia-smi shows them. Each must exist on the node.
                          items:
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            type: integer
                          type: array
                        products:
                          description: Product names, where * stands for any text and ? for one character.
                          items:
                            type: string
                          type: array
                      type: object
                    maxPerContainer:
                      description: >-
                        The most units that one container may take, and the MPS daemon's own limit. The
                        default is 1.
                      format: int32
                      maximum: 2147483647
                      minimum: 1.0
                      nullable: true
                      type: integer
                    memoryPerShare:
                      description: The memory limit of one share. The default divides the GPU's memory equally.
                      nullable: true
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    mig:
                      description: >-
                        With the strategy MIG, how the GPU is cut. With neither profiles nor onDemand,
                        the instances that exist are offered.
                      nullable: true
                      properties:
                        onDemand:
                          description: Cut each instance when a pod asks for it.
                          nullable: true
                          type: boolean
                        profiles:
                          additionalProperties:
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            type: integer
                          description: "A fixed layout: how many instances of each profile the GPU has, as in {3g.40gb: 1, 1g.10gb: 3}."
                          maxProperties: 16
                          minProperties: 1
                          nullable: true
                          type: object
                      type: object
                      x-kubernetes-validations:
                      - message: set either profiles or onDemand
                        rule: "!has(self.profiles) || !has(self.onDemand) || !self.onDemand"
                    offerAs:
                      description: "How pods get the GPU or its shares: as a resource of the DevicePlugin, which is the default, through the resource claims of DRA, or Both. With Both, the first holder decides until the GPU is idle again."
                      enum:
                      - DevicePlugin
                      - DRA
                      - Both
                      nullable: true
                      type: string
                    onDemand:
                      description: Also offer an idle GPU whole. Its first use decides, until it is idle again.
                      nullable: true
                      type: boolean
                    reservedMemory:
                      description: Memory kept out of the units. The default is none.
                      nullable: true
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    resourceName:
                      description: >-
                        What pods ask for. The default is nvidia.com/gpu.shared, or nvidia.com/gpu.gib
                        with byMemory. MIG instances are named by their profile, unless this is
                        nvidia.com/gpu.
                      maxLength: 317
                      nullable: true
                      pattern: >-
                        ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                    shares:
                      description: How many equal shares the GPU has.
                      format: int32
                      maximum: 100.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    strategy:
                      description: >-
                        MPS shares with limits, TimeSlicing shares with none, MIG cuts the GPU into
                        instances, and Exclusive offers the GPU whole. A rule with offerAs may leave it out,
                        for Exclusive.
                      enum:
                      - MPS
                      - TimeSlicing
                      - Exclusive
                      - MIG
                      type: string
                    threadPercentPerShare:
                      description: The thread limit of one unit, in percent. The default divides 100 equally.
                      format: int32
                      maximum: 100.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                  type: object
                  x-kubernetes-validations:
                  - message: set strategy, offerAs or both
                    rule: has(self.strategy) || has(self.offerAs)
                  - message: set either shares or byMemory
                    rule: "!has(self.strategy) || self.strategy in ['Exclusive', 'MIG'] || has(self.shares) != (has(self.byMemory) && self.byMemory)"
                  - message: byMemory needs maxPerContainer
                    rule: "!(has(self.byMemory) && self.byMemory) || has(self.maxPerContainer)"
                  - message: "with byMemory a unit is 1Gi: remove memoryPerShare"
                    rule: "!(has(self.byMemory) && self.byMemory && has(self.memoryPerShare))"
                  - message: maxPerContainer cannot exceed shares
                    rule: "!has(self.shares) || !has(self.maxPerContainer) || self.maxPerContainer <= self.shares"
                  - message: only MPS enforces memoryPerShare and threadPercentPerShare
                    rule: >-
                      (has(self.strategy) && self.strategy == 'MPS') || !(has(self.memoryPerShare) ||
                      has(self.threadPercentPerShare))
                  - message: an Exclusive rule takes only devices
                    rule: >-
                      (has(self.strategy) && self.strategy != 'Exclusive') || !(has(self.shares) ||
                      (has(self.byMemory) && self.byMemory) || has(self.resourceName) ||
                      has(self.maxPerContainer) || has(self.reservedMemory))
                  - message: mig needs the strategy MIG
                    rule: "!has(self.mig) || (has(self.strategy) && self.strategy == 'MIG')"
                  - message: >-
                      a MIG rule takes only devices, offerAs, resourceName and mig, which has its own
                      onDemand
                    rule: "!has(self.strategy) || self.strategy != 'MIG' || !(has(self.shares) || has(self.byMemory) || has(self.maxPerContainer) || has(self.reservedMemory) || has(self.onDemand))"
                  - message: a MIG rule's resourceName can only be nvidia.com/gpu
                    rule: "!has(self.strategy) || self.strategy != 'MIG' || !has(self.resourceName) || self.resourceName == 'nvidia.com/gpu'"
                maxItems: 64
                type: array
            type: object
          status:
            description: How far the policy has spread. Only the operator writes it.
            nullable: true
            properties:
              appliedNodes:
                default: 0
                description: Nodes where it wins and is fully in force.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              conditions:
                description: "Ready: it is in force on every node where it wins, or what holds it up."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              draining:
                description: The GPUs in use that take no new pods until their sharing has changed.
                items:
                  properties:
                    id:
                      description: Its UUID.
                      type: string
                    index:
                      description: Its index.
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      type: integer
                    node:
                      description: Its node.
                      type: string
                    pods:
                      description: The first 5 of the pods that hold it, as namespace/name.
                      items:
                        type: string
                      type: array
                  required:
                  - id
                  - index
                  - node
                  type: object
                type: array
              matchedNodes:
                default: 0
                description: >-
                  Nodes with an agent that the selector matches, whether or not this policy wins
                  there.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: SharingPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}

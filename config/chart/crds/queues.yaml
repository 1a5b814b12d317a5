# Generated from crds/queues.yaml by `make generate`.
# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.oarlock.dev
spec:
  group: oarlock.dev
  names:
    categories:
    - oarlock
    kind: Queue
    plural: queues
    shortNames:
    - oq
    singular: queue
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.parent
      name: Parent
      type: string
    - jsonPath: .status.summary
      name: Used/Guaranteed
      type: string
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .spec.weight
      name: Weight
      priority: 1
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "A team's part of the cluster: what it is guaranteed, and how much more it may borrow."
        properties:
          spec:
            description: Who may use the queue, and what it is due.
            properties:
              minRunSeconds:
                description: >-
                  How long a gang here runs before it may lose its room to another queue. Absent
                  means the parent's, and 0 at the top.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                nullable: true
                type: integer
              namespaceSelector:
                description: >-
                  The namespaces that may use it. Absent means only the namespace of the same
                  name, and {} means all.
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
              parent:
                description: The queue that this one is a part of. Absent means the top level.
                maxLength: 253
                nullable: true
                type: string
              quota:
                description: |-
                  An entry counts what runs on its nodes, and every entry that matches must allow a start.
                  A resource with no entry has no guarantee and no limit.
                items:
                  properties:
                    guaranteed:
                      description: >-
                        How much the queue gets back from borrowers whenever it asks. Others may borrow
                        what it leaves idle.
                      nullable: true
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    limit:
                      description: >-
                        No gang starts that would take the queue above this. Absent means no limit, and
                        0 stops new starts.
                      nullable: true
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: >-
                        The labels of the nodes on which it counts, such as a GPU type's. Absent means
                        every node.
                      type: object
                    resource:
                      description: >-
                        A resource that pods request. Under nvidia.com/gpu, a share counts as its
                        fraction of a GPU.
                      maxLength: 317
                      minLength: 1
                      type: string
                  required:
                  - resource
                  type: object
                maxItems: 64
                type: array
              weight:
                default: 1
                description: >-
                  Its part of the spare room, beside its siblings. With 0 it gets only what no
                  other queue wants.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
            type: object
          status:
            description: >-
              What the queue and those below it hold and wait for. Only the operator writes
              it.
            nullable: true
            properties:
              conditions:
                description: "Ready: the queue has a sound place in the tree, and its guarantees can be met; or why not."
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
              history:
                description: What it has borrowed in the past, which lowers its place among the borrowers.
                nullable: true
                properties:
                  at:
                    description: When the average was taken. It is written only when the use changes.
                    format: date-time
                    type: string
                  borrowed:
                    additionalProperties:
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    description: The average that was borrowed of each resource, in which older use counts less.
                    type: object
                required:
                - at
                - borrowed
                type: object
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              quota:
                description: An entry for each of the spec's, in the same order.
                items:
                  properties:
                    borrowed:
                      description: The part of that above the guarantee.
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    reserved:
                      default: 0
                      description: The room that is reserved for those, and that others may use meanwhile.
                      nullable: true
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    used:
                      description: What bound pods take, with the room that is held for gangs which are starting.
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    waiting:
                      description: What the pods that wait would take, if they all ran on the entry's nodes.
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                  required:
                  - borrowed
                  - used
                  - waiting
                  type: object
                type: array
              running:
                default: 0
                description: Gangs that have members on nodes. Another scheduler's pod counts as one.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              summary:
                description: The same use against the guarantees, as one line for kubectl.
                type: string
              waiting:
                default: 0
                description: Gangs that have all their pods, and wait for room or for a limit.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: Queue
        type: object
    served: true
    storage: true
    subresources:
      status: {}

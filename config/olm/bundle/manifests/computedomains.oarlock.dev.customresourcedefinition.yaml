# Generated from config/olm/base by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: computedomains.oarlock.dev
spec:
  group: oarlock.dev
  names:
    categories:
    - oarlock
    kind: ComputeDomain
    plural: computedomains
    shortNames:
    - cdom
    singular: computedomain
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.status
      name: Status
      type: string
    - jsonPath: .status.readyNodes
      name: Ready-Nodes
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
        description: A multi-node NVLink (IMEX) domain. Its nodes are those where its pods are bound.
        properties:
          spec:
            description: When the domain's pods may start, and how its daemons run.
            properties:
              disconnectGraceSeconds:
                description: >-
                  How long a daemon keeps a disconnected peer's memory. Absent or -1 is for ever.
                  A daemon reads it when it starts.
                format: int32
                minimum: -1
                nullable: true
                type: integer
              numNodes:
                default: 0
                description: >-
                  0 starts each container as soon as its own node is ready. N holds the first
                  start back until N nodes are.
                format: int32
                maximum: 4096
                minimum: 0
                type: integer
              peerMode:
                default: HostNames
                description: "HostNames lets nodes come and go under running daemons. Addresses is for drivers before 570.158.01: the daemons start once numNodes nodes have joined, and restart when those change."
                enum:
                - HostNames
                - Addresses
                type: string
                x-kubernetes-validations:
                - message: peerMode cannot be changed
                  rule: self == oldSelf
            type: object
            x-kubernetes-validations:
            - message: peerMode Addresses needs numNodes
              rule: self.peerMode != 'Addresses' || self.numNodes > 0
          status:
            description: The domain's nodes. Only the operator writes it.
            nullable: true
            properties:
              conditions:
                description: "Ready: as status, with the cause. Degraded: a node cannot join or is lost, its daemon is failing, or a link is broken."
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
              nodes:
                description: The members, by name.
                items:
                  properties:
                    cliqueID:
                      default: ""
                      description: Its NVLink clique. Empty for a node that has none, and so runs no daemon.
                      type: string
                    idleSince:
                      description: >-
                        When its last pod ended. Its daemon stays up for a short time, in case a pod
                        comes back.
                      format: date-time
                      nullable: true
                      type: string
                    index:
                      description: Its place in the clique, fixed while it is a member.
                      format: int32
                      maximum: 2147483647
                      minimum: 0
                      type: integer
                    ipAddress:
                      description: The address at which its peers reach its daemon.
                      nullable: true
                      type: string
                    leavingSince:
                      description: When it was told to leave. It keeps its index until its daemon has stopped.
                      format: date-time
                      nullable: true
                      type: string
                    name:
                      description: The Node's name.
                      type: string
                    status:
                      description: Ready when its daemon answers.
                      enum:
                      - Ready
                      - NotReady
                      type: string
                  required:
                  - index
                  - name
                  - status
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              readyNodes:
                default: 0
                description: How many of the nodes that have a pod are ready.
                format: int32
                maximum: 2147483647
                minimum: 0
                type: integer
              started:
                default: false
                description: True from the moment numNodes nodes were ready until the last pod ends.
                type: boolean
              status:
                default: NotReady
                description: Ready when the domain has nodes, at least numNodes of them, and all are ready.
                enum:
                - Ready
                - NotReady
                type: string
            type: object
        required:
        - spec
        title: ComputeDomain
        type: object
    served: true
    storage: true
    subresources:
      status: {}

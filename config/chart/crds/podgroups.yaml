# Generated from crds/podgroups.yaml by `make generate`.
# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.oarlock.dev
spec:
  group: oarlock.dev
  names:
    categories:
    - oarlock
    kind: PodGroup
    plural: podgroups
    shortNames:
    - gang
    - gangs
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.state
      name: State
      priority: 1
      type: string
    - jsonPath: .status.queue
      name: Queue
      priority: 1
      type: string
    - jsonPath: .status.position
      name: Position
      priority: 1
      type: integer
    - jsonPath: .status.expectedStart
      name: Expected
      priority: 1
      type: string
    - jsonPath: .spec.minMember
      name: Min
      type: integer
    - jsonPath: .status.scheduled
      name: Scheduled
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Scheduled")].reason
      name: Reason
      type: string
    - jsonPath: .status.trouble
      name: Trouble
      type: string
    - jsonPath: .status.recovery.restarts
      name: Restarts
      priority: 1
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Scheduled")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "A gang: pods that start all at once or not at all."
        properties:
          spec:
            description: What a gang needs in order to start.
            properties:
              maxRunSeconds:
                description: >-
                  The longest that it will run, for backfill and for expected starts. Nothing
                  ends it at that time.
                format: int32
                maximum: 2147483647
                minimum: 1.0
                nullable: true
                type: integer
              minMember:
                description: How many pods must be placed together. Pods beyond it are placed as room allows.
                format: int32
                maximum: 2147483647
                minimum: 1.0
                type: integer
              minResources:
                additionalProperties:
                  pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: The gang does not start until this much is free on the nodes that it may use.
                type: object
              onDeviceFault:
                description: >-
                  What follows a lasting fault of a member's device, node or fabric. Report
                  evicts nothing, ReplaceMember evicts that member, and RestartGang all. Absent means
                  what its pods say, else the operator's setting.
                enum:
                - Report
                - ReplaceMember
                - RestartGang
                nullable: true
                type: string
              onMemberLoss:
                default: Wait
                description: >-
                  Wait keeps the other members when one is lost; Evict frees them if it is not
                  replaced within the timeout.
                enum:
                - Wait
                - Evict
                type: string
              placement:
                default: Pack
                description: Pack fills as few nodes as it can; Spread uses as many.
                enum:
                - Pack
                - Spread
                type: string
              preemptible:
                description: >-
                  With false it never loses its room to another queue, and so starts only within
                  its queue's guarantee.
                nullable: true
                type: boolean
              queue:
                description: >-
                  Its Queue. Absent means the one that its pods name, else the one named as its
                  namespace, else none.
                maxLength: 253
                nullable: true
                type: string
              scheduleTimeoutSeconds:
                description: >-
                  The limit on one attempt to bind the gang. 0 or absent means 120; the operator
                  caps it.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                nullable: true
                type: integer
              topology:
                description: >-
                  Where the members must be, relative to each other. In a gang that uses
                  accelerators, members that use none are exempt.
                nullable: true
                properties:
                  preferred:
                    description: Node labels, widest first. The gang uses as few values of each as it can.
                    items:
                      maxLength: 317
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                  required:
                    description: A node label whose value all members share.
                    maxLength: 317
                    minLength: 1
                    nullable: true
                    type: string
                  segment:
                    description: A node label whose value each run of consecutive ranks shares.
                    nullable: true
                    properties:
                      key:
                        description: The node label.
                        maxLength: 317
                        minLength: 1
                        type: string
                      size:
                        description: How many consecutive ranks share its value.
                        format: int32
                        maximum: 2147483647
                        minimum: 1.0
                        type: integer
                    required:
                    - key
                    - size
                    type: object
                type: object
            required:
            - minMember
            type: object
          status:
            description: Where the gang stands. Only the operator writes it.
            nullable: true
            properties:
              conditions:
                description: |-
                  Scheduled: the gang is bound, or why not. Degraded: a started gang is short of members, or has a fault.
                  Idle, only when true: none of its devices has done any work for some time.
                  Honoured, only when false: the group that it is derived from has fields with no effect.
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
              expectedStart:
                description: >-
                  When it would start if the gangs in its way ran as long as they have declared.
                  Absent when they have not.
                format: date-time
                nullable: true
                type: string
              failed:
                default: 0
                description: Members that failed.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: >-
                  Pending until members are bound, Scheduling until enough of them run, then
                  Running, and Finished or Failed.
                enum:
                - Pending
                - Scheduling
                - Running
                - Finished
                - Failed
                type: string
              podSets:
                description: >-
                  The unfinished members, grouped by what they request. The first 16 groups are
                  listed.
                items:
                  properties:
                    count:
                      description: How many such members there are.
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      type: integer
                    requests:
                      additionalProperties:
                        type: string
                      description: What each of them requests.
                      type: object
                  required:
                  - count
                  - requests
                  type: object
                type: array
              position:
                description: >-
                  Its place among the gangs that wait in its queue, from 1. Only the first 10
                  have one.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                nullable: true
                type: integer
              queue:
                description: The Queue that it is charged to.
                nullable: true
                type: string
              queuedAt:
                description: When the gang joined the queue. It keeps the queue's order across restarts.
                format: date-time
                nullable: true
                type: string
              queuedBy:
                description: >-
                  The UID of the waiting pod that holds that place. Pods that come after it has
                  gone queue anew.
                nullable: true
                type: string
              recovery:
                description: Its recoveries from faults. Absent until the first.
                nullable: true
                properties:
                  action:
                    description: The onDeviceFault that it follows.
                    enum:
                    - Report
                    - ReplaceMember
                    - RestartGang
                    type: string
                  avoidedNodes:
                    description: Nodes with a broken fabric, which the replacements keep off.
                    items:
                      type: string
                    type: array
                  cause:
                    description: The fault, in words.
                    type: string
                  devices:
                    description: >-
                      How many devices the evicted members held. They count against the fleet's limit
                      until it has ended.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  members:
                    description: How many members the gang had on nodes.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  restarts:
                    description: How often Oarlock has evicted members of the gang because of a fault.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  since:
                    description: When it began.
                    format: date-time
                    type: string
                  stage:
                    description: >-
                      Evicting the members, Replacing them, or Ended. The other fields are of the
                      last time.
                    enum:
                    - Evicting
                    - Replacing
                    - Ended
                    type: string
                required:
                - action
                - cause
                - devices
                - members
                - restarts
                - since
                - stage
                type: object
              reservation:
                description: Room that Oarlock keeps for the gang. Other schedulers cannot see it.
                nullable: true
                properties:
                  nodeCount:
                    description: How many nodes the room is on.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  nodes:
                    description: The first 100 of them.
                    items:
                      type: string
                    type: array
                  reason:
                    description: |-
                      Waited: it has been blocked for long. Preemption: its victims are ending. Volumes: its claims are being bound.
                      Starting: some members are bound, and the rest are being tried again or belong to a later stage.
                      Recovery: members were evicted for a fault, and their replacements are to come.
                      Devices: its resource claims are allocated, and a device is not ready yet.
                    enum:
                    - Waited
                    - Preemption
                    - Volumes
                    - Starting
                    - Recovery
                    - Devices
                    type: string
                  since:
                    description: >-
                      In a cluster with Queues, smaller gangs that start after this time may be
                      evicted once the gang is ready.
                    format: date-time
                    nullable: true
                    type: string
                  until:
                    description: >-
                      When the room is given up if the gang has not started. Absent where other gangs
                      may use it meanwhile.
                    format: date-time
                    nullable: true
                    type: string
                required:
                - nodeCount
                - nodes
                - reason
                type: object
              run:
                description: The gang's latest start.
                nullable: true
                properties:
                  completedBefore:
                    default: 0
                    description: The completions that the members' Jobs had behind them when it began.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  id:
                    description: The attempt that its members carry in the annotation oarlock.dev/attempt.
                    type: string
                  lostUnboundMember:
                    description: >-
                      It is half started, and its pods no longer show that, as a member was deleted
                      before it was bound.
                    type: boolean
                  owners:
                    description: The UIDs of its members' owners, up to 64 of them.
                    items:
                      type: string
                    type: array
                  restarts:
                    default: 0
                    description: How often the same work was started before, and lost all its members.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  size:
                    description: >-
                      How many members make it whole. Raising minMember changes this only once the
                      new members are bound.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  succeeded:
                    default: 0
                    description: >-
                      Members that have succeeded and so need no replacement, whether or not their
                      pods still exist.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                required:
                - id
                - size
                type: object
              running:
                default: 0
                description: Members that are running.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              scheduled:
                default: 0
                description: Members bound to a node, finished ones included.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              startedAttempt:
                description: The last attempt that bound the whole gang. Its members are never rolled back.
                nullable: true
                type: string
              state:
                description: "The scheduler's state for the gang: Collecting its pods, Queued, Starting, Running, Degraded, Evicting or Finished."
                enum:
                - Collecting
                - Queued
                - Starting
                - Running
                - Degraded
                - Evicting
                - Finished
                nullable: true
                type: string
              stateSince:
                description: When it entered that state.
                format: date-time
                nullable: true
                type: string
              succeeded:
                default: 0
                description: Members that succeeded.
                format: int32
                maximum: 2147483647
                minimum: 0.0
                type: integer
              trouble:
                description: "What a person should know at a glance: it was Preempted, is Degraded, or is Idle. Absent when none of those holds."
                enum:
                - Preempted
                - Degraded
                - Idle
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: PodGroup
        type: object
    served: true
    storage: true
    subresources:
      status: {}

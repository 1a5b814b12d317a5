# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, a compatible stand-in for the scheduler-plugins CRD
  name: podgroups.scheduling.x-k8s.io
spec:
  group: scheduling.x-k8s.io
  names:
    kind: PodGroup
    plural: podgroups
    shortNames:
    - pg
    - pgs
    singular: podgroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.minMember
      name: Min
      type: integer
    - jsonPath: .status.running
      name: Running
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A gang, in the form that training operators create. Oarlock derives its own
          PodGroup from it.
        properties:
          spec:
            description: What the gang needs in order to start.
            properties:
              minMember:
                description: How many pods must be placed together. Absent means 1.
                format: int32
                nullable: true
                type: integer
              minResources:
                additionalProperties:
                  pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: The gang does not start until this much is free.
                nullable: true
                type: object
              scheduleTimeoutSeconds:
                description: The limit on one attempt to bind the gang. 0 or absent is the default.
                format: int32
                nullable: true
                type: integer
            type: object
          status:
            description: Where the gang stands.
            nullable: true
            properties:
              failed:
                description: Members that failed.
                format: int32
                nullable: true
                type: integer
              occupiedBy:
                description: The workload that uses the group. Oarlock leaves it alone.
                nullable: true
                type: string
              phase:
                description: Pending, Scheduling, Running, Finished or Failed.
                nullable: true
                type: string
              running:
                description: Members that are running.
                format: int32
                nullable: true
                type: integer
              scheduleStartTime:
                description: When the gang joined the queue.
                format: date-time
                nullable: true
                type: string
              succeeded:
                description: Members that succeeded.
                format: int32
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: ForeignGroup
        type: object
    served: true
    storage: true
    subresources:
      status: {}

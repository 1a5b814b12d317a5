# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: computedomains.resource.nvidia.com
spec:
  group: resource.nvidia.com
  names:
    kind: ComputeDomain
    plural: computedomains
    singular: computedomain
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.status
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A multi-node NVLink (IMEX) domain, in the form of NVIDIA's DRA driver.
        properties:
          spec:
            description: How the domain's pods get their channels.
            properties:
              channel:
                description: What each pod claims.
                properties:
                  allocationMode:
                    default: Single
                    description: Single gives a container channel 0, and All every channel.
                    enum:
                    - Single
                    - All
                    type: string
                  resourceClaimTemplate:
                    description: The template that is made for the domain's pods to name.
                    properties:
                      name:
                        description: Its name, in the domain's namespace.
                        type: string
                    required:
                    - name
                    type: object
                required:
                - resourceClaimTemplate
                type: object
              numNodes:
                default: 0
                description: The status is Ready only with so many nodes. It holds no pod back.
                format: int64
                minimum: 0.0
                type: integer
            required:
            - channel
            type: object
            x-kubernetes-validations:
            - message: the spec cannot be changed
              rule: self == oldSelf
          status:
            description: The domain's nodes.
            nullable: true
            properties:
              nodes:
                description: The nodes that have a pod of it.
                items:
                  properties:
                    cliqueID:
                      description: Its NVLink clique. Empty for a node that has none.
                      type: string
                    index:
                      default: 0
                      description: Its place in the clique.
                      format: int64
                      type: integer
                    ipAddress:
                      description: The address at which its peers reach its daemon.
                      type: string
                    name:
                      description: The Node's name.
                      type: string
                    status:
                      default: NotReady
                      description: Ready when its daemon answers.
                      enum:
                      - Ready
                      - NotReady
                      type: string
                  required:
                  - cliqueID
                  - ipAddress
                  - name
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              status:
                default: NotReady
                description: Ready when it has numNodes nodes or more, and all are ready.
                enum:
                - Ready
                - NotReady
                type: string
            type: object
        required:
        - spec
        title: NvidiaDomain
        type: object
    served: true
    storage: true
    subresources:
      status: {}

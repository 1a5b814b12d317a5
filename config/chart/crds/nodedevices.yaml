# Generated from crds/nodedevices.yaml by `make generate`.
# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodedevices.oarlock.dev
spec:
  group: oarlock.dev
  names:
    categories:
    - oarlock
    kind: NodeDevices
    plural: nodedevices
    shortNames:
    - ndev
    singular: nodedevices
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.healthy
      name: Healthy
      type: string
    - jsonPath: .status.devices[0].product
      name: Product
      type: string
    - jsonPath: .status.conditions[?(@.type=="Configured")].status
      name: Configured
      type: string
    - jsonPath: .spec.fabric.name
      name: Domain
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.fabric.cliqueID
      name: Clique
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One node's accelerators and who holds them. No person edits it, and deleting it
          loses nothing.
        properties:
          spec:
            description: What the node's agent should do. Only the operator writes it.
            properties:
              audit:
                description: The Node's annotation oarlock.dev/audit. Each new value starts an audit.
                nullable: true
                type: string
              channelClaims:
                description: >-
                  True when the agent is to serve the channels of NVIDIA's ComputeDomains, as the
                  DRA driver compute-domain.nvidia.com.
                type: boolean
              clearFaults:
                description: >-
                  The Node's annotation oarlock.dev/clear-faults. Each new value clears faults
                  once.
                nullable: true
                type: string
              cordoned:
                description: >-
                  Devices taken off offer, from the Node's annotation
                  oarlock.dev/cordoned-devices.
                items:
                  type: string
                type: array
              fabric:
                description: The ComputeDomain that the node belongs to.
                nullable: true
                properties:
                  cliqueID:
                    default: ""
                    description: The clique in which the index holds.
                    type: string
                  disconnectGraceSeconds:
                    description: The domain's disconnectGraceSeconds.
                    format: int32
                    nullable: true
                    type: integer
                  domainUID:
                    description: The domain's UID.
                    type: string
                  hold:
                    default: false
                    description: >-
                      True when containers wait for the domain's numNodes, until the annotation
                      oarlock.dev/domain-started has its UID.
                    type: boolean
                  incomplete:
                    description: True while a domain that lists addresses has fewer than numNodes members.
                    type: boolean
                  index:
                    description: This node's place in its clique.
                    format: int32
                    maximum: 2147483647
                    minimum: 0.0
                    type: integer
                  name:
                    description: The domain's name.
                    type: string
                  namespace:
                    description: The domain's namespace.
                    type: string
                  peerMode:
                    default: HostNames
                    description: The domain's peerMode.
                    enum:
                    - HostNames
                    - Addresses
                    type: string
                  peers:
                    default: []
                    description: The clique's members, this node among them.
                    items:
                      properties:
                        index:
                          description: Its place in the clique.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          type: integer
                        ipAddress:
                          description: Its daemon's address.
                          type: string
                      required:
                      - index
                      - ipAddress
                      type: object
                    type: array
                  slots:
                    description: How many places the clique has.
                    format: int32
                    maximum: 1024.0
                    minimum: 1.0
                    type: integer
                required:
                - domainUID
                - index
                - name
                - namespace
                - slots
                type: object
              mayDrain:
                description: >-
                  The GPUs in use that may go off offer for a change of their sharing, by the
                  policy's maxDraining. Absent means all.
                items:
                  type: string
                nullable: true
                type: array
              migManager:
                description: >-
                  True when the Node has the labels of NVIDIA's MIG manager. The agent then only
                  reads how the GPUs are cut.
                type: boolean
              pause:
                description: >-
                  While this holds, the agent offers nothing and keeps no driver open. From the
                  Node's annotation oarlock.dev/pause, or the labels of a driver upgrade.
                nullable: true
                properties:
                  cause:
                    description: What has asked for it, in words.
                    type: string
                  until:
                    description: When it ends by itself, by the node's clock.
                    format: date-time
                    nullable: true
                    type: string
                required:
                - cause
                type: object
              sharing:
                description: The rules of the SharingPolicy that applies.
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
            description: What the node has. Only its agent writes it.
            nullable: true
            properties:
              audited:
                description: The last value of spec.audit for which an audit has finished.
                nullable: true
                type: string
              conditions:
                description: "Ready: the kubelet is served. Configured: the sharing rules are in force. Consistent: the audit found nothing that it could not repair. Claims, only where DRA is asked for: the drivers are registered and their devices published."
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
              devices:
                default: []
                description: Every accelerator found, and those that have vanished.
                items:
                  properties:
                    allocations:
                      description: >-
                        Who holds it. An init container's units may be used again by later containers
                        of its pod.
                      items:
                        properties:
                          claim:
                            description: >-
                              The ResourceClaim through which it has them. All who name one claim have the
                              same units.
                            nullable: true
                            type: string
                          container:
                            description: The container.
                            type: string
                          instances:
                            description: The MIG instances that those units are.
                            items:
                              description: An instance, or the place for one.
                              properties:
                                profile:
                                  description: The ID of its profile.
                                  format: int32
                                  maximum: 2147483647
                                  minimum: 0.0
                                  type: integer
                                start:
                                  description: The first of its memory slices.
                                  format: int32
                                  maximum: 2147483647
                                  minimum: 0.0
                                  type: integer
                              required:
                              - profile
                              - start
                              type: object
                            type: array
                          pod:
                            description: The pod, as namespace/name. Empty when the holder is unknown.
                            type: string
                          podUID:
                            description: The pod's UID, where it is known.
                            nullable: true
                            type: string
                          resource:
                            description: What it asked for.
                            type: string
                          units:
                            description: How many units of this device it holds.
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            type: integer
                        required:
                        - container
                        - pod
                        - resource
                        - units
                        type: object
                      type: array
                    amd:
                      description: What only an AMD GPU has.
                      nullable: true
                      properties:
                        computeUnits:
                          description: How many compute units it has.
                          format: int64
                          minimum: 0.0
                          type: integer
                        deviceId:
                          description: Its PCI device ID, such as 74a1.
                          type: string
                        driverVersion:
                          description: The version of amdgpu. The kernel's own driver has none.
                          nullable: true
                          type: string
                        gfxTarget:
                          description: "Its instruction set as the driver numbers it: 90402 is gfx942. It is 0 on old kernels."
                          format: int64
                          minimum: 0.0
                          type: integer
                        partitionMode:
                          description: >-
                            The GPU's compute and memory modes, joined by an underscore. Absent where it
                            cannot be partitioned.
                          nullable: true
                          type: string
                        pciAddress:
                          description: The address of the GPU, which all its partitions have.
                          type: string
                        simds:
                          description: How many SIMD units it has.
                          format: int64
                          minimum: 0.0
                          type: integer
                      required:
                      - computeUnits
                      - deviceId
                      - gfxTarget
                      - pciAddress
                      - simds
                      type: object
                    awaitsChange:
                      description: >-
                        True when the rules want it shared in another way, and that waits for its pods
                        to end.
                      type: boolean
                    computeCapability:
                      description: A GPU's CUDA compute capability, such as 9.0.
                      nullable: true
                      type: string
                    dormantOffer:
                      description: For an on-demand GPU that is in use, the offer that returns once it is idle.
                      nullable: true
                      properties:
                        maxContainers:
                          description: The most containers that may hold units at once, where MPS caps its clients.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          nullable: true
                          type: integer
                        maxPerContainer:
                          description: The most units that one container may take. Absent for a whole device.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          nullable: true
                          type: integer
                        resource:
                          description: What pods ask for.
                          type: string
                        units:
                          description: How many units the device has.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          type: integer
                      required:
                      - resource
                      - units
                      type: object
                    dra:
                      description: Set when claims can have it.
                      nullable: true
                      properties:
                        minor:
                          description: The number in the names of its devices, as in gpu-3.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          type: integer
                        offerAs:
                          description: DRA, or Both when the device plugin has its offers too.
                          enum:
                          - DevicePlugin
                          - DRA
                          - Both
                          type: string
                      required:
                      - minor
                      - offerAs
                      type: object
                    draForms:
                      description: >-
                        What its ResourceSlice lists while it is idle. Given only where a pod can take
                        it in another way, which takes it out of the slice.
                      items:
                        description: A GPU as one device, or as several shares or MIG instances that are alike.
                        properties:
                          attributes:
                            additionalProperties:
                              description: DeviceAttribute must have exactly one field set.
                              properties:
                                bool:
                                  description: BoolValue is a true/false value.
                                  type: boolean
                                bools:
                                  description: BoolValues is a non-empty list of true/false values.
                                  items:
                                    type: boolean
                                  type: array
                                int:
                                  description: IntValue is a number.
                                  format: int64
                                  type: integer
                                ints:
                                  description: |-
                                    IntValues is a non-empty list of numbers.

                                    This is an alpha field and requires enabling the DRAListTypeAttributes feature gate.
                                  items:
                                    format: int64
                                    type: integer
                                  type: array
                                string:
                                  description: StringValue is a string. Must not be longer than 64 characters.
                                  type: string
                                strings:
                                  description: |-
                                    StringValues is a non-empty list of strings. Each string must not be longer than 64 characters.

                                    This is an alpha field and requires enabling the DRAListTypeAttributes feature gate.
                                  items:
                                    type: string
                                  type: array
                                version:
                                  description: >-
                                    VersionValue is a semantic version according to semver.org spec 2.0.0. Must not
                                    be longer than 64 characters.
                                  type: string
                                versions:
                                  description: |-
                                    VersionValues is a non-empty list of semantic versions according to semver.org spec 2.0.0. Each version string must not be longer than 64 characters.

                                    This is an alpha field and requires enabling the DRAListTypeAttributes feature gate.
                                  items:
                                    type: string
                                  type: array
                              type: object
                            description: The attributes of each device.
                            type: object
                          instances:
                            description: The MIG instances, if those are the devices.
                            items:
                              description: An instance, or the place for one.
                              properties:
                                profile:
                                  description: The ID of its profile.
                                  format: int32
                                  maximum: 2147483647
                                  minimum: 0.0
                                  type: integer
                                start:
                                  description: The first of its memory slices.
                                  format: int32
                                  maximum: 2147483647
                                  minimum: 0.0
                                  type: integer
                              required:
                              - profile
                              - start
                              type: object
                            type: array
                          memoryMiB:
                            description: The memory of each device, where it is limited.
                            format: int64
                            minimum: 0.0
                            nullable: true
                            type: integer
                          shares:
                            description: How many shares there are. Absent for the whole GPU.
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            nullable: true
                            type: integer
                        required:
                        - attributes
                        type: object
                      type: array
                    fatal:
                      description: "For an unhealthy device: true when it stays so until it is reset or cleared, and false when the fault may pass."
                      nullable: true
                      type: boolean
                    health:
                      description: Whether it is fit for use.
                      enum:
                      - Healthy
                      - Unhealthy
                      type: string
                    id:
                      description: >-
                        An NVIDIA GPU's UUID, a Gaudi card's serial number, an AMD GPU's PCI address,
                        or the name of a further partition of that.
                      type: string
                    idleSince:
                      description: >-
                        Since when it has been held and has done no work, once that is longer than the
                        agent's setting.
                      format: date-time
                      nullable: true
                      type: string
                    index:
                      description: Its index among its vendor's devices.
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      type: integer
                    injection:
                      description: "How it gets into a container: by variables for the vendor's runtime, by its CDI name, or with the driver's folder mounted."
                      enum:
                      - env
                      - cdi
                      - mounts
                      nullable: true
                      type: string
                    memoryMiB:
                      description: Its memory.
                      format: int64
                      minimum: 0.0
                      type: integer
                    message:
                      description: The same, in words.
                      nullable: true
                      type: string
                    mig:
                      description: Set for a GPU in MIG mode.
                      nullable: true
                      properties:
                        closed:
                          description: >-
                            The places that are off offer because of a fault, or of a process that is in no
                            pod.
                          items:
                            description: An instance, or the place for one.
                            properties:
                              profile:
                                description: The ID of its profile.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              start:
                                description: The first of its memory slices.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                            required:
                            - profile
                            - start
                            type: object
                          type: array
                        computeSlices:
                          description: How many compute slices the whole GPU has.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          type: integer
                        faults:
                          description: The faults that reach one instance only.
                          items:
                            properties:
                              fatal:
                                description: True when it stays so until it is cleared, and false when the fault may pass.
                                type: boolean
                              message:
                                description: The same, in words.
                                type: string
                              reason:
                                description: Why it is unhealthy.
                                type: string
                              slot:
                                description: The instance.
                                properties:
                                  profile:
                                    description: The ID of its profile.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  start:
                                    description: The first of its memory slices.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                required:
                                - profile
                                - start
                                type: object
                            required:
                            - fatal
                            - message
                            - reason
                            - slot
                            type: object
                          type: array
                        instances:
                          description: The instances that exist.
                          items:
                            properties:
                              slot:
                                description: Its profile and its place.
                                properties:
                                  profile:
                                    description: The ID of its profile.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  start:
                                    description: The first of its memory slices.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                required:
                                - profile
                                - start
                                type: object
                              uuid:
                                description: Its UUID, which may change when it is cut again.
                                type: string
                            required:
                            - slot
                            - uuid
                            type: object
                          type: array
                        onDemand:
                          description: True when an instance is cut for each pod that asks for one.
                          type: boolean
                        profiles:
                          description: >-
                            The profiles that pods can ask for. Unless it is cut on demand, their starts
                            are those of the instances that exist.
                          items:
                            description: A size of instance.
                            properties:
                              computeSlices:
                                description: How many of the GPU's compute slices an instance has.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              engines:
                                default:
                                  copy: 0
                                  decoder: 0
                                  encoder: 0
                                  jpeg: 0
                                  ofa: 0
                                description: An instance's engines.
                                properties:
                                  copy:
                                    description: Copy engines.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  decoder:
                                    description: Video decoders.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  encoder:
                                    description: Video encoders.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  jpeg:
                                    description: JPEG decoders.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                  ofa:
                                    description: Optical flow accelerators.
                                    format: int32
                                    maximum: 2147483647
                                    minimum: 0.0
                                    type: integer
                                required:
                                - copy
                                - decoder
                                - encoder
                                - jpeg
                                - ofa
                                type: object
                              id:
                                description: The driver's number for it.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              memoryMiB:
                                description: An instance's memory.
                                format: int64
                                minimum: 0.0
                                type: integer
                              memorySlices:
                                description: >-
                                  How many of the GPU's memory slices an instance covers. No two instances cover
                                  the same one.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              most:
                                description: The most instances of it that the GPU can have.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              multiprocessors:
                                description: An instance's streaming multiprocessors.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              name:
                                description: Its name, such as 2g.20gb.
                                type: string
                              resource:
                                description: What pods ask for.
                                type: string
                              starts:
                                description: The memory slices at which an instance can start.
                                items:
                                  format: int32
                                  maximum: 2147483647
                                  minimum: 0.0
                                  type: integer
                                type: array
                            required:
                            - computeSlices
                            - id
                            - memoryMiB
                            - memorySlices
                            - most
                            - multiprocessors
                            - name
                            - resource
                            - starts
                            type: object
                          type: array
                        withdrawn:
                          description: >-
                            The places that are off offer for as long as pods hold the instances that they
                            overlap.
                          items:
                            description: An instance, or the place for one.
                            properties:
                              profile:
                                description: The ID of its profile.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                              start:
                                description: The first of its memory slices.
                                format: int32
                                maximum: 2147483647
                                minimum: 0.0
                                type: integer
                            required:
                            - profile
                            - start
                            type: object
                          type: array
                      required:
                      - computeSlices
                      type: object
                    numaNode:
                      description: The NUMA node that it is attached to, where that is known.
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      nullable: true
                      type: integer
                    offers:
                      description: Its capacity, held units included. Empty while it takes no new pods.
                      items:
                        properties:
                          maxContainers:
                            description: The most containers that may hold units at once, where MPS caps its clients.
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            nullable: true
                            type: integer
                          maxPerContainer:
                            description: The most units that one container may take. Absent for a whole device.
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            nullable: true
                            type: integer
                          resource:
                            description: What pods ask for.
                            type: string
                          units:
                            description: How many units the device has.
                            format: int32
                            maximum: 2147483647
                            minimum: 0.0
                            type: integer
                        required:
                        - resource
                        - units
                        type: object
                      type: array
                    onDemand:
                      description: >-
                        True when it is offered both whole and in shares while idle, and otherwise in
                        the form in which it is held.
                      type: boolean
                    product:
                      description: Its product name.
                      type: string
                    reason:
                      description: Why it is unhealthy, or healthy and off offer.
                      nullable: true
                      type: string
                    strategy:
                      default: Exclusive
                      description: How it is shared now.
                      enum:
                      - MPS
                      - TimeSlicing
                      - Exclusive
                      - MIG
                      type: string
                    vanished:
                      description: >-
                        True when the driver no longer shows it. Its other fields are as it was last
                        seen.
                      type: boolean
                    vendor:
                      description: Who made it.
                      enum:
                      - nvidia
                      - intel
                      - amd
                      type: string
                    wiring:
                      description: >-
                        How it is connected to the others. Given only on a node with GPUs that are on
                        demand or offered to claims, where the scheduler chooses among them.
                      nullable: true
                      properties:
                        board:
                          description: The ID of its board, if it shares that with another GPU.
                          format: int32
                          maximum: 2147483647
                          minimum: 0.0
                          nullable: true
                          type: integer
                        bridges:
                          description: The host bridge, and then each PCI bridge above it.
                          items:
                            type: string
                          type: array
                        nvlinks:
                          description: The PCI address at the far end of each active NVLink.
                          items:
                            type: string
                          type: array
                        pciAddress:
                          description: Its PCI address.
                          type: string
                      required:
                      - pciAddress
                      type: object
                  required:
                  - health
                  - id
                  - index
                  - memoryMiB
                  - product
                  - vendor
                  type: object
                type: array
              drivers:
                description: The DRA drivers that the agent is on this node.
                items:
                  type: string
                type: array
              fabric:
                description: The node's place in the NVLink fabric. Absent on a node with no NVIDIA GPU.
                nullable: true
                properties:
                  cliqueID:
                    default: ""
                    description: >-
                      The NVLink clique, as cluster UUID, a dot and a number. Empty when the node has
                      none.
                    type: string
                  domainUID:
                    description: The domain that the node is set up for.
                    nullable: true
                    type: string
                  held:
                    description: >-
                      True when the node is wanted elsewhere, and a container still holds a channel
                      of this domain.
                    type: boolean
                  ipAddress:
                    description: The address at which peers reach this node's daemon.
                    nullable: true
                    type: string
                  message:
                    description: >-
                      Why the daemon is failing. On a node that is in no domain, why its last one
                      failed.
                    nullable: true
                    type: string
                  ready:
                    default: false
                    description: True when that domain's daemon answers, or the node needs none.
                    type: boolean
                  unreachable:
                    description: The indices of the peers that the daemon has no connection to.
                    items:
                      format: int32
                      maximum: 2147483647
                      minimum: 0.0
                      type: integer
                    type: array
                type: object
              healthy:
                default: ""
                description: Healthy devices out of all, such as 7/8.
                type: string
              migCapable:
                description: True when one of the GPUs supports MIG.
                type: boolean
              nvidiaDriverVersion:
                description: The NVIDIA driver's version.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              resources:
                description: The resources that the agent serves to the kubelet.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: NodeDevices
        type: object
    served: true
    storage: true
    subresources:
      status: {}

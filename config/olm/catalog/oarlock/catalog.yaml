# Generated from config/olm/base by `make generate`.
defaultChannel: alpha
icon:
  base64data: >-
    PHN2ZyB4bWxucz0iaHR0cDovL3d3dy53My5vcmcvMjAwMC9zdmciIHZpZXdCb3g9IjAgMCA2NCA2NCI+PHJlY3Qgd2lkdGg9IjY0IiBoZWlnaHQ9IjY0IiByeD0iMTIiIGZpbGw9IiMxNDQwNWMiLz48cGF0aCBkPSJNMTkgMTJ2MTBhMTMgMTMgMCAwIDAgMjYgMFYxMk0zMiAzNXYxOCIgZmlsbD0ibm9uZSIgc3Ryb2tlPSIjZmZmIiBzdHJva2Utd2lkdGg9IjYiIHN0cm9rZS1saW5lY2FwPSJyb3VuZCIvPjxjaXJjbGUgY3g9IjMyIiBjeT0iMjEiIHI9IjYiIGZpbGw9IiNmMmE5M2IiLz48L3N2Zz4=
  mediatype: image/svg+xml
name: oarlock
schema: olm.package
---
entries:
- name: oarlock.v0.2.0
  skipRange: <0.2.0
name: alpha
package: oarlock
schema: olm.channel
---
image: oarlock-bundle:0.2.0
name: oarlock.v0.2.0
package: oarlock
properties:
- type: olm.package
  value:
    packageName: oarlock
    version: "0.2.0"
- type: olm.gvk
  value:
    group: oarlock.dev
    kind: ComputeDomain
    version: v1alpha1
- type: olm.gvk
  value:
    group: oarlock.dev
    kind: NodeDevices
    version: v1alpha1
- type: olm.gvk
  value:
    group: oarlock.dev
    kind: PodGroup
    version: v1alpha1
- type: olm.gvk
  value:
    group: oarlock.dev
    kind: Queue
    version: v1alpha1
- type: olm.gvk
  value:
    group: oarlock.dev
    kind: SharingPolicy
    version: v1alpha1
- type: olm.csv.metadata
  value:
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
    crdDescriptions:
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
- image: oarlock-bundle:0.2.0
  name: ""
schema: olm.bundle

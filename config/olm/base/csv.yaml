# The parts of the ClusterServiceVersion that config/default cannot supply. `make generate` adds the rest.
apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  annotations:
    capabilities: Basic Install
    categories: AI/Machine Learning
    description: Devices, MPS sharing, gang scheduling and NVLink domains for NVIDIA, AMD and Intel Gaudi clusters.
    operatorframework.io/suggested-namespace: oarlock-system
    operatorframework.io/suggested-namespace-template: >-
      {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "oarlock-system",
      "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}
    operators.operatorframework.io/internal-objects: '["nodedevices.oarlock.dev"]'
spec:
  displayName: Oarlock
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
  keywords: [gpu, gaudi, mps, gang-scheduling, nvlink]
  maturity: alpha
  minKubeVersion: 1.33.0
  provider: {name: Oarlock maintainers}
  maintainers:
  - {name: Oarlock maintainers, email: maintainers@example.com}
  links:
  - {name: Documentation, url: "https://example.com/oarlock"}
  icon:
  - mediatype: image/svg+xml
    base64data: PHN2ZyB4bWxucz0iaHR0cDovL3d3dy53My5vcmcvMjAwMC9zdmciIHZpZXdCb3g9IjAgMCA2NCA2NCI+PHJlY3Qgd2lkdGg9IjY0IiBoZWlnaHQ9IjY0IiByeD0iMTIiIGZpbGw9IiMxNDQwNWMiLz48cGF0aCBkPSJNMTkgMTJ2MTBhMTMgMTMgMCAwIDAgMjYgMFYxMk0zMiAzNXYxOCIgZmlsbD0ibm9uZSIgc3Ryb2tlPSIjZmZmIiBzdHJva2Utd2lkdGg9IjYiIHN0cm9rZS1saW5lY2FwPSJyb3VuZCIvPjxjaXJjbGUgY3g9IjMyIiBjeT0iMjEiIHI9IjYiIGZpbGw9IiNmMmE5M2IiLz48L3N2Zz4=
  # A scheduler must count the pods of every namespace.
  installModes:
  - {type: OwnNamespace, supported: false}
  - {type: SingleNamespace, supported: false}
  - {type: MultiNamespace, supported: false}
  - {type: AllNamespaces, supported: true}

apiVersion: v2
name: oarlock
description: "A Kubernetes operator for GPU and Gaudi clusters: devices, MPS sharing, gangs and NVLink domains"
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.33.0-0"
keywords: [gpu, gaudi, mps, gang-scheduling, nvlink]
maintainers:
- name: Oarlock maintainers

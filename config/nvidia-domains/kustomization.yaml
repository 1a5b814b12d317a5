# Optional: for workloads that are written for NVIDIA's ComputeDomain, in a cluster that lacks its CRD.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- computedomains.yaml

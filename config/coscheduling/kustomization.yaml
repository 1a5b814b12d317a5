# Optional: for clusters whose training operators create scheduling.x-k8s.io PodGroups, and that lack the CRD.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- podgroups.yaml

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- sharing-policy.yaml
- shared-pods.yaml
- train.yaml
- too-large.yaml

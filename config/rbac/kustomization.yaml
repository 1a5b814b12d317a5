apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- namespace.yaml
- operator.yaml
- node-manager.yaml
- agent.yaml
- keeper.yaml
- privileged.yaml
- users.yaml

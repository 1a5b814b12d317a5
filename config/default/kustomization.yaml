apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../../crds
- ../rbac
- ../admission
- ../operator
images:
- name: oarlock
  newTag: 0.2.0

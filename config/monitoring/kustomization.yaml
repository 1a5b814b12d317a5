# Optional: needs the Prometheus operator's CRDs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: oarlock-system
resources:
- pod-monitors.yaml
- prometheus-rule.yaml
configMapGenerator:
- name: oarlock-dashboard
  files: [oarlock.json=dashboard.json]
  options:
    disableNameSuffixHash: true
    # The label that Grafana's dashboard sidecar looks for.
    labels: {grafana_dashboard: "1"}

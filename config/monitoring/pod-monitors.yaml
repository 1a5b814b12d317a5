apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: oarlock-operator}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: oarlock, app.kubernetes.io/component: operator}
  podMetricsEndpoints:
  - port: metrics
    relabelings:
    # The default job label holds the namespace, which the rules cannot know.
    - {action: replace, targetLabel: job, replacement: oarlock-operator}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: oarlock-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: oarlock, app.kubernetes.io/component: agent}
  podMetricsEndpoints:
  - port: metrics
    relabelings:
    - {action: replace, targetLabel: job, replacement: oarlock-agent}
    - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}

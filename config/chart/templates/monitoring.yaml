{{- if .Values.monitoring.enabled }}
{{- range ternary (list "operator" "agent") (list "operator") .Values.agents.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: oarlock-{{ . }}
  namespace: {{ quote $.Release.Namespace }}
  {{- with $.Values.monitoring.labels }}
  labels: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels: {{- include "oarlock.labels" . | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    relabelings:
    - {action: replace, targetLabel: job, replacement: oarlock-{{ . }} }
    {{- if eq . "agent" }}
    - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
    {{- end }}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: oarlock
  namespace: {{ quote .Release.Namespace }}
  {{- with .Values.monitoring.labels }}
  labels: {{- toYaml . | nindent 4 }}
  {{- end }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: oarlock-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {grafana_dashboard: "1"}
data:
  oarlock.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

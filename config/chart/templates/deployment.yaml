{{- $labels := include "oarlock.labels" "operator" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: oarlock-operator
  namespace: {{ quote .Release.Namespace }}
  labels: {{- nindent 4 $labels }}
spec:
  replicas: {{ int .Values.operator.replicas }}
  selector:
    matchLabels: {{- nindent 6 $labels }}
  template:
    metadata:
      labels: {{- nindent 8 $labels }}
      {{- with include "oarlock.settings" . }}
      annotations:
        # New settings restart the operator, which then rolls the agents.
        checksum/settings: {{ sha256sum . | quote }}
      {{- end }}
    spec:
      serviceAccountName: oarlock-operator
      priorityClassName: system-cluster-critical
      {{- include "oarlock.pod" . | nindent 6 }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- nindent 12 $labels }}
      containers:
      - name: operator
        args: [operator, "--metrics-addr=[::]:8080"]
        {{- include "oarlock.container" . | nindent 8 }}
        env:
        - name: OARLOCK_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        ports:
        - {name: metrics, containerPort: 8080}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5

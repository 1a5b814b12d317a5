{{- with include "oarlock.settings" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: oarlock-settings
  namespace: {{ quote $.Release.Namespace }}
data: {{- nindent 2 . }}
{{- end }}

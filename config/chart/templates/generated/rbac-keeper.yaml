{{- if .Values.agents.enabled }}
# Generated from config/rbac/keeper.yaml by `make generate`.
# The keeper has no access to the API.
apiVersion: v1
kind: ServiceAccount
metadata: {name: oarlock-keeper, namespace: "{{ .Release.Namespace }}"}
automountServiceAccountToken: false
{{- end }}

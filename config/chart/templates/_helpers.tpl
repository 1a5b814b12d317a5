{{- define "oarlock.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "oarlock.labels" -}}
app.kubernetes.io/name: oarlock
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* What the operator's pod and the uninstall Job's have in common. */}}
{{- define "oarlock.pod" -}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 0 }}
{{- end }}
{{- with .Values.operator.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.operator.tolerations }}
tolerations: {{- toYaml . | nindent 0 }}
{{- end }}
{{- end }}

{{- define "oarlock.container" -}}
image: {{ include "oarlock.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
envFrom:
- configMapRef: {name: oarlock-settings, optional: true}
{{- with .Values.operator.resources }}
resources: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The data of oarlock-settings. It holds only what was set, so that the defaults live in the program alone. */}}
{{- define "oarlock.settings" -}}
{{- $agents := .Values.agents }}
{{- $data := dict }}
{{- range $name, $value := dict
  "OARLOCK_DRIVER_ROOT" $agents.driverRoot
  "OARLOCK_KUBELET_DIR" $agents.kubeletDir
  "OARLOCK_STATE_DIR" $agents.stateDir
  "OARLOCK_INJECTION" $agents.injection
  "OARLOCK_RUNTIME_CLASS" $agents.runtimeClass
  "OARLOCK_MANAGE_DAEMONSETS" (ternary "" "false" $agents.enabled)
  "OARLOCK_SCHEDULER_NAMES" (join "," .Values.schedulerNames)
  "OARLOCK_LOG_FORMAT" .Values.log.format
  "OARLOCK_LOG_LEVEL" .Values.log.level
}}
  {{- if $value }}{{ $_ := set $data $name $value }}{{ end }}
{{- end }}
{{- /* For these two, empty is a choice. */}}
{{- if kindIs "map" $agents.nodeSelector }}
  {{- $pairs := list }}
  {{- range $key, $value := $agents.nodeSelector }}{{ $pairs = append $pairs (printf "%s=%s" $key $value) }}{{ end }}
  {{- $_ := set $data "OARLOCK_AGENT_NODE_SELECTOR" (join "," $pairs) }}
{{- end }}
{{- if kindIs "slice" $agents.tolerations }}
  {{- $_ := set $data "OARLOCK_AGENT_TOLERATIONS" (toJson $agents.tolerations) }}
{{- end }}
{{- /* toString would write a million as 1e+06. */}}
{{- range $name, $value := .Values.settings }}
  {{- $_ := set $data $name (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- with $data }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* Takes the weight: lower ones are created first. */}}
{{- define "oarlock.hook" -}}
helm.sh/hook: pre-delete
helm.sh/hook-weight: {{ quote . }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

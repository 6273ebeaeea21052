{{/* What the pods have in common. SETTINGS is a group of values, such as .Values.serving. */}}

{{/* Takes (list $ SETTINGS). */}}
{{- define "stream-npu.pod" -}}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
tolerations: {{ toJson (first .).Values.tolerations }}
securityContext: {{ toJson (last .).podSecurityContext }}
{{- end }}

{{/* Takes (list $ SETTINGS). */}}
{{- define "stream-npu.container" -}}
{{ $image := (first .).Values.image -}}
{{ $context := dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false -}}
{{ $_ := set $context "capabilities" (dict "drop" (list "ALL")) -}}
{{ $_ := set $context "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{ range $field, $value := (last .).securityContext }}{{ $_ := set $context $field $value }}{{ end -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{ toJson $context }}
{{- end }}

{{/* Takes (list SETTINGS OWN), where OWN is the chart's annotations in YAML. The user's win. */}}
{{- define "stream-npu.podAnnotations" -}}
annotations: {{ mergeOverwrite (fromYaml (last .)) (first .).podAnnotations | toJson }}
{{- end }}

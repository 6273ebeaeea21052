{{/* What several templates need to know of the daemons. Each takes $. */}}

{{/* The Secret with the callers' tokens, or nothing if they need none. */}}
{{- define "stream-npu.tokenSecret" -}}
{{- if not .Values.serving.allowAnonymous -}}
{{ .Values.serving.tokenSecret | default (include "stream-npu.plainName" (list . "serving-tokens")) }}
{{- end }}
{{- end }}

{{- define "stream-npu.serverName" -}}
{{ $service := include "stream-npu.plainName" (list . "serving") -}}
{{ .Values.serving.tls.serverName | default (printf "%s.%s.svc" $service .Release.Namespace) }}
{{- end }}

{{- define "stream-npu.servingPriority" -}}
{{ .Values.serving.priorityClassName | default (include "stream-npu.plainName" (list . "serving")) | quote }}
{{- end }}

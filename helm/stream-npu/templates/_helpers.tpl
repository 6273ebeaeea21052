{{/* These three take (list $ COMPONENT). */}}

{{- define "stream-npu.name" -}}
{{ printf "%s-%s" (first .).Release.Name (last .) | quote }}
{{- end }}

{{- define "stream-npu.selector" -}}
app.kubernetes.io/name: stream-npu
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "stream-npu.metadata" -}}
name: {{ include "stream-npu.name" . }}
labels:
  {{- include "stream-npu.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes (list $ MODE), and gives the resource that cards in that mode are offered as. */}}
{{- define "stream-npu.resource" -}}
{{ $names := dict "whole" "npu" "cluster" "npu-cluster" "shared" "npu-shared" -}}
{{ (first .).Values.resourcePrefix }}/{{ get $names (last .) }}
{{- end }}

{{/* An argument or a variable's value, in which the kubelet must not expand $(NAME). */}}
{{- define "stream-npu.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* What all pods have in common. */}}
{{- define "stream-npu.pod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* What all containers have in common. Takes (list $ USER_ID). */}}
{{- define "stream-npu.container" -}}
{{ $image := (first .).Values.image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  runAsNonRoot: {{ ne (last .) 0 }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Names and labels. The first four take (list $ COMPONENT). */}}

{{/* RELEASE-COMPONENT, with the release's name cut so that the whole fits a Service or a label. */}}
{{- define "stream-npu.plainName" -}}
{{ (first .).Release.Name | trunc (sub 62 (len (last .)) | int) | trimAll "-." }}-{{ last . }}
{{- end }}

{{- define "stream-npu.name" -}}
{{ include "stream-npu.plainName" . | quote }}
{{- end }}

{{- define "stream-npu.selector" -}}
app.kubernetes.io/name: stream-npu
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* For an object that has no namespace. */}}
{{- define "stream-npu.clusterMetadata" -}}
name: {{ include "stream-npu.name" . }}
labels:
  {{- include "stream-npu.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "stream-npu.metadata" -}}
{{ include "stream-npu.clusterMetadata" . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* Takes (list $ MODE), and gives the resource that cards in that mode are offered as. */}}
{{- define "stream-npu.resource" -}}
{{ (first .).Values.resourcePrefix }}/npu{{ if ne (last .) "whole" }}-{{ last . }}{{ end }}
{{- end }}

{{/* An argument or a variable's value, in which the kubelet must not expand $(NAME). */}}
{{- define "stream-npu.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* Takes a list, and gives its items to follow those of a list in the template. */}}
{{- define "stream-npu.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The daemon's arguments for following NPUModels, as list items. */}}
{{- define "stream-npu.npuModels.args" -}}
{{- if .Values.npuModels.enabled -}}
- --kubernetes
{{- range .Values.npuModels.allowedSources }}
- {{ include "stream-npu.literal" (print "--allow-source=" .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* The `env` and `envFrom` of its container. */}}
{{- define "stream-npu.npuModels.env" -}}
{{- if .Values.npuModels.enabled -}}
env:
  - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  {{- with .Values.npuModels.certificateAuthority }}
  - {name: STC_SOURCE_AUTHORITY, value: {{ include "stream-npu.literal" . }}}
  {{- end }}
{{- with .Values.npuModels.credentialsSecret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT), and lets its service account follow nodes. */}}
{{- define "stream-npu.nodeReader" -}}
{{ include "stream-npu.boundRole" (list "ClusterRole" .) }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}

{{/* Takes (list KIND (list $ COMPONENT)). Gives a binding, then a role that lacks only `rules`. */}}
{{- define "stream-npu.boundRole" -}}
{{ $name := include "stream-npu.name" (last .) -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}Binding
metadata:
  {{- include "stream-npu.metadata" (last .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ first . }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote (first (last .)).Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}
metadata:
  {{- include "stream-npu.metadata" (last .) | nindent 2 }}
{{- end }}

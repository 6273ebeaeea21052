{{/* Takes (list KIND (list $ COMPONENT)). Gives a binding, then a role that lacks only `rules`. */}}
{{- define "stream-npu.boundRole" -}}
{{ $name := include "stream-npu.name" (last .) -}}
{{ $metadata := eq (first .) "Role" | ternary "stream-npu.metadata" "stream-npu.clusterMetadata" -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}Binding
metadata:
  {{- include $metadata (last .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ first . }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote (first (last .)).Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}
metadata:
  {{- include $metadata (last .) | nindent 2 }}
{{- end }}

{{/* Takes (list $ COMPONENT), and lets its service account follow nodes. */}}
{{- define "stream-npu.nodeReader" -}}
{{ include "stream-npu.boundRole" (list "ClusterRole" .) }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
{{- end }}

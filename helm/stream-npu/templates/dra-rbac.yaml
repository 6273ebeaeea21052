{{- if .Values.dra.enabled }}
{{- $component := list . "dra" }}
{{- $plugin := include "stream-npu.name" (list . "plugin") }}
{{- range $kind := list "ClusterRole" "Role" }}
{{- $metadata := eq $kind "Role" | ternary "stream-npu.metadata" "stream-npu.clusterMetadata" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include $metadata $component | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ include "stream-npu.name" $component }}}
subjects:
  - {kind: ServiceAccount, name: {{ $plugin }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "stream-npu.clusterMetadata" $component | nindent 2 }}
# admission.yaml confines each plugin to the slices of its own node.
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
# When it is stopped, the driver looks here to tell an uninstall from an upgrade.
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $plugin }}], verbs: [get]}
{{- end }}

{{- $component := list . "plugin" }}
{{- $name := include "stream-npu.name" $component }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
# A node has no namespace, so its Events belong in `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}

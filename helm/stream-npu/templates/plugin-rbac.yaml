{{- $component := list . "plugin" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
{{ include "stream-npu.boundRole" (list "ClusterRole" $component) }}
# admission.yaml confines each write to the plugin's own node.
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, delete]}

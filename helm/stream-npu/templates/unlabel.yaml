{{- /*
Removes the plugin's node labels after `helm uninstall`. By then the plugin's role is gone, so a
plugin pod that is still ending cannot put them back.
*/}}
{{- $component := list . "unlabel" }}
{{- $name := include "stream-npu.name" $component }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }} # After its role.
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "stream-npu.selector" $component | nindent 8 }}
    spec:
      {{- include "stream-npu.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }} # Those nodes have the image.
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        - name: unlabel
          {{- include "stream-npu.container" (list . 65532) | nindent 10 }}
          args: [unlabel, --resource-prefix, {{ quote .Values.resourcePrefix }}]
          resources:
            requests: {cpu: 10m, memory: 128Mi}

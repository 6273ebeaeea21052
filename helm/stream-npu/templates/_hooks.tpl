{{/*
Takes a dict of `component` (list $ NAME), `hook`, `kind` (Role or ClusterRole) and `rules` (YAML).
Gives a Job with an account of its own. Its container lacks only `env`, `command` and `args`.
*/}}
{{- define "stream-npu.hookJob" -}}
{{ $root := first .component -}}
{{ $name := include "stream-npu.name" .component -}}
{{ $hook := dict "helm.sh/hook" .hook "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{ $roleMetadata := eq .kind "Role" | ternary "stream-npu.metadata" "stream-npu.clusterMetadata" -}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" .component | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- include $roleMetadata .component | nindent 2 }}
  annotations: {{ toJson $hook }}
rules: {{ .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- include $roleMetadata .component | nindent 2 }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $root.Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "stream-npu.metadata" .component | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }} # After its role.
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        {{- include "stream-npu.selector" .component | nindent 8 }}
    spec:
      {{- include "stream-npu.pod" (list $root $root.Values.controller) | nindent 6 }}
      # Those nodes have the image.
      nodeSelector: {{ toJson $root.Values.nodeSelector }}
      affinity: {{ toJson $root.Values.affinity }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        - name: {{ last .component }}
          {{- include "stream-npu.container" (list $root $root.Values.controller) | nindent 10 }}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
{{- end }}

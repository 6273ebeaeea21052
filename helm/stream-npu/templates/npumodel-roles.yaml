{{- if and .Values.serving.enabled .Values.npuModels.enabled }}
{{- $write := list "create" "update" "patch" "delete" "deletecollection" }}
{{- range $role, $verbs := dict "view" (list "get" "list" "watch") "edit" $write }}
{{- /* Kubernetes adds `view` to `edit`, and `edit` to `admin`. */}}
{{- $metadata := include "stream-npu.clusterMetadata" (list $ (print "npumodels-" $role)) | fromYaml }}
{{- $_ := set $metadata.labels (print "rbac.authorization.k8s.io/aggregate-to-" $role) "true" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ toJson $metadata }}
rules:
  - apiGroups: [stream.com]
    resources: [npumodels{{ if eq $role "view" }}, npumodels/status, npumodelreports{{ end }}]
    verbs: {{ toJson $verbs }}
{{- end }}
{{- end }}

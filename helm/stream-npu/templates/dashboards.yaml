{{- if .Values.monitoring.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
{{- $component := print "dashboard-" (base $path | trimSuffix ".json") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stream-npu.labelledMetadata" (list $ $component $.Values.monitoring.dashboards.labels) | nindent 2 }}
data:
  {{- /* The sidecar writes everyone's dashboards into one folder, under these keys. */}}
  stream-npu-{{ base $path }}: |
    {{- $.Files.Get $path | nindent 4 }}
{{- end }}
{{- end }}

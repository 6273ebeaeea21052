{{/* Takes (list $ PORT), and gives the annotations by which Prometheus finds a pod's metrics. */}}
{{- define "stream-npu.scrape" -}}
{{- if (first .).Values.monitoring.scrapeAnnotations -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ last . | quote }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT LABELS), and gives metadata with those labels too. */}}
{{- define "stream-npu.labelledMetadata" -}}
{{ $metadata := include "stream-npu.metadata" (initial .) | fromYaml -}}
{{ mergeOverwrite $metadata (dict "labels" (last .)) | toYaml }}
{{- end }}

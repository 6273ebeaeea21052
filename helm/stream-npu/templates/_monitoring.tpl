{{/* Takes (list $ PORT), and gives the annotations by which Prometheus finds a pod's metrics. */}}
{{- define "stream-npu.scrape" -}}
{{- if (first .).Values.monitoring.scrapeAnnotations -}}
prometheus.io/scrape: "true"
prometheus.io/port: {{ last . | quote }}
{{- end }}
{{- end }}

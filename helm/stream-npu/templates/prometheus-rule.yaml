{{- $values := .Values.monitoring.prometheusRule }}
{{- if $values.enabled }}
{{- $rules := .Files.Get "alerts.yaml" }}
{{- range $name, $number := pick $values "errorRatio" "latencySeconds" "firstTokenSeconds" }}
{{- $rules = regexReplaceAllLiteral (print "[0-9.]+ # " $name) $rules (print $number " # " $name) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stream-npu.labelledMetadata" (list . "alerts" $values.labels) | nindent 2 }}
spec:
  {{- fromYaml $rules | toYaml | nindent 2 }}
{{- end }}

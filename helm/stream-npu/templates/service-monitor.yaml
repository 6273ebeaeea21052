{{- if .Values.monitoring.serviceMonitor.enabled }}
{{- $component := list . "metrics" }}
{{- /* A Service for each kind of pod, since Kubernetes cuts an Endpoints object off at 1,000. */}}
{{- range list "exporter" "serving" "controller" }}
{{- $metadata := include "stream-npu.metadata" $component | fromYaml }}
apiVersion: v1
kind: Service
metadata:
  {{- set $metadata "name" (include "stream-npu.plainName" (list $ (print . "-metrics"))) | toYaml | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # An unready pod's metrics say why it is so.
  selector:
    {{- include "stream-npu.selector" (list $ .) | nindent 4 }}
  ports:
    - {name: metrics, port: {{ eq . "exporter" | ternary 9836 8002 }}, targetPort: metrics}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "stream-npu.labelledMetadata" (append $component .Values.monitoring.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stream-npu.selector" $component | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/name]
  endpoints:
    - port: metrics
      relabelings: # The Operator adds `namespace` and `pod` by itself.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}

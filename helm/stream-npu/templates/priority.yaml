{{- if and .Values.serving.enabled (not .Values.serving.priorityClassName) }}
# When a daemon is replaced, a Pending pod may be given its card. The new daemon preempts that pod.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "stream-npu.clusterMetadata" (list . "serving") | nindent 2 }}
value: 1000000
description: The inference daemons of stream-npu, which must get a card on every node.
{{- end }}
{{- $critical := list }}
{{- range list .Values.priorityClassName .Values.serving.priorityClassName | uniq }}
{{- if hasPrefix "system-" . }}{{ $critical = append $critical . }}{{ end }}
{{- end }}
{{- with $critical }}
---
# GKE admits pods of these classes only where a quota covers them. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "stream-npu.metadata" (list $ "critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson . }}}
{{- end }}

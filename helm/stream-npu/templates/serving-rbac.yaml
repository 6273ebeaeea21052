{{- if .Values.serving.enabled }}
{{- $component := list . "serving" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
{{- if .Values.npuModels.enabled }}
{{ include "stream-npu.nodeReader" $component }}
{{ include "stream-npu.boundRole" (list "Role" $component) }}
rules:
  - {apiGroups: [stream.com], resources: [npumodels], verbs: [list, watch]}
  - {apiGroups: [stream.com], resources: [npumodelreports], verbs: [list, create, patch]}
{{- end }}
{{- end }}

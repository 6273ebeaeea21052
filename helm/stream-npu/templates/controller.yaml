{{- if and .Values.serving.enabled .Values.npuModels.enabled }}
{{- $component := list . "controller" }}
{{- $daemonSet := include "stream-npu.name" (list . "serving") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
spec:
  # Two at once would double its rate limits, and no request waits for it.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "stream-npu.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stream-npu.selector" $component | nindent 8 }}
      annotations:
        {{- include "stream-npu.scrape" (list . 8002) | nindent 8 }}
    spec:
      {{- include "stream-npu.pod" . | nindent 6 }}
      serviceAccountName: {{ include "stream-npu.name" $component }}
      containers:
        - name: controller
          {{- include "stream-npu.container" (list . 65532) | nindent 10 }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          args:
            - controller
            - --host=0.0.0.0
            - --replace-after={{ int .Values.controller.replaceAfterSeconds }}
            - --daemonset
            - {{ $daemonSet }}
          ports:
            - {name: metrics, containerPort: 8002}
          resources: {{ toJson .Values.controller.resources }}
          readinessProbe:
            tcpSocket: {port: metrics}
            periodSeconds: 5
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
{{ include "stream-npu.nodeReader" $component }}
{{ include "stream-npu.boundRole" (list "Role" $component) }}
rules:
  - {apiGroups: [stream.com], resources: [npumodels, npumodelreports], verbs: [list, watch]}
  - {apiGroups: [stream.com], resources: [npumodels/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $daemonSet }}], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if .Values.controller.replaceAfterSeconds }}, delete{{ end }}]}
{{- end }}

{{- if .Values.serving.enabled }}
{{- $component := list . "serving" }}
{{- $devices := .Values.serving.devices }}
{{- $resource := include "stream-npu.resource" (list . $devices.mode) }}
{{- $modes := list }}
{{- range .Values.plugin.cards }}{{ $modes = append $modes .mode }}{{ end }}
{{- if not (has $devices.mode $modes) }}
{{- fail (printf "serving.devices.mode is %q, but plugin.cards has no card in that mode" $devices.mode) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stream-npu.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stream-npu.selector" $component | nindent 8 }}
    spec:
      {{- include "stream-npu.pod" . | nindent 6 }}
      nodeSelector: {{ merge (dict (print $resource ".offered") "true") .Values.nodeSelector | toJson }}
      serviceAccountName: {{ include "stream-npu.name" $component }}
      automountServiceAccountToken: {{ .Values.npuModels.enabled }}
      containers:
        - name: serving
          {{- include "stream-npu.container" (list . 65532) | nindent 10 }}
          {{- include "stream-npu.npuModels.env" . | nindent 10 }}
          args:
            - serve
            - --host=0.0.0.0
            {{- include "stream-npu.npuModels.args" . | nindent 12 }}
            - --
            {{- range .Values.serving.models }}
            - {{ include "stream-npu.literal" . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # It asks for its cards as any pod does, so that none is booked twice.
          resources: {{ merge (dict "limits" (dict $resource $devices.count)) .Values.serving.resources | toJson }}
          startupProbe:
            grpc: {port: 8001, service: liveness}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 8001, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 8001}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
spec:
  selector:
    {{- include "stream-npu.selector" $component | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
{{- end }}

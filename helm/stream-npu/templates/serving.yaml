{{- if .Values.serving.enabled }}
{{- $component := list . "serving" }}
{{- $devices := .Values.serving.devices }}
{{- $resource := include "stream-npu.resource" (list . $devices.mode) }}
{{- $offered := 0 }}
{{- range .Values.plugin.cards }}
{{- $perCard := dict "whole" 1 "cluster" 4 "shared" (.replicas | default 4) }}
{{- if eq .mode $devices.mode }}{{ $offered = add $offered (mul .count (get $perCard .mode)) }}{{ end }}
{{- end }}
{{- if not $offered }}
{{- fail (printf "serving.devices.mode is %q, but plugin.cards has no card in that mode" $devices.mode) }}
{{- else if gt (int $devices.count) $offered }}
{{- fail (printf "serving.devices.count is %d, but plugin.cards has only %d devices in that mode" (int $devices.count) $offered) }}
{{- end }}
{{- $tls := .Values.serving.tls }}
{{- $tokens := .Values.serving.tokenSecret }}
{{- $secrets := dict }}
{{- with $tls.secret }}{{ $_ := set $secrets "tls" . }}{{ end }}
{{- with $tokens }}{{ $_ := set $secrets "tokens" . }}{{ end }}
{{- if and (not $tls.secret) (or $tls.serverName $tls.requireClientCertificate) }}
{{- fail "serving.tls.serverName and requireClientCertificate need serving.tls.secret" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stream-npu.selector" $component | nindent 6 }}
  updateStrategy:
    # No surge: the new pod needs the old one's card.
    rollingUpdate: {maxUnavailable: {{ toJson .Values.serving.maxUnavailable }}, maxSurge: 0}
  # For Services and other daemons to learn of a new pod before the next old one leaves.
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- include "stream-npu.selector" $component | nindent 8 }}
      annotations:
        {{- include "stream-npu.scrape" (list . 8002) | nindent 8 }}
    spec:
      {{- include "stream-npu.pod" . | nindent 6 }}
      nodeSelector: {{ merge (dict (print $resource ".offered") "true") .Values.nodeSelector | toJson }}
      serviceAccountName: {{ include "stream-npu.name" $component }}
      automountServiceAccountToken: {{ .Values.npuModels.enabled }}
      terminationGracePeriodSeconds: {{ add .Values.serving.shutdownDelaySeconds .Values.serving.drainSeconds }}
      containers:
        - name: serving
          {{- include "stream-npu.container" (list . 65532) | nindent 10 }}
          {{- include "stream-npu.npuModels.env" . | nindent 10 }}
          args:
            - serve
            - --host=0.0.0.0
            - --shutdown-delay={{ int .Values.serving.shutdownDelaySeconds }}
            - --drain-timeout={{ int .Values.serving.drainSeconds }}
            - --max-connection-age={{ int .Values.serving.maxConnectionAgeSeconds }}
            {{- if $tls.secret }}
            - --tls-cert=/etc/stream-npu/tls/tls.crt
            - --tls-key=/etc/stream-npu/tls/tls.key
            - --tls-peer-ca=/etc/stream-npu/tls/ca.crt
            {{- $name := $tls.serverName | default (printf "%s-serving.%s.svc" .Release.Name .Release.Namespace) }}
            - {{ include "stream-npu.literal" (print "--tls-peer-name=" $name) }}
            {{- end }}
            {{- if $tls.requireClientCertificate }}
            - --tls-client-ca=/etc/stream-npu/tls/ca.crt
            {{- end }}
            {{- if $tokens }}
            - --token-file=/etc/stream-npu/tokens/tokens
            {{- end }}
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
          # The metrics port has no TLS, so these work whatever the other two ask of a caller.
          startupProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/stream-npu/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $name, $secret := $secrets }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
{{- end }}

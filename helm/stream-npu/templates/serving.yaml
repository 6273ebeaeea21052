{{- if .Values.serving.enabled }}
{{- $component := list . "serving" }}
{{- $settings := .Values.serving }}
{{- $models := .Values.npuModels }}
{{- $resource := include "stream-npu.resource" (list . $settings.devices.mode) }}
{{- $claims := include "stream-npu.dra.servesClaims" . }}
{{- $devices := empty $claims | ternary (dict "limits" (dict $resource $settings.devices.count)) (dict "claims" (list (dict "name" "npu"))) }}
{{- $tls := $settings.tls }}
{{- $secrets := dict }}
{{- with $tls.secret }}{{ $_ := set $secrets "tls" (dict "secretName" .) }}{{ end }}
{{- with $models.credentialsSecret }}{{ $_ := set $secrets "credentials" (dict "secretName" .) }}{{ end }}
{{- with include "stream-npu.tokenSecret" . }}
{{- /* Naming the key makes the kubelet wait for it. */}}
{{- $_ := set $secrets "tokens" (dict "secretName" . "items" (list (dict "key" "tokens" "path" "tokens"))) }}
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
    rollingUpdate:
      maxSurge: {{ toJson $settings.maxSurge }}
      maxUnavailable: {{ empty $settings.maxSurge | ternary $settings.maxUnavailable 0 | toJson }}
  # For Services and other daemons to learn of a new pod before the next old one leaves.
  minReadySeconds: 5
  template:
    metadata:
      labels:
        {{- include "stream-npu.selector" $component | nindent 8 }}
      {{- /* A daemon works on what is left of its card, and the controller replaces it when nothing is. */}}
      {{- $own := printf "%s/tolerate-faults: \"%t\"\n%s" .Values.resourcePrefix $models.enabled (include "stream-npu.scrape" (list . 8002)) }}
      {{- include "stream-npu.podAnnotations" (list $settings $own) | nindent 6 }}
    spec:
      {{- include "stream-npu.pod" (list . $settings) | nindent 6 }}
      nodeSelector: {{ merge (dict (print $resource ".offered") "true") .Values.nodeSelector | toJson }}
      affinity: {{ toJson $settings.affinity }}
      priorityClassName: {{ include "stream-npu.servingPriority" . }}
      serviceAccountName: {{ include "stream-npu.name" $component }}
      automountServiceAccountToken: {{ $models.enabled }}
      terminationGracePeriodSeconds: {{ add $settings.shutdownDelaySeconds $settings.drainSeconds }}
      {{- if $claims }}
      {{- include "stream-npu.dra.podClaims" (list . (include "stream-npu.dra.servingTemplate" .)) | nindent 6 }}
      {{- end }}
      {{- if $settings.cache.hostPath }}
      initContainers:
        # The daemon may run as any user. The outer folder keeps the node's other users out.
        - name: cache
          {{- $root := dict "runAsUser" 0 "runAsGroup" 0 "runAsNonRoot" false }}
          {{- $context := omit $settings.securityContext "runAsUser" "runAsGroup" "runAsNonRoot" | deepCopy | merge $root }}
          {{- include "stream-npu.container" (list . (dict "securityContext" $context)) | nindent 10 }}
          command: [sh, -c, install -d -m 700 /cache/private && install -d -m 777 /cache/private/models]
          resources: {{ omit $settings.resources "claims" | toJson }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      {{- end }}
      containers:
        - name: serving
          {{- include "stream-npu.container" (list . $settings) | nindent 10 }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- with $models.certificateAuthority }}
            - {name: STC_SOURCE_AUTHORITY, value: {{ include "stream-npu.literal" . }}}
            {{- end }}
            {{- include "stream-npu.items" $settings.extraEnv | indent 12 }}
          args:
            - serve
            - --host=*
            - --shutdown-delay={{ int $settings.shutdownDelaySeconds }}
            - --drain-timeout={{ int $settings.drainSeconds }}
            - --max-connection-age={{ int $settings.maxConnectionAgeSeconds }}
            {{- if ne ($settings.sessionAffinity | default "None") "ClientIP" }}
            - --sequences-per-connection
            {{- end }}
            - --cache-dir=/var/cache/stream-npu
            - --cache-limit={{ mul $settings.cache.limitMiB 1048576 }}
            {{- if .Values.monitoring.vllmMetrics }}
            - --vllm-metrics
            {{- end }}
            {{- if $tls.secret }}
            - --tls-cert=/etc/stream-npu/tls/tls.crt
            - --tls-key=/etc/stream-npu/tls/tls.key
            - --tls-peer-ca=/etc/stream-npu/tls/ca.crt
            - {{ include "stream-npu.literal" (print "--tls-peer-name=" (include "stream-npu.serverName" .)) }}
            {{- end }}
            {{- if $tls.requireClientCertificate }}
            - --tls-client-ca=/etc/stream-npu/tls/ca.crt
            {{- end }}
            {{- if $secrets.tokens }}
            - --token-file=/etc/stream-npu/tokens/tokens
            {{- end }}
            {{- if $secrets.credentials }}
            - --credentials-dir=/etc/stream-npu/credentials
            {{- end }}
            {{- if $models.enabled }}
            - --kubernetes
            {{- range $models.allowedSources }}
            - {{ include "stream-npu.literal" (print "--allow-source=" .) }}
            {{- end }}
            {{- end }}
            {{- include "stream-npu.items" $settings.extraArgs | indent 12 }}
            - --
            {{- range $settings.models }}
            - {{ include "stream-npu.literal" . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # It asks for its cards as any pod does, so that none is booked twice.
          resources: {{ merge $devices $settings.resources | toJson }}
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
            - {name: cache, mountPath: /var/cache/stream-npu{{ if $settings.cache.hostPath }}, subPath: private/models{{ end }}}
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/stream-npu/{{ $name }}, readOnly: true}
            {{- end }}
            {{- include "stream-npu.items" $settings.extraVolumeMounts | indent 12 }}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: {{ quote $settings.tmpSizeLimit }}}}
        {{- with $settings.cache.hostPath }}
        - {name: cache, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- else }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        - {name: {{ $name }}, secret: {{ toJson $secret }}}
        {{- end }}
        {{- include "stream-npu.items" $settings.extraVolumes | indent 8 }}
{{- end }}

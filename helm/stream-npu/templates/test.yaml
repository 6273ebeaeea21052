{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $settings := .Values.serving }}
{{- $resource := "" }}
{{- range .Values.plugin.cards }}
{{- if ne .mode "dra" }}{{ $resource = include "stream-npu.resource" (list $ .mode) }}{{ end }}
{{- end }}
{{- if $resource }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "stream-npu.metadata" (list . "test") | nindent 2 }}
  annotations: {{ toJson $hook }}
spec:
  {{- include "stream-npu.pod" (list . $settings) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: demo
      {{- include "stream-npu.container" (list . $settings) | nindent 6 }}
      args: [demo]
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {{ dict $resource 1 | toJson }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
{{- end }}
{{- if $settings.enabled }}
{{- $secrets := dict }}
{{- with $settings.tls.secret }}{{ $_ := set $secrets "tls" . }}{{ end }}
{{- with include "stream-npu.tokenSecret" . }}{{ $_ := set $secrets "tokens" . }}{{ end }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "stream-npu.metadata" (list . "test-client") | nindent 2 }}
  annotations: {{ toJson $hook }}
spec:
  {{- include "stream-npu.pod" (list . $settings) | nindent 2 }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: client
      {{- include "stream-npu.container" (list . $settings) | nindent 6 }}
      command: [python, -c, {{ include "stream-npu.literal" (.Files.Get "check_daemon.py") }}]
      env:
        # The kubelet sets this variable, so the test needs no DNS.
        - name: SERVER
          value: $({{ include "stream-npu.plainName" (list . "serving") | upper | replace "-" "_" }}_SERVICE_HOST)
        - {name: SERVER_NAME, value: {{ include "stream-npu.literal" (include "stream-npu.serverName" .) }}}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      volumeMounts:
        {{- range $name, $_ := $secrets }}
        - {name: {{ $name }}, mountPath: /etc/stream-npu/{{ $name }}, readOnly: true}
        {{- end }}
  volumes:
    {{- range $name, $secret := $secrets }}
    - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
    {{- end }}
{{- end }}

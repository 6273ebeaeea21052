{{- if .Values.serving.enabled }}
{{- $component := list . "serving" }}
{{- $secure := .Values.serving.tls.secret }}
{{- range $name := list "serving" "serving-headless" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stream-npu.metadata" (list $ $name) | nindent 2 }}
spec:
  selector:
    {{- include "stream-npu.selector" $component | nindent 4 }}
  ipFamilyPolicy: PreferDualStack
  {{- if eq $name "serving-headless" }}
  clusterIP: None
  {{- else }}
  sessionAffinity: {{ $.Values.serving.sessionAffinity | default "None" }}
  {{- end }}
  ports:
    # A mesh or a gateway must not take TLS for plain gRPC or HTTP.
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: {{ if $secure }}tls{{ else }}grpc{{ end }}}
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ if $secure }}https{{ else }}http{{ end }}}
{{- end }}
{{- with .Values.serving.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stream-npu.selector" $component | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
      from:
        # The daemons forward requests to each other.
        - podSelector:
            matchLabels:
              {{- include "stream-npu.selector" $component | nindent 14 }}
        - podSelector:
            matchLabels:
              {{- include "stream-npu.selector" (list $ "test-client") | nindent 14 }}
        {{- range .clients }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .scrapers }}
    - ports: [{port: 8002}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

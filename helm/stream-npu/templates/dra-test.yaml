{{- /* `helm test` computes on a claimed device, which also shows that the runtime has CDI. */}}
{{- $config := get (include "stream-npu.pluginConfigs" . | fromJson) "" }}
{{- $free := dig "dra" "reservedCards" 0 $config | sub 0 }}
{{- range $config.cards }}{{ if eq .mode "dra" }}{{ $free = add $free .count }}{{ end }}{{ end }}
{{- if gt $free 0 }}
{{- $component := list . "test-dra" }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "-1") $hook | toJson }} # Before its pod.
spec:
  spec:
    devices:
      requests:
        - name: device
          firstAvailable:
            {{- range list "npu-cluster" "npu" }}
            - {name: {{ . }}, deviceClassName: {{ include "stream-npu.dra.class" (list $ .) }}}
            {{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
  annotations: {{ toJson $hook }}
spec:
  {{- include "stream-npu.pod" (list . .Values.serving) | nindent 2 }}
  {{- include "stream-npu.dra.podClaims" $component | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: demo
      {{- include "stream-npu.container" (list . .Values.serving) | nindent 6 }}
      args: [demo]
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        claims: [{name: npu}]
{{- end }}

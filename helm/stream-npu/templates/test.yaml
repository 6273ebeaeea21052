{{- $resource := include "stream-npu.resource" (list . (last .Values.plugin.cards).mode) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "stream-npu.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "stream-npu.pod" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: demo
      {{- include "stream-npu.container" (list . 65532) | nindent 6 }}
      args: [demo]
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {{ dict $resource 1 | toJson }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}

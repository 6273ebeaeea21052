{{- if .Values.serving.enabled }}
{{- $component := list . "controller" }}
{{- $settings := .Values.controller }}
{{- $daemonSet := include "stream-npu.plainName" (list . "serving") }}
{{- $tokens := empty .Values.serving.tokenSecret | ternary (include "stream-npu.tokenSecret" .) "" }}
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
      {{- /* It restarts with the daemons, and is ready once one of the new ones is. That is what
      `helm --wait` goes by, as Helm 3 is content with a DaemonSet whose only pod crashes. */}}
      {{- $daemons := include (print .Template.BasePath "/serving.yaml") . | sha256sum }}
      {{- $own := printf "checksum/daemons: %q\n%s" $daemons (include "stream-npu.scrape" (list . 8002)) }}
      {{- include "stream-npu.podAnnotations" (list $settings $own) | nindent 6 }}
    spec:
      {{- include "stream-npu.pod" (list . $settings) | nindent 6 }}
      affinity: {{ toJson $settings.affinity }}
      priorityClassName: {{ include "stream-npu.servingPriority" . }}
      serviceAccountName: {{ include "stream-npu.name" $component }}
      containers:
        - name: controller
          {{- include "stream-npu.container" (list . $settings) | nindent 10 }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            {{- include "stream-npu.items" $settings.extraEnv | indent 12 }}
          args:
            - controller
            - --host=*
            - --replace-after={{ int $settings.replaceAfterSeconds }}
            - --daemonset={{ $daemonSet }}
            {{- with $tokens }}
            - --token-secret={{ . }}
            {{- end }}
            {{- if not .Values.npuModels.enabled }}
            - --no-npumodels
            {{- end }}
            {{- include "stream-npu.items" $settings.extraArgs | indent 12 }}
          ports:
            - {name: metrics, containerPort: 8002}
          resources: {{ toJson $settings.resources }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          volumeMounts: {{ toJson $settings.extraVolumeMounts }}
      volumes: {{ toJson $settings.extraVolumes }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stream-npu.metadata" $component | nindent 2 }}
{{ include "stream-npu.boundRole" (list "Role" $component) }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ quote $daemonSet }}], verbs: [list, watch]}
  {{- with $tokens }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [list, watch, patch]}
  {{- end }}
{{- if .Values.npuModels.enabled }}
  - {apiGroups: [stream.com], resources: [npumodels, npumodelreports], verbs: [list, watch]}
  - {apiGroups: [stream.com], resources: [npumodels/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if $settings.replaceAfterSeconds }}, delete{{ end }}]}
{{ include "stream-npu.nodeReader" $component }}
{{- end }}
{{- with $tokens }}
---
# The controller writes the token. Nothing here is random, so every rendering leaves it alone.
apiVersion: v1
kind: Secret
metadata:
  {{- include "stream-npu.metadata" (list $ "serving-tokens") | nindent 2 }}
type: Opaque
{{- end }}
{{- end }}

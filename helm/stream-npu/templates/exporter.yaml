{{- if .Values.exporter.enabled }}
{{- $component := list . "exporter" }}
{{- $settings := .Values.exporter }}
{{- /* A plugin whose cards are all DRA's shows that it is up only by the driver's socket. */}}
{{- $onlyDra := false }}
{{- range include "stream-npu.pluginConfigs" . | fromJson }}
{{- $others := false }}
{{- range .cards }}{{ if ne .mode "dra" }}{{ $others = true }}{{ end }}{{ end }}
{{- if not $others }}{{ $onlyDra = true }}{{ end }}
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
      {{- include "stream-npu.podAnnotations" (list $settings (include "stream-npu.scrape" (list . 9836))) | nindent 6 }}
    spec:
      {{- include "stream-npu.pod" (list . $settings) | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      automountServiceAccountToken: false
      containers:
        - name: exporter
          # Only root may open the pod-resources socket.
          {{- include "stream-npu.container" (list . $settings) | nindent 10 }}
          args:
            - exporter
            - --host=*
            - --resource-prefix={{ .Values.resourcePrefix }}
            {{- include "stream-npu.items" $settings.extraArgs | indent 12 }}
          env: {{ toJson $settings.extraEnv }}
          ports:
            - {name: metrics, containerPort: 9836}
          resources: {{ toJson $settings.resources }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - {name: cards, mountPath: /var/lib/stream-npu, readOnly: true}
            # The cards link to it by its path on the host.
            - {name: holders, mountPath: {{ quote .Values.holdersDir }}, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            {{- if $onlyDra }}
            - {name: plugin-registry, mountPath: /var/lib/kubelet/plugins_registry, readOnly: true}
            {{- end }}
            {{- include "stream-npu.items" $settings.extraVolumeMounts | indent 12 }}
      volumes:
        - name: cards
          hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}
        - name: holders
          hostPath: {path: {{ quote .Values.holdersDir }}, type: DirectoryOrCreate}
        - name: pod-resources
          hostPath: {path: {{ quote .Values.kubelet.podResourcesDir }}, type: Directory}
        - name: device-plugins
          hostPath: {path: {{ quote .Values.kubelet.devicePluginDir }}, type: Directory}
        {{- if $onlyDra }}
        - name: plugin-registry
          hostPath: {path: {{ quote .Values.kubelet.pluginRegistryDir }}, type: Directory}
        {{- end }}
        {{- include "stream-npu.items" $settings.extraVolumes | indent 8 }}
{{- end }}

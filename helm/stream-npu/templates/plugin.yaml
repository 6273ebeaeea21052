{{- $component := list . "plugin" }}
{{- $settings := .Values.plugin }}
{{- range $configName, $config := include "stream-npu.pluginConfigs" . | fromJson }}
{{- $instance := list $ (print "plugin-" $configName | trimSuffix "-") }}
{{- $labels := include "stream-npu.selector" $component | fromYaml }}
{{- with $configName }}{{ $_ := set $labels (print $.Values.resourcePrefix "/card-config") . }}{{ end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stream-npu.metadata" $instance | nindent 2 }}
data:
  plugin.yaml: {{ toYaml $config | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "stream-npu.metadata" $instance | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0} # Only one plugin can manage a node's cards.
  template:
    metadata:
      labels: {{ toJson $labels }}
      {{- /* The plugin reads its file only at the start. */}}
      {{- $checksum := printf "checksum/config: %q" (toYaml $config | sha256sum) }}
      {{- include "stream-npu.podAnnotations" (list $settings $checksum) | nindent 6 }}
    spec:
      {{- include "stream-npu.pod" (list $ $settings) | nindent 6 }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      affinity: {{ include "stream-npu.pluginAffinity" (list $ $configName) }}
      priorityClassName: {{ quote $.Values.priorityClassName }}
      serviceAccountName: {{ include "stream-npu.name" $component }}
      {{- if include "stream-npu.dra.servesClaims" $ }}
      # On an uninstall it outlasts the daemon, whose pod cannot end without the driver.
      terminationGracePeriodSeconds: {{ add $.Values.serving.shutdownDelaySeconds $.Values.serving.drainSeconds 30 }}
      {{- end }}
      containers:
        - name: plugin
          # Root owns the kubelet's folders.
          {{- include "stream-npu.container" (list $ $settings) | nindent 10 }}
          args:
            - plugin
            - --config=/etc/stream-npu/plugin.yaml
            - --node-name=$(NODE_NAME)
            - --holders-dir
            - {{ include "stream-npu.literal" $.Values.holdersDir }}
            {{- include "stream-npu.items" $settings.extraArgs | indent 12 }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: STC_STATE_DIR, value: {{ include "stream-npu.literal" $.Values.stateDir }}}
            {{- include "stream-npu.items" $settings.extraEnv | indent 12 }}
          resources: {{ toJson $settings.resources }}
          startupProbe:
            exec: {command: [stc, plugin, --probe]}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 60
          livenessProbe:
            exec: {command: [stc, plugin, --probe]}
            periodSeconds: 60 # Each probe starts Python, which costs more than the idle plugin.
            timeoutSeconds: 15
            failureThreshold: 2
          volumeMounts:
            - {name: config, mountPath: /etc/stream-npu, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $.Values.dra.enabled }}
            - {name: plugin-registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- end }}
            # The kubelet takes the paths that the plugin hands out for the host's.
            - {name: cards, mountPath: {{ quote $.Values.stateDir }}}
            - {name: holders, mountPath: {{ quote $.Values.holdersDir }}}
            {{- include "stream-npu.items" $settings.extraVolumeMounts | indent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ include "stream-npu.name" $instance }}}
        - name: device-plugins
          hostPath: {path: {{ quote $.Values.kubelet.devicePluginDir }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ quote $.Values.kubelet.podResourcesDir }}, type: Directory}
        {{- if $.Values.dra.enabled }}
        - name: plugin-registry
          hostPath: {path: {{ quote $.Values.kubelet.pluginRegistryDir }}, type: Directory}
        - name: cdi
          hostPath: {path: {{ quote $.Values.dra.cdiDir }}, type: DirectoryOrCreate}
        {{- end }}
        - name: cards
          hostPath: {path: {{ quote $.Values.stateDir }}, type: DirectoryOrCreate}
        - name: holders
          hostPath: {path: {{ quote $.Values.holdersDir }}, type: DirectoryOrCreate}
        {{- include "stream-npu.items" $settings.extraVolumes | indent 8 }}
{{- end }}

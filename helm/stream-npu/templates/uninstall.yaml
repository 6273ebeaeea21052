{{- /* By now the roles of the plugin and the controller are gone, so neither can undo this. */}}

{{- $rules := `[{apiGroups: [""], resources: [nodes], verbs: [list, patch]}]` }}
{{ include "stream-npu.hookJob" (dict "component" (list . "unlabel") "hook" "post-delete" "kind" "ClusterRole" "rules" $rules) }}
          # `helm template | kubectl apply` runs hooks at once. The labels must then stay.
          env:
            - name: STILL_INSTALLED
              valueFrom:
                configMapKeyRef: {name: {{ include "stream-npu.name" (list . "plugin") }}, key: plugin.yaml, optional: true}
          command: [sh, -c, '[ -n "$STILL_INSTALLED" ] || exec stc "$@"', stc]
          args: [unlabel, --resource-prefix, {{ quote .Values.resourcePrefix }}]

{{- /* NPUModels outlive the daemons, whether those are uninstalled or only turned off. */}}
{{- $hook := and .Values.serving.enabled .Values.npuModels.enabled | ternary "post-delete" "post-upgrade" }}
{{- $rules = `[{apiGroups: [stream.com], resources: [npumodels], verbs: [list]}, {apiGroups: [stream.com], resources: [npumodels/status], verbs: [patch]}]` }}
{{ include "stream-npu.hookJob" (dict "component" (list . "unserve") "hook" $hook "kind" "Role" "rules" $rules) }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          args: [controller, --daemonset={{ include "stream-npu.plainName" (list . "serving") }}, --uninstalled]

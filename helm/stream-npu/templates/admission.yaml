{{- /* RBAC gives every node's pod the same rights. These policies confine each to its own objects. */}}
{{- $prefix := .Values.resourcePrefix }}
{{- $core := `apiGroups: [""]` }}

{{ include "stream-npu.policy" (list . "plugin-nodes" "plugin" (print $core ", resources: [nodes], operations: [UPDATE]")) }}
  validations:
    - expression: object.metadata.name == variables.node
      messageExpression: '"the plugin of node " + variables.node + " may change no other node"'
      reason: Forbidden
    - expression: >-
        object.?spec == oldObject.?spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
          key.startsWith("{{ $prefix }}/npu")
          || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
      message: the plugin may change only the labels that begin with {{ $prefix }}/npu
      reason: Forbidden

{{ include "stream-npu.policy" (list . "plugin-pods" "plugin" (print $core ", resources: [pods], operations: [DELETE]")) }}
  validations:
    - expression: oldObject.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"the plugin of node " + variables.node + " may evict only the pods of that node"'
      reason: Forbidden

{{ include "stream-npu.policy" (list . "plugin-events" "plugin" (print $core ", resources: [events], operations: [CREATE]")) }}
  validations:
    - expression: >-
        object.?source.?host.orValue("") == variables.node
        && (object.involvedObject.kind == "Pod"
          || object.involvedObject.kind == "Node" && object.involvedObject.name == variables.node)
      messageExpression: '"the plugin of node " + variables.node + " may report only as that node, on it or on a pod"'
      reason: Forbidden

{{ include "stream-npu.policy" (list . "plugin-slices" "plugin" "apiGroups: [resource.k8s.io], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]") }}
  validations:
    - expression: >-
        [object, oldObject].all(slice, slice == null
          || slice.spec.?nodeName.orValue("") == variables.node
          && slice.spec.pool.name == variables.node
          && slice.spec.driver == "npu.{{ $prefix }}")
      messageExpression: '"the plugin of node " + variables.node + " may write only its own slices"'
      reason: Forbidden

{{- $servesModels := and .Values.serving.enabled .Values.npuModels.enabled }}
{{- if $servesModels }}

{{ include "stream-npu.policy" (list . "serving-reports" "serving" "apiGroups: [stream.com], resources: [npumodelreports], operations: [CREATE, UPDATE]") }}
  validations:
    - expression: >-
        object.metadata.name == variables.pod
        && object.report.podUid == variables.podUid
        && object.report.node == variables.node
      messageExpression: '"the daemon in pod " + variables.pod + " may write only its own report"'
      reason: Forbidden

{{ include "stream-npu.policy" (list . "controller-pods" "controller" (print $core ", resources: [pods], operations: [DELETE]")) }}
  validations:
    - expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.kind == "DaemonSet" && owner.name == {{ include "stream-npu.name" (list . "serving") }})
      message: the controller may delete only the daemons' pods
      reason: Forbidden
{{- end }}

{{/* One that exists already can still be relabelled and deleted. */}}
{{ include "stream-npu.policy" (list . "npumodels" "" "apiGroups: [stream.com], resources: [npumodels], operations: [CREATE, UPDATE]") }}
  validations:
    {{- if $servesModels }}
    - expression: request.namespace == "{{ .Release.Namespace }}" || oldObject != null && object.spec == oldObject.spec
      message: the daemons serve only the NPUModels of the namespace {{ .Release.Namespace }}; create it there
    {{- else }}
    - expression: oldObject != null && object.spec == oldObject.spec
      message: no daemon serves NPUModels; set the chart's serving.enabled and npuModels.enabled
    {{- end }}

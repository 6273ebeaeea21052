{{- if .Values.dra.enabled }}
{{- $driver := print "npu." .Values.resourcePrefix }}
{{- $attributes := printf "device.attributes[%q]" $driver }}
{{- $servesClaims := include "stream-npu.dra.servesClaims" . }}
{{- $selectors := dict
  "npu" (printf "%[1]s.type == \"card\" && !%[1]s.reserved" $attributes)
  "npu-cluster" (printf "%[1]s.type == \"npc-cluster\" && !%[1]s.reserved" $attributes)
}}
{{- /* The scheduler does not preempt for a claim, so priority alone cannot keep the daemon's cards. */}}
{{- if $servesClaims }}{{ $_ := set $selectors "npu-serving" (print $attributes `.type == "card"`) }}{{ end }}
{{- range $kind, $selector := $selectors }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
{{- $metadata := include "stream-npu.clusterMetadata" (list $ "dra") | fromYaml }}
metadata: {{ set $metadata "name" (include "stream-npu.dra.class" (list $ $kind)) | toJson }}
spec:
  selectors:
    - cel: {expression: {{ printf "device.driver == %q && %s" $driver $selector | quote }}}
  {{- if eq $kind "npu-serving" }}
  config:
    - opaque: {driver: {{ $driver }}, parameters: {reserve: true}}
  {{- end }}
{{- end }}

{{- if $servesClaims }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "stream-npu.metadata" (list . (include "stream-npu.dra.servingTemplate" .)) | nindent 2 }}
spec:
  spec:
    {{- include "stream-npu.dra.servingClaim" . | nindent 4 }}

{{- $class := include "stream-npu.dra.class" (list . "npu-serving") }}
{{ include "stream-npu.policy" (list . "dra-reservation" "" "apiGroups: [resource.k8s.io], resources: [resourceclaims], operations: [CREATE]") }}
  validations:
    # Older versions of the API have the class in the request itself.
    - expression: >-
        request.namespace == "{{ .Release.Namespace }}"
        || dyn(object).spec.?devices.?requests.orValue([]).all(each,
          ([each, each.?exactly.orValue(each)] + each.?firstAvailable.orValue([])).all(choice,
            choice.?deviceClassName.orValue("") != "{{ $class }}"))
      message: the DeviceClass {{ $class }} is for the chart's daemon; use {{ $driver }}
      reason: Forbidden
{{- end }}
{{- end }}

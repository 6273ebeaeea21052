{{/* "true" if the daemon gets its cards through a claim. */}}
{{- define "stream-npu.dra.servesClaims" -}}
{{ if and .Values.serving.enabled (eq .Values.serving.devices.mode "dra") }}true{{ end }}
{{- end }}

{{/* Takes (list $ CONFIG WHERE), and adds DRA's cards and settings to that configuration of the plugin. */}}
{{- define "stream-npu.dra.configure" -}}
{{- $root := first . }}
{{- $config := index . 1 }}
{{- $dra := $root.Values.dra | default dict }}
{{- $hasGroup := false }}
{{- range $config.cards }}{{ if eq .mode "dra" }}{{ $hasGroup = true }}{{ end }}{{ end }}
{{- $reserved := include "stream-npu.dra.servesClaims" $root | empty | ternary 0 (int $root.Values.serving.devices.count) }}
{{- if $dra.enabled }}
{{- $count := add $dra.cards $reserved }}
{{- /* At the end, so that every other card keeps its number. */}}
{{- if and $count (not $hasGroup) }}
{{- $_ := set $config "cards" (append $config.cards (dict "count" $count "mode" "dra")) }}
{{- end }}
{{- $plugin := print $root.Release.Namespace "/" (include "stream-npu.plainName" (list $root "plugin")) }}
{{- $settings := dict "reservedCards" $reserved "daemonSet" $plugin }}
{{- if ne (toString $dra.splitCards) "half" }}{{ $_ := set $settings "splitCards" $dra.splitCards }}{{ end }}
{{- $_ := set $config "dra" $settings }}
{{- else if $hasGroup }}
{{- fail (printf "%s has a group with `mode: dra`; set dra.enabled=true, or give it another mode" (last .)) }}
{{- else if $reserved }}
{{- fail "serving.devices.mode is \"dra\"; set dra.enabled=true, or choose another mode" }}
{{- end }}
{{- end }}

{{/* Takes (list $ KIND), and gives the name of that DeviceClass: `npu`, `npu-cluster` or `npu-serving`. */}}
{{- define "stream-npu.dra.class" -}}
{{ last . }}.{{ (first .).Values.resourcePrefix }}
{{- end }}

{{/* The daemon's claim. It prefers its reserved cards, and takes others if those have failed. */}}
{{- define "stream-npu.dra.servingClaim" -}}
{{ $request := dict "deviceClassName" (include "stream-npu.dra.class" (list . "npu-serving")) "count" .Values.serving.devices.count -}}
devices:
  requests:
    - name: cards
      firstAvailable:
        - name: reserved
          {{- toYaml $request | nindent 10 }}
          selectors:
            - cel: {expression: 'device.attributes["npu.{{ .Values.resourcePrefix }}"].reserved'}
        - name: any
          {{- toYaml $request | nindent 10 }}
{{- end }}

{{/* A template cannot be changed, so another claim needs another name. */}}
{{- define "stream-npu.dra.servingTemplate" -}}
serving-{{ include "stream-npu.dra.servingClaim" . | sha256sum | trunc 8 }}
{{- end }}

{{/* Takes (list $ TEMPLATE), and gives the field of a pod that claims its devices from that template. */}}
{{- define "stream-npu.dra.podClaims" -}}
resourceClaims: [{name: npu, resourceClaimTemplateName: {{ include "stream-npu.name" . }}}]
{{- end }}

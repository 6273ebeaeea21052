{{/* Takes $, and gives each of the plugin's configurations by its name. The default's is empty. */}}
{{- define "stream-npu.pluginConfigs" -}}
{{- $configs := dict }}
{{- range $name, $changes := set (deepCopy .Values.plugin.configs) "" dict }}
{{- $config := pick $.Values.plugin "cards" "placement" "health" | deepCopy }}
{{- $_ := set (mergeOverwrite $config $changes) "resourcePrefix" $.Values.resourcePrefix }}
{{- $where := empty $name | ternary "plugin.cards" (printf "plugin.configs.%s.cards" $name) }}
{{- include "stream-npu.dra.configure" (list $ $config $where) }}
{{- $_ := set $configs $name $config }}
{{- end }}
{{- toJson $configs }}
{{- end }}

{{/* Takes (list $ NAME), and gives the affinity that selects the nodes of that configuration. */}}
{{- define "stream-npu.pluginAffinity" -}}
{{- $values := (first .).Values }}
{{- $affinity := deepCopy $values.affinity }}
{{- with keys $values.plugin.configs | sortAlpha }}
{{- $rule := dict "key" (print $values.resourcePrefix "/card-config") "operator" "NotIn" "values" . }}
{{- with last $ }}{{ $_ := mergeOverwrite $rule (dict "operator" "In" "values" (list .)) }}{{ end }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- /* A node must match any one term, so each gets the rule. */}}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (append (.matchExpressions | default list) $rule) }}{{ end }}
{{- $_ := mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}

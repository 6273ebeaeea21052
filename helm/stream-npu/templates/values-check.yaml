{{- /* What the schema cannot check. Helm renders in reverse order of names, so this comes first. */}}
{{- $serving := .Values.serving }}
{{- if not (hasKey .Values.plugin "configs") }}
{{- fail "--reuse-values hides the defaults of a newer chart; use --reset-then-reuse-values" }}
{{- end }}

{{- $most := 0 }}
{{- range $name, $config := include "stream-npu.pluginConfigs" . | fromJson }}
{{- $cards := 0 }}
{{- $offered := 0 }}
{{- range $config.cards }}
{{- $cards = add $cards .count }}
{{- $perCard := dict "cluster" 4 "shared" (.replicas | default 4) }}
{{- if eq .mode $serving.devices.mode }}{{ $offered = add $offered (mul .count (get $perCard .mode | default 1)) }}{{ end }}
{{- end }}
{{- $where := empty $name | ternary "plugin.cards" (printf "plugin.configs.%s.cards" $name) }}
{{- if gt $cards 64 }}
{{- fail (printf "%s: a node has at most 64 cards, not %d" $where $cards) }}
{{- else if and $serving.enabled $offered (gt (int $serving.devices.count) $offered) }}
{{- fail (printf "serving.devices.count is %d, but %s has only %d devices in that mode" (int $serving.devices.count) $where $offered) }}
{{- end }}
{{- $most = max $most $offered }}
{{- end }}

{{- if $serving.enabled }}
{{- if not $most }}
{{- fail (printf "serving.devices.mode is %q, but plugin.cards has no card in that mode" $serving.devices.mode) }}
{{- else if and (not $serving.tls.secret) (or $serving.tls.serverName $serving.tls.requireClientCertificate) }}
{{- fail "serving.tls.serverName and requireClientCertificate need serving.tls.secret" }}
{{- else if and $serving.allowAnonymous $serving.tokenSecret }}
{{- fail "set serving.allowAnonymous or serving.tokenSecret, not both" }}
{{- end }}
{{- end }}

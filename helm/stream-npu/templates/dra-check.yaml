{{- /* The checks that look at the cluster pass under `helm template`, where `lookup` finds nothing. */}}
{{- $driver := print "npu." .Values.resourcePrefix }}
{{- $hasApi := .Capabilities.APIVersions.Has "resource.k8s.io/v1" }}
{{- if .Values.dra.enabled }}
{{- if gt (len $driver) 63 }}
{{- fail (printf "resourcePrefix: with DRA it has at most 59 characters, not %d" (len .Values.resourcePrefix)) }}
{{- end }}
{{- /* An earlier 1.34 kubelet hangs on a driver that has been idle for 30 minutes. */}}
{{- $version := .Capabilities.KubeVersion.Version }}
{{- if and (or (not $hasApi) (semverCompare "<1.34.2-0" $version)) (lookup "v1" "Namespace" "" "kube-system") }}
{{- fail (printf "dra.enabled needs Kubernetes 1.34.2 or later, with resource.k8s.io/v1; this is %s" $version) }}
{{- end }}
{{- else if and .Release.IsUpgrade $hasApi (lookup "resource.k8s.io/v1" "DeviceClass" "" $driver) }}
{{- range $claim := (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
{{- range dig "status" "allocation" "devices" "results" list $claim }}
{{- if eq .driver $driver }}
{{- fail (printf "claim %s/%s has a card, and its pod could not end without the driver; first delete such pods and change serving.devices.mode, then turn dra.enabled off" $claim.metadata.namespace $claim.metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

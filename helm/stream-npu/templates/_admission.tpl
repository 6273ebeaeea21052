{{/*
Takes (list $ NAME ACCOUNT RULE). Gives a binding, then a policy that lacks only `validations`.
It covers the requests that RULE matches: those of that component's service account, or if ACCOUNT
is empty, everyone's. The variables are what the API server knows of the caller's pod.
*/}}
{{- define "stream-npu.policy" -}}
{{ $component := slice . 0 2 -}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "stream-npu.clusterMetadata" $component | nindent 2 }}
spec:
  policyName: {{ include "stream-npu.name" $component }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "stream-npu.clusterMetadata" $component | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{apiVersions: ["*"], {{ last . }}}]
  {{- with index . 2 }}
  {{- $account := include "stream-npu.plainName" (list (first $) .) }}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:{{ (first $).Release.Namespace }}:{{ $account }}"
  variables:
    {{- range $variable, $claim := dict "node" "node-name" "pod" "pod-name" "podUid" "pod-uid" }}
    - name: {{ $variable }}
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/{{ $claim }}"][?0].orValue("(unknown)")
    {{- end }}
  {{- end }}
{{- end }}

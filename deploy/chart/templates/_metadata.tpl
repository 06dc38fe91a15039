{{/*
`helm upgrade --reuse-values` keeps the defaults of the installed chart, which may lack the newer values. So the
templates give each of those its default again, and read a section that may be missing as `(.Values.section).key`.
*/}}

{{/* The value of the label app.kubernetes.io/name. */}}
{{- define "portolan.name" -}}
{{- .Values.nameOverride | default "portolan" -}}
{{- end -}}

{{/* The name of the objects. */}}
{{- define "portolan.fullname" -}}
{{- .Values.fullnameOverride | default (include "portolan.name" .) -}}
{{- end -}}

{{- define "portolan.serviceAccountName" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- if and (eq (toString $account.create) "false") (not $account.name) -}}
  {{- fail "serviceAccount.create=false needs the existing account's name in serviceAccount.name" -}}
{{- end -}}
{{- $account.name | default (include "portolan.fullname" .) -}}
{{- end -}}

{{/* A list of mappings as one, in which each key comes once. The last value wins. */}}
{{- define "portolan.merged" -}}
{{- $all := dict -}}
{{- range . -}}{{- range $key, $value := . -}}{{- $_ := set $all $key $value -}}{{- end -}}{{- end -}}
{{- toYaml $all -}}
{{- end -}}

{{/* Takes `root`, and perhaps a `suffix` for the name, more `labels`, and `clusterWide`. */}}
{{- define "portolan.metadata" -}}
name: {{ print (include "portolan.fullname" .root) (.suffix | default "") | toYaml }}
{{- if not .clusterWide }}
namespace: {{ .root.Release.Namespace | toYaml }}
{{- end }}
{{ include "portolan.labels" . }}
{{- end -}}

{{- define "portolan.labels" -}}
{{- $own := dict "app.kubernetes.io/name" (include "portolan.name" .root) -}}
labels:
  {{- include "portolan.merged" (list .root.Values.commonLabels .labels $own) | nindent 2 }}
{{- end -}}

{{/* Takes `root`, the workload's `selector`, and whether the pods are the DNS Service's `endpoints`. */}}
{{- define "portolan.podLabels" -}}
{{- $dns := .endpoints | ternary .root.Values.dns.labels dict -}}
{{- range $key, $value := .selector -}}
  {{- if and (hasKey $dns $key) (ne (get $dns $key) $value) -}}
    {{- fail (printf "dns.labels cannot set %s, by which the chart selects its own pods. Take it out of the DNS Service's selector" $key) -}}
  {{- end -}}
{{- end -}}
{{- include "portolan.merged" (list .root.Values.commonLabels .root.Values.podLabels $dns .selector) -}}
{{- end -}}

{{- define "portolan.image" -}}
{{- $tag := .Values.image.tag -}}
{{- /* A number from a file, or from --reuse-values, is a float, which would print as 2.0260131e+07. */ -}}
{{- if kindIs "float64" $tag -}}
  {{- if ge $tag 9007199254740992.0 -}}{{- fail "image.tag has too many digits for a number: put it in quotes" -}}{{- end -}}
  {{- $tag = printf "%.0f" $tag -}}
{{- else if kindIs "int64" $tag -}}
  {{- $tag = toString $tag -}}
{{- end -}}
image: {{ .Values.image.repository }}:{{ $tag | default .Chart.AppVersion }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "portolan.account" -}}
serviceAccountName: {{ include "portolan.serviceAccountName" . | toYaml }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* The probes use a socket of this pod alone. During an update, the other pod would answer on a port. */}}
{{- define "portolan.daemon" -}}
{{ include "portolan.image" . }}
args: [run, --config=/etc/portolan/config.yaml, --probe-socket=/run/portolan/probe.sock{{ range .Values.extraArgs }}, {{ toJson . }}{{ end }}]
{{- $variables := list }}
{{- range .Values.extraEnv }}{{ $variables = append $variables .name }}{{ end }}
env:
  {{- if not (has "NODE_NAME" $variables) }}
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
  {{- end }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
readinessProbe:
  exec:
    command: [portolan, probe, ready, --socket=/run/portolan/probe.sock]
  {{- toYaml .Values.probes.readiness | nindent 2 }}
livenessProbe:
  exec:
    command: [portolan, probe, live, --socket=/run/portolan/probe.sock]
  {{- toYaml .Values.probes.liveness | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "portolan.dnsPorts" -}}
{{- $names := merge (dict) (.root.Values.dns.portNames | default dict) (dict "udp" "dns" "tcp" "dns-tcp") -}}
- {name: {{ quote $names.udp }}, containerPort: {{ .port }}, protocol: UDP}
- {name: {{ quote $names.tcp }}, containerPort: {{ .port }}, protocol: TCP}
{{- end -}}

{{- define "portolan.nodePods" -}}
{{- $values := .Values.dns.nodePods | default dict -}}
port: {{ $values.port | default 53 }}
resources: {{ hasKey $values "resources" | ternary (toJson $values.resources) "{requests: {cpu: 5m, memory: 8Mi}}" }}
{{- end -}}

{{- define "portolan.priorityClass" -}}
{{- $own := eq (toString .Values.update.preempt) "false" | ternary (include "portolan.fullname" .) "system-node-critical" -}}
{{- .Values.priorityClassName | default $own | toYaml -}}
{{- end -}}

{{- define "portolan.updateStrategy" -}}
{{- if eq (toString .Values.update.strategy) "OnDelete" -}}
type: OnDelete
{{- else -}}
type: RollingUpdate
rollingUpdate: {maxSurge: {{ .Values.update.maxSurge }}, maxUnavailable: 0}
{{- end -}}
{{- end -}}

{{/*
The value `affinity`, and a rule for the label portolan/proxy, from `operator` and `values`. A node need match only one
of the terms, so the rule goes into each. An empty term matches no node, and stays so.
*/}}
{{- define "portolan.affinity" -}}
{{- $own := dict "key" "portolan/proxy" "operator" .operator "values" .values -}}
{{- $affinity := .root.Values.affinity | default dict | deepCopy -}}
{{- $node := $affinity.nodeAffinity | default dict -}}
{{- $terms := ($node.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms -}}
{{- range $terms -}}
  {{- if or .matchExpressions .matchFields -}}
    {{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $own) -}}
  {{- end -}}
{{- end -}}
{{- $terms = $terms | default (list (dict "matchExpressions" (list $own))) -}}
{{- $_ := set $node "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- set $affinity "nodeAffinity" $node | toYaml -}}
{{- end -}}

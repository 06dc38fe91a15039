{{/* The API servers, from objects that every cluster keeps when kube-proxy is gone. */}}
{{- define "portolan.apiServers" -}}
{{- $urls := list -}}
{{- $info := lookup "v1" "ConfigMap" "kube-public" "cluster-info" -}}
{{- range (dig "data" "kubeconfig" "" $info | fromYaml).clusters -}}
  {{- $url := dig "cluster" "server" "" . -}}
  {{- if and $url (not (regexMatch `^https://(localhost|127\.[0-9.]+|\[::1\])([:/]|$)` $url)) -}}
    {{- $urls = append $urls $url -}}
  {{- end -}}
{{- end -}}
{{- if not $urls -}}
  {{- $slice := lookup "discovery.k8s.io/v1" "EndpointSlice" "default" "kubernetes" -}}
  {{- range $slice.endpoints -}}
    {{- $host := printf (eq $slice.addressType "IPv6" | ternary "[%s]" "%s") (first .addresses) -}}
    {{- $urls = append $urls (printf "https://%s:%v" $host (first $slice.ports).port) -}}
  {{- end -}}
{{- end -}}
{{- if not $urls -}}
  {{- fail "cannot look the API server up without a cluster: pass --set 'config.apiServers={https://HOST:6443}'" -}}
{{- end -}}
{{- toJson $urls -}}
{{- end -}}

{{/* What the daemons and the DNS pods have in common. */}}
{{- define "portolan.config.shared" -}}
{{- $file := fromYaml .Values.configFile -}}
{{- with $file.Error -}}{{- fail (printf "configFile is not a YAML mapping: %s" .) -}}{{- end -}}
{{- $config := mergeOverwrite (dict "apiVersion" "portolan/v1alpha1" "kind" "Config") $file (deepCopy .Values.config) -}}
{{- range list "proxy" "dns" "metrics" -}}
  {{- $_ := set $config . (get $config . | default dict) -}}
{{- end -}}
{{- if not $config.apiServers -}}
  {{- $_ := set $config "apiServers" (include "portolan.apiServers" . | fromJsonArray) -}}
{{- end -}}
{{- /* Helm reads a bare `off` as false. */ -}}
{{- if eq (toString $config.proxy.mode) "false" -}}{{- $_ := set $config.proxy "mode" "off" -}}{{- end -}}
{{- if and .Values.serviceMonitor.enabled (not $config.metrics.address) -}}
  {{- $_ := set $config.metrics "address" "[::]:10249" -}}
{{- end -}}
{{- toJson $config -}}
{{- end -}}

{{- define "portolan.config.daemons" -}}
{{- $config := include "portolan.config.shared" . | fromJson -}}
{{- if eq .Values.dns.endpoints "pods" -}}
  {{- if eq (toString $config.proxy.mode) "off" -}}
    {{- fail "dns.endpoints=pods with proxy.mode=off leaves the daemons nothing to do" -}}
  {{- end -}}
  {{- /* The other keys stay, since a daemon that has not been replaced yet still answers by them. */ -}}
  {{- $_ := set $config.dns "enabled" false -}}
{{- else -}}
  {{- if eq .Values.dns.endpoints "daemons" -}}
    {{- if eq (toString $config.dns.enabled) "false" -}}
      {{- fail "daemons without DNS cannot be the DNS Service's endpoints: set dns.endpoints=existing" -}}
    {{- end -}}
    {{- $_ := set $config.dns "endpointPort" ($config.dns.endpointPort | default 53) -}}
  {{- end -}}
{{- end -}}
{{- if and (ne .Values.hostPaths.resolvConf "/etc/resolv.conf") (not $config.dns.resolvConf) -}}
  {{- $_ := set $config.dns "resolvConf" .Values.hostPaths.resolvConf -}}
{{- end -}}
{{- include "portolan.config.text" $config -}}
{{- end -}}

{{/* No clusterCIDRs here: they would turn away clients on the nodes' own addresses. */}}
{{- define "portolan.config.pods" -}}
{{- $config := include "portolan.config.shared" . | fromJson -}}
{{- $dns := omit $config.dns "addresses" "extraAddresses" "endpointPort" "resolvConf" -}}
{{- $_ := set $config "dns" (merge (dict "enabled" true "intercept" "never" "listen" (list "[::]:53")) $dns) -}}
{{- $_ := set $config "proxy" (dict "mode" "off") -}}
{{- include "portolan.config.text" $config -}}
{{- end -}}

{{- define "portolan.config.text" -}}
{{- range $key, $value := . -}}{{- if not $value -}}{{- $_ := unset $ $key -}}{{- end -}}{{- end -}}
{{- toYaml (pick . "apiVersion" "kind") }}
{{ toYaml (omit . "apiVersion" "kind") }}
{{- end -}}

{{/* Of a config's text, only what the daemon cannot change while it runs. */}}
{{- define "portolan.config.checksum" -}}
{{- $config := fromYaml . -}}
{{- $keys := dict -}}
{{- range $key := include "portolan.config.restartKeys" . | splitList " " -}}
  {{- $value := $config -}}
  {{- range splitList "." $key -}}{{- $value = get ($value | default dict) . -}}{{- end -}}
  {{- $_ := set $keys $key $value -}}
{{- end -}}
{{- toJson $keys | sha256sum | trunc 16 | quote -}}
{{- end -}}

{{/* The API servers. A host name comes first, since a managed control plane changes its addresses. */}}
{{- define "portolan.apiServers" -}}
{{- $published := list -}}
{{- $info := (lookup "v1" "ConfigMap" "kube-public" "cluster-info").data | default dict -}}
{{- $kubeProxy := (lookup "v1" "ConfigMap" "kube-system" "kube-proxy").data | default dict -}}
{{- range list (get $info "kubeconfig") (get $kubeProxy "kubeconfig.conf") (get $kubeProxy "kubeconfig") -}}
  {{- range (fromYaml .).clusters -}}{{- $published = append $published (dig "cluster" "server" "" .) -}}{{- end -}}
{{- end -}}
{{- if .Capabilities.APIVersions.Has "config.openshift.io/v1/Infrastructure" -}}
  {{- $cluster := lookup "config.openshift.io/v1" "Infrastructure" "" "cluster" -}}
  {{- $published = append $published (dig "status" "apiServerInternalURI" "" $cluster) -}}
{{- end -}}
{{- $unusable := `^https://(localhost|127\.[0-9.]+|\[::1\]|kubernetes(\.default(\.svc[^:/]*)?)?)([:/]|$)` -}}
{{- $isAddress := `^https://([0-9.]+|\[[^\]]+\])([:/]|$)` -}}
{{- $names := list -}}
{{- $addresses := list -}}
{{- range $published -}}
  {{- if or (not (hasPrefix "https://" .)) (regexMatch $unusable .) -}}
  {{- else if regexMatch $isAddress . -}}{{- $addresses = append $addresses . -}}
  {{- else -}}{{- $names = append $names . -}}
  {{- end -}}
{{- end -}}
{{- $urls := or $names $addresses | first | list | compact -}}
{{- if not $urls -}}
  {{- /* A name that an earlier install found outlives kube-proxy's ConfigMap. */ -}}
  {{- $installed := (lookup "v1" "ConfigMap" .Release.Namespace (include "portolan.fullname" .)).data | default dict -}}
  {{- range (get $installed "config.yaml" | fromYaml).apiServers -}}
    {{- if not (regexMatch $isAddress .) -}}{{- $urls = append $urls . -}}{{- end -}}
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
{{- $config := mergeOverwrite (dict) $file (deepCopy .Values.config) -}}
{{- $_ := set $config "apiVersion" ($config.apiVersion | default "portolan/v1alpha1") -}}
{{- $_ := set $config "kind" ($config.kind | default "Config") -}}
{{- range list "proxy" "dns" "metrics" "log" -}}
  {{- $_ := set $config . (get $config . | default dict) -}}
{{- end -}}
{{- if not $config.apiServers -}}
  {{- $_ := set $config "apiServers" (include "portolan.apiServers" . | fromJsonArray) -}}
{{- end -}}
{{- /* Helm reads a bare `off` as false. */ -}}
{{- range append ($config.nodeOverrides | default list) (dict "settings" $config) -}}
  {{- if eq (toString ((.settings).proxy).mode) "false" -}}{{- $_ := set .settings.proxy "mode" "off" -}}{{- end -}}
{{- end -}}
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
  {{- if and (ne .Values.dns.endpoints "existing") (eq (toString $config.dns.enabled) "false") -}}
    {{- fail "daemons without DNS cannot stand behind the DNS Service: set dns.endpoints=existing" -}}
  {{- end -}}
  {{- if eq .Values.dns.endpoints "daemons" -}}
    {{- $_ := set $config.dns "endpointPort" ($config.dns.endpointPort | default 53) -}}
  {{- else if eq .Values.dns.endpoints "nodePods" -}}
    {{- /* The nodes' addresses go on answering, for whoever asked them while the daemons were the endpoints. */ -}}
    {{- $_ := set $config "dns" (mergeOverwrite (dict "via" "pod" "endpointPort" 53) $config.dns) -}}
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
{{- /* These pods serve every node, wherever they run. */ -}}
{{- $_ := unset $config "nodeOverrides" -}}
{{- include "portolan.config.text" $config -}}
{{- end -}}

{{- define "portolan.config.text" -}}
{{- range $key, $value := . -}}
  {{- if not (or $value (and (eq $key "checkEdits") (kindIs "bool" $value))) -}}{{- $_ := unset $ $key -}}{{- end -}}
{{- end -}}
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
  {{- range $override := $config.nodeOverrides -}}
    {{- $value := $override.settings -}}
    {{- range splitList "." $key -}}{{- $value = get ($value | default dict) . -}}{{- end -}}
    {{- if ne (toString $value) "" -}}
      {{- $_ := set $keys (print $override.name "/" $key) (list $value $override.nodeSelector) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $keys | sha256sum | trunc 16 -}}
{{- end -}}

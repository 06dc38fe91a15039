{{/* Generated from common/src/config. */}}
{{- define "portolan.config.restartKeys" -}}
apiServers dns.enabled dns.endpointPodNames dns.endpointPort dns.threads health.address log.format metrics.address proxy.conntrack proxy.externalIPs proxy.fallback proxy.ipvs proxy.mode proxy.userspace state.maxAge state.resumeWatches
{{- end -}}

{{- if .Values.serviceMonitor.enabled }}
{{- $address := (include "portolan.config.shared" . | fromJson).metrics.address }}
{{- if regexMatch `^(127\.|\[::1\])` $address }}
{{- fail (printf "Prometheus cannot reach metrics.address %s: set config.metrics.address to [::]:10249" $address) }}
{{- end }}
# A Service's target port can be a number, which the pods need not declare.
apiVersion: v1
kind: Service
metadata:
  {{- include "portolan.metadata" (dict "root" . "suffix" "-metrics") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: {{ include "portolan.name" . | toYaml }}}
  ports:
    - {name: metrics, port: {{ splitList ":" $address | last }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "portolan.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: {{ include "portolan.name" . | toYaml }}}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        {{- if ne (include "portolan.name" .) "portolan" }}
        # The alerts and the dashboard expect this job.
        - {action: replace, replacement: portolan, targetLabel: job}
        {{- end }}
        {{- with .Values.serviceMonitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.serviceMonitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}

{{- if and (eq (toString .Values.update.preempt) "false") (not .Values.priorityClassName) }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "portolan.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
description: The highest priority below the system's, with no preemption.
value: 1000000000
preemptionPolicy: Never
{{- end }}

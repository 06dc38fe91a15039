{{- if eq .Values.dns.endpoints "pods" }}
{{- $config := include "portolan.config.pods" . -}}
{{- $selector := dict "app.kubernetes.io/name" (include "portolan.name" .) "app.kubernetes.io/component" "dns" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "portolan.metadata" (dict "root" . "suffix" "-dns") | nindent 2 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "portolan.metadata" (dict "root" . "suffix" "-dns") | nindent 2 }}
spec:
  replicas: {{ .Values.dns.pods.replicas }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: {{ .Values.update.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- include "portolan.podLabels" (dict "root" . "selector" $selector "endpoints" true) | nindent 8 }}
      annotations:
        {{- $checksum := dict "portolan/restart-keys" (include "portolan.config.checksum" $config) }}
        {{- include "portolan.merged" (list .Values.podAnnotations $checksum) | nindent 8 }}
    spec:
      {{- include "portolan.account" . | nindent 6 }}
      priorityClassName: {{ .Values.dns.pods.priorityClassName | default "system-cluster-critical" | toYaml }}
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        {{- include "portolan.merged" (list (dict "kubernetes.io/os" "linux") .Values.dns.pods.nodeSelector) | nindent 8 }}
      {{- with .Values.dns.pods.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        {{- toYaml .Values.dns.pods.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "53"}
      containers:
        - name: portolan
          {{- include "portolan.daemon" . | nindent 10 }}
          # For a Service that names its target ports.
          ports:
            {{- include "portolan.dnsPorts" (dict "root" . "port" 53) | nindent 12 }}
          {{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
          # Queries keep coming until every node has heard that this pod is going.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            {{- toYaml .Values.dns.pods.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/portolan, readOnly: true}
            - {name: state, mountPath: /var/lib/portolan}
            - {name: probe, mountPath: /run/portolan}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "portolan.fullname" . }}-dns}
        - name: state
          emptyDir: {}
        - name: probe
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "portolan.metadata" (dict "root" . "suffix" "-dns") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
{{- end }}

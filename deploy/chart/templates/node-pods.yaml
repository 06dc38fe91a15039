{{- if eq .Values.dns.endpoints "nodePods" }}
{{- $values := include "portolan.nodePods" . | fromYaml -}}
{{- $format := dig "log" "format" "text" (include "portolan.config.shared" . | fromJson) -}}
{{- $selector := dict "app.kubernetes.io/name" (print (include "portolan.name" .) "-dns-pod") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "portolan.metadata" (dict "root" . "suffix" "-dns-pod") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  updateStrategy:
    {{- include "portolan.updateStrategy" . | nindent 4 }}
  minReadySeconds: {{ .Values.update.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- include "portolan.podLabels" (dict "root" . "selector" $selector "endpoints" true) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "portolan.account" . | nindent 6 }}
      automountServiceAccountToken: false
      priorityClassName: {{ include "portolan.priorityClass" . }}
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      nodeSelector:
        {{- include "portolan.merged" (list (dict "kubernetes.io/os" "linux") .Values.nodeSelector) | nindent 8 }}
      # Wherever a daemon runs, as a static pod too.
      affinity:
        {{- if .Values.migration.byLabel }}
        {{- include "portolan.affinity" (dict "root" . "operator" "In" "values" (list "portolan" "static")) | nindent 8 }}
        {{- else }}
        {{- include "portolan.affinity" (dict "root" . "operator" "NotIn" "values" (list "kube-proxy")) | nindent 8 }}
        {{- end }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "{{ min $values.port 1024 }}"}
      containers:
        - name: dns-pod
          {{- include "portolan.image" . | nindent 10 }}
          args: [dns-pod, --port={{ $values.port }}, --log-format={{ $format }}]
          ports:
            {{- include "portolan.dnsPorts" (dict "root" . "port" $values.port) | nindent 12 }}
          # It is ready only while a daemon serves it.
          readinessProbe:
            httpGet: {path: /readyz, port: 10256}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            {{- toYaml .Values.probes.liveness | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            # Where SELinux is enforced, the usual type may not connect to a socket of the host.
            seLinuxOptions: {type: spc_t}
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /var/lib/portolan/dns-pod, readOnly: true}
      volumes:
        # This folder holds the daemon's socket for the DNS pod, and nothing else.
        - name: socket
          hostPath: {path: {{ printf "%s/dns-pod" .Values.hostPaths.state | clean | quote }}, type: DirectoryOrCreate}
{{- end }}

{{- $config := include "portolan.config.daemons" . -}}
{{- $resolvConf := .Values.hostPaths.resolvConf -}}
{{- $resolvMount := eq (dir $resolvConf) "/etc" | ternary $resolvConf (dir $resolvConf) -}}
{{- $selector := dict "app.kubernetes.io/name" (include "portolan.name" .) "app.kubernetes.io/component" "daemon" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "portolan.metadata" (dict "root" .) | nindent 2 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "portolan.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  # In a rolling update the new pod starts beside the old one, which leads again if the new one dies.
  updateStrategy:
    {{- include "portolan.updateStrategy" . | nindent 4 }}
  minReadySeconds: {{ .Values.update.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- $isEndpoint := eq .Values.dns.endpoints "daemons" }}
        {{- include "portolan.podLabels" (dict "root" . "selector" $selector "endpoints" $isEndpoint) | nindent 8 }}
      annotations:
        {{- include "portolan.merged" (list
              (dict "kubectl.kubernetes.io/default-container" "portolan")
              .Values.podAnnotations
              (dict "portolan/restart-keys" (include "portolan.config.checksum" $config))) | nindent 8 }}
    spec:
      {{- include "portolan.account" . | nindent 6 }}
      priorityClassName: {{ include "portolan.priorityClass" . }}
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      nodeSelector:
        {{- $byLabel := and .Values.migration.byLabel (dict "portolan/proxy" "portolan") | default dict }}
        {{- include "portolan.merged" (list (dict "kubernetes.io/os" "linux") $byLabel .Values.nodeSelector) | nindent 8 }}
      affinity:
        {{- include "portolan.affinity" (dict "root" . "operator" "NotIn" "values" (list "kube-proxy" "static")) | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if ne (toString (.Values.prepare).enabled) "false" }}
      initContainers:
        # Only a privileged container can write to /proc/sys.
        - name: prepare
          {{- include "portolan.image" . | nindent 10 }}
          args: [prepare, --config=/etc/portolan/config.yaml]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/portolan, readOnly: true}
            - {name: state, mountPath: /var/lib/portolan, readOnly: true}
      {{- end }}
      containers:
        # No ports are declared. They would be host ports, and leave the new pod of an update Pending.
        - name: portolan
          {{- include "portolan.daemon" . | nindent 10 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW]
            seccompProfile: {type: RuntimeDefault}
            # Where SELinux is enforced, the usual type may not write to a folder of the host.
            seLinuxOptions: {type: spc_t}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/portolan, readOnly: true}
            - {name: state, mountPath: /var/lib/portolan}
            - {name: probe, mountPath: /run/portolan}
            - {name: resolv-conf, mountPath: {{ quote $resolvMount }}, readOnly: true}
            - {name: cni-config, mountPath: /etc/cni/net.d, readOnly: true}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "portolan.fullname" . | toYaml }}}
        - name: state
          hostPath: {path: {{ quote .Values.hostPaths.state }}, type: DirectoryOrCreate}
        - name: probe
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: resolv-conf
          hostPath: {path: {{ quote $resolvMount }}, type: {{ eq $resolvMount $resolvConf | ternary "File" "Directory" }}}
        - name: cni-config
          hostPath: {path: {{ quote .Values.hostPaths.cniConfig }}, type: DirectoryOrCreate}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

{{- $account := .Values.serviceAccount | default dict -}}
{{- if ne (toString $account.create) "false" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "portolan.serviceAccountName" . | toYaml }}
  namespace: {{ .Release.Namespace | toYaml }}
  {{- include "portolan.labels" (dict "root" .) | nindent 2 }}
  {{- with $account.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if ne (toString (.Values.rbac).create) "false" }}
{{- $config := include "portolan.config.shared" . | fromJson }}
{{- $everywhere := list $config }}
{{- range $config.nodeOverrides }}{{ $everywhere = append $everywhere .settings }}{{ end }}
{{- $pods := (.Values.rbac).pods }}
{{- $imports := false }}
{{- range $everywhere }}
{{- $pods = or $pods (.dns).autopath (.dns).verifyPodNames (.metrics).perNamespace }}
{{- $imports = or $imports (.dns).multicluster }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "portolan.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [services, endpoints, namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs, networkpolicies]
    verbs: [list, watch]
  # Other policies that may keep pods from DNS on the host.
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [networkpolicies, globalnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  {{- if $pods }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
  {{- if $imports }}
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceimports]
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "portolan.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "portolan.fullname" . | toYaml }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "portolan.serviceAccountName" . | toYaml }}, namespace: {{ .Release.Namespace | toYaml }}}
{{- end }}

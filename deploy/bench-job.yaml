# Measures the cluster's DNS from a pod, at a rate that a live cluster can bear. docs/bench.md has the commands.
apiVersion: v1
kind: Namespace
metadata: {name: portolan-bench}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: bench, namespace: portolan-bench}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: portolan-bench}
rules:
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: portolan-bench}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: portolan-bench}
subjects:
  - {kind: ServiceAccount, name: bench, namespace: portolan-bench}
---
apiVersion: batch/v1
kind: Job
metadata: {name: bench, namespace: portolan-bench}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 1800
  template:
    spec:
      serviceAccountName: bench
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: bench
          image: localhost/portolan-bench:0.2.0
          args: [dns, --workload=mix, --rate=2000, --duration=10s]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}

# Measures how soon the cluster's proxy and DNS follow a change. Its namespace gets a random name, so its rights cover
# every namespace: delete these objects when it has ended. docs/bench.md has the commands.
apiVersion: v1
kind: Namespace
metadata: {name: portolan-bench-cluster}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: bench, namespace: portolan-bench-cluster}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: portolan-bench-cluster}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [create, delete]}
  - {apiGroups: [""], resources: [services], verbs: [create, deletecollection]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [create, update, deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: portolan-bench-cluster}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: portolan-bench-cluster}
subjects:
  - {kind: ServiceAccount, name: bench, namespace: portolan-bench-cluster}
---
apiVersion: batch/v1
kind: Job
metadata: {name: bench, namespace: portolan-bench-cluster}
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
          args: [cluster]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}

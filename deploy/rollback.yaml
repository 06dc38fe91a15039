# Removes Portolan's rules from each node with the label portolan/proxy=kube-proxy. A ready pod means a clean node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portolan-rollback
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: portolan-rollback}
  template:
    metadata:
      labels: {app.kubernetes.io/name: portolan-rollback}
    spec:
      nodeSelector: {kubernetes.io/os: linux, portolan/proxy: kube-proxy}
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      initContainers:
        # Until no daemon runs and kube-proxy has written its rules, ours carry the traffic.
        - name: wait
          image: localhost/portolan:0.2.0
          args: [wait, kube-proxy]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: state, mountPath: /var/lib/portolan}
        - name: cleanup
          image: localhost/portolan:0.2.0
          args: [cleanup]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: state, mountPath: /var/lib/portolan}
      containers:
        - name: done
          image: localhost/portolan:0.2.0
          args: [wait, forever]
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: state
          hostPath: {path: /var/lib/portolan, type: DirectoryOrCreate}

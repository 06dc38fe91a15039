# Runs kube-proxy's own clean-up on each node with the label portolan/proxy=portolan, for rules in legacy iptables.
# A ready pod means a clean node. docs/migrate.md has the line that fills in the image, and what this does to IPVS.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portolan-kube-proxy-cleanup
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: portolan-kube-proxy-cleanup}
  template:
    metadata:
      labels: {app.kubernetes.io/name: portolan-kube-proxy-cleanup}
    spec:
      nodeSelector: {kubernetes.io/os: linux, portolan/proxy: portolan}
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      initContainers:
        # Until our rules work, kube-proxy's carry the traffic.
        - name: wait
          image: localhost/portolan:0.2.0
          args: [wait, ready]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: state, mountPath: /var/lib/portolan, readOnly: true}
        - name: cleanup
          image: KUBE_PROXY_IMAGE
          command: [kube-proxy, --cleanup]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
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
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}

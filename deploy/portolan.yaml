# Rendered from deploy/chart by deploy/render. docs/install.md has the line that fills in the API server's URL.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: portolan
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portolan
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: portolan
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portolan
data:
  config.yaml: |
    apiVersion: portolan/v1alpha1
    kind: Config
    apiServers:
    - API_SERVER_URL
    dns:
      endpointPort: 53
      via: pod
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: portolan
  labels:
    app.kubernetes.io/name: portolan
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
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: portolan
  labels:
    app.kubernetes.io/name: portolan
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: portolan}
subjects:
  - {kind: ServiceAccount, name: portolan, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portolan
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portolan
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: daemon
      app.kubernetes.io/name: portolan
  # In a rolling update the new pod starts beside the old one, which leads again if the new one dies.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/component: daemon
        app.kubernetes.io/name: portolan
      annotations:
        kubectl.kubernetes.io/default-container: portolan
        portolan/restart-keys: 69f10ac19682917c
    spec:
      serviceAccountName: portolan
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: portolan/proxy
                operator: NotIn
                values:
                - kube-proxy
                - static
      tolerations:
        - operator: Exists
      initContainers:
        # Only a privileged container can write to /proc/sys.
        - name: prepare
          image: localhost/portolan:0.2.0
          imagePullPolicy: IfNotPresent
          args: [prepare, --config=/etc/portolan/config.yaml]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          volumeMounts:
            - {name: config, mountPath: /etc/portolan, readOnly: true}
            - {name: state, mountPath: /var/lib/portolan, readOnly: true}
      containers:
        # No ports are declared. They would be host ports, and leave the new pod of an update Pending.
        - name: portolan
          image: localhost/portolan:0.2.0
          imagePullPolicy: IfNotPresent
          args: [run, --config=/etc/portolan/config.yaml, --probe-socket=/run/portolan/probe.sock]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          readinessProbe:
            exec:
              command: [portolan, probe, ready, --socket=/run/portolan/probe.sock]
            failureThreshold: 3
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [portolan, probe, live, --socket=/run/portolan/probe.sock]
            failureThreshold: 3
            initialDelaySeconds: 20
            periodSeconds: 20
            timeoutSeconds: 10
          terminationMessagePolicy: FallbackToLogsOnError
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
            requests:
              cpu: 50m
              memory: 64Mi
          volumeMounts:
            - {name: config, mountPath: /etc/portolan, readOnly: true}
            - {name: state, mountPath: /var/lib/portolan}
            - {name: probe, mountPath: /run/portolan}
            - {name: resolv-conf, mountPath: "/etc/resolv.conf", readOnly: true}
            - {name: cni-config, mountPath: /etc/cni/net.d, readOnly: true}
      volumes:
        - name: config
          configMap: {name: portolan}
        - name: state
          hostPath: {path: "/var/lib/portolan", type: DirectoryOrCreate}
        - name: probe
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: resolv-conf
          hostPath: {path: "/etc/resolv.conf", type: File}
        - name: cni-config
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portolan-dns-pod
  namespace: kube-system
  labels:
    app.kubernetes.io/name: portolan
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portolan-dns-pod
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portolan-dns-pod
        k8s-app: kube-dns
    spec:
      serviceAccountName: portolan
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      nodeSelector:
        kubernetes.io/os: linux
      # Wherever a daemon runs, as a static pod too.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: portolan/proxy
                operator: NotIn
                values:
                - kube-proxy
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "53"}
      containers:
        - name: dns-pod
          image: localhost/portolan:0.2.0
          imagePullPolicy: IfNotPresent
          args: [dns-pod, --port=53, --log-format=text]
          ports:
            - {name: "dns", containerPort: 53, protocol: UDP}
            - {name: "dns-tcp", containerPort: 53, protocol: TCP}
          # It is ready only while a daemon serves it.
          readinessProbe:
            httpGet: {path: /readyz, port: 10256}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            failureThreshold: 3
            initialDelaySeconds: 20
            periodSeconds: 20
            timeoutSeconds: 10
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            # Where SELinux is enforced, the usual type may not connect to a socket of the host.
            seLinuxOptions: {type: spc_t}
          resources:
            requests:
              cpu: 5m
              memory: 8Mi
          volumeMounts:
            - {name: socket, mountPath: /var/lib/portolan/dns-pod, readOnly: true}
      volumes:
        # This folder holds the daemon's socket for the DNS pod, and nothing else.
        - name: socket
          hostPath: {path: "/var/lib/portolan/dns-pod", type: DirectoryOrCreate}

# For /etc/kubernetes/manifests. It reads config.yaml and kubeconfig in the node's /etc/portolan.
apiVersion: v1
kind: Pod
metadata:
  name: portolan
  namespace: kube-system
  labels: {app.kubernetes.io/name: portolan, app.kubernetes.io/component: static}
  annotations: {kubectl.kubernetes.io/default-container: portolan}
spec:
  priorityClassName: system-node-critical
  priority: 2000001000
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  terminationGracePeriodSeconds: 15
  initContainers:
    - name: prepare
      image: localhost/portolan:0.2.0
      args: [prepare, --config=/etc/portolan/config.yaml, --kubeconfig=/etc/portolan/kubeconfig]
      env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
      securityContext: {privileged: true, readOnlyRootFilesystem: true}
      volumeMounts:
        - {name: config, mountPath: /etc/portolan, readOnly: true}
        - {name: state, mountPath: /var/lib/portolan, readOnly: true}
  containers:
    - name: portolan
      image: localhost/portolan:0.2.0
      args:
        - run
        - --config=/etc/portolan/config.yaml
        - --kubeconfig=/etc/portolan/kubeconfig
        - --probe-socket=/run/portolan/probe.sock
      env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
      readinessProbe:
        exec:
          command: [portolan, probe, ready, --socket=/run/portolan/probe.sock]
        periodSeconds: 5
        timeoutSeconds: 10
      livenessProbe:
        exec:
          command: [portolan, probe, live, --socket=/run/portolan/probe.sock]
        initialDelaySeconds: 20
        periodSeconds: 20
        timeoutSeconds: 10
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, NET_BIND_SERVICE, NET_RAW]
        seccompProfile: {type: RuntimeDefault}
        seLinuxOptions: {type: spc_t}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
      volumeMounts:
        - {name: config, mountPath: /etc/portolan, readOnly: true}
        - {name: state, mountPath: /var/lib/portolan}
        - {name: probe, mountPath: /run/portolan}
        - {name: resolv-conf, mountPath: /etc/resolv.conf, readOnly: true}
        - {name: cni-config, mountPath: /etc/cni/net.d, readOnly: true}
  volumes:
    - name: config
      hostPath: {path: /etc/portolan, type: Directory}
    - name: state
      hostPath: {path: /var/lib/portolan, type: DirectoryOrCreate}
    - name: probe
      emptyDir: {medium: Memory, sizeLimit: 1Mi}
    - name: resolv-conf
      hostPath: {path: /etc/resolv.conf, type: File}
    - name: cni-config
      hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}

image:
  repository: localhost/portolan
  # By default, the chart's appVersion. In a file, quote a tag that YAML would read as another number, such as "0123".
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# In the place of `portolan` in the label app.kubernetes.io/name, and in the objects' names. Set it before you install.
nameOverride: ""
# The same for the objects' names alone.
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

serviceAccount:
  # With false, `name` is that of an account which exists.
  create: true
  # By default, the name of the other objects.
  name: ""
  annotations: {}
rbac:
  # Whether the chart gives the account its permissions.
  create: true
  # Whether it may watch Pods even if no setting needs that. `top`, `status` and the query log then name pods.
  pods: false

# The daemon's Config. Without apiServers, the chart looks the address up in the cluster.
config: {}
# The same as text, for `--set-file configFile=FILE`. Keys in `config` win.
configFile: ""

migration:
  # Run only on nodes with the label portolan/proxy=portolan.
  byLabel: false

dns:
  # Who stands behind the DNS Service:
  #   nodePods  a small pod on each node, whose queries that node's daemon answers
  #   daemons   the daemons, on port 53 of each node
  #   existing  whoever does now, such as CoreDNS
  #   pods      a Deployment of ordinary pods. The daemons then serve no DNS.
  endpoints: nodePods
  # What the DNS Service selects.
  labels: {k8s-app: kube-dns}
  # For a DNS Service that names its target ports.
  portNames: {udp: dns, tcp: dns-tcp}
  nodePods:
    # The DNS Service's targetPort, or the port that policies allow where that is a name.
    port: 53
    resources:
      requests: {cpu: 5m, memory: 8Mi}
  pods:
    replicas: 2
    resources:
      requests: {cpu: 50m, memory: 64Mi}
    priorityClassName: system-cluster-critical
    nodeSelector: {}
    affinity: {}
    tolerations:
      - {key: CriticalAddonsOnly, operator: Exists}
      - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}

hostPaths:
  state: /var/lib/portolan
  # Outside /etc its whole folder is mounted, so that a file which gets replaced is followed.
  resolvConf: /etc/resolv.conf
  # Only `doctor` reads it.
  cniConfig: /etc/cni/net.d

prepare:
  # The privileged init container, which sets sysctls. Without it, set them on the nodes yourself.
  enabled: true

update:
  # Or OnDelete, with which a pod is replaced only when you delete it, and no second daemon takes over.
  strategy: RollingUpdate
  # How many nodes may run two daemons at once.
  maxSurge: 10%
  # How long a new daemon must be ready before the old one is stopped.
  minReadySeconds: 10
  # Whether the scheduler may evict a workload to make room for a new pod on a full node.
  preempt: true

probes:
  readiness: {periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 3}
  liveness: {initialDelaySeconds: 20, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 3}

resources:
  requests: {cpu: 50m, memory: 64Mi}
# For both DaemonSets. By default, system-node-critical, or the chart's own class with update.preempt=false.
priorityClassName: ""
nodeSelector: {}
# The chart adds its rule for the label portolan/proxy to each required term.
affinity: {}
tolerations:
  - operator: Exists
podLabels: {}
podAnnotations: {}
# Variables for the daemon and for `portolan-dns`, such as [{name: HTTPS_PROXY, value: "http://192.0.2.8:3128"}].
extraEnv: []
# More arguments of `portolan run`, such as [--log-format=json].
extraArgs: []
# For the daemon and for `portolan-dns`, such as a hosts file or private CA roots.
extraVolumes: []
extraVolumeMounts: []

serviceMonitor:
  # For the Prometheus operator. It also opens the metrics port on every address of the node.
  enabled: false
  interval: 30s
  labels: {}
  # These come after the chart's own, which adds the label `node`.
  relabelings: []
  metricRelabelings: []
prometheusRule:
  # The alerts of deploy/monitoring, for the Prometheus operator.
  enabled: false
  labels: {}

# Prometheus alert rules. They expect the label job="portolan", which the chart's ServiceMonitor gives.
groups:
  - name: portolan
    rules:
      - alert: PortolanDown
        expr: up{job="portolan"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer, so its node follows no change of Services.
      - alert: PortolanMissing
        expr: absent(up{job="portolan"})
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Prometheus scrapes no daemon.
      - alert: PortolanNotReady
        expr: portolan_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon is not ready. `portolan status` says what it waits for.
      - alert: PortolanDataStale
        expr: portolan_data_age_seconds > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The daemon serves old data. `portolan status` names the fault of each watch.
      - alert: PortolanWritesRefused
        expr: increase(portolan_sync_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The kernel keeps refusing the daemon's rules. Its log names the rule or set.
      - alert: PortolanRulesKeepDrifting
        expr: increase(portolan_drift_repairs_total[30m]) > 3
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Another program keeps removing the daemon's rules or routes.
      - alert: PortolanProgrammingSlow
        expr: histogram_quantile(0.99, rate(portolan_programming_duration_seconds_bucket[10m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Changes take over a second to reach the kernel.
      - alert: PortolanFellBack
        expr: portolan_fell_back == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy does not run in the mode that was asked for. `portolan status` says why.
      - alert: PortolanConfigInvalid
        expr: portolan_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The configuration has a fault, and the last good one stands in. A new node would not start.
      - alert: PortolanRestartNeeded
        expr: portolan_config_needs_restart == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: An edit of the configuration waits for a restart.
      - alert: PortolanServicesWithoutSlices
        expr: max by (job) (portolan_services_without_slices) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Services are served from Endpoints. Check kube-controller-manager's EndpointSlice controllers.
      - alert: PortolanNotFullyServed
        expr: max by (job) (portolan_problems) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A node does not serve some object in full. `portolan status` there names it and the cause.
      - alert: PortolanBackendsEjected
        expr: max by (job) (portolan_ejected_backends) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A ready backend has failed its connections for longer than Kubernetes takes to notice. `portolan status` or the Events name it.
      - alert: PortolanFailoverImpaired
        expr: portolan_failover_impaired == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A node cannot do all that it should about dead backends. `portolan status` there says why.
      - alert: PortolanDnsFailing
        expr: >-
          sum by (job, instance) (rate(portolan_dns_queries_total{result="SERVFAIL"}[5m]))
          / sum by (job, instance) (rate(portolan_dns_queries_total[5m])) > 0.03
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 3% of a node's queries get SERVFAIL.
      - alert: PortolanDnsPodUnused
        expr: portolan_dns_paths{via="endpoints"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node's queries go to other nodes, and not to its own DNS pod. `portolan status` says why.
      - alert: PortolanUpstreamsDown
        expr: max by (job, instance, zone) (portolan_dns_upstream_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No upstream of a zone answers. Its names are served stale or fail.

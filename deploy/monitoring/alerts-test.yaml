# For `promtool test rules`. Each alert is silent at the first time, and the only one that fires at the second.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x9 0x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanDown"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x9}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 35m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanMissing"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_ready{job="portolan",instance="a"}', values: 1x9 0x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanNotReady"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_data_age_seconds{job="portolan",instance="a"}', values: 59x9 60+60x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanDataStale"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_sync_failures_total{job="portolan",instance="a"}', values: 0 1x15 2+1x30}
    promql_expr_test:
      - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 30m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanWritesRefused"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_drift_repairs_total{job="portolan",instance="a"}', values: 0 1x15 2+1x30}
    promql_expr_test:
      - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 30m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanRulesKeepDrifting"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_programming_duration_seconds_bucket{job="portolan",instance="a",le="1"}', values: 0+9x15 135x30}
      - {series: 'portolan_programming_duration_seconds_bucket{job="portolan",instance="a",le="4"}', values: 0+9x46}
      - {series: 'portolan_programming_duration_seconds_bucket{job="portolan",instance="a",le="+Inf"}', values: 0+9x46}
    promql_expr_test:
      - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 30m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanProgrammingSlow"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_fell_back{job="portolan",instance="a"}', values: 0x9 1x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanFellBack"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_config_valid{job="portolan",instance="a"}', values: 1x9 0x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanConfigInvalid"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_config_needs_restart{job="portolan",instance="a"}', values: 0x9 1x40}
    promql_expr_test:
      - {eval_time: 30m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 45m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanRestartNeeded"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_services_without_slices{job="portolan",instance="a"}', values: 0x9 3x30}
    promql_expr_test:
      - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 25m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanServicesWithoutSlices"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_dns_queries_total{job="portolan",instance="a",result="NOERROR"}', values: 0+100x46}
      - {series: 'portolan_dns_queries_total{job="portolan",instance="a",result="SERVFAIL"}', values: 0+1x15 30+15x30}
    promql_expr_test:
      - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 35m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanDnsFailing"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_dns_upstream_up{job="portolan",instance="a",to="a",zone="."}', values: 0x40}
      - {series: 'portolan_dns_upstream_up{job="portolan",instance="a",to="b",zone="."}', values: 1x9 0x30}
    promql_expr_test:
      - {eval_time: 12m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 16m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanUpstreamsDown"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_dns_paths{job="portolan",instance="a",via="pod"}', values: 1x9 0x30}
      - {series: 'portolan_dns_paths{job="portolan",instance="a",via="endpoints"}', values: 0x9 1x30}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 26m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanDnsPodUnused"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_problems{job="portolan",instance="a"}', values: 0x9 7x30}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 26m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanNotFullyServed"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_ejected_backends{job="portolan",instance="a"}', values: 0x9 1x30}
    promql_expr_test:
      - {eval_time: 15m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 21m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanBackendsEjected"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'up{job="portolan",instance="a"}', values: 1x50}
      - {series: 'portolan_failover_impaired{job="portolan",instance="a"}', values: 0x9 1x30}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertstate="firing"}'}
      - eval_time: 26m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="PortolanFailoverImpaired"}', value: 1}]

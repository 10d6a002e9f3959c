# For `promtool test rules`. Each alert must fire for the faulty engine, and not for the sound one.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvrelay_healthy{engine="faulty"}', values: 0x20}
      - {series: 'kvrelay_healthy{engine="sound"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayUnhealthy", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_remote_prefills_missed_total{engine="faulty"}', values: 0+5x20}
      - {series: 'kvrelay_remote_prefills_missed_total{engine="sound"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayRemotePrefillsMissed", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_handoffs_missed_total{engine="faulty"}', values: 0+5x20}
      - {series: 'kvrelay_handoffs_missed_total{engine="sound"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayHandoffsMissed", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_quarantined_jobs{engine="faulty"}', values: 1x20}
      - {series: 'kvrelay_quarantined_jobs{engine="sound"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayBlocksInQuarantine", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_load_failures_total{engine="faulty"}', values: 0+5x20}
      - {series: 'kvrelay_load_failures_total{engine="sound"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayLoadsFail", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_job_failures_total{engine="faulty"}', values: 0+5x20}
      - {series: 'kvrelay_job_failures_total{engine="sound"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayJobsFail", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_lookup_timeouts_total{engine="faulty"}', values: 0+5x20}
      - {series: 'kvrelay_lookup_timeouts_total{engine="sound"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayLookupsTimeOut", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_leases_expired_total{engine="faulty"}', values: 0+5x20}
      - {series: 'kvrelay_leases_expired_total{engine="sound"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayLeasesExpire", engine="faulty"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kvrelay_store_private{engine="faulty"}', values: 1x20}
      - {series: 'kvrelay_store_private{engine="sound"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvrelayStoreIsPrivate", engine="faulty"}', value: 1}]

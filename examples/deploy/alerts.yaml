# An engine recomputes what a connector loses, so none of these faults shows in its answers.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayUnhealthy
        expr: kvrelay_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A connector cannot serve. Its log has the cause.
      - alert: KvrelayRemotePrefillsMissed
        expr: rate(kvrelay_remote_prefills_missed_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A decoder keeps computing prompts that a prefiller should have sent.
      - alert: KvrelayHandoffsMissed
        expr: rate(kvrelay_handoffs_missed_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A prefiller keeps finishing requests that it cannot hand off.
      - alert: KvrelayBlocksInQuarantine
        expr: kvrelay_quarantined_jobs > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Blocks stay pinned, because a transfer that was given up may still write to them.
      - alert: KvrelayLoadsFail
        expr: rate(kvrelay_load_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Loads keep failing, and their requests are recomputed or ended.
      - alert: KvrelayJobsFail
        expr: rate(kvrelay_job_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A connector's saves, loads or leases keep failing, as when its store is full. The log has the cause.
      - alert: KvrelayLookupsTimeOut
        expr: rate(kvrelay_lookup_timeouts_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A store keeps taking longer than lookup_timeout_s, which loses hits.
      - alert: KvrelayLeasesExpire
        expr: rate(kvrelay_leases_expired_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decoders keep leaving the KV of prefills unread.
      - alert: KvrelayStoreIsPrivate
        expr: kvrelay_store_private == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An engine shares no KV through its store, because its weights have changed.

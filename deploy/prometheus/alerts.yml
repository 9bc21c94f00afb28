# Alerts about Spendfuse itself, which it may be unable to send. Those about budgets come from
# the rules file. What is read from the database is the same on each replica, hence `max`.
groups:
  - name: spendfuse
    rules:
      - alert: SpendfuseDown
        expr: absent(up{job="spendfuse"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No collector answers. Calls under shared blocking rules are being refused.

      - alert: SpendfuseReplicaDown
        expr: up{job="spendfuse"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The collector at {{ $labels.instance }} does not answer."

      - alert: SpendfuseDatabaseDown
        expr: max(spendfuse_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No collector can read the database, so no credit is leased and no kill starts.

      - alert: SpendfuseRulesFileRejected
        expr: spendfuse_rules_file_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} did not take its edited rules, and would not restart."

      - alert: SpendfuseAlertsStuck
        expr: max by (receiver) (spendfuse_alert_deliveries{state="pending"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Alerts for {{ $labels.receiver }} have been waiting for 30 minutes."

      - alert: SpendfuseAlertsFailed
        expr: max by (receiver) (delta(spendfuse_alert_deliveries{state="failed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Alerts for {{ $labels.receiver }} were given up on. Run spendfuse doctor --send."

      # The second half catches a model's first calls, before which it has no series.
      - alert: SpendfuseUnpricedModel
        expr: |
          max by (model) (
            increase(spendfuse_unpriced_calls_total[1h]) > 0
            or (spendfuse_unpriced_calls_total > 0 unless spendfuse_unpriced_calls_total offset 1h)
              and on (instance) spendfuse_database_up offset 1h == 1
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has no price, so its cost is in no total."

      - alert: SpendfuseCallsDropped
        expr: max(delta(spendfuse_dropped_calls[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A program's spool overflowed, and calls are missing from reports.

      - alert: SpendfuseIngestOverloaded
        expr: sum(rate(spendfuse_ingest_overloads_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Collectors keep telling senders to wait. Add a replica, or check the database.

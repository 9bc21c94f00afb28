# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy pair fires nothing, whatever went wrong long ago
    interval: 1m
    input_series:
      - {series: 'up{job="spendfuse",instance="a"}', values: 1x120}
      - {series: 'up{job="spendfuse",instance="b"}', values: 1x120}
      - {series: 'spendfuse_database_up{instance="a"}', values: 1x120}
      - {series: 'spendfuse_rules_file_valid{instance="a"}', values: 1x120}
      - {series: 'spendfuse_alert_deliveries{receiver="ops",state="failed"}', values: 3x120}
      - {series: 'spendfuse_dropped_calls{instance="a"}', values: 9x120}
      - {series: 'spendfuse_unpriced_calls_total{instance="a",model="old"}', values: 5x120}
      # A replica that has just started.
      - {series: 'spendfuse_database_up{instance="b"}', values: _x100 1x20}
      - {series: 'spendfuse_unpriced_calls_total{instance="b",model="old"}', values: _x100 5x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 2h, exp_samples: []}

  - name: each fault fires its alert
    interval: 1m
    input_series:
      - {series: 'up{job="spendfuse",instance="a"}', values: 0x120}
      - {series: 'spendfuse_database_up{instance="a"}', values: 1x100 0x20}
      - {series: 'spendfuse_rules_file_valid{instance="a"}', values: 0x120}
      - {series: 'spendfuse_alert_deliveries{receiver="ops",state="pending"}', values: 2x120}
      - {series: 'spendfuse_alert_deliveries{receiver="ops",state="failed"}', values: 0x100 1x20}
      - {series: 'spendfuse_dropped_calls{instance="a"}', values: 0x100 7x20}
      - {series: 'spendfuse_unpriced_calls_total{instance="a",model="new"}', values: _x100 5x20}
      - {series: 'spendfuse_ingest_overloads_total{instance="a"}', values: 0+1x120}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 2h
        exp_samples: [{labels: "{}", value: 9}]

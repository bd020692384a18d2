# Prometheus alert rules for tower-sluice. Load them with `rule_files`, and tune the thresholds.
groups:
  - name: tower-sluice
    rules:
      - alert: SluiceManyRefused
        expr: |
          sum by (job, rule) (rate(sluice_requests_total{outcome="reject"}[5m]))
            / sum by (job, rule) (rate(sluice_requests_total{outcome=~"pass|delay|reject"}[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Rule {{ $labels.rule }} refuses over 10% of its requests."

      - alert: SluiceServiceFailing
        expr: |
          sum by (job, layer) (rate(sluice_response_failures_total[5m]))
            / sum by (job, layer) (rate(sluice_response_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the calls behind layer {{ $labels.layer }} fail."

      - alert: SluiceBacklog
        expr: sum by (job, rule) (sluice_waiting) > 1000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 1,000 requests are waiting at rule {{ $labels.rule }}."

      - alert: SluiceShedding
        expr: max by (job, rule) (sluice_shed_share) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The gauge of rule {{ $labels.rule }} has been above its threshold for 10 minutes."

      - alert: SluiceStoreDown
        expr: sum by (job, instance) (rate(sluice_store_fallbacks_total[1m])) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} decides without its store."

      - alert: SluiceStoreBacklog
        expr: max by (job, instance) (sluice_store_backlog) > 10000
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Over 10,000 calls of {{ $labels.instance }} are queued for its store."

      - alert: SluiceStoreOverloaded
        expr: sum by (job, instance) (increase(sluice_store_overloaded_total[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has more calls than its store can answer in time."

      - alert: SluiceStoreGaveUp
        expr: sum by (job, instance) (increase(sluice_store_given_up_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gave up on charges or refunds."

      - alert: SluiceKeyCapReached
        expr: sum by (job, rule) (increase(sluice_keys_forgotten_total[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Rule {{ $labels.rule }} is at max_keys and forgets clients."

      - alert: SluiceReloadFailed
        expr: sum by (job, instance) (increase(sluice_failed_reloads_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a new policy and keeps the old one."

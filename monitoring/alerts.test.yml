# For `promtool test rules`. Each alert must fire for "hot" and for nothing else.
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - { series: 'sluice_requests_total{rule="hot",outcome="pass"}', values: 0+80x40 }
      - { series: 'sluice_requests_total{rule="hot",outcome="reject"}', values: 0+20x40 }
      - { series: 'sluice_requests_total{rule="calm",outcome="pass"}', values: 0+95x40 }
      - { series: 'sluice_requests_total{rule="calm",outcome="reject"}', values: 0+5x40 }
      - { series: 'sluice_requests_total{rule="trial",outcome="shadow_reject"}', values: 0+100x40 }
      - { series: 'sluice_response_failures_total{layer="hot"}', values: 0+10x40 }
      - { series: 'sluice_response_seconds_count{layer="hot"}', values: 0+100x40 }
      - { series: 'sluice_response_failures_total{layer="calm"}', values: 0+1x40 }
      - { series: 'sluice_response_seconds_count{layer="calm"}', values: 0+100x40 }
      - { series: 'sluice_response_failures_total{layer="idle"}', values: 0+0x40 }
      - { series: 'sluice_response_seconds_count{layer="idle"}', values: 0+0x40 }
      - { series: 'sluice_waiting{rule="hot"}', values: 2000+0x40 }
      - { series: 'sluice_waiting{rule="spike"}', values: 0+0x24 5000+0x6 }
      - { series: 'sluice_shed_share{rule="hot"}', values: 0.4+0x40 }
      - { series: 'sluice_shed_share{rule="calm"}', values: 0+0x40 }
      - { series: 'sluice_store_fallbacks_total{instance="hot"}', values: 0+50x40 }
      - { series: 'sluice_store_fallbacks_total{instance="recovered"}', values: 0+25x10 250+0x30 }
      - { series: 'sluice_keys_forgotten_total{rule="hot"}', values: 0+9x40 }
      - { series: 'sluice_keys_forgotten_total{rule="calm"}', values: 7+0x40 }
      - { series: 'sluice_failed_reloads_total{instance="hot"}', values: 0+0x20 1+0x20 }
      - { series: 'sluice_failed_reloads_total{instance="calm"}', values: 0+0x40 }
      - { series: 'sluice_store_backlog{instance="hot"}', values: 30000+0x40 }
      - { series: 'sluice_store_backlog{instance="spike"}', values: 0+0x28 30000+0x2 }
      - { series: 'sluice_store_overloaded_total{instance="hot"}', values: 0+9x40 }
      - { series: 'sluice_store_overloaded_total{instance="calm"}', values: 7+0x40 }
      - { series: 'sluice_store_given_up_total{instance="hot"}', values: 0+0x20 1+0x20 }
      - { series: 'sluice_store_given_up_total{instance="calm"}', values: 3+0x40 }
    alert_rule_test:
      - alertname: SluiceStoreBacklog
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: hot }
            exp_annotations: { summary: "Over 10,000 calls of hot are queued for its store." }
      - alertname: SluiceStoreOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, instance: hot }
            exp_annotations: { summary: "hot has more calls than its store can answer in time." }
      - alertname: SluiceStoreGaveUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: hot }
            exp_annotations: { summary: "hot gave up on charges or refunds." }
      - alertname: SluiceManyRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, rule: hot }
            exp_annotations: { summary: "Rule hot refuses over 10% of its requests." }
      - alertname: SluiceServiceFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, layer: hot }
            exp_annotations: { summary: "Over 5% of the calls behind layer hot fail." }
      - alertname: SluiceBacklog
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, rule: hot }
            exp_annotations: { summary: "Over 1,000 requests are waiting at rule hot." }
      - alertname: SluiceShedding
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, rule: hot }
            exp_annotations: { summary: "The gauge of rule hot has been above its threshold for 10 minutes." }
      - alertname: SluiceStoreDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, instance: hot }
            exp_annotations: { summary: "hot decides without its store." }
      - alertname: SluiceKeyCapReached
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, rule: hot }
            exp_annotations: { summary: "Rule hot is at max_keys and forgets clients." }
      - alertname: SluiceReloadFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: hot }
            exp_annotations: { summary: "hot refused a new policy and keeps the old one." }

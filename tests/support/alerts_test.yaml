rule_files: [../../deploy/alerts.yaml]
tests:
  - name: Failed runs raise an alert, and those that wait for approval do not
    interval: 1m
    input_series:
      - { series: 'perdure_run_seconds_count{stop_reason="end_turn"}', values: 0+10x60 }
      - { series: 'perdure_run_seconds_count{stop_reason="requires_approval"}', values: 0+10x60 }
      - { series: 'perdure_run_seconds_count{stop_reason="llm_api_error"}', values: 0+0x30 0+20x30 }
    alert_rule_test:
      - { eval_time: 30m, alertname: PerdureRunsFail, exp_alerts: [] }
      - eval_time: 50m
        alertname: PerdureRunsFail
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "More than 10% of runs fail. Mend the cause, then use `perdure runs retry`." }
  - name: A process's first warning of a budget raises an alert, though its counter has no earlier value
    interval: 1m
    input_series:
      - { series: 'perdure_budget_warnings_total{owner="agent"}', values: _x5 1x60 }
    alert_rule_test:
      - eval_time: 10m
        alertname: PerdureBudgetNearLimit
        exp_alerts:
          - exp_labels: { severity: info, owner: agent }
            exp_annotations: { summary: "The budget of one agent is 80% spent." }
      - { eval_time: 40m, alertname: PerdureBudgetNearLimit, exp_alerts: [] }

# Rules for Prometheus. They assume that it scrapes /metrics of every API and worker under the job `perdure`.
groups:
  - name: perdure
    rules:
      - alert: PerdureDown
        expr: up{job="perdure"} == 0 or absent(up{job="perdure"})
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "A process does not answer. Runs are kept, and go on in any other." }

      - alert: PerdureRequestsFail
        expr: >-
          sum(rate(perdure_request_seconds_count{status=~"5.."}[5m]))
          / sum(rate(perdure_request_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "More than 5% of requests get a 5xx. /ready says whether Postgres or Temporal is away." }

      - alert: PerdureRunsFail
        expr: >-
          sum(rate(perdure_run_seconds_count{stop_reason!~"end_turn|tool_rule|requires_approval|cancelled"}[15m]))
          / sum(rate(perdure_run_seconds_count[15m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "More than 10% of runs fail. Mend the cause, then use `perdure runs retry`." }

      - alert: PerdureProviderOutage
        expr: max(perdure_backlog_oldest_seconds{kind="runs_waiting_for_provider"}) > 600
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Runs have waited ten minutes for a provider." }

      - alert: PerdureDeliveriesStuck
        expr: max(perdure_backlog_oldest_seconds{kind="deliveries"}) > 1800
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "A webhook or a reply has not been delivered for half an hour." }

      - alert: PerdureApprovalWaits
        expr: max(perdure_backlog_oldest_seconds{kind="approvals"}) > 86400
        labels: { severity: info }
        annotations: { summary: "A call has waited a day for its verdict." }

      - alert: PerdureBudgetNearLimit
        expr: >-
          increase(perdure_budget_warnings_total[15m]) > 0
          or (perdure_budget_warnings_total unless perdure_budget_warnings_total offset 15m)
        labels: { severity: info }
        annotations: { summary: "The budget of one {{ $labels.owner }} is 80% spent." }

      - alert: PerdureLoopFails
        expr: perdure_loop_healthy == 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The background loop {{ $labels.loop }} keeps failing. The process's log says why." }

      - alert: PerdureWorkersBehind
        expr: >-
          histogram_quantile(0.95, sum by (le) (
            rate(temporal_workflow_task_schedule_to_start_latency_seconds_bucket{job="perdure"}[5m])
          )) > 2
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Agents wait seconds for a worker. Add workers." }

# Alert rules for Tidegate. docs/reference/runbook.md says what to do about each.
#
# The objectives are each model's `availability` setting, and 99% of requests on time.
# A burn rate of 1 spends a 30-day error budget in exactly 30 days.
groups:
  - name: tidegate-objectives
    rules:
      - record: tidegate:objective:ratio
        expr: max by (model) (tidegate_slo_objective)
        labels: {slo: availability}
      - record: tidegate:objective:ratio
        expr: 0.99 * group by (model) (tidegate_slo_objective)
        labels: {slo: on_time}

      # A client's own mistake, its leaving and its quota are not the service's failures.
      - record: tidegate:slo_events:rate5m
        expr: |
          sum by (model) (rate(tidegate_requests_total{
            outcome!~"client_error|client_left|deferred|quota_exceeded|rate_limit_exceeded|poison_request|slow_client"}[5m]))
        labels: {slo: availability}
      - record: tidegate:slo_misses:rate5m
        expr: |
          sum by (model) (rate(tidegate_requests_total{
            outcome!~"ok|client_error|client_left|deferred|quota_exceeded|rate_limit_exceeded|poison_request|slow_client"}[5m]))
        labels: {slo: availability}
      - record: tidegate:slo_events:rate5m
        expr: sum by (model) (rate(tidegate_first_tokens_total[5m]))
        labels: {slo: on_time}
      - record: tidegate:slo_misses:rate5m
        expr: sum by (model) (rate(tidegate_first_tokens_total{verdict="late"}[5m]))
        labels: {slo: on_time}

      - record: tidegate:burn_rate:5m
        expr: |
          tidegate:slo_misses:rate5m / (tidegate:slo_events:rate5m > 0)
            / on (model, slo) group_left () (1 - tidegate:objective:ratio)
      - record: tidegate:burn_rate:30m
        expr: |
          sum_over_time(tidegate:slo_misses:rate5m[30m]) / (sum_over_time(tidegate:slo_events:rate5m[30m]) > 0)
            / on (model, slo) group_left () (1 - tidegate:objective:ratio)
      - record: tidegate:burn_rate:1h
        expr: |
          sum_over_time(tidegate:slo_misses:rate5m[1h]) / (sum_over_time(tidegate:slo_events:rate5m[1h]) > 0)
            / on (model, slo) group_left () (1 - tidegate:objective:ratio)
      - record: tidegate:burn_rate:6h
        expr: |
          sum_over_time(tidegate:slo_misses:rate5m[6h]) / (sum_over_time(tidegate:slo_events:rate5m[6h]) > 0)
            / on (model, slo) group_left () (1 - tidegate:objective:ratio)

      # The long window shows that it matters, and the short one that it is still going on.
      - alert: TidegateErrorBudgetFastBurn
        expr: tidegate:burn_rate:1h > 14.4 and tidegate:burn_rate:5m > 14.4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has spent over 2% of its monthly {{ $labels.slo }} budget in an hour."
      - alert: TidegateErrorBudgetSlowBurn
        expr: tidegate:burn_rate:6h > 6 and tidegate:burn_rate:30m > 6
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has spent over 5% of its monthly {{ $labels.slo }} budget in six hours."

  # Every gateway reports the whole fleet, so these take the greatest figure, never the sum.
  - name: tidegate-fleet
    rules:
      - alert: TidegateNoReadyReplica # Without its prefill replicas, a model still answers.
        expr: |
          max by (model) (tidegate_replicas{state="ready", model!~".*:prefill"}) == 0
            and max by (model) (tidegate_desired_replicas) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has had no ready replica for ten minutes."
      - alert: TidegateBelowDesiredReplicas
        expr: max by (model) (tidegate_replicas{state="ready"}) < max by (model) (tidegate_desired_replicas)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has had fewer ready replicas than it needs for half an hour."
      - alert: TidegateAnswersLost
        expr: sum by (model) (increase(tidegate_answers_lost_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.model }} failed, and some of its answers could not be continued."
      - alert: TidegateFrequentRestarts
        expr: sum by (model) (increase(tidegate_restarts_total{cause!="operator"}[1h])) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "Replicas of {{ $labels.model }} were restarted four times or more in an hour."
      - alert: TidegateReplicaQuarantined
        expr: max by (model) (tidegate_replicas{state="quarantined"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A replica of {{ $labels.model }} keeps failing, and stays out until it is released."
      - alert: TidegateMassHang
        # The second half catches the first one, whose series has no earlier sample to rise from.
        expr: |
          sum by (model) (
            increase(tidegate_alerts_total{alert="mass_hang"}[10m]) > 0
              or (tidegate_alerts_total{alert="mass_hang"} unless tidegate_alerts_total offset 10m))
        labels: {severity: critical}
        annotations:
          summary: "Most replicas of {{ $labels.model }} look hung at once: check the network first."
      - alert: TidegateLeftPaused
        expr: max by (model) (tidegate_paused) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Scaling and restarts of {{ $labels.model }} have been paused for two hours."
      - alert: TidegateProblemOpen
        # The problems that are left out have rules of their own in this file.
        expr: |
          max by (problem, model, replica, subject) (tidegate_open_problem{severity!="info",
            problem!~"no_ready_replica|below_desired|quarantined|paused|requests_failing|no_leader|gateway_unheard|state_file|gpu_quarantined"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The problem {{ $labels.problem }} has been open for five minutes: run `tidegate status`."

  - name: tidegate-gateways
    rules:
      - alert: TidegateAbsent
        expr: absent(tidegate_client_connections)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is reporting.
      - alert: TidegateNoLeader
        expr: max by (job, namespace) (tidegate_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway leads, so nothing is scaled or restarted. Traffic goes on.
      - alert: TidegateGatewaysApart
        expr: tidegate_gateways{state="silent"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot hear every other gateway, so slots and quotas may be exceeded."
      - alert: TidegateStateFileFailing
        expr: tidegate_state_file_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its state file, and keeps its state in memory."

  - name: tidegate-gpus
    rules:
      - alert: TidegateGpuFaulty
        expr: tidegate_gpu_node_verdict{verdict="faulty"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.instance }} needs a reset, a reboot or repair."
      - alert: TidegateGpuUnknown
        expr: tidegate_gpu_node_verdict{verdict="unknown"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The GPUs of {{ $labels.instance }} cannot be read, so a fault would go unseen."
      - alert: TidegateGpuAgentDown
        # An agent that has stopped reports no verdict at all, so its target is known by its past.
        expr: up == 0 and on (job, instance) last_over_time(tidegate_gpu_node_verdict{verdict="unknown"}[1d])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The GPU agent of {{ $labels.instance }} does not answer, so a fault would go unseen."
      - alert: TidegateGpuQuarantined
        # Restarts can condemn a GPU that its agent finds healthy.
        expr: max by (node, gpu) (tidegate_gpu_quarantined) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is out of use until it is released."

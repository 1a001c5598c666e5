# Prometheus rules. docs/operations.md says what to do about each.
groups:
  - name: msa-server
    rules:
      # A gateway that is down reports nothing, so this goes by failed scrapes, and by what was reported before.
      - alert: MsaGatewaysDown
        expr: >-
          max by (namespace, job) (max_over_time(msa_gateway_ready[1d]))
          unless max by (namespace, job) (msa_gateway_ready)
          or max by (namespace, job) (up{job=~".*msa.*gateway"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway answers."
      - alert: MsaCannotServe
        expr: >-
          max by (namespace, job) (msa_gateway_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No gateway has every role and every shard."
      - alert: MsaShardDown
        expr: >-
          max by (namespace, job, shard) (msa_shard_healthy_replicas) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has no replica up."
      - alert: MsaReplicaLost
        expr: >-
          max by (namespace, job, shard) (msa_shard_healthy_replicas)
          < max by (namespace, job, shard) (max_over_time(msa_shard_healthy_replicas[6h]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} has fewer replicas up than it had."
      # Liveness restarts such a node within a minute, so one sample is enough, and is remembered.
      - alert: MsaEngineStuck
        expr: >-
          min_over_time(msa_node_healthy[15m]) == 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} node answered while its engine didn't run."
      - alert: MsaRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(msa_requests_total{code=~"INTERNAL|UNAVAILABLE|DATA_LOSS|DEADLINE_EXCEEDED"}[5m]))
          / sum by (namespace, job) (rate(msa_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 2% of calls fail for the server's reasons."
      - alert: MsaMismatch
        expr: >-
          sum by (namespace, job) (rate(msa_requests_total{code="FAILED_PRECONDITION",call=~"Ask|Search|Generate"}[5m]))
          / sum by (namespace, job) (rate(msa_requests_total{call=~"Ask|Search|Generate"}[5m])) > 0.02
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "More than 2% of questions fail because their bank, the nodes and the gateway differ in their model."
      - alert: MsaNextModelDown
        expr: >-
          max by (namespace, job) (msa_next_model_down) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The model that was added can't answer, so the current one takes all traffic."
      - alert: MsaRefusingRequests
        expr: >-
          sum by (namespace, job) (rate(msa_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (namespace, job) (rate(msa_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of calls are refused for load, or for a key's rate or quota."
      - alert: MsaLongQueues
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le) (rate(msa_request_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty queues for more than 5 s."
      - alert: MsaPreempting
        expr: >-
          sum by (namespace, job) (rate(msa_num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Decode pools are too small for the requests that run."
      - alert: MsaRequestsMoving
        expr: >-
          sum by (namespace, job) (rate(msa_migrations_total[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Requests have kept moving between nodes for half an hour."
      - alert: MsaShardLagging
        expr: >-
          min_over_time(msa_shard_lag[30m]) > 0 and delta(msa_shard_lag[30m]) >= 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A replica of shard {{ $labels.shard }} is behind, and isn't catching up."
      - alert: MsaBankStuck
        expr: >-
          msa_banks_stuck > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A bank's encoding or repair keeps failing."

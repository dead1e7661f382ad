# One mesh is one job in one namespace. The two latencies are the defaults of --ttft-target and --itl-target.
groups:
  - name: baton
    rules:
      - alert: BatonHasNoDecodeWorker
        expr: max by (namespace, job) (baton_workers{role="decode", state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No decode worker is ready, so no request can be served."}

      - alert: BatonRequestsFail
        expr: >
          sum by (namespace, job) (rate(baton_request_success_total{finished_reason="error"}[5m]))
          / sum by (namespace, job) (rate(baton_request_success_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail. The routers' logs say why."}

      - alert: BatonQueueIsFull
        expr: sum by (namespace, job) (rate(baton_requests_rejected_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Requests are turned away with a 429, for a full queue or a tenant's share of memory. Add workers or routers."}

      - alert: BatonModelGivesNonFiniteValues
        expr: sum by (namespace, job) (increase(baton_non_finite_failures_total[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: "A worker computed NaN or infinity, and failed those requests. Check its weights and GPU."}

      - alert: BatonRouterIsFull
        expr: max by (namespace, job) (baton_request_memory_waiters) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests wait for a router's memory. Add routers, or raise --max-request-memory."}

      - alert: BatonWorkerIsUnusable
        expr: max by (namespace, job, role, state) (baton_workers{state=~"unreachable|mismatched|degraded"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A {{ $labels.role }} worker is {{ $labels.state }}. Run baton status."}

      - alert: BatonLinksAreDegraded
        expr: sum by (namespace, job) (baton_kv_links_degraded) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} pairs of workers have fallen back to a slower transport, or lost a lane. Run baton status."}

      - alert: BatonNeedsMoreWorkers
        expr: >
          max by (namespace, job, role) (baton_workers_needed)
          + sum by (namespace, job, role) (baton_workers_needed_for_queue)
          > max by (namespace, job, role) (baton_workers{state="ready"})
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The load calls for {{ $value | humanize }} {{ $labels.role }} workers."}

      - alert: BatonFirstTokenIsSlow
        expr: >
          histogram_quantile(0.9, sum by (namespace, job, le) (rate(baton_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in ten waits {{ $value | humanizeDuration }} for its first token."}

      - alert: BatonTokensAreSlow
        expr: >
          histogram_quantile(0.9, sum by (namespace, job, le) (rate(baton_inter_token_latency_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One token in ten takes {{ $value | humanizeDuration }}."}

      - alert: BatonKeepsPreempting
        expr: sum by (namespace, job) (rate(baton_num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Decode workers run out of pages. Add workers, or enlarge their pools."}

      - alert: BatonKeepsFailingOver
        expr: sum by (namespace, job) (rate(baton_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Workers or their links keep failing. Run baton doctor."}

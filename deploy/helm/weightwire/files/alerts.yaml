# A plain Prometheus rules file. `namespace` keeps installations apart, and may be absent.
#
# increase() misses what a process counted before its first scrape, and a cold start does its only
# pull then. So a series that did not exist at the start of the window counts in full.
groups:
  - name: weightwire
    rules:
      - alert: WeightwireDigestFailure
        # The last line is for a process that restarted under the same address.
        expr: |
          (max_over_time(weightwire_digest_failures_total[15m])
            unless weightwire_digest_failures_total offset 15m) > 0
          or increase(weightwire_digest_failures_total[15m]) > 0
          or (weightwire_digest_failures_total > 0
            and on (job, instance) changes(process_start_time_seconds[15m]) > 0)
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} rejected bytes that came over {{ $labels.transport }}. If a holder
            logged "Withdrawing", make it call release() before it changes its tensors. For storage,
            run `weightwire archive verify`. Otherwise check the memory and network of both hosts.

      - alert: WeightwirePullsFailing
        expr: |
          sum by (namespace) (
            (max_over_time(weightwire_operations_total{operation=~"pull|load|fetch|seed|stream", outcome=~"failed|unavailable|unauthorized"}[15m])
              unless weightwire_operations_total offset 15m)
            or increase(weightwire_operations_total{operation=~"pull|load|fetch|seed|stream", outcome=~"failed|unavailable|unauthorized"}[15m])
          ) / sum by (namespace) (
            (max_over_time(weightwire_operations_total{operation=~"pull|load|fetch|seed|stream"}[15m])
              unless weightwire_operations_total offset 15m)
            or increase(weightwire_operations_total{operation=~"pull|load|fetch|seed|stream"}[15m])
          ) > 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of pulls fail. Read a failing reader's error, which
            names each source and why, and look for the version's holders with `weightwire status`.

      - alert: WeightwireFallingBack
        expr: |
          sum by (namespace, reason) (
            (max_over_time(weightwire_fallbacks_total{reason=~"to_tcp|to_storage"}[15m])
              unless weightwire_fallbacks_total offset 15m)
            or increase(weightwire_fallbacks_total{reason=~"to_tcp|to_storage"}[15m])
          ) / ignoring (reason) group_left sum by (namespace) (
            (max_over_time(weightwire_operations_total{operation=~"pull|load|fetch|seed|stream"}[15m])
              unless weightwire_operations_total offset 15m)
            or increase(weightwire_operations_total{operation=~"pull|load|fetch|seed|stream"}[15m])
          ) > 0.25
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of pulls take a slower way ({{ $labels.reason }}). Read
            `fallbacks` in a reader's log, and run `weightwire doctor` between it and a holder.

      - alert: WeightwireVersionIncomplete
        expr: max by (namespace, model) (weightwire_coordinator_incomplete_age_seconds) > 600
        labels:
          severity: warning
        annotations:
          summary: >-
            A version has lacked ranks for {{ $value | humanizeDuration }}, and its readers wait.
            `weightwire status` names the ranks: restart them with the same `run`, or retire it.

      - alert: WeightwireStoreDown
        expr: weightwire_coordinator_store_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            The store does not answer the coordinator at {{ $labels.instance }}, so it starts no
            pulls. Check Redis or the Kubernetes API. Holders list themselves again once it is back.

      - alert: WeightwireNoCoordinator
        expr: absent(weightwire_coordinator_store_up)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            No coordinator is being scraped. If none runs, pulls cannot start and loads read storage:
            check its pods and their logs. If one does, check the scrape's token and certificate.

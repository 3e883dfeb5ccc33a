# Prometheus alert rules. They expect a scrape job named `jobherald`.
groups:
  - name: jobherald
    rules:
      - alert: JobheraldDown
        expr: up{job="jobherald"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The watcher on {{ $labels.instance }} does not respond. Run `systemctl status jobherald`.
      - alert: JobheraldSourceLagging
        expr: jobherald_source_lag_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Source {{ $labels.source }} has been behind for over 15 minutes. Run `jobherald status`.
      - alert: JobheraldDeliveryDelayed
        expr: jobherald_outbox_age_seconds > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A message has been due for over 30 minutes. Run `jobherald status`.
      - alert: JobheraldMessagesFailed
        expr: jobherald_given_up_messages > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: Messages could not be delivered. Fix the error in `jobherald status`, then run `jobherald retry`.
      - alert: JobheraldInfrastructureFailures
        # A series starts at its first failure, so `increase` alone would miss a burst within one scrape.
        expr: |
          sum by (instance, cause, partition) (
            (
              jobherald_job_failures_total{cause=~"node-failure|gpu-error|storage-error|launch-error"}
              unless jobherald_job_failures_total offset 30m
            )
            or increase(jobherald_job_failures_total{cause=~"node-failure|gpu-error|storage-error|launch-error"}[30m])
          ) >= 10
          and on (instance) up{job="jobherald"} offset 30m == 1
        labels: { severity: warning }
        annotations:
          summary: Many jobs in {{ $labels.partition }} failed with {{ $labels.cause }}. Run `jobherald report --by node --since 1h`.

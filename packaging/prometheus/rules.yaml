# These rules monitor mqwarden itself, which must be scraped as job "mqwarden".
# mqwarden sends its own alerts for groups, outboxes, routes and jobs.
groups:
  - name: mqwarden
    rules:
      - alert: MqwardenDown
        expr: absent(up{job="mqwarden"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "No instance of mqwarden responds, so no consumer group is monitored" }
      - alert: MqwardenStoreDown
        expr: mqwarden_store_up == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot use its store" }
      - alert: MqwardenScanOverdue
        expr: time() - max by (cluster) (mqwarden_cluster_scan_timestamp_seconds) > 300
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Cluster {{ $labels.cluster }} has not been scanned for five minutes" }
      - alert: MqwardenNoticesStuck
        expr: max by (channel) (min_over_time(mqwarden_notices_pending[15m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Notifications are pending for channel {{ $labels.channel }}" }
      - alert: MqwardenNoticesRefused
        expr: max by (channel) (delta(mqwarden_notices_parked[1h])) > 0
        labels: { severity: warning }
        annotations: { summary: "Channel {{ $labels.channel }} has rejected notifications" }
      - alert: MqwardenReloadFailed
        expr: mqwarden_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} failed to reload, and still uses its previous config" }

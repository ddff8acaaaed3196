# Made from dashboards/rules.py by `make generate`.
groups:
- name: kvgauge.records
  rules:
  - record: model:kvcache_prefix_query_tokens:rate5m
    expr: sum by (cluster, namespace, model) ((rate(kvcache_prefix_query_tokens_total[5m]) and kvcache_prefix_query_tokens_total) and ignoring (tier) kvcache_prefix_hit_tokens_total)
  - record: model:kvcache_prefix_hit_tokens:rate5m
    expr: sum by (cluster, namespace, model) ((rate(kvcache_prefix_hit_tokens_total[5m]) and kvcache_prefix_hit_tokens_total) and ignoring (tier) kvcache_prefix_query_tokens_total)
  - record: model:kvcache_prefix_hit_tokens:ratio_rate5m
    expr: model:kvcache_prefix_hit_tokens:rate5m / (model:kvcache_prefix_query_tokens:rate5m > 0)
  - record: model_tier:kvcache_tier_pinned_ratio:avg
    expr: |-
      (sum by (cluster, namespace, model, tier) (kvcache_tier_pinned_ratio * kvcache_tier_capacity_bytes) / (sum by (cluster, namespace, model, tier) (kvcache_tier_capacity_bytes and kvcache_tier_pinned_ratio) > 0) unless on (cluster, namespace, model, tier) (kvcache_tier_pinned_ratio unless kvcache_tier_capacity_bytes))
      or (sum by (cluster, namespace, model, tier) (kvcache_tier_pinned_ratio * kvcache_tier_capacity_tokens) / (sum by (cluster, namespace, model, tier) (kvcache_tier_capacity_tokens and kvcache_tier_pinned_ratio) > 0) unless on (cluster, namespace, model, tier) (kvcache_tier_pinned_ratio unless kvcache_tier_capacity_tokens))
      or avg by (cluster, namespace, model, tier) (kvcache_tier_pinned_ratio)
  - record: model_tier:kvcache_tier_resident_ratio:avg
    expr: |-
      (sum by (cluster, namespace, model, tier) (kvcache_tier_resident_ratio * kvcache_tier_capacity_bytes) / (sum by (cluster, namespace, model, tier) (kvcache_tier_capacity_bytes and kvcache_tier_resident_ratio) > 0) unless on (cluster, namespace, model, tier) (kvcache_tier_resident_ratio unless kvcache_tier_capacity_bytes))
      or (sum by (cluster, namespace, model, tier) (kvcache_tier_resident_ratio * kvcache_tier_capacity_tokens) / (sum by (cluster, namespace, model, tier) (kvcache_tier_capacity_tokens and kvcache_tier_resident_ratio) > 0) unless on (cluster, namespace, model, tier) (kvcache_tier_resident_ratio unless kvcache_tier_capacity_tokens))
      or avg by (cluster, namespace, model, tier) (kvcache_tier_resident_ratio)
- name: kvgauge.reporting
  rules:
  - alert: KVCacheSourceDown
    expr: kvcache_source_up == 0 and kvcache_source_last_report_timestamp_seconds
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A KV cache has stopped reporting.
      description: '{{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} has stopped reporting, so no alert on its cache can fire.'
      runbook: docs/runbook.md#kvcachesourcedown
  - alert: KVCacheSourceNeverReported
    expr: kvcache_source_up == 0 unless kvcache_source_last_report_timestamp_seconds
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: A KV cache has not reported since its sidecar started.
      description: '{{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} is expected, and has not reported since its sidecar started.'
      runbook: docs/runbook.md#kvcachesourceneverreported
  - alert: KVCacheUsageUnreported
    expr: |-
      max without (signal, reason) (kvcache_signal_absent{signal="usage", reason=~"not_reported|invalid"})
      and on (cluster, namespace, pod, job, instance, source) kvcache_source_up == 1
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A KV cache reports, but without its usage.
      description: '{{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} is up, but its usage is missing or invalid.'
      runbook: docs/runbook.md#kvcacheusageunreported
  - alert: KVGaugeExporterDown
    expr: (up{job="kvgauge"} or (up and on (cluster, namespace, pod, job, instance) last_over_time(kvgauge_build_info[1d]))) == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Prometheus cannot scrape a kvgauge sidecar.
      description: The sidecar on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} cannot be scraped, so no alert on its caches can fire.
      runbook: docs/runbook.md#kvgaugeexporterdown
  - alert: KVGaugeExporterAbsent
    expr: absent(kvgauge_build_info)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Prometheus scrapes no kvgauge sidecar at all.
      description: No kvgauge sidecar is being scraped, so no KV cache alert can fire.
      runbook: docs/runbook.md#kvgaugeexporterabsent
  - alert: KVGaugeCollectorFailing
    expr: kvgauge_scrape_collector_success == 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A part of a kvgauge sidecar's page is missing.
      description: The collector {{ $labels.collector }} fails on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }}, so its series are absent.
      runbook: docs/runbook.md#kvgaugecollectorfailing
  - alert: KVGaugeDiscoveryFailing
    expr: kvgauge_discovery_success == 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: kvgauge cannot find out which engines to follow.
      description: The {{ $labels.mechanism }} discovery on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} fails, so new engines are missed and departed ones read as down.
      runbook: docs/runbook.md#kvgaugediscoveryfailing
  - alert: KVGaugeDiscoverySkipsEngines
    expr: kvgauge_discovery_skipped_targets > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: kvgauge has found engines that it cannot follow.
      description: The {{ $labels.mechanism }} discovery on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} skips {{ $value }} of its engines, so they raise no alerts.
      runbook: docs/runbook.md#kvgaugediscoveryskipsengines
- name: kvgauge.cache
  rules:
  - alert: KVCacheSaturated
    expr: |-
      (avg_over_time(kvcache_tier_pinned_ratio{tier="device"}[5m]) > 0.9 and kvcache_tier_pinned_ratio{tier="device"})
      and ignoring (tier, state)
      (max_over_time(kvcache_sequences{state="waiting"}[5m]) > 0 or (rate(kvcache_preemptions_total[5m]) and kvcache_preemptions_total) > 0)
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: A KV cache is full of running requests, and others wait or are preempted.
      description: Running requests hold {{ $value | humanizePercentage }} of the device tier of {{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }}, and sequences wait or are preempted.
      runbook: docs/runbook.md#kvcachesaturated
  - alert: KVCacheHitRatioCollapsed
    expr: |-
      model:kvcache_prefix_hit_tokens:ratio_rate5m < (sum_over_time(model:kvcache_prefix_hit_tokens:rate5m[1d] offset 30m) / (sum_over_time(model:kvcache_prefix_query_tokens:rate5m[1d] offset 30m) > 0) > 0.2) / 2
      and model:kvcache_prefix_query_tokens:rate5m > 50
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A model's prefix hit ratio is under half of what it was.
      description: The hit ratio{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.namespace }} in {{ . }}{{ end }} is {{ $value | humanizePercentage }}, under half of its level over the past day. The Misses dashboard shows which cause rose.
      dashboard: /d/kvgauge-misses?from=now-6h&to=now{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}{{ with $labels.model }}&var-model={{ urlquery . }}{{ end }}
      runbook: docs/runbook.md#kvcachehitratiocollapsed
  - alert: KVCacheTierThrashing
    expr: |-
      (rate(kvcache_transfer_wait_seconds_total[5m]) and kvcache_transfer_wait_seconds_total) > 0.2
      and sum without (tier) ((rate(kvcache_promotions_total[5m]) and kvcache_promotions_total)) > 1
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Inference spends its time waiting for KV blocks from lower tiers.
      description: '{{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} spends {{ $value | humanizePercentage }} of its time waiting for blocks that it keeps bringing back to the device.'
      runbook: docs/runbook.md#kvcachetierthrashing
  - alert: KVCacheDiskQueueBackpressure
    expr: (rate(kvcache_disk_queue_backpressure_total[5m]) and kvcache_disk_queue_backpressure_total) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A KV cache's disk cannot keep up.
      description: Disk requests of {{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} keep finding the queue full.
      runbook: docs/runbook.md#kvcachediskqueuebackpressure
  - alert: KVCacheTransferFailures
    expr: |-
      increase(kvcache_failures_total[15m]) > 0
      or (kvcache_failures_total > 0 unless last_over_time(kvcache_failures_total[1d] offset 15m))
      and on (cluster, namespace, pod, job, instance, source, model, dp_rank) kvcache_source_info offset 15m
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Transfers, saves or loads of KV blocks are failing.
      description: Transfers, saves or loads of {{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on {{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }} have failed in the last 15 minutes.
      runbook: docs/runbook.md#kvcachetransferfailures

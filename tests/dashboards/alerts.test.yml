# For `promtool test rules`. Samples are a minute apart. In a case that fires, the other series are those that must not.
rule_files: [../../dashboards/prometheus/rules.yml]
group_eval_order: [kvgauge.records, kvgauge.reporting, kvgauge.cache]
tests:
  - name: a source that stops is down in five minutes, and one that is loading has thirty
    input_series:
      - {series: 'kvcache_source_up{namespace="n", pod="p", source="died"}', values: 1x9 0x40}
      - {series: 'kvcache_source_last_report_timestamp_seconds{namespace="n", pod="p", source="died"}', values: 540x50}
      - {series: 'kvcache_source_up{source="blip"}', values: 1x9 0x3 1x40}
      - {series: 'kvcache_source_last_report_timestamp_seconds{source="blip"}', values: 540x50}
      - {series: 'kvcache_source_up{source="finished"}', values: 1x9 stale}
      - {series: 'kvcache_source_up{source="loading"}', values: 0x20 1x30}
      - {series: 'kvcache_source_up{instance="host:19840", source="never"}', values: 0x50}
    alert_rule_test:
      - {alertname: KVCacheSourceDown, eval_time: 14m, exp_alerts: []}
      - alertname: KVCacheSourceDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: n, pod: p, source: died, severity: warning}
            exp_annotations:
              summary: A KV cache has stopped reporting.
              description: died on n/p has stopped reporting, so no alert on its cache can fire.
              runbook: docs/runbook.md#kvcachesourcedown
      - {alertname: KVCacheSourceNeverReported, eval_time: 20m, exp_alerts: []}
      - alertname: KVCacheSourceNeverReported
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: "host:19840", source: never, severity: warning}
            exp_annotations:
              summary: A KV cache has not reported since its sidecar started.
              description: never on host:19840 is expected, and has not reported since its sidecar started.
              runbook: docs/runbook.md#kvcachesourceneverreported

  - name: usage that is withheld or invalid alerts, also when the reason changes
    input_series:
      - {series: 'kvcache_source_up{pod="p", source="a"}', values: 1x20}
      - {series: 'kvcache_signal_absent{pod="p", source="a", signal="usage", reason="invalid"}', values: 1x7 stale}
      - {series: 'kvcache_signal_absent{pod="p", source="a", signal="usage", reason="not_reported"}', values: _x8 1x12}
    alert_rule_test:
      - alertname: KVCacheUsageUnreported
        eval_time: 16m
        exp_alerts:
          - exp_labels: {pod: p, source: a, severity: warning}
            exp_annotations:
              summary: A KV cache reports, but without its usage.
              description: a on p is up, but its usage is missing or invalid.
              runbook: docs/runbook.md#kvcacheusageunreported

  - name: an engine that cannot report a signal pages nobody
    input_series:
      - {series: kvgauge_build_info, values: 1x60}
      - {series: 'kvcache_source_up{source="a"}', values: 1x60}
      - {series: 'kvcache_sequences{source="a", state="waiting"}', values: 9x60}
      - {series: 'kvcache_signal_absent{source="a", dp_rank="0", signal="usage", reason="unsupported"}', values: 1x60}
      - {series: 'kvcache_signal_absent{source="a", dp_rank="1", signal="usage", reason="disabled"}', values: 1x60}
      - {series: 'kvcache_signal_absent{source="a", dp_rank="2", signal="usage", reason="no_traffic"}', values: 1x60}
      - {series: 'kvcache_signal_absent{source="a", dp_rank="3", signal="usage", reason="unreliable"}', values: 1x60}
      - {series: 'kvcache_signal_absent{source="a", signal="forecast", reason="not_reported"}', values: 1x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 60m, exp_samples: []}

  - name: a source that is down does not also alert for its usage
    input_series:
      - {series: 'kvcache_source_up{pod="p", source="a"}', values: 0x20}
      - {series: 'kvcache_signal_absent{pod="p", source="a", signal="usage", reason="not_reported"}', values: 1x20}
      - {series: 'kvcache_source_up{pod="another", source="a"}', values: 1x20}
    alert_rule_test:
      - {alertname: KVCacheUsageUnreported, eval_time: 20m, exp_alerts: []}

  - name: a sidecar is known by its job, or by having answered; a deleted pod and other targets are not ours
    input_series:
      - {series: 'up{job="kvgauge", pod="never-answered"}', values: 0x200}
      - {series: 'up{job="pods", pod="died", instance="i"}', values: 1x9 0x190}
      - {series: 'kvgauge_build_info{job="pods", pod="died", instance="i"}', values: 1x9 stale}
      - {series: 'up{job="pods", pod="deleted", instance="j"}', values: 1x9 stale}
      - {series: 'kvgauge_build_info{job="pods", pod="deleted", instance="j"}', values: 1x9 stale}
      - {series: 'up{job="pods", pod="got-its-address", instance="j"}', values: _x10 0x190}
    alert_rule_test:
      - {alertname: KVGaugeExporterDown, eval_time: 4m, exp_alerts: []}
      - alertname: KVGaugeExporterDown
        eval_time: 3h
        exp_alerts:
          - exp_labels: {job: kvgauge, pod: never-answered, severity: warning}
            exp_annotations:
              summary: Prometheus cannot scrape a kvgauge sidecar.
              description: The sidecar on never-answered cannot be scraped, so no alert on its caches can fire.
              runbook: docs/runbook.md#kvgaugeexporterdown
          - exp_labels: {job: pods, pod: died, instance: i, severity: warning}
            exp_annotations:
              summary: Prometheus cannot scrape a kvgauge sidecar.
              description: The sidecar on died cannot be scraped, so no alert on its caches can fire.
              runbook: docs/runbook.md#kvgaugeexporterdown
      - {alertname: KVGaugeExporterAbsent, eval_time: 24m, exp_alerts: []}
      - alertname: KVGaugeExporterAbsent
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus scrapes no kvgauge sidecar at all.
              description: No kvgauge sidecar is being scraped, so no KV cache alert can fire.
              runbook: docs/runbook.md#kvgaugeexporterabsent

  - name: a collector that keeps failing
    input_series:
      - {series: 'kvgauge_scrape_collector_success{pod="p", collector="cache"}', values: 0x20}
      - {series: 'kvgauge_scrape_collector_success{pod="p", collector="layers"}', values: 0x9 1 0x10}
    alert_rule_test:
      - {alertname: KVGaugeCollectorFailing, eval_time: 14m, exp_alerts: []}
      - alertname: KVGaugeCollectorFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {pod: p, collector: cache, severity: warning}
            exp_annotations:
              summary: A part of a kvgauge sidecar's page is missing.
              description: The collector cache fails on p, so its series are absent.
              runbook: docs/runbook.md#kvgaugecollectorfailing

  - name: a full cache with sequences waiting, or preempted
    input_series:
      - {series: 'kvcache_tier_pinned_ratio{pod="p", source="waits", tier="device"}', values: 0.97x20}
      - {series: 'kvcache_sequences{pod="p", source="waits", state="waiting"}', values: 4 0 3 0 0 5 1 0 2 4 0 1 3}
      - {series: 'kvcache_tier_pinned_ratio{pod="p", source="preempts", tier="device"}', values: 0.95x20}
      - {series: 'kvcache_preemptions_total{pod="p", source="preempts"}', values: 0+1x20}
    alert_rule_test:
      - alertname: KVCacheSaturated
        eval_time: 12m
        exp_alerts:
          - exp_labels: {pod: p, source: waits, tier: device, severity: critical}
            exp_annotations:
              summary: A KV cache is full of running requests, and others wait or are preempted.
              description: Running requests hold 97% of the device tier of waits on p, and sequences wait or are preempted.
              runbook: docs/runbook.md#kvcachesaturated
          - exp_labels: {pod: p, source: preempts, tier: device, severity: critical}
            exp_annotations:
              summary: A KV cache is full of running requests, and others wait or are preempted.
              description: Running requests hold 95% of the device tier of preempts on p, and sequences wait or are preempted.
              runbook: docs/runbook.md#kvcachesaturated

  - name: a full cache that nobody waits for, a warm one, and one that has died are not saturated
    input_series:
      - {series: 'kvcache_tier_pinned_ratio{source="full", dp_rank="0", tier="device"}', values: 0.99x20}
      - {series: 'kvcache_sequences{source="full", dp_rank="0", state="waiting"}', values: 0x20}
      - {series: 'kvcache_sequences{source="full", dp_rank="0", state="active"}', values: 40x20}
      - {series: 'kvcache_preemptions_total{source="full", dp_rank="0"}', values: 7x20}
      - {series: 'kvcache_sequences{source="full", dp_rank="1", state="waiting"}', values: 9x20}
      - {series: 'kvcache_tier_pinned_ratio{source="warm", tier="device"}', values: 0.2x20}
      - {series: 'kvcache_tier_pinned_ratio{source="warm", tier="host"}', values: 1x20}
      - {series: 'kvcache_tier_resident_ratio{source="warm", tier="device"}', values: 1x20}
      - {series: 'kvcache_usage_ratio{source="warm"}', values: 1x20}
      - {series: 'kvcache_sequences{source="warm", state="waiting"}', values: 9x20}
      - {series: 'kvcache_tier_pinned_ratio{source="died", tier="device"}', values: 0.99x18 stale}
      - {series: 'kvcache_sequences{source="died", state="waiting"}', values: 9x18 stale}
    alert_rule_test:
      - {alertname: KVCacheSaturated, eval_time: 20m, exp_alerts: []}

  - name: a hit ratio that falls from 60% to 10% under load, but not one that dips, idles, trickles or was always low
    input_series:
      - {series: 'kvcache_prefix_query_tokens_total{namespace="n", model="fell"}', values: 0+6000x150}
      - series: 'kvcache_prefix_hit_tokens_total{namespace="n", model="fell", tier="device"}'
        values: 0+3600x120 432600+600x29
      - {series: 'kvcache_prefix_query_tokens_total{model="dipped"}', values: 0+6000x150}
      - {series: 'kvcache_prefix_hit_tokens_total{model="dipped", tier="device"}', values: 0+3600x120 434400+2400x29}
      - {series: 'kvcache_prefix_query_tokens_total{model="idle"}', values: 0+6000x120 720000x29}
      - {series: 'kvcache_prefix_hit_tokens_total{model="idle", tier="device"}', values: 0+3600x120 432000x29}
      - {series: 'kvcache_prefix_query_tokens_total{model="trickle"}', values: 0+6000x120 720060+60x29}
      - {series: 'kvcache_prefix_hit_tokens_total{model="trickle", tier="device"}', values: 0+3600x120 432000x29}
      - {series: 'kvcache_prefix_query_tokens_total{model="low"}', values: 0+6000x150}
      - {series: 'kvcache_prefix_hit_tokens_total{model="low", tier="device"}', values: 0+300x120 36000x29}
      - {series: 'kvcache_prefix_query_tokens_total{model="lost-its-hits"}', values: 0+6000x150}
      - {series: 'kvcache_prefix_hit_tokens_total{model="lost-its-hits", tier="device"}', values: 0+3600x120 stale}
    alert_rule_test:
      - {alertname: KVCacheHitRatioCollapsed, eval_time: 130m, exp_alerts: []}
      - alertname: KVCacheHitRatioCollapsed
        eval_time: 145m
        exp_alerts:
          - exp_labels: {namespace: n, model: fell, severity: warning}
            exp_annotations:
              summary: A model's prefix hit ratio is under half of what it was.
              description: The hit ratio of fell in n is 10%, under half of its level over the past day. The Misses dashboard shows which cause rose.
              dashboard: /d/kvgauge-misses?from=now-6h&to=now&var-namespace=n&var-model=fell
              runbook: docs/runbook.md#kvcachehitratiocollapsed
    promql_expr_test:
      - expr: round(model:kvcache_prefix_hit_tokens:ratio_rate5m, 0.01)
        eval_time: 145m
        exp_samples:
          - {labels: '{namespace="n", model="fell"}', value: 0.1}
          - {labels: '{model="dipped"}', value: 0.4}
          - {labels: '{model="trickle"}', value: 0}
          - {labels: '{model="low"}', value: 0}

  - name: discovery that stays broken or skips engines, but not a short outage of the API server
    input_series:
      - {series: 'kvgauge_discovery_success{namespace="n", pod="broken", mechanism="kubernetes"}', values: 0x20}
      - {series: 'kvgauge_discovery_success{pod="outage", mechanism="kubernetes"}', values: 1x14 0x5}
      - {series: 'kvgauge_discovery_skipped_targets{instance="host:19840", mechanism="file"}', values: 2x20}
      - {series: 'kvgauge_discovery_skipped_targets{pod="outage", mechanism="kubernetes"}', values: 0x20}
    alert_rule_test:
      - {alertname: KVGaugeDiscoveryFailing, eval_time: 9m, exp_alerts: []}
      - {alertname: KVGaugeDiscoverySkipsEngines, eval_time: 14m, exp_alerts: []}
      - alertname: KVGaugeDiscoveryFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: n, pod: broken, mechanism: kubernetes, severity: warning}
            exp_annotations:
              summary: kvgauge cannot find out which engines to follow.
              description: The kubernetes discovery on n/broken fails, so new engines are missed and departed ones read as down.
              runbook: docs/runbook.md#kvgaugediscoveryfailing
      - alertname: KVGaugeDiscoverySkipsEngines
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: "host:19840", mechanism: file, severity: warning}
            exp_annotations:
              summary: kvgauge has found engines that it cannot follow.
              description: The file discovery on host:19840 skips 2 of its engines, so they raise no alerts.
              runbook: docs/runbook.md#kvgaugediscoveryskipsengines

  - name: thrashing is heavy traffic between tiers that inference waits for
    input_series:
      - {series: 'kvcache_transfer_wait_seconds_total{pod="p", source="a"}', values: 0+30x25}
      - {series: 'kvcache_promotions_total{pod="p", source="a", tier="host"}', values: 0+50x25}
      - {series: 'kvcache_promotions_total{pod="p", source="a", tier="disk"}', values: 0+50x25}
      - {series: 'kvcache_transfer_wait_seconds_total{source="prefetches"}', values: 0+1x25}
      - {series: 'kvcache_promotions_total{source="prefetches", tier="host"}', values: 0+90000x25}
      - {series: 'kvcache_transfer_wait_seconds_total{source="only-writes"}', values: 0+30x25}
      - {series: 'kvcache_promotions_total{source="only-writes", tier="host"}', values: 0x25}
    alert_rule_test:
      - {alertname: KVCacheTierThrashing, eval_time: 15m, exp_alerts: []}
      - alertname: KVCacheTierThrashing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {pod: p, source: a, severity: warning}
            exp_annotations:
              summary: Inference spends its time waiting for KV blocks from lower tiers.
              description: a on p spends 50% of its time waiting for blocks that it keeps bringing back to the device.
              runbook: docs/runbook.md#kvcachetierthrashing

  - name: backpressure that lasts, but not one burst
    input_series:
      - {series: 'kvcache_disk_queue_backpressure_total{pod="p", source="a"}', values: 0+5x20}
      - {series: 'kvcache_disk_queue_backpressure_total{pod="p", source="burst"}', values: 0 0 900x18}
    alert_rule_test:
      - {alertname: KVCacheDiskQueueBackpressure, eval_time: 15m, exp_alerts: []}
      - alertname: KVCacheDiskQueueBackpressure
        eval_time: 17m
        exp_alerts:
          - exp_labels: {pod: p, source: a, severity: warning}
            exp_annotations:
              summary: A KV cache's disk cannot keep up.
              description: Disk requests of a on p keep finding the queue full.
              runbook: docs/runbook.md#kvcachediskqueuebackpressure

  - name: one new failure alerts for a while, but not old ones, nor a restart
    input_series:
      - {series: 'kvcache_failures_total{pod="p", source="a"}', values: 0x9 1x30}
      - {series: 'kvcache_failures_total{pod="p", source="restarted"}', values: 7x9 0x30}
    alert_rule_test:
      - alertname: KVCacheTransferFailures
        eval_time: 11m
        exp_alerts:
          - exp_labels: {pod: p, source: a, severity: warning}
            exp_annotations:
              summary: Transfers, saves or loads of KV blocks are failing.
              description: Transfers, saves or loads of a on p have failed in the last 15 minutes.
              runbook: docs/runbook.md#kvcachetransferfailures
      - {alertname: KVCacheTransferFailures, eval_time: 30m, exp_alerts: []}

  - name: a counter that appears with the first failure fires, unless its source is as new
    input_series:
      - {series: 'kvcache_source_info{pod="p", source="a", dp_rank="1"}', values: 1x60}
      - {series: 'kvcache_failures_total{pod="p", source="a", dp_rank="1"}', values: _x20 1x40}
      - {series: 'kvcache_source_info{pod="p", source="new"}', values: _x20 1x40}
      - {series: 'kvcache_failures_total{pod="p", source="new"}', values: _x20 9x40}
    alert_rule_test:
      - alertname: KVCacheTransferFailures
        eval_time: 25m
        exp_alerts:
          - exp_labels: {pod: p, source: a, dp_rank: "1", severity: warning}
            exp_annotations:
              summary: Transfers, saves or loads of KV blocks are failing.
              description: Transfers, saves or loads of a (rank 1) on p have failed in the last 15 minutes.
              runbook: docs/runbook.md#kvcachetransferfailures
      - {alertname: KVCacheTransferFailures, eval_time: 37m, exp_alerts: []}

  - name: each model's fill is weighted, or not, on its own
    input_series:
      - {series: 'kvcache_tier_pinned_ratio{model="sized", pod="a", tier="device"}', values: "1"}
      - {series: 'kvcache_tier_pinned_ratio{model="sized", pod="b", tier="device"}', values: "0"}
      - {series: 'kvcache_tier_capacity_tokens{model="sized", pod="a", tier="device"}', values: "100"}
      - {series: 'kvcache_tier_capacity_tokens{model="sized", pod="b", tier="device"}', values: "300"}
      - {series: 'kvcache_tier_pinned_ratio{model="unsized", pod="c", tier="device"}', values: "1"}
      - {series: 'kvcache_tier_pinned_ratio{model="unsized", pod="d", tier="device"}', values: "0"}
    promql_expr_test:
      - expr: model_tier:kvcache_tier_pinned_ratio:avg + 0
        eval_time: 0m
        exp_samples:
          - {labels: '{model="sized", tier="device"}', value: 0.25}
          - {labels: '{model="unsized", tier="device"}', value: 0.5}
      - {expr: "model_tier:kvcache_tier_resident_ratio:avg", eval_time: 0m, exp_samples: []}

"""Recording rules and alerts. Each alert has an entry in docs/runbook.md."""

from typing import Any

import yaml

from .promql import CACHE, PINNED, RESIDENT, SOURCE, Scope, ratio

_ALL = Scope()
_MODEL = "cluster, namespace, model"
_QUERY_RATE = "model:kvcache_prefix_query_tokens:rate5m"
_HIT_RATE = "model:kvcache_prefix_hit_tokens:rate5m"
_HIT_RATIO = "model:kvcache_prefix_hit_tokens:ratio_rate5m"

_RECORDS = {
    _QUERY_RATE: _ALL.queries(_MODEL),
    _HIT_RATE: _ALL.hits(_MODEL),
    _HIT_RATIO: ratio(_HIT_RATE, _QUERY_RATE),
    f"model_tier:{PINNED}:avg": _ALL.fill(PINNED, f"{_MODEL}, tier"),
    f"model_tier:{RESIDENT}:avg": _ALL.fill(RESIDENT, f"{_MODEL}, tier"),
}

_WHERE = "{{ with $labels.namespace }}{{ . }}/{{ end }}{{ or $labels.pod $labels.instance }}"
_WHO = "{{ $labels.source }}{{ with $labels.dp_rank }} (rank {{ . }}){{ end }} on " + _WHERE
_MECHANISM = "{{ $labels.mechanism }}"
_PERCENT = "{{ $value | humanizePercentage }}"


def _alert(
    name: str, lasting: str, severity: str, summary: str, description: str, *lines: str, **annotations: str
) -> dict[str, Any]:
    annotations["runbook"] = f"docs/runbook.md#{name.lower()}"
    return {
        "alert": name,
        "expr": "\n".join(lines),
        "for": lasting,
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": description, **annotations},
    }


def _variable_in_link(label: str) -> str:
    return f"{{{{ with $labels.{label} }}}}&var-{label}={{{{ urlquery . }}}}{{{{ end }}}}"


def _reporting() -> list[dict[str, Any]]:
    up, last_report = _ALL.series("kvcache_source_up"), _ALL.series("kvcache_source_last_report_timestamp_seconds")
    # The other reasons say that the source cannot give the figure, or is not asked to, or is down.
    withheld = _ALL.series("kvcache_signal_absent", 'signal="usage"', 'reason=~"not_reported|invalid"')
    return [
        _alert(
            "KVCacheSourceDown",
            "5m",
            "warning",
            "A KV cache has stopped reporting.",
            f"{_WHO} has stopped reporting, so no alert on its cache can fire.",
            f"{up} == 0 and {last_report}",
        ),
        _alert(
            "KVCacheSourceNeverReported",
            "30m",  # A large model takes many minutes to load.
            "warning",
            "A KV cache has not reported since its sidecar started.",
            f"{_WHO} is expected, and has not reported since its sidecar started.",
            f"{up} == 0 unless {last_report}",
        ),
        _alert(
            "KVCacheUsageUnreported",
            "15m",
            "warning",
            "A KV cache reports, but without its usage.",
            f"{_WHO} is up, but its usage is missing or invalid.",
            f"max without (signal, reason) ({withheld})",
            f"and on ({SOURCE}) {up} == 1",
        ),
        _alert(
            "KVGaugeExporterDown",
            "5m",
            "warning",
            "Prometheus cannot scrape a kvgauge sidecar.",
            f"The sidecar on {_WHERE} cannot be scraped, so no alert on its caches can fire.",
            f"{_ALL.sidecars()} == 0",
        ),
        _alert(
            "KVGaugeExporterAbsent",
            "15m",
            "warning",
            "Prometheus scrapes no kvgauge sidecar at all.",
            "No kvgauge sidecar is being scraped, so no KV cache alert can fire.",
            f"absent({_ALL.series('kvgauge_build_info')})",
        ),
        _alert(
            "KVGaugeCollectorFailing",
            "15m",
            "warning",
            "A part of a kvgauge sidecar's page is missing.",
            f"The collector {{{{ $labels.collector }}}} fails on {_WHERE}, so its series are absent.",
            f"{_ALL.series('kvgauge_scrape_collector_success')} == 0",
        ),
        _alert(
            "KVGaugeDiscoveryFailing",
            "10m",
            "warning",
            "kvgauge cannot find out which engines to follow.",
            f"The {_MECHANISM} discovery on {_WHERE} fails, so new engines are missed and departed ones read as down.",
            f"{_ALL.series('kvgauge_discovery_success')} == 0",
        ),
        _alert(
            "KVGaugeDiscoverySkipsEngines",
            "15m",
            "warning",
            "kvgauge has found engines that it cannot follow.",
            f"The {_MECHANISM} discovery on {_WHERE} skips {{{{ $value }}}} of its engines, so they raise no alerts.",
            f"{_ALL.series('kvgauge_discovery_skipped_targets')} > 0",
        ),
    ]


def _cache() -> list[dict[str, Any]]:
    pinned, waiting = _ALL.series(PINNED, 'tier="device"'), _ALL.series("kvcache_sequences", 'state="waiting"')
    failures = _ALL.series("kvcache_failures_total")
    usual = ratio(*(f"sum_over_time({rate}[1d] offset 30m)" for rate in (_HIT_RATE, _QUERY_RATE)))
    return [
        _alert(
            "KVCacheSaturated",
            "10m",
            "critical",
            "A KV cache is full of running requests, and others wait or are preempted.",
            f"Running requests hold {_PERCENT} of the device tier of {_WHO}, and sequences wait or are preempted.",
            f"(avg_over_time({pinned}[5m]) > 0.9 and {pinned})",
            "and ignoring (tier, state)",
            f"(max_over_time({waiting}[5m]) > 0 or {_ALL.rate('kvcache_preemptions_total')} > 0)",
        ),
        _alert(
            "KVCacheHitRatioCollapsed",
            "15m",
            "warning",
            "A model's prefix hit ratio is under half of what it was.",
            "The hit ratio{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.namespace }} in {{ . }}{{ end }} "
            f"is {_PERCENT}, under half of its level over the past day. The Misses dashboard shows which cause rose.",
            f"{_HIT_RATIO} < ({usual} > 0.2) / 2",
            f"and {_QUERY_RATE} > 50",
            dashboard="/d/kvgauge-misses?from=now-6h&to=now"
            + "".join(_variable_in_link(label) for label in ("namespace", "model")),
        ),
        _alert(
            "KVCacheTierThrashing",
            "15m",
            "warning",
            "Inference spends its time waiting for KV blocks from lower tiers.",
            f"{_WHO} spends {_PERCENT} of its time waiting for blocks that it keeps bringing back to the device.",
            f"{_ALL.rate('kvcache_transfer_wait_seconds_total')} > 0.2",
            f"and sum without (tier) ({_ALL.rate('kvcache_promotions_total')}) > 1",
        ),
        _alert(
            "KVCacheDiskQueueBackpressure",
            "15m",
            "warning",
            "A KV cache's disk cannot keep up.",
            f"Disk requests of {_WHO} keep finding the queue full.",
            f"{_ALL.rate('kvcache_disk_queue_backpressure_total')} > 0",
        ),
        _alert(
            "KVCacheTransferFailures",
            "1m",
            "warning",
            "Transfers, saves or loads of KV blocks are failing.",
            f"Transfers, saves or loads of {_WHO} have failed in the last 15 minutes.",
            f"increase({failures}[15m]) > 0",
            # Some engines write their counter with the first failure, and increase() cannot see that one.
            f"or ({failures} > 0 unless last_over_time({failures}[1d] offset 15m))",
            f"and on ({CACHE}) {_ALL.series('kvcache_source_info')} offset 15m",
        ),
    ]


class _Dumper(yaml.SafeDumper):
    """A YAML writer for the rules file."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def rules() -> str:
    groups = [
        {"name": "kvgauge.records", "rules": [{"record": name, "expr": query} for name, query in _RECORDS.items()]},
        {"name": "kvgauge.reporting", "rules": _reporting()},
        {"name": "kvgauge.cache", "rules": _cache()},
    ]
    text = yaml.dump({"groups": groups}, Dumper=_Dumper, sort_keys=False, width=1000)
    return "# Made from dashboards/rules.py by `make generate`.\n" + text

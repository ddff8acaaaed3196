"""The committed files that are made from the code. ``make generate`` rewrites them; a test fails when one drifts."""

import json

from kvgauge.collectors.metrics import table
from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import COLLECTORS
from kvgauge.collectors.signals import SIGNALS
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.collectors.wording import REASONS
from kvgauge.reports import decode, json_schema
from tests.support.reports import full_report
from tests.support.tools import ROOT

INTRODUCTION = """\
# Metrics

<!-- Made from the table in collectors/ by `make generate`. -->

This page lists every metric, and the field of a [report](reports.md) that it comes from. The [glossary](glossary.md)
explains the terms.

A value that nobody measured has no sample, and a reported 0 is exported as 0. Every series of a source has the label
`source`, and also `model` and `dp_rank` if they are known. The label `tier` is one of `device`, `host`, `disk` and
`remote`; for hits it may also be `unknown`. No series has a timestamp, or a label that service discovery would set.

Each source has its own counters, which reset when it restarts, so take the rate before the sum. This is the hit ratio:

```promql
sum(rate(kvcache_prefix_hit_tokens_total[5m])) / (sum(rate(kvcache_prefix_query_tokens_total[5m])) > 0)
```

Servers disagree on what usage means, so use `kvcache_tier_pinned_ratio` for alerts and fleet averages. In a warm, idle
cache it is near 0, while `kvcache_tier_resident_ratio` is near 1.
"""


def markdown_table(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def field_rows(rows):
    layered = {row.path[0] for row in table.LAYER_ROWS}
    for metric in dict.fromkeys(row.metric for row in rows):
        members = [row for row in rows if row.metric is metric]
        label = ",".join(filter(None, (*members[0].labels.pairs, members[0].key)))
        fields = "<br>".join(
            "".join(f"{value}: " for value in row.labels.pairs.values()) + code([".".join(row.path)]) for row in members
        )
        name = code([metric.name + (f"{{{label}}}" if label else "")])
        yield name + (" †" if members[0].path[-1] in layered else ""), metric.type, metric.help, fields


def plain_rows(metrics):
    for metric, labels in metrics.items():
        yield code([metric.name + (f"{{{','.join(labels)}}}" if labels else "")]), metric.type, metric.help


def metrics_reference():
    head = ["Metric", "Type", "Meaning", "Report field"]
    return f"""{INTRODUCTION}
## Sources and absence

{markdown_table(head[:3], plain_rows(table.STATE_METRICS))}
The first two have only the label `source`. The signals are {code(SIGNALS)}.
When one is absent, the label `reason` says why:

{markdown_table(["Reason", "Meaning"], ((code([reason]), text) for reason, text in REASONS.items()))}
## The cache

A metric marked † is also exported for each layer, as `kvcache_layer_<rest of the name>{{layer}}`, from
`residency.per_layer`. The series with `layer="overflow"` comes from `residency.per_layer_overflow`. It holds the layers
beyond the lowest 128, and work that belongs to no layer.

{markdown_table(head, field_rows(table.SOURCE_ROWS))}
## GPUs

There is one series for each card or MIG device. It has no `source`, because several sources may share a card. Its value
is the sidecar's own reading if there is one, and otherwise the newest that a report carried.

{markdown_table(head, field_rows(table.GPU_ROWS))}
## The sidecar itself

The sidecar exports the usual `process_*` metrics, and these:

{markdown_table(head[:3], plain_rows(table.EXPORTER_METRICS))}"""


def golden_scrape():
    reports = [full_report(), {"source": "idle", "schedule": {"active_seqs": 0}}]
    sources = [Source(decode(json.dumps(report).encode()).report, 1_700_000_000.5) for report in reports]
    snapshot = Snapshot(sorted(sources, key=lambda source: source.report.source))
    samples = [sample for collect in COLLECTORS.values() for sample in collect(snapshot)]
    return b"".join(render(samples, openmetrics=False)).decode()


GENERATED = {
    "docs/metrics.md": metrics_reference,
    "docs/report.schema.json": lambda: json.dumps(json_schema(), indent=1) + "\n",
    "tests/exporter/golden.prom": golden_scrape,
}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (ROOT / name).write_text(make(), encoding="utf-8")

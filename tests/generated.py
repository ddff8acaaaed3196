"""The committed files that are made from the code. ``make generate`` rewrites them; a test fails when one drifts."""

import json

from kvgauge.collectors.metrics import table
from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import COLLECTORS
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.collectors.wording import REASONS
from kvgauge.reports import decode, json_schema
from tests.support.reports import full_report
from tests.support.tools import ROOT

INTRODUCTION = """\
# Metrics

<!-- Made from collectors/metrics/table.py by `make generate`. -->

A value that nobody measured has no sample; a reported 0 is exported as 0. Each series of a source carries `source`,
and `model` and `dp_rank` where they are known. None carries a timestamp, or a label that service discovery sets. Tiers
are `device`, `host`, `disk` and `remote`; hits may also be `unknown`.

Counters stay apart for each source, so take the rate before the sum. The hit ratio is:

```promql
sum(rate(kvcache_prefix_hit_tokens_total[5m])) / (sum(rate(kvcache_prefix_query_tokens_total[5m])) > 0)
```

Engines disagree on what usage means. For alerts and fleet averages use `kvcache_tier_pinned_ratio`, which is near 0
in a warm, idle cache, while `kvcache_tier_resident_ratio` is near 1.
"""


def markdown_table(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def field_rows(rows):
    layered = {row.path[0] for row in table.LAYER_ROWS}
    for metric in dict.fromkeys(row.metric for row in rows):
        members = [row for row in rows if row.metric is metric]
        label = members[0].key or next(iter(members[0].labels.pairs), None)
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
The first two carry `source` alone. Signals are `usage`, `capacity`, `residency`, `prefix_hits`, `forecast` and `gpu`.

{markdown_table(["Reason", "Meaning"], ((code([reason]), text) for reason, text in REASONS.items()))}
## The cache

† Also exported for each layer, as `kvcache_layer_<rest of the name>{{layer}}`, from `residency.per_layer`.
`layer="overflow"` is `residency.per_layer_overflow`: the layers past the lowest 128, and work that belongs to no layer.

{markdown_table(head, field_rows(table.SOURCE_ROWS))}
## GPUs

One series a card or MIG device, without `source`: the sidecar's own reading, else the newest that a report carried.

{markdown_table(head, field_rows(table.GPU_ROWS))}
## The exporter

Beside the usual `process_*` metrics:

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

"""Every report field reaches its own series, and an absent one reaches none."""

import csv
from pathlib import Path

import pytest
from msgspec import inspect
from prometheus_client import CollectorRegistry, generate_latest

from kvgauge.collectors import ReportCollector
from kvgauge.collectors.metrics.table import GPU_ROWS, METRICS, SOURCE_ROWS
from kvgauge.collectors.signals import SIGNALS
from kvgauge.reports import (
    CacheLayerResidencyReport,
    CacheLayerResidencyStats,
    CacheResidencyReport,
    Histogram,
    PositionHistogram,
    Report,
    ScheduleMetrics,
    Summary,
    TierReport,
)
from kvgauge.reports.tiers import TIERS
from tests.support.reports import REPORT_TYPE, required
from tests.support.web import Scrape

with Path(__file__).with_name("residency-fields.tsv").open() as file:
    CONTRACT = list(csv.DictReader(file, delimiter="\t"))

NOT_SAMPLES = {
    *("source", "model", "dp_rank", "backend", "version", "prefix_cache.backend"),  # Labels.
    *("run", "sequence", "final", "absent.*"),  # For the store, and for kvcache_signal_absent.
    *("schedule.total_blocks", "schedule.free_blocks"),  # Ignored.
    *("residency.per_layer", "residency.per_layer_overflow"),  # LAYER_ROWS, which the tests below check.
}
ROWS = {".".join(row.path) for row in (*SOURCE_ROWS, *GPU_ROWS)}


def leaves(kind, path=()):
    kind = required(kind)
    if ".".join(path) in NOT_SAMPLES or getattr(kind, "cls", None) in (Histogram, PositionHistogram, Summary):
        yield ".".join(path)
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield from leaves(field.type, (*path, field.name))
    elif isinstance(kind, inspect.DictType):
        yield from leaves(kind.value_type, (*path, "*"))
    else:
        yield ".".join(path)


def scrape(report):
    registry = CollectorRegistry()
    registry.register(ReportCollector(lambda: report, source="w"))
    return Scrape(generate_latest(registry).decode())


def measured(page):
    state = ("kvcache_source_", "kvcache_signal_")
    return [(each.name, each.labels, each.value) for each in page.samples if not each.name.startswith(state)]


def test_every_report_field_has_a_row():
    by_tier = {f"forecast.tier_hit_tokens.{tier}.*" for tier in TIERS}
    assert set(leaves(REPORT_TYPE)) - {"forecast.tier_hit_tokens.*.*"} | by_tier == ROWS | NOT_SAMPLES
    assert {row["field"] for row in CONTRACT} == set(CacheResidencyReport.__struct_fields__)
    assert len({metric.name for metric in METRICS}) == len(METRICS)


@pytest.mark.parametrize("row", [row for row in CONTRACT if row["metric"]], ids=lambda row: row["field"])
@pytest.mark.parametrize("value", [0, 7])
def test_a_residency_field_alone_gives_its_own_series_and_no_other(row, value):
    field = {row["field"]: value}
    labels = {"source": "w"} | dict([row["label"].split("=")] if row["label"] else [])
    page = scrape(Report(residency=CacheResidencyReport(**field)))
    assert measured(page) == [(row["metric"], labels, value)]
    assert f"# TYPE {row['metric']} {row['type']}\n" in page.text

    assert (row["per_layer"] == "yes") == (row["field"] in CacheLayerResidencyStats.__struct_fields__)
    if row["per_layer"] == "yes":
        stats = CacheLayerResidencyStats(**field)
        layers = [CacheLayerResidencyReport(3, stats), CacheLayerResidencyReport(4, CacheLayerResidencyStats())]
        page = scrape(Report(residency=CacheResidencyReport(per_layer=layers, per_layer_overflow=stats)))
        name = row["metric"].replace("kvcache_", "kvcache_layer_")
        assert measured(page) == [(name, labels | {"layer": layer}, value) for layer in ("3", "overflow")]
        assert f"# TYPE {name} {row['type']}\n" in page.text


def test_an_empty_report_has_no_value_and_says_why():
    page = scrape(Report())
    assert measured(page) == []
    assert {signal: page.reason(signal) for signal in SIGNALS} == dict.fromkeys(SIGNALS, "not_reported")
    assert page.value("kvcache_source_up", source="w") == 1


def test_usage_is_never_derived():
    page = scrape(Report(schedule=ScheduleMetrics(total_blocks=100, free_blocks=0)))
    assert (measured(page), page.reason("usage")) == ([], "not_reported")


def test_a_reported_zero_is_a_value_whatever_reason_came_with_it():
    page = scrape(Report(schedule=ScheduleMetrics(cache_usage=0), absent={"usage": "disabled", "gpu": "unsupported"}))
    assert (page.value("kvcache_usage_ratio"), page.reason("usage"), page.reason("gpu")) == (0, None, "unsupported")


@pytest.mark.parametrize(
    ("histogram", "buckets"),
    [
        (Histogram(buckets={"15": 3, "5": 1}, count=4, sum=99), {"5.0": 1, "15.0": 3, "+Inf": 4}),
        (Histogram(buckets={"5": 9}, count=4, sum=99), {}),
        (Histogram(buckets={"5": 1}), {}),
    ],
)
def test_a_histogram_is_exported_only_if_it_is_one(histogram, buckets):
    page = scrape(Report(tiers={"host": TierReport(block_lifetimes=histogram)}))
    assert page.by("le", "kvcache_tier_block_lifetime_seconds_bucket", tier="host") == buckets

"""``ReportCollector`` in a user's own registry."""

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

from kvgauge.collectors import ReportCollector
from kvgauge.reports import Report, ScheduleMetrics


def usage(value):
    return Report(schedule=ScheduleMetrics(cache_usage=value))


def test_sources_share_a_users_registry_and_one_that_raises_reads_down(caplog):
    registry, values = CollectorRegistry(), [0.25]
    Counter("mine", "The user's own.", registry=registry).inc()
    collector = ReportCollector(lambda: usage(values[0]), source="a")
    collector.add(lambda: usage(0.5), source="b")
    registry.register(collector)
    assert registry.get_sample_value("kvcache_usage_ratio", {"source": "a"}) == 0.25

    values.clear()
    assert registry.get_sample_value("kvcache_usage_ratio", {"source": "a"}) is None
    assert registry.get_sample_value("kvcache_source_up", {"source": "a"}) == 0
    assert registry.get_sample_value("kvcache_usage_ratio", {"source": "b"}) == 0.5
    assert registry.get_sample_value("mine_total") == 1
    assert len(caplog.records) == 1


def test_a_value_out_of_range_is_absent_as_invalid():
    registry = CollectorRegistry()
    registry.register(ReportCollector(lambda: usage(float("nan"))))
    assert registry.get_sample_value("kvcache_usage_ratio", {"source": "engine"}) is None
    assert registry.get_sample_value(
        "kvcache_signal_absent", {"source": "engine", "signal": "usage", "reason": "invalid"}
    )


def test_a_clash_of_names_shows_at_registration_without_calling_the_function():
    registry = CollectorRegistry()
    Gauge("kvcache_usage_ratio", "Taken.", registry=registry)
    with pytest.raises(ValueError, match="kvcache_usage_ratio"):
        registry.register(ReportCollector(pytest.fail))


def test_a_second_function_under_one_name_is_pointed_out_once(caplog):
    registry, collector = CollectorRegistry(), ReportCollector(lambda: usage(0.25))
    collector.add(lambda: usage(0.5))
    registry.register(collector)
    assert [registry.get_sample_value("kvcache_usage_ratio", {"source": "engine"}) for _ in range(2)] == [0.25, 0.25]
    assert caplog.messages == ["two functions report as 'engine', and the second is left out: name it"]

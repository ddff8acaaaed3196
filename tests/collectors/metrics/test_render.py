"""The hand-written renderer, against prometheus-client."""

import json
from types import SimpleNamespace

import prometheus_client
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prometheus_client import parser
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.openmetrics import parser as openmetrics_parser

from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import COLLECTORS, collect_gpus
from kvgauge.collectors.registry import as_families
from kvgauge.collectors.snapshot import Snapshot, Source
from kvgauge.reports import GpuReport, Report, decode
from tests.support.reports import AWKWARD_NAMES, REPORTS, full_report

FORMATS = {
    False: (prometheus_client.generate_latest, parser.text_string_to_metric_families),
    True: (openmetrics.generate_latest, openmetrics_parser.text_string_to_metric_families),
}


@pytest.mark.parametrize("as_openmetrics", FORMATS)
@settings(max_examples=60)
@given(st.lists(REPORTS, max_size=3, unique_by=lambda report: report["source"]))
@example([full_report(name) for name in AWKWARD_NAMES])
def test_the_fast_rendering_equals_prometheus_clients(as_openmetrics, reports):
    snapshot = Snapshot([Source(decode(json.dumps(report).encode()).report, 1.5e9) for report in reports])
    samples = [sample for collect in COLLECTORS.values() for sample in collect(snapshot)]
    generate, parse = FORMATS[as_openmetrics]

    def meaning(page):
        return [
            (
                family.name,
                family.type,
                family.documentation,
                [(s.name, s.labels, float(s.value)) for s in family.samples],
            )
            for family in parse(page.decode())
        ]

    reference = generate(SimpleNamespace(collect=lambda: as_families(samples)))
    assert meaning(b"".join(render(samples, as_openmetrics))) == meaning(reference)


def test_a_card_has_one_series_from_the_exporter_or_else_the_newest_report():
    def pushed(at, used):
        return Source(Report(source=str(at), gpus={uuid: GpuReport(memory_used_bytes=used) for uuid in "ab"}), at)

    snapshot = Snapshot([pushed(2, 20), pushed(1, 10)], own_gpus={"b": GpuReport(memory_used_bytes=99)})
    found = [(sample.identity.pairs | sample.labels.pairs, sample.value) for sample in collect_gpus(snapshot)]
    assert found == [({"uuid": "a"}, 20), ({"uuid": "b"}, 99)]


def test_seconds_that_add_up_to_infinity_in_the_overflow_row_stay_a_number():
    rows = [{"global_layer": layer, "stats": {"transfer_wait": 1.7e308}} for layer in range(130)]
    report = decode(json.dumps({"source": "w", "residency": {"per_layer": rows}}).encode()).report
    page = b"".join(render(COLLECTORS["layers"](Snapshot([Source(report)])), False))
    assert page.endswith(b'layer="overflow"} +Inf\n')

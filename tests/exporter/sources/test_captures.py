"""Every capture, served over HTTP to a real sidecar, gives its true values at every step."""

import json
import re

import pytest

from tests.support.prometheus import lint
from tests.support.sidecar import SidecarProcess
from tests.support.upstream import CAPTURES, FakeUpstream, copies

FOLDERS = [copy for expected in sorted(CAPTURES.glob("*/expected.json")) for copy in copies(expected.parent.name)]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name + ("" if path.parent == CAPTURES else "-whole"))
def test_a_capture(folder):
    expected = json.loads((CAPTURES / folder.name / "expected.json").read_text())
    steps = {path.stem.removeprefix("metrics-") for path in (CAPTURES / folder.name).glob("metrics-*.txt")}
    assert set(expected["steps"]) == steps
    counters = {}
    with FakeUpstream() as upstream, SidecarProcess("--upstream", f"main={upstream.url}") as sidecar:
        for step, truth in expected["steps"].items():
            upstream.show(folder, step)
            page = sidecar.scrape()
            found = {
                series: page.value(series.partition("{")[0], **dict(re.findall(r"(\w+)='([^']*)'", series)))
                for series in truth
            }
            assert found == pytest.approx(truth), step
            assert page.by("source", "kvcache_source_up") == {"main": 1}
            assert set(page.by("backend", "kvcache_source_info")) == {expected["backend"]}

            now = {(each.name, *each.labels.values()): each.value for each in page.find(source="main")}
            assert [series for series, before in counters.items() if now[series] < before] == []
            counters = {series: value for series, value in now.items() if series[0].endswith("_total")}
    assert lint(page.text) == (0, "")

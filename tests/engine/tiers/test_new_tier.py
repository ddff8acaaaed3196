"""Adding a tier, exactly as the architecture page says: one file, one name and one option."""

import os
import subprocess
import sys

from tests.support.docs import copy_source, edit, example_file
from tests.support.tools import ROOT

TRIAL = """
import pytest

from kvgauge.engine import BudgetError
from kvgauge.reports import decode, encode
from tests.engine.support import assert_rows_add_up, engine_for, feed, tiny, tokens

for family, disk in (("llama", 0), ("gemma3", 3)):
    with engine_for(tiny(family), 4, 2, disk, "kv", archive_budget="1MiB") as engine:
        assert [feed(engine, tiny(family), tokens(61, seed)) for seed in [0, 1, 2] * 2] == [0] * 3 + [60] * 3
        report = engine.report()
    assert list(report.tiers) == ["device", "host", *["disk"] * bool(disk), "archive"]
    assert (report.tiers["archive"].capacity_bytes, report.tiers["archive"].resident_ratio > 0) == (2**20, True)
    assert (report.prefix_cache.hit_tokens["archive"] > 0, report.residency.evictions) == (True, 0)
    assert_rows_add_up(report.residency)
    report.source = "a"
    assert decode(encode(report)).warnings == []

with engine_for(tiny(), 4, 0, 2, "small", archive_budget="4KiB") as engine:
    for seed in range(5):
        feed(engine, tiny(), tokens(25, seed))
    assert engine.report().residency.evictions > 0
    with pytest.raises(BudgetError, match="archive_budget 4 KiB"):
        feed(engine, tiny(), tokens(60))
"""


def test_a_context_spreads_over_it_within_its_budget_and_hits_from_it(tmp_path):
    path, source = example_file("docs/architecture.md", "engine/tiers")
    copy = copy_source(tmp_path)
    (copy / path).write_text(source)
    edit(copy / "reports/tiers.py", '"disk", ', '"disk", "archive", ')
    edit(copy / "engine/config.py", "    disk_path: ", "    archive_budget: int | str | None = None\n    disk_path: ")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    result = subprocess.run(
        [sys.executable, "-c", TRIAL], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr

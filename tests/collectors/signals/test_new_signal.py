"""Adding a signal, and adding fields to the report, in a copy of the source that runs as a real sidecar."""

import json
import subprocess
import sys
from fnmatch import fnmatchcase

from kvgauge.collectors.metrics.table import GPU_ROWS, SOURCE_ROWS
from kvgauge.collectors.signals import SIGNAL_PATHS
from kvgauge.reports.codec import FORMAT_SIGNALS
from tests.support.docs import copy_source, edit, example_file
from tests.support.sidecar import SidecarProcess

PROGRAM = (sys.executable, "-m", "kvgauge.cli")


def test_one_new_file_adds_a_signal(tmp_path):
    path, source = example_file("docs/architecture.md", "collectors/signals")
    (copy_source(tmp_path) / path).write_text(source)
    reports = {
        "busy": {"schedule": {"waiting_seqs": 3}},
        "silent": {},
        "switched-off": {"absent": {"queue": "disabled"}},
        "broken": {"schedule": {"waiting_seqs": -1}},
    }
    with SidecarProcess(program=PROGRAM, cwd=tmp_path) as sidecar:
        assert [sidecar.push({"source": name} | report).status for name, report in reports.items()] == [204] * 3 + [200]
        scrape, page = sidecar.scrape(), sidecar.detail("busy")
        doctor = [*PROGRAM, "doctor", sidecar.web, "--json", "--require=queue"]
        result = subprocess.run(doctor, cwd=tmp_path, capture_output=True, text=True)
    assert scrape.by("source", "kvcache_queue_length") == {"busy": 3}
    reasons = {name: scrape.reason("queue", source=name) for name in reports}
    assert reasons == {"busy": None, "silent": "not_reported", "switched-off": "disabled", "broken": "invalid"}
    assert '<dt>Queue</dt><dd data-signal="queue"><span>3 sequences are waiting' in page
    found = {each["source"]: each["signals"]["queue"] for each in json.loads(result.stdout)["sources"]}
    assert (found["busy"]["value"], found["silent"]["fix"]) == (3, "Send schedule.waiting_seqs.")
    assert "queue of silent (not_reported)" in result.stderr


def test_a_new_layer_ratio_keeps_its_fraction_and_a_new_histogram_has_its_own_buckets(tmp_path):
    source = copy_source(tmp_path)
    types, table = source / "reports/types.py", source / "collectors/metrics/table.py"
    edit(types, "    failures: Count", "    sparsity: Ratio | None = None\n    failures: Count")
    histogram = 'class Lengths(HistogramOf[Literal["16", "4096"], Count], kw_only=True):\n    pass\n\n\n'
    edit(types, "class TierReport(", histogram + "class TierReport(")
    edit(types, "    evicted_tokens: Count", "    lengths: Lengths | None = None\n    evicted_tokens: Count")
    rows = 'row("sparsity", "", "residency.sparsity"), histogram_row("lengths", "", "prefix_cache.lengths"),'
    edit(table, "_OTHER_ROWS = (", f"from ..rows import histogram_row\n_OTHER_ROWS = ({rows}")
    report = {
        "source": "a",
        "residency": {"per_layer": [{"global_layer": 0, "stats": {"sparsity": 0.9}}]},
        "prefix_cache": {"lengths": {"buckets": {"16": 1, "4096": 2, "60": 2}, "count": 3, "sum": 9000}},
    }
    with SidecarProcess(program=PROGRAM, cwd=tmp_path) as sidecar:
        [warning] = sidecar.push(report).json()["warnings"]
        scrape = sidecar.scrape()
    assert "buckets.60: unknown key, ignored; known are 16, 4096" in warning
    assert scrape.by("layer", "sparsity") == {"0": 0.9}
    assert scrape.by("le", "lengths_bucket") == {"16.0": 1, "4096.0": 2, "+Inf": 3}


def test_the_public_decoder_and_the_sidecar_agree_on_which_values_make_a_signal_invalid():
    paths = [".".join(row.path).replace("*", "key") for row in (*SOURCE_ROWS, *GPU_ROWS)]

    def matching(patterns):
        return {path for path in paths if any(fnmatchcase(path, pattern) for pattern in patterns)}

    for name, patterns in FORMAT_SIGNALS.items():
        assert matching(patterns) == matching(SIGNAL_PATHS[name]) != set(), name

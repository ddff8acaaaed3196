"""Commands whose output has nowhere to go."""

import os
import resource
import subprocess
from pathlib import Path

import pytest

from tests.support.tools import KVGAUGE
from tests.support.upstream import CAPTURES

PAGE = CAPTURES / "vllm-0.32.0/metrics-5-after-pressure.txt"
FULL = Path("/dev/full")


def run_into(output, *arguments, **options):
    # Without a buffer, there would be nothing left for Python to flush as it exits.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with output.open("wb") as file:
        options = {"stdout": file, "stderr": subprocess.PIPE, "env": environment, "text": True, **options}
        result = subprocess.run([KVGAUGE, *map(str, arguments)], **options)
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["doctor", PAGE], ["doctor", PAGE, "--json"], ["size", "trace.jsonl"], ["size", "trace.jsonl", "--json"], ["-h"]],
    ids=["doctor", "doctor-json", "size", "size-json", "help"],
)
def test_a_full_disk_gets_a_message(arguments, tmp_path):
    row = '{"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}\n'
    (tmp_path / "trace.jsonl").write_text(row * 2)
    status, errors = run_into(FULL, *arguments, cwd=tmp_path)
    assert (status, "Traceback" in errors) == (1, False)
    assert errors.endswith("the output: No space left on device; make room, or write it somewhere else\n")


def test_output_that_is_cut_off_halfway_is_not_a_success(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    status, errors = run_into(tmp_path / "out", "doctor", PAGE, preexec_fn=limit)
    assert (status, errors.partition(";")[0]) == (1, "Error: cannot write the output: File too large")


def test_the_status_tells_when_the_message_cannot_be_written_either():
    assert run_into(FULL, "doctor", PAGE, stderr=subprocess.STDOUT) == (1, None)

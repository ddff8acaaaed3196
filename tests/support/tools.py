"""Programs and data that tests need from outside. Where one is missing a test skips; in CI it fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TEST_DATA = Path(os.environ.get("KVGAUGE_TEST_DATA") or ROOT / ".tools/data")
KVGAUGE = str(Path(sys.executable).with_name("kvgauge"))
# Variables for the sidecars and commands that tests start. Benchmarks leave it empty.
KVGAUGE_ENVIRONMENT = {}
# Python, with the engine imported in the quicker way that our commands use. A script goes after it.
ENGINE_PYTHON = (
    sys.executable,
    "-c",
    "from kvgauge.cli.options import import_engine as i; i(); import sys; exec(sys.argv.pop(1))",
)


def run(*arguments, **options):
    """``kvgauge`` as a user runs it. No input may end in a traceback."""
    options.setdefault("env", os.environ | KVGAUGE_ENVIRONMENT)
    result = subprocess.run([KVGAUGE, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(*names):
    """The path of the first of these programs that .ci/install-tools put in .tools/bin, or that is on PATH."""
    search = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    for name in names:
        if found := shutil.which(name, path=search):
            return found
    return missing(f"{names[0]} is not installed: .ci/install-tools installs it")


def data(relative):
    """A file or folder of the test data that is not ours to commit."""
    if not (TEST_DATA / relative).exists():
        missing(f"{TEST_DATA} has no {relative}: run .ci/fetch-data, or set KVGAUGE_TEST_DATA")
    return TEST_DATA / relative

"""Running the tests that need a GPU."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from .report import CheckLine, judged
from .size import CheckSize

ROOT = Path(__file__).resolve().parents[2]
MARK = "mark.gpu"
MOST_NAMED = 5


def check(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    # Collecting the other files would take longer, and would need a browser's driver and more.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if MARK in path.read_text()]
    yield from run_tests(files, size.on_gpu, folder)


def run_tests(files: list[Path], on_gpu: bool, folder: Path) -> Iterator[CheckLine]:
    """Run the GPU tests in these files. On a GPU, a test that is skipped counts as failed."""
    results = folder / "results.xml"
    options = ["-q", "--tb=short", "-m", "gpu", "--continue-on-collection-errors", f"--junitxml={results}"]
    command = [sys.executable, "-m", "pytest", *options, f"--basetemp={folder / 'tests'}", *map(str, files)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"}
    run = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        print(run.stdout, file=sys.stderr)
    if not results.exists():
        raise RuntimeError(f"pytest ended with the status {run.returncode}, and left no results")

    cases = list(ElementTree.parse(results).iter("testcase"))
    failed = [case for case in cases if {"failure", "error"} & {part.tag for part in case}]
    skipped = [case for case in cases if case.find("skipped") is not None]
    counts = f"{len(cases) - len(failed) - len(skipped)} passed, {len(failed)} failed, {len(skipped)} skipped"
    if skipped and not on_gpu and run.returncode == 0:
        yield CheckLine("not measured", f"They need a GPU: {counts}.")
        return
    wrong = failed + skipped if on_gpu else failed
    yield judged(run.returncode == 0 and not wrong, counts)
    for case in wrong[:MOST_NAMED]:
        outcome = next(part for part in case if part.tag in ("failure", "error", "skipped"))
        reason = outcome.get("message", "").partition("\n")[0]
        yield CheckLine("FAILED", f"{case.get('name')} ({outcome.tag}): {reason[:120]}")

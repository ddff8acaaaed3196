"""What the benchmarks share: running their parts, probing a sidecar, and printing results as the docs show them."""

import multiprocessing
import os
import platform
import sys
import time

from tests.support.web import request


class Prober:
    """Asks a sidecar for /-/healthy from another process, which this one's work cannot delay."""

    def __init__(self, sidecar, pause=0.05):
        self._seconds = multiprocessing.Value("d", 0, lock=False)
        self._process = multiprocessing.Process(target=_probe, args=(sidecar.web, pause, self._seconds))

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.join()

    @property
    def slowest(self):
        assert self._seconds.value, "no probe was answered"
        assert self._process.exitcode != 1, "a probe failed"
        return f"{1000 * self._seconds.value:.0f} ms"


def _probe(web, pause, slowest):
    while True:
        began = time.monotonic()
        assert request("GET", f"{web}/-/healthy").status == 200
        slowest.value = max(slowest.value, time.monotonic() - began)
        time.sleep(pause)


def table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")


def main(*parts):
    named = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(named):
        sys.exit(f"there is no part {min(unknown)}; choose from {', '.join(named)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in sys.argv[1:] or named:
        print(f"\n{name}\n")
        named[name]()

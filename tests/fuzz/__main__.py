"""Fuzzes one reader with atheris, for longer than CI does. CONTRIBUTING.md says how to run it."""

import random
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz.mutations import mutate

with atheris.instrument_imports(include=["kvgauge"]):
    from tests.fuzz.targets import TARGETS


def _mutator(data, max_size, seed):
    """Half of the changes are libFuzzer's own."""
    return (mutate(data, random.Random(seed)) if seed % 2 else atheris.Mutate(data, max_size))[:max_size]


if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"Name a reader: {' '.join(TARGETS)}")
with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as corpus:
    with TARGETS[sys.argv[1]](Path(folder)) as (read, seeds):
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        arguments = [sys.argv[0], "-timeout=10", "-max_len=32768", "-len_control=0", *sys.argv[2:], corpus]
        atheris.Setup(arguments, lambda data: read(data) and None, custom_mutator=_mutator)
        atheris.Fuzz()

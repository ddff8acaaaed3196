import hashlib
import random
from types import SimpleNamespace

import pytest


def unsalted_hash(data):
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


@pytest.fixture(autouse=True)
def seeded_fingerprints(monkeypatch):
    """Every figure from fingerprints depends a little on the key, on the scope, and on the process's salt of hash()."""
    monkeypatch.setattr("kvgauge.forecast.changed_prefix.os", SimpleNamespace(urandom=random.Random(0).randbytes))
    monkeypatch.setattr("kvgauge.forecast.changed_prefix.hash", unsalted_hash, raising=False)
    monkeypatch.setattr("kvgauge.collectors.events.misses.group.random", random.Random(0))

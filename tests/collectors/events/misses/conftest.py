import random
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def seeded_key(monkeypatch):
    """Where fingerprints are taken depends on a random key, and so, a little, does every figure from them."""
    monkeypatch.setattr("kvgauge.forecast.changed_prefix.os", SimpleNamespace(urandom=random.Random(0).randbytes))

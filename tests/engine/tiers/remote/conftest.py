import pytest

from kvgauge.engine.tiers.remote import link
from tests.support.valkey import Valkey


@pytest.fixture
def valkey():
    with Valkey() as server:
        yield server


@pytest.fixture
def quick_recovery(monkeypatch):
    monkeypatch.setattr(link, "FIRST_PAUSE", 0.02)
    monkeypatch.setattr(link, "LONGEST_PAUSE", 0.02)

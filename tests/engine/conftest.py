"""Settings for the engine's tests."""

import pytest

from kvgauge.engine.blocks import persistence


@pytest.fixture(autouse=True)
def _never_idle(monkeypatch):
    """A pause on a busy machine must not start copies to disk that a test does not expect."""
    monkeypatch.setattr(persistence, "IDLE_SECONDS", 3600)

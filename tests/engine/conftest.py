"""Settings for the engine's tests."""

import pytest
import torch

from kvgauge.engine.blocks import persistence


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _never_idle(monkeypatch):
    """A pause on a busy machine must not start copies to disk that a test does not expect."""
    monkeypatch.setattr(persistence, "IDLE_SECONDS", 3600)

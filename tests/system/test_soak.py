"""A short soak: everything at once, against one sidecar."""

from tests.system.soak import Soak


def test_everything_at_once_loses_nothing_mixes_nothing_and_leaks_nothing():
    """``python -m benchmarks.sidecar soak`` is the same for thirty minutes."""
    soak = Soak().run(24)
    growth = soak.growth()
    assert min(soak.pushes, soak.visits, *soak.scrapes, soak.batches, soak.outages, soak.status_pages) > 3
    assert soak.churn["rounds"] >= 2
    assert growth.memory < 8 * 2**20
    assert growth.descriptors <= 4
    assert growth.threads <= 4

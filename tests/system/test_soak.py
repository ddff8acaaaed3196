"""A short soak: everything at once, against one sidecar."""

from tests.system.soak import Soak


def test_everything_at_once_loses_nothing_mixes_nothing_and_leaks_nothing():
    """``python -m benchmarks.sidecar soak`` is the same for ten minutes."""
    soak = Soak().run(24)
    memory, descriptors = soak.growth()
    assert min(soak.pushes, soak.visits, *soak.scrapes, soak.batches, soak.outages) > 3
    assert memory < 8 * 2**20
    assert descriptors <= 4

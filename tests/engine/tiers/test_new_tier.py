"""Adding a fourth tier, exactly as the architecture page says: one file and one option."""

import dataclasses
import sys

import pytest

from kvgauge.engine import BudgetError, CacheConfig, CacheEngine, tiers
from kvgauge.reports import decode, encode
from tests.engine.support import assert_rows_add_up, config_for, feed, tiny, tokens
from tests.support.docs import example_file


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigWithRemote(CacheConfig):
    remote_budget: int | str | None = None


@pytest.fixture(autouse=True)
def _the_example_file(monkeypatch, tmp_path):
    path, source = example_file("docs/architecture.md", "engine/tiers")
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(source)
    monkeypatch.setattr(tiers, "__path__", [str((tmp_path / path).parent), *tiers.__path__])
    monkeypatch.delitem(sys.modules, "kvgauge.engine.tiers.remote", raising=False)
    yield
    sys.modules.pop("kvgauge.engine.tiers.remote", None)


def engine_with_remote(model, budget, *others):
    return CacheEngine(model, ConfigWithRemote(**vars(config_for(model, *others)) | {"remote_budget": budget}))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("disk", [0, 3])
def test_a_context_spreads_over_it_and_hits_from_it(family, disk, tmp_path):
    model = tiny(family)
    with engine_with_remote(model, "1MiB", 4, 2, disk, tmp_path / "kv") as engine:
        prompts = [tokens(61, seed) for seed in range(3)]
        assert [feed(engine, model, ids) for ids in prompts * 2] == [0] * 3 + [60] * 3
        report = engine.report()
    assert list(report.tiers) == ["device", "host", *["disk"] * bool(disk), "remote"]
    assert (report.tiers["remote"].capacity_bytes, report.tiers["remote"].resident_ratio > 0) == (2**20, True)
    assert (report.prefix_cache.hit_tokens["remote"] > 0, report.residency.evictions) == (True, 0)
    assert_rows_add_up(report.residency)
    report.source = "a"
    assert decode(encode(report)).warnings == []


def test_its_budget_holds(tmp_path):
    with engine_with_remote(tiny(), "4KiB", 4, 0, 2, tmp_path / "kv") as engine:
        for seed in range(5):
            feed(engine, tiny(), tokens(25, seed))
            assert engine.report().tiers["remote"].resident_ratio <= 1
        assert engine.report().residency.evictions > 0
        with pytest.raises(BudgetError, match="remote_budget 4 KiB"):
            feed(engine, tiny(), tokens(60))
    with pytest.raises(BudgetError, match="remote_budget is 100 B"):
        engine_with_remote(tiny(), 100, 4)

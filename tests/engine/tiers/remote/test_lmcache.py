"""The remote tier on the real LMCache's storage adapters."""

import json
import os
import sys

import pytest

from kvgauge.engine import ConfigError
from kvgauge.engine.tiers.remote import link
from tests.engine.faults import flip
from tests.engine.support import engine_for, feed, tiny, tokens
from tests.support.tools import ROOT, missing
from tests.support.valkey import Valkey


@pytest.fixture
def lmcache(monkeypatch):
    if not (folder := ROOT / ".tools/lmcache").is_dir():
        missing("LMCache is not installed: .ci/install-tools installs it")
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])


def replica(model, **adapter):
    return engine_for(model, 400, prefix_cache_backend="lmcache", lmcache_adapter=json.dumps(adapter))


def reused(model, ids, **adapter):
    with replica(model, **adapter) as engine:
        return feed(engine, model, ids), engine


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_replicas_share_a_folder(family, lmcache, tmp_path):
    (first, _), (second, engine) = (reused(tiny(family), tokens(41), type="fs", base_path=str(tmp_path)) for _ in "ab")
    cache = engine.report().prefix_cache
    assert (first, second, cache.hit_tokens["remote"], cache.backend) == (0, 40, 40, "lmcache")


def test_its_usage_reports_are_off(lmcache, monkeypatch, tmp_path):
    monkeypatch.delenv("DO_NOT_TRACK", raising=False)
    monkeypatch.setenv("LMCACHE_TRACK_USAGE", "true")
    replica(tiny(), type="fs", base_path=str(tmp_path)).close()
    assert os.environ["LMCACHE_TRACK_USAGE"] == "false"
    assert "lmcache.usage_telemetry" not in sys.modules


@pytest.mark.parametrize("damage", [lambda file: flip(file, 100), lambda file: os.truncate(file, 100)])
def test_damaged_values_are_replaced(damage, lmcache, tmp_path):
    adapter = {"type": "fs", "base_path": str(tmp_path)}
    reused(tiny(), tokens(21), **adapter)
    for file in tmp_path.iterdir():
        damage(file)
    (first, engine), (second, _) = (reused(tiny(), tokens(21), **adapter) for _ in "ab")
    assert (first, engine.report().remote.failed_reads, second) == (0, 1, 20)


def test_its_valkey_adapter_survives_a_restart_of_the_server(lmcache, monkeypatch):
    monkeypatch.setattr(link, "FIRST_PAUSE", 3600)
    model = tiny()
    with Valkey() as valkey:
        adapter = {"type": "resp", "host": "127.0.0.1", "port": valkey.port, "num_workers": 1}
        engine = replica(model, **adapter)
        feed(engine, model, tokens(21))
        engine.flush()
    with engine:
        assert feed(engine, model, tokens(21, seed=1)) == 0
        engine.flush()
        assert engine.report().remote.failed_writes == 1  # This adapter takes a lookup that fails for a miss.
        with Valkey(port=valkey.port):
            reused(model, tokens(21, seed=2), **adapter)
            assert feed(engine, model, tokens(21, seed=2)) == 20


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ("fs", "must be a JSON object with a type"),
        ("[]", "must be a JSON object with a type"),
        ('{"type": "tape"}', "LMCache refuses lmcache_adapter"),
        ('{"type": "fs"}', "LMCache refuses lmcache_adapter: base_path"),
    ],
)
def test_a_bad_adapter_is_refused_at_the_start(adapter, message, lmcache):
    with pytest.raises(ConfigError, match=message):
        engine_for(tiny(), 30, lmcache_adapter=adapter)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "kvgauge.engine.tiers.remote.lmcache", raising=False)
    monkeypatch.setitem(sys.modules, "lmcache.v1.distributed.api", None)
    with pytest.raises(ConfigError, match=r"needs the lmcache extra.*\[lmcache\]"):
        engine_for(tiny(), 30, lmcache_adapter='{"type": "fs"}')

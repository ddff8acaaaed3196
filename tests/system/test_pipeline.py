"""An engine, the sidecar and Prometheus, each a process of its own, seen through PromQL."""

import time

import pytest

from tests.support.engine_process import BLOCK_TOKENS, TIER_BLOCKS, EngineProcess
from tests.support.processes import free_port, wait_for
from tests.support.prometheus import Prometheus, job
from tests.support.reports import AWKWARD_NAMES
from tests.support.sidecar import SidecarProcess

QUERIES = "kvcache_prefix_query_tokens_total"


def until(prometheus, expression, values):
    wait_for(lambda: prometheus.values(expression) == values, what=f"{expression} to be {values}")


def samples(prometheus, selector):
    """Every stored sample of the one series, as (time, value)."""
    [series] = prometheus.api("query", query=f"{selector}[1h]")["result"]
    return [(at, float(value)) for at, value in series["values"]]


def test_three_tiers_then_usage_then_none_then_zero_then_a_dead_engine(tmp_path):
    with (
        SidecarProcess("--push.ttl=4s") as sidecar,
        EngineProcess(sidecar.push_url, tmp_path / "kv") as engine,
        Prometheus(tmp_path, job(sidecar.address)) as prometheus,
    ):
        assert [engine.do("generate", seed, 120) for seed in range(5)] == [True] * 5
        residency = engine.do("report")["residency"]
        for tier in TIER_BLOCKS:
            held = residency[f"current_{tier}_bytes"]
            assert held > 0
            until(prometheus, f'kvcache_tier_bytes{{source="engine",tier="{tier}"}}', [held])
            until(prometheus, f'sum(kvcache_layer_tier_bytes{{tier="{tier}"}})', [held])

        engine.do("hold", 9, 19 * BLOCK_TOKENS)
        until(prometheus, "kvcache_usage_ratio", [19 / TIER_BLOCKS["device"]])
        why = 'kvcache_signal_absent{signal="usage",reason="%s"}'

        engine.do("hide_usage", True)
        until(prometheus, why % "not_reported", [1])
        assert prometheus.values("kvcache_usage_ratio") == []
        assert samples(prometheus, "kvcache_usage_ratio")[-1][1] == 0.95

        engine.do("release")
        engine.do("hide_usage", False)
        until(prometheus, "kvcache_usage_ratio", [0])
        assert prometheus.values('kvcache_signal_absent{signal="usage"}') == []

        engine.kill()
        until(prometheus, "kvcache_source_up", [0])
        assert prometheus.values(why % "stale") == [1]
        left = {labels["__name__"] for labels, _ in prometheus.query('{source="engine"}')}
        assert left == {"kvcache_source_up", "kvcache_source_last_report_timestamp_seconds", "kvcache_signal_absent"}


def test_a_sidecar_that_is_killed_and_restarted_disturbs_nothing_and_loses_no_count(tmp_path):
    addresses = {"web": f"127.0.0.1:{free_port()}", "push": f"unix:{tmp_path}/push.sock"}
    with (
        SidecarProcess(**addresses) as first,
        EngineProcess(first.push_url, tmp_path / "kv") as engine,
        Prometheus(tmp_path, job(first.address)) as prometheus,
    ):
        until(prometheus, QUERIES, [0])
        assert engine.do("generate", 1, 100)
        until(prometheus, QUERIES, [100])
        first.kill()
        assert engine.do("generate", 2, 70)
        until(prometheus, "up", [0])
        assert engine.do("generate", 1, 100)

        with SidecarProcess(**addresses):  # The first has left its socket behind.
            assert engine.do("generate", 3, 30)
            assert engine.do("report")["prefix_cache"]["query_tokens"] == 300
            until(prometheus, QUERIES, [300])
            # At the time of a sample, and from a first one of 0, increase() has nothing to extrapolate.
            at, _ = samples(prometheus, QUERIES)[-1]
            assert prometheus.query(f"increase({QUERIES}[1h])", time=at)[0][1] == pytest.approx(300)
        assert engine.log().count("cannot push reports") >= 1
        assert "Traceback" not in engine.log()


def test_workers_that_leave_and_restart_cause_no_spike_and_names_stay_text(tmp_path):
    names = [*AWKWARD_NAMES, "nul\0tab\treturn\r"]
    with SidecarProcess("--push.ttl=3s") as sidecar, Prometheus(tmp_path, job(sidecar.address)) as prometheus:

        def settle(workers):
            def stored():
                for name in names:
                    assert sidecar.push({"source": name, "model": name, "schedule": {"active_seqs": 1}}).status == 204
                for name, (run, tokens) in workers.items():
                    cache = {"query_tokens": tokens, "hit_tokens": {"device": 0}}
                    assert sidecar.push({"source": name, "run": run, "prefix_cache": cache}).status == 204
                time.sleep(0.2)
                found = {labels["source"]: value for labels, value in prometheus.query(QUERIES)}
                return found == {name: tokens for name, (_, tokens) in workers.items()}

            wait_for(stored, what=workers)

        settle({"a": ("1", 1000), "b": ("1", 1000), "c": ("1", 5)})
        settle({"a": ("1", 1000), "c": ("1", 5)})
        settle({"a": ("1", 1000), "b": ("2", 0)})
        assert prometheus.values(f"sum(increase({QUERIES}[1h]))") == [0]
        assert prometheus.values(f"sum(resets({QUERIES}[1h]))") == [1]
        found = {(labels["source"], labels["model"]) for labels, _ in prometheus.query("kvcache_sequences")}
        assert found == {(name, name) for name in names}

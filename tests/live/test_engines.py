"""A real vLLM and a real SGLang, beside the sidecar and Prometheus. The responses' own cached tokens are the truth."""

import contextlib
import os
import time

import pytest

from tests.live.engines import LiveSglang, LiveVllm, Ports
from tests.live.workloads import WORKLOADS
from tests.support.processes import free_port, wait_for
from tests.support.prometheus import Prometheus, job
from tests.support.sidecar import SidecarProcess

pytestmark = pytest.mark.timeout(3600)

ENGINES = {"vllm": LiveVllm, "sglang": LiveSglang}
TOKENS = 3072
# So few that a restarted sidecar cannot replay even one turnover of the cache.
REPLAY_BATCHES = 2
COUNTERS = {
    "queries": "kvcache_prefix_query_tokens_total",
    "hits": "kvcache_prefix_hit_tokens_total",
    "computed": "kvcache_prefill_tokens_total",
    "prefill": "kvcache_prefill_seconds_total",
    "queue": "kvcache_queue_seconds_sum",
    "first token": "kvcache_first_token_seconds_sum",
    "forecast queries": "kvcache_forecast_query_tokens_total",
    "forecast baseline": "kvcache_forecast_actual_hit_tokens_total",
    2: 'kvcache_forecast_hit_tokens_total{scale="2"}',
    4: 'kvcache_forecast_hit_tokens_total{scale="4"}',
}
BLOCKS = 'kvcache_tier_blocks{tier="device"}'


class Deployment(contextlib.ExitStack):
    """An engine, its sidecar and a Prometheus. The first two can be killed and started again at the same addresses."""

    def __init__(self, name, folder):
        super().__init__()
        self.name, self._folder, self._ports, self._web = name, folder, Ports(), f"127.0.0.1:{free_port()}"
        self.prometheus = self.enter_context(Prometheus(folder, job(self._web)))

    def start_engine(self, tokens=TOKENS):
        environment = os.environ[f"LIVE_{self.name.upper()}"]
        self.engine = ENGINES[self.name](environment, self._folder, self._ports, tokens, REPLAY_BATCHES)
        self.enter_context(self.engine)

    def start_sidecar(self):
        flags = f"--upstream=main={self._ports.url}/metrics", f"--events.bind=main={self._ports.events}"
        self.sidecar = SidecarProcess(*flags, f"--events.replay=main={self._ports.replay}", web=self._web)
        self.enter_context(self.sidecar)

    def settle(self):
        """Wait until Prometheus has a scrape from after all that has happened."""
        moment = time.time() + 2
        wait_for(lambda: self.prometheus.query(f"timestamp(kvcache_source_up) > {moment}"), timeout=60)

    def value(self, series):
        return next(iter(self.prometheus.values(f"sum({series})")), None)

    def reason(self, signal):
        found = self.prometheus.query(f'kvcache_signal_absent{{signal="{signal}"}}')
        return found[0][0]["reason"] if found else None

    def run(self, workload, seed=0):
        """Run a workload, check the lookups and hits against its responses, and return how far each counter moved."""
        self.settle()
        before = {name: self.value(series) for name, series in COUNTERS.items()}
        prompt_tokens, cached_tokens = workload.run(self.engine, seed)
        self.settle()
        after = {name: self.value(series) for name, series in COUNTERS.items()}
        moved = {name: after[name] - (before[name] or 0) for name in COUNTERS if after[name] is not None}
        assert (moved["queries"], moved["hits"]) == (prompt_tokens, cached_tokens)
        assert moved["computed"] == prompt_tokens - cached_tokens
        assert 0 < moved["prefill"] < moved["prefill"] + moved["queue"] <= moved["first token"]
        return moved

    def run_tracked(self, workload, seed=0):
        """The same, where the forecast must cover every lookup."""
        moved = self.run(workload, seed)
        assert (moved["forecast queries"], moved["forecast baseline"]) == (moved["queries"], moved["hits"])
        return moved

    def blocks_of(self, tokens):
        return tokens // self.engine.BLOCK_TOKENS


@pytest.fixture(params=ENGINES)
def live(request, tmp_path):
    if not os.environ.get(f"LIVE_{request.param.upper()}"):
        pytest.skip(f"LIVE_{request.param.upper()} names no environment")
    with Deployment(request.param, tmp_path) as deployment:
        deployment.start_sidecar()
        deployment.start_engine()
        yield deployment


def test_the_forecast_against_real_runs_at_twice_and_four_times_the_size(live):
    runs = {}
    for scale in (1, 2, 4):
        if scale > 1:
            live.engine.kill()
            live.start_engine(scale * TOKENS)
        for name, workload in WORKLOADS.items():
            live.engine.reset()
            runs[name, scale] = live.run_tracked(workload)

    errors = {}
    for name in WORKLOADS:
        real = {scale: runs[name, scale]["hits"] / runs[name, scale]["queries"] for scale in (1, 2, 4)}
        errors[name] = [100 * (runs[name, 1][scale] / runs[name, 1]["queries"] - real[scale]) for scale in (2, 4)]
        ratios = ", ".join(f"{ratio:.1%}" for ratio in real.values())
        print(f"\n| {live.name} | {name} | {ratios} | {errors[name][0]:+.1f} | {errors[name][1]:+.1f} |", end="")
        assert real[2] > real[1] + 0.1  # or any forecast would do
    assert all(-6 <= twice <= 3 and abs(four_times) <= 2 for twice, four_times in errors.values()), errors


def test_a_reset_and_a_kill_of_each_side(live):
    busy, prompt = WORKLOADS["saturated"], list(range(3, 103)) * 2
    live.run_tracked(busy)
    assert live.value(BLOCKS) > 0.8 * live.blocks_of(TOKENS)

    # vLLM announces a reset only with its next request. One token of reply adds no KV.
    live.engine.reset()
    assert live.engine.complete(prompt, 1)[1] == 0
    live.settle()
    assert live.value(BLOCKS) == live.blocks_of(len(prompt))

    live.run_tracked(busy, seed=1)
    live.sidecar.kill()
    live.start_sidecar()
    live.settle()
    assert (live.value(BLOCKS), live.value(COUNTERS[2]), live.reason("forecast")) == (None, None, "incomplete")
    live.run(busy, seed=1)
    assert (live.reason("residency"), live.reason("forecast")) == (None, None)
    assert 0.8 * live.blocks_of(TOKENS) < live.value(BLOCKS) <= live.blocks_of(TOKENS)
    moved = live.run_tracked(busy, seed=2)
    assert moved["hits"] < moved[2] < moved[4] < moved["queries"]

    stored = live.value("kvcache_tier_stored_blocks_total")
    live.engine.kill()
    live.settle()
    assert (live.value("kvcache_source_up"), live.value(BLOCKS)) == (0, None)
    live.start_engine()
    assert live.engine.complete(prompt, 1)[1] == 0
    live.settle()
    assert live.value(BLOCKS) == live.blocks_of(len(prompt))
    assert live.value("kvcache_tier_stored_blocks_total") == stored + live.blocks_of(len(prompt))
    live.run_tracked(busy, seed=3)

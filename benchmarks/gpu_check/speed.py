"""Decode, prefill and restart, beside the stock cache and transformers' offloaded cache."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Cache

from benchmarks.caches import BLOCK_TOKENS, CacheBench
from kvgauge.engine import CacheEngine

from .model import quarter, random_bench, whole
from .report import CheckLine
from .size import CheckSize

STOCK, OFFLOADED = "DynamicCache", "Offloaded DynamicCache"
WARM_UP_STEPS, DECODE_STEPS = 3, 21
QUESTION_TOKENS = 32


def decode(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    bench = random_bench(size)
    ids = bench.ids(size.tokens)
    caches = {name: make() for name, make in _peers(bench, size).items()}
    with ExitStack() as stack:
        for name, budgets in _budgets(size).items():
            caches[name] = stack.enter_context(stack.enter_context(bench.engine(*budgets)).cache_for(ids))
        for cache in caches.values():
            bench.logits(ids, cache)
        # cuDNN builds a plan for each new length, which would be charged to whichever cache goes first.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            bench.decode_seconds(caches, WARM_UP_STEPS)
            seconds = bench.decode_seconds(caches, DECODE_STEPS)
    yield from _compare(seconds, "a token")


def prefill(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    """The better of two runs, since the first also loads kernels and allocates memory."""
    bench = random_bench(size)
    prompts = [bench.ids(size.tokens, seed) for seed in (0, 1)]
    seconds = {name: min(bench.timed(ids, make()) for ids in prompts) for name, make in _peers(bench, size).items()}
    for name, budgets in _budgets(size).items():
        with bench.engine(*budgets) as engine:
            _first_token(bench, engine, prompts[0][:, : BLOCK_TOKENS // 2], 0)  # The first request hashes the weights.
            seconds[name] = min(_first_token(bench, engine, ids, 0) for ids in prompts)
    yield from _compare(seconds, f"for {size.tokens:,} tokens")


def restart(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    """The first token of a prompt that an earlier engine left on disk, beside computing it all again."""
    tokens, bench = size.restart_tokens, random_bench(size)
    prompts = [bench.ids(tokens + QUESTION_TOKENS, seed) for seed in (0, 1)]
    seconds = {name: min(bench.timed(ids, make()) for ids in prompts) for name, make in _peers(bench, size).items()}
    with bench.engine(2 * whole(tokens), disk=2 * whole(tokens), path=folder) as engine:
        for ids in prompts:
            _first_token(bench, engine, ids, 0)
    del bench, engine
    bench = random_bench(size)  # Nothing that is remembered about the first model can help the second engine.
    torch.get_device_module(bench.device).synchronize(bench.device)
    began = time.perf_counter()
    with bench.engine(2 * whole(tokens), disk=2 * whole(tokens), path=folder) as engine:
        _first_token(bench, engine, prompts[0], tokens)
        seconds["Engine, from disk, with its start-up"] = time.perf_counter() - began
        seconds["Engine, from disk, once started"] = _first_token(bench, engine, prompts[1], tokens)
    yield from _compare(seconds, f"for {tokens + QUESTION_TOKENS:,} tokens")


def _peers(bench: CacheBench, size: CheckSize) -> dict[str, Callable[[], Cache]]:
    return {STOCK: bench.stock, OFFLOADED: bench.offloaded} if size.on_gpu else {STOCK: bench.stock}


def _budgets(size: CheckSize) -> dict[str, tuple[int, int]]:
    return {
        "Engine, everything on the device": (whole(size.tokens), 0),
        "Engine, three quarters on the host": (quarter(size.tokens), whole(size.tokens)),
    }


def _first_token(bench: CacheBench, engine: CacheEngine, ids: torch.Tensor, cached: int) -> float:
    """The seconds for the lookup and the prefill of a prompt that must have ``cached`` tokens in the cache."""
    began = time.perf_counter()
    with engine.cache_for(ids) as cache:
        if (found := cache.get_seq_length()) != cached:
            raise RuntimeError(f"the engine reused {found} tokens, and should have reused {cached}")
        bench.timed(ids[:, cached:], cache)
        return time.perf_counter() - began


def _compare(seconds: Mapping[str, float], unit: str) -> Iterator[CheckLine]:
    for name, taken in seconds.items():
        text = f"{name}: {taken * 1e3:,.1f} ms {unit}"
        if name != STOCK:
            text += f", {seconds[STOCK] / taken:.2f}x the speed of {STOCK}"
        if name not in (STOCK, OFFLOADED) and OFFLOADED in seconds:
            text += f", {seconds[OFFLOADED] / taken:.2f}x offloaded"
        yield CheckLine("", text)
    if OFFLOADED not in seconds:
        yield CheckLine("not measured", f"{OFFLOADED}: it needs CUDA.")

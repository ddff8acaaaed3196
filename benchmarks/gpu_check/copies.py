"""How fast the engine streams a context from the host, beside a bare copy."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.caches import seconds_of
from kvgauge.common.units import format_size
from kvgauge.engine import CacheEngine

from .model import quarter, random_bench, whole
from .report import CheckLine
from .size import CheckSize
from .speed import DECODE_STEPS, WARM_UP_STEPS


def bare_copy(size: CheckSize) -> Callable[[], object]:
    """A function that queues one copy of ``size.copy_bytes`` to the device, from pinned memory if that is a GPU."""
    source = torch.ones(size.copy_bytes, dtype=torch.uint8, pin_memory=size.on_gpu)
    target = torch.empty(size.copy_bytes, dtype=torch.uint8, device=size.device)
    return lambda: target.copy_(source, non_blocking=True)


def check(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    bench, copy = random_bench(size), bare_copy(size)
    bare = size.copy_bytes / statistics.median(seconds_of(copy, bench.device) for _ in range(21))
    del copy
    if not size.on_gpu:
        yield CheckLine("not measured", "A pinned copy: it needs CUDA.")
    yield CheckLine("", f"A bare {'pinned copy' if size.on_gpu else 'copy within RAM'}: {bare / 1e9:.2f} GB/s")

    ids = bench.ids(size.tokens)
    with bench.engine(quarter(size.tokens), whole(size.tokens)) as engine, engine.cache_for(ids) as cache:
        bench.logits(ids, cache)
        bench.decode_seconds({"engine": cache}, WARM_UP_STEPS)
        before = _transferred(engine)
        [seconds] = bench.decode_seconds({"engine": cache}, DECODE_STEPS).values()
        streamed = (_transferred(engine) - before) / DECODE_STEPS
    if not streamed:
        raise RuntimeError("the engine reports no transfers, although most of the context is on the host")
    speed = f"{streamed / seconds / 1e9:.2f} GB/s, {streamed / seconds / bare:.1%} of the bare copy"
    yield CheckLine("", f"The engine, reading {format_size(streamed)} for each decoded token: {speed}")


def _transferred(engine: CacheEngine) -> int:
    engine.flush()
    residency = engine.report().residency
    assert residency is not None and residency.transfer_bytes is not None
    return residency.transfer_bytes

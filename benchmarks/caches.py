"""Making the engine and transformers' own caches for one model, and timing forward passes with them."""

import inspect
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Cache

from kvgauge.engine import CacheConfig, CacheEngine

BLOCK_TOKENS = 256


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """How long ``work`` takes, with what it queues on the device and without what was queued before."""
    module = torch.get_device_module(device)
    module.synchronize(device)
    began = time.perf_counter()
    work()
    module.synchronize(device)
    return time.perf_counter() - began


class CacheBench:
    """A model with full attention in every layer, and the caches that are compared on it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        config = model.config
        numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        self.block_bytes: int = BLOCK_TOKENS * numbers * model.dtype.itemsize
        self.cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def ids(self, count: int, seed: int = 0) -> torch.Tensor:
        """Random tokens. A longer sequence with the same seed begins with the shorter one."""
        return torch.randint(1000, (1, count), generator=torch.Generator().manual_seed(seed)).to(self.device)

    def engine(
        self, device: int, host: int = 0, disk: int = 0, path: str | Path | None = None, remote_url: str | None = None
    ) -> CacheEngine:
        """An engine with these budgets, in blocks a layer."""
        config = CacheConfig(
            device_budget=device * self.block_bytes,
            host_budget=host * self.block_bytes or None,
            disk_budget=disk * self.block_bytes or None,
            disk_path=path,
            block_tokens=BLOCK_TOKENS,
            remote_url=remote_url,
        )
        return CacheEngine(self.model, config)

    def stock(self) -> Cache:
        return transformers.DynamicCache(config=self.model.config)

    def offloaded(self) -> Cache:
        """The stock cache with all but two layers on the host. It works only on CUDA."""
        return transformers.DynamicCache(config=self.model.config, offloading=True)

    @torch.no_grad()
    def logits(self, ids: torch.Tensor, cache: Cache, keep: int = 1) -> torch.Tensor:
        """Add ``ids`` to the cache, and return the logits of the last ``keep`` of them."""
        logits: torch.Tensor = self.model(ids, logits_to_keep=keep, **{self.cache_argument: cache}).logits
        return logits[0]

    def timed(self, ids: torch.Tensor, cache: Cache) -> float:
        """The seconds until the token after ``ids`` is known."""
        return seconds_of(lambda: self.logits(ids, cache).argmax().item(), self.device)

    def decode_seconds(self, caches: Mapping[str, Cache], steps: int) -> dict[str, float]:
        """Each cache's median time for a token. They take turns, so that a drift in speed affects them all."""
        tokens = self.ids(steps, seed=1).tensor_split(steps, dim=1)
        rounds = [{name: self.timed(token, cache) for name, cache in caches.items()} for token in tokens]
        return {name: statistics.median(each[name] for each in rounds) for name in caches}
